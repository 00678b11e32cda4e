"""Quantized activations, simulated as compressed-tensors runs them."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

FP8_MAX = 448.0

InputType = Literal["int8", "fp8"]


def to_fp8(values: Tensor) -> Tensor:
    """E4M3, saturating: torch's own cast turns what is too large into NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


@dataclass(frozen=True)
class InputFormat:
    dtype: InputType
    static: bool  # one calibrated scale for the layer; otherwise each token finds its own

    @property
    def name(self) -> str:
        return f"{self.dtype}-{'static' if self.static else 'dynamic'}"


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds an input, with a straight-through gradient. It can be a forward pre-hook."""

    format: InputFormat
    scale: float | None = None  # if static; a value that bf16 holds
    peak_code: float = 127.5  # what a dynamic int8 scale maps the largest magnitude to

    def apply(self, x: Tensor, axes: int = 1) -> Tensor:
        """A dynamic scale covers the last `axes`: 1 for a token, 3 for an image."""
        values, fp8 = x.detach().float(), self.format.dtype == "fp8"
        scale: Tensor | float | None = self.scale
        if scale is None:
            peak = values.abs().amax(tuple(range(-axes, 0)), keepdim=True)
            scale = peak.clamp(min=1e-30) / (FP8_MAX if fp8 else self.peak_code)
        codes = to_fp8(values / scale).float() if fp8 else (values / scale).round().clamp(-128, 127)
        rounded = (codes * scale).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def __call__(self, module: torch.nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.apply(args[0], 3 if hasattr(module, "kernel_size") else 1), *args[1:]
