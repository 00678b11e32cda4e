"""The backward pass: how much an error in each layer moves the model's predictions.

To second order, an error Δ in a layer adds ½ E[(gᵀ Δ x)²] of KL a token, where x is the layer's
input and g the gradient at its output under labels sampled from the model. That is approximated
as ½ Σ_r rows[r] · Δ_r · inputs · Δ_rᵀ: `inputs` is the mean of |g|² x xᵀ, and `rows`, the diagonal
of the output side, sums to 1. Weighting each token by its gradient keeps the massive activations
of the first position, which hardly move the output, from passing for sensitivity.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.algorithms.clusters import cluster_rows
from pipeline.algorithms.linalg import gram, matmul
from pipeline.errors import UserError
from pipeline.models.layers import Layer
from pipeline.models.network import Network

if TYPE_CHECKING:  # importing it imports transformers
    from pipeline.models.source import Source

Visit = Callable[[Layer, Tensor, Tensor], None]  # a layer, x [tokens, cols], g [tokens, rows]


@contextlib.contextmanager
def tapped(model: Any, layers: Sequence[Layer], visit: Visit) -> Iterator[None]:
    """Call `visit` for each product of these layers as a backward pass reaches it."""

    def on_forward(layer: Layer, module: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            x = args[0].detach().flatten(0, -2)
            output.register_hook(lambda g: visit(layer, x.float(), g.flatten(0, -2).float()))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            module = model.get_submodule(layer.product)
            hooks.enter_context(module.register_forward_hook(partial(on_forward, layer)))
        yield


@torch.enable_grad()
def table_gradient(source: "Source", network: Network, ids: Tensor, gradient: Tensor) -> Tensor:
    """From the gradient at the first block's input, that at each looked-up row: [tokens, width]."""
    table = network.model.get_input_embeddings()
    looked_up: list[Tensor] = []

    def detach(module: Any, args: Any, output: Tensor) -> Tensor:
        looked_up.append(output.detach().requires_grad_())
        return looked_up[-1]

    with table.register_forward_hook(detach):
        states = network.enter(ids)
    at_output = torch.cat(torch.autograd.grad(states, looked_up, gradient)).flatten(0, 1)
    # Some models scale the row inside the embedding module.
    stored = source.tensor(source.embedding.parameter)[ids[0]].float().norm().clamp(min=1e-30)
    return at_output.cpu() * (float(looked_up[0].detach().norm()) / stored)


class FisherSums:
    """Running sums over one layer's inputs x and output gradients g."""

    def __init__(self, layer: Layer, both_sides: bool, device: torch.device) -> None:
        self.name, zeros = layer.name, partial(torch.zeros, device=device)
        self.inputs, self.rows = zeros(layer.cols, layer.cols), zeros(layer.rows)
        self.outputs = zeros(layer.rows, layer.rows) if both_sides else None
        self.tokens = [zeros(0)]

    def add(self, x: Tensor, g: Tensor) -> None:
        squares = g.square()
        self.tokens.append(squares.sum(1))
        size = self.tokens[-1][:, None].sqrt()
        self.inputs += gram(x * size)
        self.rows += squares.sum(0)
        if self.outputs is not None:  # left at full size, a few tokens would decide the matrix
            self.outputs += gram(g / (size + size.median()).clamp(min=1e-30))

    def factors(self, count: int) -> dict[str, Tensor]:
        """`<layer>/inputs` and `/rows`; `/tokens`, each one's |g|²; perhaps `/outputs`."""
        found = {"inputs": self.inputs.div_(count), "rows": shares(self.rows)}
        found["tokens"] = torch.cat(self.tokens)
        if self.outputs is not None:
            found["outputs"] = self.outputs
        return {f"{self.name}/{part}": factor.cpu() for part, factor in found.items()}


def block_factors(
    network: Network, layers: Sequence[Layer], index: int, entering: Tensor, gradient: Tensor
) -> dict[str, Tensor]:
    """The factors of one block's layers. Moves `gradient` back through it.

    The layers with the most rows feed a pointwise function, which leaves their gradients all but
    uncorrelated, so only the others get the whole output side.
    """
    most = max(layer.rows for layer in layers)
    sums = {layer.name: FisherSums(layer, layer.rows < most, network.device) for layer in layers}
    with tapped(network.model, layers, lambda layer, x, g: sums[layer.name].add(x, g)):
        network.retreat(index, entering, gradient)
    count = entering.shape[0] * entering.shape[1]
    return {name: t for layer in sums.values() for name, t in layer.factors(count).items()}


def head_factors(
    source: "Source",
    network: Network,
    ids: Tensor,
    states: Tensor,
    clusters: int,
    generator: torch.Generator,
) -> tuple[dict[str, Tensor], Tensor]:
    """The head's factors, and the gradient at the last block's output under sampled labels.

    At the head the expectation over labels is known: E[g_v²] = p_v (1 - p_v). A token is looked
    up about as often as it is predicted, so the same row weights serve the embedding.
    """
    head = source.head
    with torch.no_grad():
        contexts = torch.cat([network.head_inputs(row).float() for row in states])
    if not contexts.isfinite().all():
        raise UserError(f"The input of {head.head} holds inf or NaN. Check the original model.")
    counts = torch.bincount(ids.flatten(), minlength=head.rows) + 0.1
    cluster = cluster_rows(source.weight(head), contexts, counts, clusters, generator)
    members = torch.nn.functional.one_hot(cluster).float()
    rows, stakes = torch.zeros(head.rows), []

    def loss(logits: Tensor, row: int, span: slice) -> Tensor:
        with torch.no_grad():
            p = logits.softmax(-1)
            variance = p - p.square()
            rows.add_(variance.sum(0))
            stakes.append(matmul(variance, members))
            p[torch.arange(len(p)), draw(p, generator)] -= 1
        return (logits * p).sum()  # its gradient is that of the sampled label's log loss

    gradient = network.head_gradient(states, loss, "sensitivity, head")
    found = {"contexts": contexts, "cluster": cluster, "stakes": torch.cat(stakes)}
    found["inputs"] = gram(contexts * found["stakes"].sum(1, keepdim=True).sqrt()) / len(contexts)
    factors = {f"{layer.name}/rows": shares(rows) for layer in source.layers_in(None)}
    return factors | {f"{head.name}/{part}": value for part, value in found.items()}, gradient


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index a row. `torch.multinomial` draws a number for every column, and is far slower."""
    edges = probabilities.cumsum(-1)
    points = torch.rand(len(edges), 1, generator=generator) * edges[:, -1:]
    return torch.searchsorted(edges, points, right=True)[:, 0].clamp(max=edges.shape[1] - 1)


def shares(total: Tensor) -> Tensor:
    return total / total.sum() if total.sum() > 0 else torch.full_like(total, 1 / len(total))
