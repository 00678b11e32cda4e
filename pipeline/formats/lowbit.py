"""Binary and ternary weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitkernels.packing import pack_trits, unpack_trits
from pipeline.formats.integer import Extent, GroupedScheme
from pipeline.formats.kernels import by_layer
from pipeline.formats.schemes import Arrays, Encoded, Layout, QParams, Scheme
from pipeline.support.notes import Note, caveat

_ROUNDS = 8  # of Lloyd's algorithm: assign the weights to levels, then refit the levels


def lowbit_warning(schemes: Iterable[Scheme], kl: float) -> list[Note]:
    """A note with the measured loss, if any layer has three levels or fewer."""
    if not (count := sum(s.name.startswith(("binary", "ternary", "TQ")) for s in schemes)):
        return []
    return [
        caveat(
            f"{count} layers are binary or ternary, and the measured KL is {kl:.3g}. Rounding "
            "alone ruins a model that was not trained for these: train it under the plan with "
            "quantize.train_tokens or pipeline.distil."
        )
    ]


class _FewLevels(GroupedScheme):
    def _groups(self, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
        """Values and their importances, both [rows, groups, span], or [1, 1, all] for a tensor."""
        layers, importance = by_layer(
            weight, weight.new_ones(1) if importance is None else importance
        )
        importance = importance[:, None].expand_as(layers)
        span = weight.numel() if self.shares_range else self.span(weight.shape[1])
        rows = 1 if self.shares_range else len(weight)
        return weight.reshape(rows, -1, span), importance.reshape(rows, -1, span)

    def _stored(self, weight: Tensor, **qparams: Tensor) -> QParams:
        return {k: v[..., 0].expand(len(weight), -1).bfloat16().clone() for k, v in qparams.items()}


def _mean(values: Tensor, importance: Tensor) -> Tensor:
    total = importance.sum(-1, keepdim=True).clamp(min=1e-30)
    return (values * importance).sum(-1, keepdim=True) / total


@dataclass(frozen=True)
class BinaryScheme(_FewLevels):
    """Two levels, ±scale. If asymmetric, a bf16 `centre` is added to both."""

    group: Extent
    symmetric: bool = True
    bits = 1
    levels = np.array([0, 1], np.float32)

    def __post_init__(self) -> None:
        symmetry = "sym" if self.symmetric else "asym"
        object.__setattr__(self, "name", f"binary-{self.extent}-{symmetry}")

    def layout(self, rows: int, cols: int) -> Layout:
        layout = super().layout(rows, cols)
        return layout if self.symmetric else layout | {"centre": layout["scale"]}

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        half = qparams["scale"].float()
        return 2 * half, -half if self.symmetric else qparams["centre"].float() - half

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        values, importance = self._groups(weight, importance)
        if self.symmetric:
            return self._stored(weight, scale=_mean(values.abs(), importance))
        centre = _mean(values, importance)
        for _ in range(_ROUNDS):
            above = values > centre
            low = _mean(values, importance * ~above)
            high = _mean(values, importance * above).where(above.any(-1, keepdim=True), low)
            low = low.where((~above).any(-1, keepdim=True), high)
            centre = (low + high) / 2
        return self._stored(weight, scale=(high - low) / 2, centre=centre)


@dataclass(frozen=True)
class TernaryScheme(_FewLevels):
    """-scale, 0 and scale (bf16). Codes take 2 bits each, or 1.6 when `dense` packs five a byte."""

    group: Extent
    dense: bool
    bits = 2
    levels = np.array([-1, 0, 1], np.float32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"ternary{'' if self.dense else '2'}-{self.extent}")

    def layout(self, rows: int, cols: int) -> Layout:
        layout = super().layout(rows, cols)
        if self.dense:
            layout["codes"] = (torch.uint8, (1, math.ceil(rows * cols / 5)))
        return layout

    def pack_codes(self, codes: Tensor) -> Tensor:
        if not self.dense:
            return super().pack_codes(codes)
        return pack_trits(pad(codes.reshape(1, -1), (0, -codes.numel() % 5)), 5, 1)

    def layer_arrays(self, encoded: Encoded, layers: int) -> Arrays:
        return (self.arrays_by_layer if self.dense else super().layer_arrays)(encoded, layers)

    def unpack_codes(self, packed: Tensor, rows: int, cols: int) -> Tensor:
        if not self.dense:
            return super().unpack_codes(packed, rows, cols)
        trits = unpack_trits(packed.numpy(), 5, 1)[0, : rows * cols]
        return torch.from_numpy(trits).view(rows, cols)

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        values, importance = self._groups(weight, importance)
        sizes = values.abs()
        scale = _mean(sizes, importance)
        for _ in range(_ROUNDS):
            scale = _mean(sizes, importance * (sizes > scale / 2))
        return self._stored(weight, scale=scale)
