"""MLX's affine format: integer codes, with a scale and an offset in 16 bits for each group."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkernels.rounding import OFFSET
from pipeline.formats.integer import GroupedScheme
from pipeline.formats.kernels import search_ranges
from pipeline.formats.schemes import Layout, QParams, bracket, full_range

BITS, GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)


@dataclass(frozen=True)
class AffineScheme(GroupedScheme):
    """A weight is `scale * code + offset`. MLX computes in the type of these two."""

    bits: int
    group: int
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        kind = "-f16" if self.dtype == torch.float16 else ""
        object.__setattr__(self, "name", f"affine{self.bits}-{self.extent}{kind}")

    @property
    def levels(self) -> np.ndarray:
        return np.arange(2**self.bits, dtype=np.float32)

    def layout(self, rows: int, cols: int) -> Layout:
        by_group = (self.dtype, (rows, cols // self.group))
        return super().layout(rows, cols) | {"scale": by_group, "offset": by_group}

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        return qparams["scale"].float(), qparams["offset"].float()

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        if importance is None:
            scale, offset = full_range(weight, self.group, self.levels)
            offset = bracket(offset, self.dtype)[1]
            highest = weight.view(*scale.shape, -1).amax(-1)
            scale = (highest - offset.float()) / self.levels[-1]
            return {"scale": bracket(scale, self.dtype)[1], "offset": offset}
        ranges = search_ranges(weight, importance, self.group, self.levels, OFFSET)
        scales, offsets = (bracket(side, self.dtype) for side in ranges)
        candidates = [{"scale": scale, "offset": offset} for scale in scales for offset in offsets]
        return self.best_of(weight, importance, candidates)


AFFINE_SCHEMES = {
    scheme.name: scheme
    for dtype in (torch.bfloat16, torch.float16)
    for scheme in (AffineScheme(bits, group, dtype) for bits in BITS for group in GROUPS)
}
