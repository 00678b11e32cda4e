"""ggml's block formats as Schemes: how their scales are chosen and decoded."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkernels.rounding import NEGATIVE_OFFSET, OFFSET, POSITIVE, SIGNED
from pipeline.formats.codebooks import CODEBOOK_SCHEMES
from pipeline.formats.fp4 import GGML_NVFP4, MXFP4
from pipeline.formats.ggml_blocks import SUPER_BLOCK, block_bytes, pack_blocks, unpack_blocks
from pipeline.formats.kernels import search_ranges
from pipeline.formats.schemes import (
    Arrays,
    Encoded,
    GridScheme,
    Layout,
    QParams,
    Scheme,
    bracket,
    full_range,
)

_PART_TYPES = {"codes": torch.uint8, "scales": torch.int8, "mins": torch.int8}  # others are fp16
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockScheme(GridScheme):
    """Blocks of one group. It stores, as fp16 [rows, blocks]: scale `d`, and offset `m` if any."""

    name: str
    bits: int
    has_offset: bool = False
    group: int = 32

    @property
    def levels(self) -> np.ndarray:
        if self.name.startswith("IQ4"):
            return np.array(_IQ4_LEVELS, np.float32)
        if self.name.startswith("TQ"):
            return np.array([-1, 0, 1], np.float32)
        levels = np.arange(2**self.bits, dtype=np.float32)
        return levels if self.has_offset else levels - 2 ** (self.bits - 1)

    def span(self, cols: int) -> int:
        return self.group

    def layout(self, rows: int, cols: int) -> Layout:
        return {"blocks": (torch.uint8, (rows * cols // self.span(cols), block_bytes(self.name)))}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        blocks = encoded.codes.numel() // self.span(encoded.codes.shape[1])
        parts = {
            name: tensor.contiguous().view(torch.uint8).view(blocks, -1)
            for name, tensor in {"codes": encoded.codes, **encoded.qparams}.items()
        }
        return {"blocks": pack_blocks(self.name, parts)}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        parts = unpack_blocks(self.name, arrays["blocks"].numpy())
        qparams = {
            name: torch.from_numpy(part)
            .reshape(rows, -1)
            .view(_PART_TYPES.get(name, torch.float16))
            for name, part in parts.items()
        }
        return Encoded(self, qparams.pop("codes"), qparams)

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        scale = qparams["d"].float()
        return scale, qparams["m"].float() if self.has_offset else torch.zeros_like(scale)

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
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
        return search_ranges(weight, importance, group, self.levels, mode)


@dataclass(frozen=True)
class SuperBlockScheme(BlockScheme):
    """Blocks of 256 whose groups have small integer scales.

    A group's scale is `d * scales` and its offset `-dmin * mins`. `d` and `dmin` are fp16
    [rows, blocks]; `scales` and `mins` are int8 [rows, groups] of `scale_bits` bits, unsigned in
    the formats with an offset and signed in the others.
    """

    scale_bits: int = 6

    def span(self, cols: int) -> int:
        return SUPER_BLOCK

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        scale = self._spread(qparams["d"]) * qparams["scales"]
        if not self.has_offset:
            return scale, torch.zeros_like(scale)
        return scale, -self._spread(qparams["dmin"]) * qparams["mins"]

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        scale, offset = self._ranges(weight, importance, NEGATIVE_OFFSET)
        units = {"d": self._unit(scale)}
        if self.has_offset:
            units["dmin"] = self._unit(-offset)

        def stored(scale_step: float, offset_step: float) -> QParams:
            qparams = {"scales": self._multiples(scale, units["d"], scale_step)}
            if self.has_offset:
                qparams["mins"] = self._multiples(-offset, units["dmin"], offset_step)
            return qparams

        if importance is None:
            return units | stored(0.5, 0.5)
        # Rounding a scale undoes the search's fit, so search again among its stored neighbours.
        offset_steps = (0, -1, 1) if self.has_offset else (0,)
        near = [stored(s, o) for s in (0, -1, 1, -2, 2) for o in offset_steps]
        return self.best_of(weight, importance, near, **units)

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


GGML_SCHEMES: dict[str, Scheme] = {
    scheme.name: scheme
    for scheme in (
        BlockScheme("Q4_0", 4),
        BlockScheme("Q4_1", 4, has_offset=True),
        BlockScheme("Q5_0", 5),
        BlockScheme("Q5_1", 5, has_offset=True),
        BlockScheme("Q8_0", 8),
        BlockScheme("IQ4_NL", 4),
        BlockScheme("TQ1_0", 2, group=256),
        BlockScheme("TQ2_0", 2, group=256),
        SuperBlockScheme("Q2_K", 2, has_offset=True, group=16, scale_bits=4),
        SuperBlockScheme("Q3_K", 3, group=16),
        SuperBlockScheme("Q4_K", 4, has_offset=True),
        SuperBlockScheme("Q5_K", 5, has_offset=True),
        SuperBlockScheme("Q6_K", 6, group=16, scale_bits=8),
        SuperBlockScheme("IQ4_XS", 4),
        *CODEBOOK_SCHEMES,
        MXFP4,
        GGML_NVFP4,
    )
}
