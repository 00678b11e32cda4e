"""How far a compressed model's predictions are from the original's, one by one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_LEAST_USEFUL_AGREEMENT = 0.5
_NEIGHBOURS = 10
_BROKEN_EXCESS = 10  # times the perplexity of an even guess, which is the vocabulary's size


@dataclass(frozen=True)
class Divergence:
    """Each field is [predictions]. Losses are in nats."""

    kl: Tensor
    loss: Tensor
    original_loss: Tensor
    top: Tensor  # the answer: the likeliest class, a score, or a vector [predictions, width]
    original_top: Tensor
    label: Tensor  # negative where there is none
    row: Tensor  # the example that the prediction belongs to, in rising order

    def standard_error(self, values: Tensor) -> float:
        """Of the mean of a field. The predictions of a row are correlated, so rows are samples."""
        rows, counts = self.row.unique(return_inverse=True, return_counts=True)[1:]
        excess = values.double() - values.double().mean()
        if len(counts) > 1:  # a long row weighs more in the mean, and so in its error
            excess = torch.zeros(len(counts)).double().index_add_(0, rows, excess)
        return (
            float(excess.std() * math.sqrt(len(excess)) / len(values)) if len(excess) > 1 else 0.0
        )

    def part(self, chosen: Tensor) -> "Divergence":
        return Divergence(**{name: values[chosen] for name, values in vars(self).items()})

    def summary(self) -> dict[str, float]:
        return {
            "kl": float(self.kl.mean()),
            "kl_stderr": self.standard_error(self.kl),
            "kl_p99": float(self.kl.quantile(0.99)),
        }


def perplexities(measured: Divergence) -> dict[str, float]:
    loss, original_loss = float(measured.loss.mean()), float(measured.original_loss.mean())
    rise = {"perplexity_rise": _exp(loss - original_loss) - 1}
    return {"perplexity": _exp(loss), "original_perplexity": _exp(original_loss)} | rise


def accuracies(guesses: Tensor, original: Tensor, labels: Tensor) -> dict[str, float]:
    """Of both models, if any prediction has a label."""
    if not (known := labels >= 0).any():
        return {}
    named = {"accuracy": guesses, "original_accuracy": original}
    return {name: float((own == labels)[known].float().mean()) for name, own in named.items()}


def rank_agreement(scores: Tensor, original: Tensor) -> float:
    """The share of all pairs of examples that the two put in the same order."""
    alike = sum(
        int(((scores > score) == (original > was)).sum()) - 1  # but for the example itself
        for score, was in zip(scores, original, strict=True)
    )
    return alike / max(1, len(scores) * (len(scores) - 1))


def nearest(vectors: Tensor) -> Tensor:
    """For each vector of length 1, the places of its nearest others, the nearest first."""
    count, places = max(1, min(_NEIGHBOURS, len(vectors) // 2)), []
    for rows in torch.arange(len(vectors)).split(1024):
        cosines = (vectors[rows] @ vectors.T).scatter_(1, rows[:, None], -2)
        places.append(cosines.topk(count).indices)
    return torch.cat(places)


def useless_warning(metrics: Mapping[str, Any]) -> str | None:
    if metrics.get("top1", 1) >= _LEAST_USEFUL_AGREEMENT:
        return None
    return (
        "This model is too damaged to be of use: it makes the original's top choice only "
        f"{metrics['top1']:.0%} of the time. Raise the budget, or start from a smaller model."
    )


def broken_warning(metrics: Mapping[str, Any]) -> str | None:
    perplexity, tokens = metrics.get("original_perplexity"), metrics.get("original_vocabulary")
    if not (perplexity and tokens and perplexity > _BROKEN_EXCESS * tokens):
        return None
    return (
        f"The original is broken on this data: its perplexity is {perplexity:.3g}, where an even "
        f"guess among its tokens gets {tokens:,}. Being close to it is worth nothing. Check its "
        "weights, its tokenizer and the data."
    )


def joined(parts: Sequence[Divergence]) -> Divergence:
    """Parts that each number their rows from 0, one after the other."""
    shifted, first_row = [], 0
    for part in parts:
        shifted.append(vars(replace(part, row=part.row + first_row)))
        first_row += int(part.row.max()) + 1
    return Divergence(**{name: torch.cat([part[name] for part in shifted]) for name in shifted[0]})


def _exp(value: float) -> float:
    return math.exp(min(value, 700))  # stays finite, and so valid JSON, for a ruined model
