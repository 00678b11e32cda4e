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
from typing import Any

import torch
from torch import Tensor

from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.source import Source
from pipeline.quant.linalg import gram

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
def table_gradient(source: Source, network: Network, ids: Tensor, gradient: Tensor) -> Tensor:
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
    stored = source.weight(source.embedding)[ids[0]].norm().clamp(min=1e-30)
    return at_output * (looked_up[0].detach().norm() / stored)


def block_factors(
    network: Network, layers: Sequence[Layer], index: int, entering: Tensor, gradient: Tensor
) -> dict[str, Tensor]:
    """`<layer>/inputs`, `/rows` and `/tokens` for one block. Moves `gradient` back through it."""
    weights: dict[str, list[Tensor]] = {layer.name: [] for layer in layers}
    inputs = {layer.name: torch.zeros(layer.cols, layer.cols) for layer in layers}
    rows = {layer.name: torch.zeros(layer.rows) for layer in layers}

    def visit(layer: Layer, x: Tensor, g: Tensor) -> None:
        squares = g.square()
        weights[layer.name].append(squares.sum(1))
        inputs[layer.name] += gram(x * weights[layer.name][-1][:, None].sqrt())
        rows[layer.name] += squares.sum(0)

    with tapped(network.model, layers, visit):
        network.retreat(index, entering, gradient)
    tokens = entering.shape[0] * entering.shape[1]
    factors = {f"{name}/inputs": total / tokens for name, total in inputs.items()}
    factors |= {f"{name}/tokens": torch.cat(w or [torch.zeros(0)]) for name, w in weights.items()}
    return factors | {f"{name}/rows": _shares(total) for name, total in rows.items()}


def head_factors(
    source: Source, network: Network, states: Tensor, generator: torch.Generator
) -> tuple[dict[str, Tensor], Tensor]:
    """The head's factors, and the gradient at the last block's output under sampled labels.

    At the head the expectation over labels is known: E[g_v²] = p_v (1 - p_v). A token is looked
    up about as often as it is predicted, so the same row weights serve the embedding.
    """
    head = source.head
    inputs, rows = torch.zeros(head.cols, head.cols), torch.zeros(head.rows)

    def loss(logits: Tensor, row: int, span: slice) -> Tensor:
        with torch.no_grad():
            p = logits.softmax(-1)
            variance = p - p.square()
            x = network.head_inputs(states[row, span]).float()
            inputs.add_(gram(x * variance.sum(1, keepdim=True).sqrt()))
            rows.add_(variance.sum(0))
            p[torch.arange(len(p)), draw(p, generator)] -= 1
        return (logits * p).sum()  # its gradient is that of the sampled label's log loss

    gradient = network.head_gradient(states, loss, "sensitivity, head")
    factors = {f"{layer.name}/rows": _shares(rows) for layer in source.layers_in(None)}
    factors[f"{head.name}/inputs"] = inputs / (states.shape[0] * states.shape[1])
    return factors, gradient


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index a row. `torch.multinomial` draws a number for every column, and is far slower."""
    edges = probabilities.cumsum(-1)
    points = torch.rand(len(edges), 1, generator=generator) * edges[:, -1:]
    return torch.searchsorted(edges, points, right=True)[:, 0].clamp(max=edges.shape[1] - 1)


def _shares(total: Tensor) -> Tensor:
    return total / total.sum() if total.sum() > 0 else torch.full_like(total, 1 / len(total))
