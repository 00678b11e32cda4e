"""How far a compressed model's predictions are from the original's, one by one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

_LEAST_USEFUL_AGREEMENT = 0.5


@dataclass(frozen=True)
class Divergence:
    """Each field is [predictions]. Losses are in nats."""

    kl: Tensor
    loss: Tensor
    original_loss: Tensor
    top: Tensor
    original_top: Tensor
    label: Tensor  # negative where there is none
    row: Tensor  # the example that the prediction belongs to, in rising order

    def standard_error(self, values: Tensor) -> float:
        """Of the mean of a field. The predictions of a row are correlated, so rows are samples."""
        rows, counts = self.row.unique(return_inverse=True, return_counts=True)[1:]
        means = values.double()
        if len(counts) > 1:
            means = torch.zeros(len(counts)).double().index_add_(0, rows, means) / counts
        return float(means.std() / math.sqrt(len(means))) if len(means) > 1 else 0.0

    def summary(self, task: str) -> dict[str, float]:
        figures = {
            "kl": float(self.kl.mean()),
            "kl_stderr": self.standard_error(self.kl),
            "kl_p99": float(self.kl.quantile(0.99)),
        }
        if task == "regression":
            return figures
        figures["top1"] = float((self.top == self.original_top).float().mean())
        if task in ("causal-lm", "seq2seq"):
            loss, original_loss = float(self.loss.mean()), float(self.original_loss.mean())
            figures |= {"perplexity": _exp(loss), "original_perplexity": _exp(original_loss)}
            figures["perplexity_rise"] = _exp(loss - original_loss) - 1
        elif (known := self.label >= 0).any():
            for name, top in (("accuracy", self.top), ("original_accuracy", self.original_top)):
                figures[name] = float((top == self.label)[known].float().mean())
        return figures


def useless_warning(metrics: Mapping[str, Any]) -> str | None:
    if metrics.get("top1", 1) >= _LEAST_USEFUL_AGREEMENT:
        return None
    return (
        "This model is too damaged to be of use: it makes the original's top choice only "
        f"{metrics['top1']:.0%} of the time. Raise the budget, or start from a smaller model."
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
