"""FP8 E4M3 weights with bf16 scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.formats.inputs import FP8_MAX
from pipeline.formats.integer import SMALLEST_SCALE, Extent, GroupedScheme
from pipeline.formats.schemes import QParams, bracket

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
    input_type = "fp8"
    levels = code_values(torch.arange(2 * _ZERO_CODE + 1)).float().numpy()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", f"fp8-{self.extent}")

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        peak = weight.view(len(weight), -1, self.span(weight.shape[1])).abs().amax(-1)
        peak = peak.max().expand_as(peak) if self.shares_range else peak
        return {"scale": bracket((peak / FP8_MAX).clamp(min=SMALLEST_SCALE), torch.bfloat16)[1]}
