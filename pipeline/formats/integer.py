"""Integer grids of 2 to 16 bits with bf16 scales, sized as compressed-tensors stores them."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bitkernels.packing import unpack_words
from bitkernels.rounding import POSITIVE, ZERO_POINT
from pipeline.formats.kernels import kernels_for, search_ranges
from pipeline.formats.schemes import (
    Arrays,
    Encoded,
    GridScheme,
    Layout,
    QParams,
    bracket,
    full_range,
)

SMALLEST_SCALE = 1e-30  # readers divide by the scale, so a group of zeros cannot have 0

Extent = int | Literal["channel", "tensor"]


def to_words(codes: Tensor, bits: int) -> Tensor:
    """Codes fill int32 words along a row."""
    return kernels_for(codes).pack_words(codes, bits)


def from_words(words: Tensor, bits: int, cols: int) -> Tensor:
    return torch.from_numpy(unpack_words(words.numpy(), bits, cols))


class GroupedScheme(GridScheme):
    """A bf16 `scale` for each group of a row, each row or the whole tensor.

    A tensor's one scale is repeated for each row in memory, so that qparams have the usual shape.
    """

    group: Extent
    symmetric = True

    @property
    def extent(self) -> str:
        return f"g{self.group}" if isinstance(self.group, int) else self.group

    @property
    def shares_range(self) -> bool:
        return self.group == "tensor"

    def span(self, cols: int) -> int:
        return self.group if isinstance(self.group, int) else cols

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        scale = qparams["scale"].float()
        return scale, torch.zeros_like(scale)

    def layout(self, rows: int, cols: int) -> Layout:
        scales = (1,) if self.shares_range else (rows, cols // self.span(cols))
        words = (rows, math.ceil(cols * self.bits / 32))
        return {"codes": (torch.int32, words), "scale": (torch.bfloat16, scales)}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        stored = {k: v[0] if self.shares_range else v for k, v in encoded.qparams.items()}
        return {"codes": self.pack_codes(encoded.codes), **stored}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        names = self.layout(rows, cols).keys() - {"codes"}
        qparams = {name: arrays[name].expand(rows, -1).contiguous() for name in sorted(names)}
        return Encoded(self, self.unpack_codes(arrays["codes"], rows, cols), qparams)

    def pack_codes(self, codes: Tensor) -> Tensor:
        return to_words(codes, self.bits)

    def unpack_codes(self, packed: Tensor, rows: int, cols: int) -> Tensor:
        return from_words(packed, self.bits, cols).clamp_(max=len(self.levels) - 1)


@dataclass(frozen=True)
class IntScheme(GroupedScheme):
    """It stores `scale` (bf16) and, if asymmetric, `zero` (the code that decodes to 0)."""

    bits: int
    group: Extent
    symmetric: bool = True

    def __post_init__(self) -> None:
        symmetry = "sym" if self.symmetric else "asym"
        object.__setattr__(self, "name", f"int{self.bits}-{self.extent}-{symmetry}")

    @property
    def levels(self) -> np.ndarray:
        levels = np.arange(2**self.bits, dtype=np.float32)
        return levels - 2 ** (self.bits - 1) if self.symmetric else levels

    def layout(self, rows: int, cols: int) -> Layout:
        layout = super().layout(rows, cols)
        if self.symmetric:
            return layout
        if self.shares_range:
            return layout | {"zero": (torch.uint8 if self.bits <= 8 else torch.uint16, (1,))}
        words = math.ceil(rows * self.bits / 32)  # zero points fill them down a column
        return layout | {"zero": (torch.int32, (cols // self.span(cols), words))}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        arrays = super().to_arrays(encoded)
        if (zero := arrays.get("zero")) is not None:
            dtype = self.layout(*encoded.shape)["zero"][0]
            arrays["zero"] = zero.to(dtype) if self.shares_range else to_words(zero.T, self.bits)
        return arrays

    def layer_arrays(self, encoded: Encoded, layers: int) -> Arrays:
        arrays = super().layer_arrays(encoded, layers)
        if not (self.symmetric or self.shares_range):
            columns = encoded.qparams["zero"].unflatten(0, (layers, -1)).mT.flatten(0, 1)
            arrays["zero"] = to_words(columns, self.bits)
        return arrays

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        if (zero := arrays.get("zero")) is not None:
            zero = zero if self.shares_range else from_words(zero, self.bits, rows).T
            arrays = arrays | {"zero": zero.to(self.code_type)}
        return super().from_arrays(arrays, rows, cols)

    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        scale = qparams["scale"].float()
        return scale, torch.zeros_like(scale) if self.symmetric else -scale * qparams["zero"]

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        if self.group == "tensor":
            return self._fit_tensor(weight, importance)
        width = self.span(weight.shape[1])
        if importance is None:
            return self._storable(*full_range(weight, width, self.levels))[1]
        mode = POSITIVE if self.symmetric else ZERO_POINT
        ranges = search_ranges(weight, importance, width, self.levels, mode)
        return self.best_of(weight, importance, self._storable(*ranges))

    def _fit_tensor(self, weight: Tensor, importance: Tensor | None) -> QParams:
        scale, offset = full_range(weight.view(1, -1), weight.numel(), self.levels)
        scale, offset = scale.repeat(len(weight), 1), offset.repeat(len(weight), 1)
        candidates = [self._storable(scale * 0.9**k, offset * 0.9**k)[1] for k in range(24)]
        if importance is None:
            return candidates[0]
        best = self.errors(weight, importance, candidates).sum((1, 2)).argmin()[None]
        return {k: torch.stack([own[k] for own in candidates])[best][0] for k in candidates[0]}

    def _storable(self, scale: Tensor, offset: Tensor) -> list[QParams]:
        """The two stored grids around a real one: the smaller scale, then the larger."""
        scale = scale.clamp(min=SMALLEST_SCALE)
        zero = (-offset / scale).round().clamp(0, 2**self.bits - 1).to(self.code_type)
        shared = {} if self.symmetric else {"zero": zero}
        return [{"scale": stored, **shared} for stored in bracket(scale, torch.bfloat16)]
