"""FP8 E4M3 weights with bf16 scales."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from pipeline.formats.inputs import FP8_MAX, InputType
from pipeline.formats.integer import SMALLEST_SCALE, Extent, GroupedScheme
from pipeline.formats.schemes import Arrays, Encoded, Layout, QParams, bracket

_ZERO_CODE = 126  # codes count the 253 finite values in rising order


def code_values(codes: Tensor) -> Tensor:
    """Codes as real float8_e4m3fn, whose top bit is the sign and the rest the magnitude's rank."""
    signed = codes.short() - _ZERO_CODE
    return (signed.abs() + 128 * (signed < 0)).to(torch.uint8).view(torch.float8_e4m3fn)


def value_codes(values: Tensor) -> Tensor:
    bits = values.view(torch.uint8).short()
    magnitude = (bits & 127).clamp(max=_ZERO_CODE)
    return (_ZERO_CODE + magnitude * (1 - 2 * (bits >> 7))).to(torch.uint8)


@dataclass(frozen=True)
class Fp8Scheme(GroupedScheme):
    """Steps grow with the value, so clipping gains nothing."""

    group: Extent
    bits = 8
    input_type = cast(InputType, "fp8")
    levels = code_values(torch.arange(2 * _ZERO_CODE + 1)).float().numpy()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"fp8-{self.extent}")

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        peak = weight.view(len(weight), -1, self.span(weight.shape[1])).abs().amax(-1)
        scale = (self._shared(peak) / FP8_MAX).clamp(min=SMALLEST_SCALE)
        return {"scale": bracket(scale, torch.bfloat16)[1]}

    def _shared(self, peak: Tensor) -> Tensor:
        """For each group, the largest peak among the rows that share its scale."""
        return peak.max().expand_as(peak) if self.shares_range else peak


@dataclass(frozen=True)
class Fp8BlockScheme(Fp8Scheme):
    """One scale for 128 rows by 128 columns. In memory it is repeated for each row."""

    group: int = 128
    input_type = "fp8-g128"

    @property
    def extent(self) -> str:
        return "block"

    @property
    def shares_range(self) -> bool:
        return True

    def layout(self, rows: int, cols: int) -> Layout:
        blocks = (math.ceil(rows / self.group), cols // self.group)
        return super().layout(rows, cols) | {"scale": (torch.bfloat16, blocks)}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        scale = encoded.qparams["scale"][:: self.group]
        return {"codes": self.pack_codes(encoded.codes), "scale": scale}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        codes = self.unpack_codes(arrays["codes"], rows, cols)
        return Encoded(self, codes, {"scale": self.by_row(arrays["scale"], rows)})

    def by_row(self, by_block: Tensor, rows: int) -> Tensor:
        return by_block.repeat_interleave(self.group, 0)[:rows]

    def _shared(self, peak: Tensor) -> Tensor:
        return self.by_row(
            torch.stack([rows.amax(0) for rows in peak.split(self.group)]), len(peak)
        )


FP8_BLOCK = Fp8BlockScheme()
