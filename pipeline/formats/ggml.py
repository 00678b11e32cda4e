"""ggml's block formats as Schemes: how their scales are chosen and decoded."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkernels.rounding import NEGATIVE_OFFSET, OFFSET, POSITIVE, SIGNED, search_ranges
from pipeline.formats.schemes import Fields, GridScheme, bracket, full_range, least_error

SUPER_BLOCK = 256
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockScheme(GridScheme):
    """Blocks of one group. Fields, fp16 [rows, blocks]: scale `d`, and offset `m` if any."""

    name: str
    bits: int
    block_bytes: int
    has_offset: bool = False
    group: int = 32

    @property
    def block(self) -> int:
        return self.group

    @property
    def levels(self) -> np.ndarray:
        if self.name.startswith("IQ4"):
            return np.array(_IQ4_LEVELS, np.float32)
        if self.name.startswith("TQ"):
            return np.array([-1, 0, 1], np.float32)
        levels = np.arange(2**self.bits, dtype=np.float32)
        return levels if self.has_offset else levels - 2 ** (self.bits - 1)

    def span(self, cols: int) -> int:
        return self.block

    def fits(self, cols: int) -> bool:
        return cols % self.block == 0

    def size_bytes(self, rows: int, cols: int) -> int:
        return rows * cols // self.block * self.block_bytes

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = fields["d"].float()
        return scale, fields["m"].float() if self.has_offset else torch.zeros_like(scale)

    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        scale, offset = self._ranges(weight, importance, OFFSET)
        shared = {"m": offset.clamp(-65504, 65504).half()} if self.has_offset else {}
        candidates = [{"d": stored, **shared} for stored in bracket(scale, torch.float16)]
        return candidates[1] if importance is None else self.best_of(weight, importance, candidates)

    def _ranges(
        self, weight: Tensor, importance: Tensor | None, offset_mode: int
    ) -> tuple[Tensor, Tensor]:
        """Each group's real scale and offset, before they are rounded for storage."""
        if importance is None:
            return full_range(weight, self.group, self.levels)
        mode, group = offset_mode if self.has_offset else SIGNED, self.group
        mode = POSITIVE if len(self.levels) == 3 else mode  # a mirrored grid is the same grid
        scale, offset = search_ranges(weight.numpy(), importance.numpy(), group, self.levels, mode)
        return torch.from_numpy(scale), torch.from_numpy(offset)


@dataclass(frozen=True)
class SuperBlockScheme(BlockScheme):
    """Blocks of 256 whose groups have small integer scales.

    A group's scale is `d * scales` and its offset `-dmin * mins`. `d` and `dmin` are fp16
    [rows, blocks]; `scales` and `mins` are int8 [rows, groups] of `scale_bits` bits, unsigned in
    the formats with an offset and signed in the others.
    """

    scale_bits: int = 6

    @property
    def block(self) -> int:
        return SUPER_BLOCK

    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        scale = self._spread(fields["d"]) * fields["scales"]
        if not self.has_offset:
            return scale, torch.zeros_like(scale)
        return scale, -self._spread(fields["dmin"]) * fields["mins"]

    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        scale, offset = self._ranges(weight, importance, NEGATIVE_OFFSET)
        units = {"d": self._unit(scale)}
        if self.has_offset:
            units["dmin"] = self._unit(-offset)

        def stored(scale_step: float, offset_step: float) -> Fields:
            fields = {"scales": self._multiples(scale, units["d"], scale_step)}
            if self.has_offset:
                fields["mins"] = self._multiples(-offset, units["dmin"], offset_step)
            return fields

        if importance is None:
            return units | stored(0.5, 0.5)
        # Rounding a scale undoes the search's fit, so search again among its stored neighbours.
        offset_steps = (0, -1, 1) if self.has_offset else (0,)
        near = [stored(s, o) for s in (0, -1, 1, -2, 2) for o in offset_steps]
        errors = self.errors(weight, importance, [units | fields for fields in near])
        return units | least_error(near, errors)

    def _spread(self, unit: Tensor) -> Tensor:
        return unit.float().repeat_interleave(SUPER_BLOCK // self.group, dim=1)

    def _bounds(self) -> tuple[int, int]:
        half = 2 ** (self.scale_bits - 1)
        return (0, 2 * half - 1) if self.has_offset else (-half, half - 1)

    def _unit(self, values: Tensor) -> Tensor:
        """The fp16 unit that maps each block's largest value to the far end of the integers."""
        blocks = values.view(len(values), -1, SUPER_BLOCK // self.group)
        peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]
        return bracket(peak / max(self._bounds(), key=abs), torch.float16)[1]

    def _multiples(self, values: Tensor, unit: Tensor, step: float) -> Tensor:
        """The nearest multiples of the unit, moved `step` away from zero."""
        exact = (values / self._spread(unit)).nan_to_num(0, 0, 0)
        return (exact + step * exact.sign()).round().clamp(*self._bounds()).to(torch.int8)


GGML_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        BlockScheme("Q4_0", 4, 18),
        BlockScheme("Q4_1", 4, 20, has_offset=True),
        BlockScheme("Q5_0", 5, 22),
        BlockScheme("Q5_1", 5, 24, has_offset=True),
        BlockScheme("Q8_0", 8, 34),
        BlockScheme("IQ4_NL", 4, 18),
        BlockScheme("TQ1_0", 2, 54, group=256),
        BlockScheme("TQ2_0", 2, 66, group=256),
        SuperBlockScheme("Q2_K", 2, 84, has_offset=True, group=16, scale_bits=4),
        SuperBlockScheme("Q3_K", 3, 110, group=16),
        SuperBlockScheme("Q4_K", 4, 144, has_offset=True),
        SuperBlockScheme("Q5_K", 5, 176, has_offset=True),
        SuperBlockScheme("Q6_K", 6, 210, group=16, scale_bits=8),
        SuperBlockScheme("IQ4_XS", 4, 136),
    )
}
