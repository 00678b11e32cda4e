"""Four-bit floats (E2M1) in small groups: MXFP4 and NVFP4.

They differ in their scales. MXFP4 has a power of two for 32 weights. NVFP4 has an FP8 (E4M3) scale
for 16, and in NVIDIA's form a float32 divisor for the tensor, which ggml's blocks lack.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipeline.formats.ggml_blocks import block_bytes, pack_blocks, unpack_blocks
from pipeline.formats.inputs import FP4_MAX, FP8_MAX, InputType, to_fp8
from pipeline.formats.integer import SMALLEST_SCALE
from pipeline.formats.kernels import beside
from pipeline.formats.schemes import Arrays, Encoded, GridScheme, Layout, QParams

_E4M3_LEAST = 2.0**-9
_EXPONENT = 0x7F800000  # the bits of a float32 that hold it


def nibbles(codes: Tensor) -> Tensor:
    """Codes count the values in rising order. Stored, bit 3 is the sign and the rest the size."""
    return (codes - 8).where(codes >= 8, 15 - codes)


def nibble_codes(stored: Tensor) -> Tensor:
    return (15 - stored).where(stored >= 8, stored + 8)


def to_pairs(codes: Tensor) -> Tensor:
    """Two neighbours a byte, the first in the low bits."""
    stored = nibbles(codes)
    return stored[:, ::2] | stored[:, 1::2] << 4


def from_pairs(pairs: Tensor) -> Tensor:
    return nibble_codes(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1))


@dataclass(frozen=True)
class Fp4Scheme(GridScheme):
    """Its one qparam is `scale`: float32 [rows, groups], each of them one of `scales`."""

    name: str
    group: int
    input_type: InputType = "int8"
    scales: Tensor = field(kw_only=True, compare=False, repr=False)  # ascending
    # The scales to try, by their distance in `scales` from the least that clips nothing.
    steps: range = field(kw_only=True, compare=False, repr=False)
    bits = 4
    learns_scales = False
    # Doubled, since the kernels take a table of 16 integers. E2M1 has two zeros.
    levels = np.array([-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12], np.float32)

    def span(self, cols: int) -> int:
        return self.group

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        return qparams["scale"] / 2, torch.zeros_like(qparams["scale"])

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        """The levels are sparse at the top, so a scale that leaves 6 unused is often the best."""
        peak = weight.view(len(weight), -1, self.group).abs().amax(-1)
        unclipped = self.scale_codes((peak / FP4_MAX).clamp(min=SMALLEST_SCALE))
        if importance is None:
            return {"scale": self.scale_values(unclipped)}
        steps = sorted(self.steps, key=abs)  # of equal errors, the first wins
        candidates = [{"scale": self.scale_values(unclipped + step)} for step in steps]
        return self.best_of(weight, importance, candidates)

    def scale_codes(self, scale: Tensor) -> Tensor:
        """The place in `scales` of the least that is as large. ggml stores just this, in a byte."""
        return torch.searchsorted(beside(scale, self.scales), scale.contiguous())

    def scale_values(self, codes: Tensor) -> Tensor:
        return beside(codes, self.scales)[codes.long().clamp(0, len(self.scales) - 1)]


@dataclass(frozen=True)
class Fp4BlockScheme(Fp4Scheme):
    """In ggml's blocks, of one or more groups."""

    block: int = 32

    def fits(self, cols: int) -> bool:
        return cols % self.block == 0

    def layout(self, rows: int, cols: int) -> Layout:
        return {"blocks": (torch.uint8, (rows * cols // self.block, block_bytes(self.name)))}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        scales = self.scale_codes(encoded.qparams["scale"]).to(torch.uint8)
        parts = {
            "codes": nibbles(encoded.codes).reshape(-1, self.block),
            "scales": scales.view(-1, self.block // self.group),
        }
        return {"blocks": pack_blocks(self.name, parts)}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        parts = unpack_blocks(self.name, arrays["blocks"].numpy())
        codes, scales = (torch.from_numpy(parts[k]).reshape(rows, -1) for k in ("codes", "scales"))
        return Encoded(self, nibble_codes(codes), {"scale": self.scale_values(scales)})


@dataclass(frozen=True)
class Nvfp4Scheme(Fp4Scheme):
    """Stored, a group's scale is an E4M3 value divided by the tensor's `global_scale`.

    Ours is a power of two, so a scale is any float with three bits of mantissa. Rows and layers can
    then be rounded apart, and the divisor be chosen when they are stored. Only a scale under
    2**-14 of the largest that shares its divisor may lose bits then.
    """

    def layout(self, rows: int, cols: int) -> Layout:
        return {
            "codes": (torch.uint8, (rows, cols // 2)),
            "scale": (torch.float8_e4m3fn, (rows, cols // self.group)),
            "global_scale": (torch.float32, (1,)),
        }

    def to_arrays(self, encoded: Encoded, divisor: float | None = None) -> Arrays:
        """`divisor` may be less than the tensor's own `global_scale`."""
        if divisor is None:
            return self.layer_arrays(encoded, 1)
        return self._stored(encoded, beside(encoded.codes, torch.tensor([divisor])))

    def layer_arrays(self, encoded: Encoded, layers: int) -> Arrays:
        return self._stored(encoded, _global_scales(encoded, layers))

    def _stored(self, encoded: Encoded, divisors: Tensor) -> Arrays:
        """With one divisor for each layer."""
        scale = encoded.qparams["scale"]
        by_row = divisors.repeat_interleave(len(scale) // len(divisors))[:, None]
        stored = to_fp8((scale * by_row).clamp(min=_E4M3_LEAST))
        codes, kept = encoded.codes, stored.float() / by_row
        if not torch.equal(kept, scale):
            moved = (kept != scale).repeat_interleave(self.group, 1)
            codes = self.nearest(encoded.decode(), {"scale": kept}).where(moved, codes)
        return {"codes": to_pairs(codes), "scale": stored, "global_scale": divisors}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        scale = arrays["scale"].float() / arrays["global_scale"].float()
        return Encoded(self, from_pairs(arrays["codes"]), {"scale": scale})


def global_scale(encoded: Encoded) -> float:
    """The largest power of two that keeps all of a tensor's scales within E4M3."""
    return float(_global_scales(encoded, 1))


def _global_scales(encoded: Encoded, layers: int) -> Tensor:
    peaks = encoded.qparams["scale"].reshape(layers, -1).amax(1)
    room = torch.full_like(peaks, FP8_MAX).div_(peaks)
    return (room.view(torch.int32) & _EXPONENT).view(torch.float32)


_POWERS = (2.0 ** torch.arange(-127, 128, dtype=torch.float64)).float()
_E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_THREE_BITS = (torch.arange(8, 255 * 8, dtype=torch.int32) << 20).view(torch.float32)

MXFP4 = Fp4BlockScheme("MXFP4", 32, "mxfp4", scales=_POWERS, steps=range(-2, 2))
GGML_NVFP4 = Fp4BlockScheme("NVFP4", 16, block=64, scales=_E4M3, steps=range(-4, 8))
NVFP4 = Nvfp4Scheme("nvfp4-g16", 16, "nvfp4", scales=_THREE_BITS, steps=range(-4, 8))
