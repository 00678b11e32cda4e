"""Binary and ternary weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.formats.integer import Extent, GroupedScheme
from pipeline.formats.schemes import Fields, Scheme

_ROUNDS = 8  # of Lloyd's algorithm: assign the weights to levels, then refit the levels


def lowbit_warning(schemes: Iterable[Scheme], kl: float, remedy: str) -> list[str]:
    """A note with the measured loss, if any layer has three levels or fewer."""
    if not (count := sum(s.name.startswith(("binary", "ternary", "TQ")) for s in schemes)):
        return []
    return [
        f"{count} layers are binary or ternary, and the measured KL is {kl:.3g}. Rounding alone "
        f"ruins a model that was not trained for these: train it under the plan with {remedy}."
    ]


class _FewLevels(GroupedScheme):
    def _groups(self, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
        """Values and their importances, both [rows, groups, span], or [1, 1, all] for a tensor."""
        stakes = (torch.ones(1) if importance is None else importance).expand_as(weight)
        span = weight.numel() if self.shares_range else self.span(weight.shape[1])
        rows = 1 if self.shares_range else len(weight)
        return weight.reshape(rows, -1, span), stakes.reshape(rows, -1, span)

    def _stored(self, weight: Tensor, **fields: Tensor) -> Fields:
        return {k: v[..., 0].expand(len(weight), -1).bfloat16().clone() for k, v in fields.items()}


def _mean(values: Tensor, stakes: Tensor) -> Tensor:
    return (values * stakes).sum(-1, keepdim=True) / stakes.sum(-1, keepdim=True).clamp(min=1e-30)


@dataclass(frozen=True)
class BinaryScheme(_FewLevels):
    """Two levels. Fields (bf16): `scale`, for ±scale; if asymmetric, `centre` is added to both."""

    group: Extent
    symmetric: bool
    bits = 1

    def __post_init__(self) -> None:
        symmetry = "sym" if self.symmetric else "asym"
        object.__setattr__(self, "name", f"binary-{self.extent}-{symmetry}")

    @property
    def levels(self) -> np.ndarray:
        return np.array([0, 1], np.float32)

    def size_bytes(self, rows: int, cols: int) -> int:
        return self.code_bytes(rows, cols) + (2 if self.symmetric else 4) * self.scales(rows, cols)

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        half = fields["scale"].float()
        return 2 * half, -half if self.symmetric else fields["centre"].float() - half

    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        values, stakes = self._groups(weight, importance)
        if self.symmetric:
            return self._stored(weight, scale=_mean(values.abs(), stakes))
        centre = _mean(values, stakes)
        for _ in range(_ROUNDS):
            above = values > centre
            low = _mean(values, stakes * ~above)
            high = _mean(values, stakes * above).where(above.any(-1, keepdim=True), low)
            low = low.where((~above).any(-1, keepdim=True), high)
            centre = (low + high) / 2
        return self._stored(weight, scale=(high - low) / 2, centre=centre)


@dataclass(frozen=True)
class TernaryScheme(_FewLevels):
    """-scale, 0 and scale (bf16). Codes take 2 bits each, or 1.6 when `dense` packs five a byte."""

    group: Extent
    dense: bool
    bits = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"ternary{'' if self.dense else '2'}-{self.extent}")

    @property
    def levels(self) -> np.ndarray:
        return np.array([-1, 0, 1], np.float32)

    def code_bytes(self, rows: int, cols: int) -> int:
        return math.ceil(rows * cols / 5) if self.dense else super().code_bytes(rows, cols)

    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        values, stakes = self._groups(weight, importance)
        sizes = values.abs()
        scale = _mean(sizes, stakes)
        for _ in range(_ROUNDS):
            scale = _mean(sizes, stakes * (sizes > scale / 2))
        return self._stored(weight, scale=scale)
