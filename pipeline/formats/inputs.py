"""Quantized activations, simulated as the runtimes compute them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

FP8_MAX, FP4_MAX = 448.0, 6.0

InputType = Literal["int8", "uint8", "fp8", "fp8-g128", "mxfp4", "nvfp4"]
# In these types each group of a token's values finds its own scale.
INPUT_GROUPS = {"fp8-g128": 128, "mxfp4": 32, "nvfp4": 16}

Rounding = Callable[[Tensor], Tensor]  # from inputs [..., cols], the values that a runtime uses


def to_fp8(values: Tensor) -> Tensor:
    """E4M3, saturating: torch's own cast turns what is too large into NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def to_fp4(values: Tensor) -> Tensor:
    """The nearest E2M1 values, in the same type. Ties go to an even mantissa."""
    size = values.abs()
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return ((values / step).round() * step).clamp(-FP4_MAX, FP4_MAX)


def to_uint8_levels(values: Tensor) -> Tensor:
    """As ONNX's DynamicQuantizeLinear: one range, which holds zero, for the whole batch."""
    low, high = values.min().clamp(max=0), values.max().clamp(min=0)
    scale = (high - low).clamp(min=1e-30) / 255
    zero = (-low / scale).round()
    return (((values / scale).round() + zero).clamp(0, 255) - zero) * scale


def to_int8_levels(values: Tensor, span: int, scale_type: torch.dtype = torch.float32) -> Tensor:
    """Each run of `span` values has a scale that maps its peak to 127.

    The codes are found with the exact scale, which is then stored in `scale_type`.
    """
    cols = values.shape[-1]
    padded = torch.nn.functional.pad(values, (0, -cols % span)) if cols % span else values
    groups = padded.unflatten(-1, (-1, span))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (groups / scale).round_().mul_(scale.to(scale_type)).flatten(-2)[..., :cols]


@dataclass(frozen=True)
class InputFormat:
    dtype: InputType
    static: bool  # one calibrated scale for the layer; otherwise the input finds its own

    @classmethod
    def of(cls, dtype: InputType, static: bool = False) -> "InputFormat":
        """A type with groups has one form. NVFP4's scales are multiples of a calibrated one."""
        return cls(dtype, dtype == "nvfp4" if dtype in INPUT_GROUPS else static)

    @property
    def group(self) -> int | None:
        return INPUT_GROUPS.get(self.dtype)

    @property
    def name(self) -> str:
        if self.group:
            return self.dtype
        return f"{self.dtype}-{'static' if self.static else 'dynamic'}"


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds an input, with a straight-through gradient. It can be a forward pre-hook."""

    format: InputFormat
    scale: float | None = None  # if static; a value that bf16 holds
    peak_code: float = 127.5  # what a dynamic int8 scale maps the largest magnitude to

    def apply(self, x: Tensor, axes: int = 1) -> Tensor:
        """A dynamic scale covers the last `axes`: 1 for a token, 3 for an image."""
        values = x.detach().float()
        if group := self.format.group:
            groups = torch.nn.functional.pad(values, (0, -x.shape[-1] % group))
            values = self._round_groups(groups.unflatten(-1, (-1, group))).flatten(-2)
            rounded = values[..., : x.shape[-1]].to(x.dtype)
        elif self.format.dtype == "uint8":
            rounded = to_uint8_levels(values).to(x.dtype)
        else:
            rounded = self._round(values, axes).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def _round(self, values: Tensor, axes: int) -> Tensor:
        fp8 = self.format.dtype == "fp8"
        scale: Tensor | float | None = self.scale
        if scale is None:
            peak = values.abs().amax(tuple(range(-axes, 0)), keepdim=True)
            scale = peak.clamp(min=1e-30) / (FP8_MAX if fp8 else self.peak_code)
        codes = to_fp8(values / scale).float() if fp8 else (values / scale).round().clamp(-128, 127)
        return codes * scale

    def _round_groups(self, groups: Tensor) -> Tensor:
        peak = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
        if self.format.dtype == "fp8-g128":
            scale = peak / FP8_MAX
            return to_fp8(groups / scale).float() * scale
        if self.format.dtype == "mxfp4":  # a power of two that brings the peak from 3.5 up to 7
            mantissa, exponent = peak.frexp()
            scale = (exponent - 3 + (mantissa >= 7 / 8)).float().exp2()
        else:
            assert self.scale, "NVFP4 inputs need a calibrated scale"
            scale = (to_fp8(peak / FP4_MAX / self.scale).float() * self.scale).clamp(min=1e-30)
        return to_fp4(groups / scale) * scale

    def __call__(self, module: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.apply(args[0], 3 if hasattr(module, "kernel_size") else 1), *args[1:]
