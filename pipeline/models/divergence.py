"""How far a compressed model's predictions are from the original's, token by token."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pipeline.algorithms.linalg import matmul
from pipeline.console import progress
from pipeline.models.fisher import table_gradient, tapped
from pipeline.models.layers import Layer
from pipeline.models.network import Network, spans
from pipeline.models.subject import Weights

if TYPE_CHECKING:
    from pipeline.models.source import Source


@dataclass(frozen=True)
class Reference:
    """The original on a split. Its final states are kept, being far smaller than its logits."""

    network: Network
    ids: Tensor  # [rows, length]
    states: Tensor  # [rows, length, width]

    def rows(self, rows: slice) -> "Reference":
        return Reference(self.network, self.ids[rows], self.states[rows])

    def __len__(self) -> int:
        return len(self.ids)

    def compare(self, network: Network, what: str, folder: Path | None = None) -> "Divergence":
        return compare(self, network, what, folder)

    def attribute(self, source: "Source", weights: Weights) -> dict[str, float]:
        return attribute(source, self, weights)

    @torch.no_grad()
    def log_probabilities(self, row: int, span: slice) -> Tensor:
        return self.network.logits(self.states[row, span]).log_softmax(-1)


@dataclass(frozen=True)
class Divergence:
    """Each field is [rows, length - 1]: the predictions that have a next token. Losses in nats."""

    kl: Tensor
    loss: Tensor
    original_loss: Tensor
    top: Tensor
    original_top: Tensor
    label: Tensor  # negative where there is none

    def followed_by(self, other: "Divergence") -> "Divergence":
        return Divergence(**{k: torch.cat([v, vars(other)[k]]) for k, v in vars(self).items()})

    def summary(self, task: str = "causal-lm") -> dict[str, float]:
        found = {
            "kl": float(self.kl.mean()),
            "kl_stderr": standard_error(self.kl),
            "kl_p99": float(self.kl.flatten().quantile(0.99)),
        }
        if task != "regression":
            found["top1"] = float((self.top == self.original_top).float().mean())
        if task in ("causal-lm", "seq2seq"):
            loss, original_loss = float(self.loss.mean()), float(self.original_loss.mean())
            found |= {"perplexity": _exp(loss), "original_perplexity": _exp(original_loss)}
            found["perplexity_rise"] = _exp(loss - original_loss) - 1
        elif (known := self.label >= 0).any():
            for name, top in (("accuracy", self.top), ("original_accuracy", self.original_top)):
                found[name] = float((top == self.label)[known].float().mean())
        return found


def standard_error(values: Tensor) -> float:
    """Of the mean of [rows, tokens]. Tokens of a row are correlated, so rows are the samples."""
    means = values.double().mean(1) if len(values) > 1 else values.double().flatten()
    return float(means.std() / math.sqrt(len(means))) if len(means) > 1 else 0.0


@torch.no_grad()
def compare(
    reference: Reference, network: Network, what: str, folder: Path | None = None
) -> Divergence:
    ids = reference.ids
    states = network.final_states(ids, what, folder=folder)
    shape = (len(ids), ids.shape[1] - 1)
    floats, indices = torch.empty(3, *shape), torch.empty(2, *shape, dtype=torch.long)
    for row in progress(range(len(ids)), f"{what}, logits"):
        for span in spans(shape[1]):
            p = reference.log_probabilities(row, span)
            q = network.logits(states[row, span]).log_softmax(-1)
            following = ids[row, 1:][span, None]
            floats[1, row, span] = -q.gather(1, following)[:, 0]
            floats[2, row, span] = -p.gather(1, following)[:, 0]
            # numpy's argmax is vectorized and torch's is not.
            indices[0, row, span] = torch.from_numpy(q.numpy().argmax(-1))
            indices[1, row, span] = torch.from_numpy(p.numpy().argmax(-1))
            floats[0, row, span] = q.neg_().add_(p).mul_(p.exp_()).sum(-1).clamp(min=0)
    return Divergence(*(part.clone() for part in (*floats, *indices, ids[:, 1:])))


def attribute(source: "Source", reference: Reference, weights: Weights) -> dict[str, float]:
    """Split the measured KL of `weights` among the layers, with one backward pass.

    KL is close to quadratic in the errors Δ, so by Euler's theorem it is the sum over layers of
    ½ <gradient, Δ>. Unlike a prediction, these shares include how errors interact.
    """
    network, ids = source.network(weights), reference.ids
    shares: dict[str, float] = defaultdict(float)
    errors: dict[str, Tensor] = {}

    def load_errors(block: int | None) -> None:
        errors.clear()
        for layer in source.layers_in(block):
            errors[layer.name] = source.weight(layer).neg_().add_(weights(layer)).to(network.device)

    def visit(layer: Layer, x: Tensor, g: Tensor) -> None:
        shares[layer.name] += float((matmul(x, errors[layer.name].T) * g).sum())

    def loss(logits: Tensor, row: int, span: slice) -> Tensor:
        excess = logits.detach().softmax(-1) - reference.log_probabilities(row, span).exp_()
        return (logits * excess).sum()  # its gradient is that of the KL

    entering: list[Tensor] = []
    states = network.final_states(ids, "search, attributing", entering)
    load_errors(None)
    with tapped(network.model, [source.head], visit):
        gradient = network.head_gradient(states, loss, "search, attributing")
    for index in progress(range(source.depth)[::-1], "search, attributing"):
        load_errors(index)
        with tapped(network.model, source.layers_in(index), visit):
            network.retreat(index, entering.pop(), gradient)
    load_errors(None)
    name = source.embedding.name
    at_rows = table_gradient(source, network, ids, gradient)
    shares[name] += float((errors[name][ids.flatten().to(network.device)].cpu() * at_rows).sum())
    return {layer.name: shares[layer.name] / (2 * ids.numel()) for layer in source.layers}


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # stays finite, and so valid JSON, for a ruined model
