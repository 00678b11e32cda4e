"""Integer grids of 2 to 16 bits with bf16 scales, sized as compressed-tensors stores them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bitkernels.rounding import POSITIVE, ZERO_POINT, search_ranges
from pipeline.formats.schemes import Fields, GridScheme, bracket, full_range

SMALLEST_SCALE = 1e-30  # readers divide by the scale, so a group of zeros cannot have 0

Extent = int | Literal["channel", "tensor"]


class GroupedScheme(GridScheme):
    """A scale for each group of a row, each row or the whole tensor.

    A tensor's one scale is repeated for each row in memory, so that fields have the usual shape.
    A scheme that stores more than its bf16 `scale` overrides `size_bytes` and `grid`.
    """

    group: Extent

    @property
    def extent(self) -> str:
        return f"g{self.group}" if isinstance(self.group, int) else self.group

    @property
    def shares_range(self) -> bool:
        return self.group == "tensor"

    def span(self, cols: int) -> int:
        return self.group if isinstance(self.group, int) else cols

    def fits(self, cols: int) -> bool:
        return cols % self.span(cols) == 0

    def size_bytes(self, rows: int, cols: int) -> int:
        return self.code_bytes(rows, cols) + 2 * self.scales(rows, cols)

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = fields["scale"].float()
        return scale, torch.zeros_like(scale)

    def scales(self, rows: int, cols: int) -> int:
        """How many are stored."""
        return 1 if self.shares_range else rows * cols // self.span(cols)

    def code_bytes(self, rows: int, cols: int) -> int:
        """Codes fill int32 words along a row."""
        return rows * 4 * math.ceil(cols * self.bits / 32)


@dataclass(frozen=True)
class IntScheme(GroupedScheme):
    """Fields: `scale` (bf16) and, if asymmetric, `zero` (the code that decodes to 0)."""

    bits: int
    group: Extent
    symmetric: bool

    def __post_init__(self) -> None:
        symmetry = "sym" if self.symmetric else "asym"
        object.__setattr__(self, "name", f"int{self.bits}-{self.extent}-{symmetry}")

    @property
    def levels(self) -> np.ndarray:
        levels = np.arange(2**self.bits, dtype=np.float32)
        return levels - 2 ** (self.bits - 1) if self.symmetric else levels

    def size_bytes(self, rows: int, cols: int) -> int:
        codes = self.code_bytes(rows, cols)
        if self.group == "tensor":
            return codes + 2 + (not self.symmetric) * math.ceil(self.bits / 8)
        # Zero points fill words down a column.
        zeros = 0 if self.symmetric else 4 * math.ceil(rows * self.bits / 32)
        return codes + (2 * rows + zeros) * (cols // self.span(cols))

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = fields["scale"].float()
        return scale, torch.zeros_like(scale) if self.symmetric else -scale * fields["zero"]

    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        if self.group == "tensor":
            return self._fit_tensor(weight, importance)
        width = self.span(weight.shape[1])
        if importance is None:
            return self._storable(*full_range(weight, width, self.levels))[1]
        mode = POSITIVE if self.symmetric else ZERO_POINT
        found = search_ranges(weight.numpy(), importance.numpy(), width, self.levels, mode)
        return self.best_of(weight, importance, self._storable(*map(torch.from_numpy, found)))

    def _fit_tensor(self, weight: Tensor, importance: Tensor | None) -> Fields:
        scale, offset = full_range(weight.view(1, -1), weight.numel(), self.levels)
        scale, offset = scale.repeat(len(weight), 1), offset.repeat(len(weight), 1)
        candidates = [self._storable(scale * 0.9**k, offset * 0.9**k)[1] for k in range(24)]
        if importance is None:
            return candidates[0]
        return candidates[int(self.errors(weight, importance, candidates).sum((1, 2)).argmin())]

    def _storable(self, scale: Tensor, offset: Tensor) -> list[Fields]:
        """The two stored grids around a real one: the smaller scale, then the larger."""
        scale = scale.clamp(min=SMALLEST_SCALE)
        zero = (-offset / scale).round().clamp(0, 2**self.bits - 1).to(self.code_type)
        shared = {} if self.symmetric else {"zero": zero}
        return [{"scale": stored, **shared} for stored in bracket(scale, torch.bfloat16)]
