"""Scheme: a storage format. It fits, rounds, decodes and packs a matrix, and knows its bytes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pipeline.formats.inputs import InputFormat, InputQuantizer, InputType
from pipeline.formats.kernels import beside, grid_errors
from pipeline.support import memory
from pipeline.support.errors import UserError
from pipeline.support.placement import IN_MEMORY, Placement

QParams = dict[str, Tensor]  # scales, zero points and the like, each with one row a row
Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # each stored array's type and shape
Arrays = dict[str, Tensor]  # as a Layout describes them


@dataclass(frozen=True)
class Encoded:
    """A matrix in a scheme. `codes` is [rows, cols / vector length]: indices, or floats."""

    scheme: "Scheme"  # of the weights alone
    codes: Tensor
    qparams: QParams
    inputs: InputQuantizer | None = None

    @property
    def whole_scheme(self) -> "Scheme":
        return Activated(self.scheme, self.inputs.format) if self.inputs else self.scheme

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * self.scheme.vector_length

    def decode(self, placement: Placement = IN_MEMORY) -> Tensor:
        return self.scheme.decode(self.codes, self.qparams, placement)

    def take(self, rows: slice) -> "Encoded":
        return Encoded(self.scheme, self.codes[rows], {k: v[rows] for k, v in self.qparams.items()})

    def split(self, layers: int) -> list["Encoded"]:
        """The matrices of several layers that were encoded one under the other."""
        rows = len(self.codes) // layers
        return [self.take(slice(n * rows, (n + 1) * rows)) for n in range(layers)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Encoded":
        """With each tensor changed, as by a move to another device."""
        qparams = {name: change(values) for name, values in self.qparams.items()}
        return replace(self, codes=change(self.codes), qparams=qparams)


class Scheme(ABC):
    name: str
    bits: int  # of one weight's code, scales aside
    vector_length = 1  # how many neighbouring weights one code stands for
    run_length = 1  # how many neighbouring columns must be rounded one after another
    is_float = False  # whether the codes are the values themselves, with no scales
    learns_scales = True  # whether training may move a scale to any value of its type
    input_type: InputType = "int8"  # of the quantized inputs that suit these weights

    @property
    def weights(self) -> "Scheme":
        """The scheme without its activation format."""
        return self

    @property
    def activations(self) -> InputFormat | None:
        """How the layer's input is quantized."""
        return None

    @property
    def shares_range(self) -> bool:
        """Whether all rows have one scale, so that they cannot be rounded apart."""
        return False

    def span(self, cols: int) -> int:
        """The fewest neighbouring columns that can be fitted alone."""
        return cols

    def fits(self, cols: int) -> bool:
        """Whether rows of this width can be stored."""
        return cols % self.span(cols) == 0

    def group_scales(self, qparams: QParams) -> Tensor | None:
        """Float32 [rows, groups], if the scheme has scales."""
        return None

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        """Choose the scales for float32 `weight` [rows, cols].

        With `importance` [cols], search for the least weighted squared error. Without it, span
        each group's whole range. Unless the scheme shares a range, `weight` may be several layers
        one under the other, with `importance` [layers, cols].
        """

    @abstractmethod
    def nearest(self, weight: Tensor, qparams: QParams) -> Tensor:
        """The code that decodes closest to each weight, or to each vector of weights."""

    @abstractmethod
    def decode(self, codes: Tensor, qparams: QParams, placement: Placement = IN_MEMORY) -> Tensor:
        """Float32 [rows, cols], on the device of the codes."""

    @abstractmethod
    def layout(self, rows: int, cols: int) -> Layout:
        """The arrays that store a matrix, in their order."""

    @abstractmethod
    def to_arrays(self, encoded: Encoded) -> Arrays: ...

    @abstractmethod
    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded: ...

    def size_bytes(self, rows: int, cols: int) -> int:
        """Codes, scales, zero points and padding."""
        return sum(_sizes(self.layout(rows, cols)))

    def pack(self, encoded: Encoded) -> Tensor:
        """The arrays end to end: flat uint8, of exactly `size_bytes`."""
        return self.pack_layers(encoded, 1)[0]

    def pack_layers(self, encoded: Encoded, layers: int) -> Tensor:
        """`pack` for several layers one under the other: [layers, size_bytes]."""
        arrays = self.to_arrays(encoded) if layers == 1 else self.layer_arrays(encoded, layers)
        parts = [arrays[name].contiguous().view(-1) for name in self.layout(*encoded.shape)]
        return torch.cat([part.view(torch.uint8).view(layers, -1) for part in parts], 1)

    def layer_arrays(self, encoded: Encoded, layers: int) -> Arrays:
        """Each array of `to_arrays`, for one layer after another. Most are stored row by row."""
        return (
            self.arrays_by_layer(encoded, layers) if self.shares_range else self.to_arrays(encoded)
        )

    def arrays_by_layer(self, encoded: Encoded, layers: int) -> Arrays:
        """`layer_arrays` for a layout in which rows are not stored apart."""
        each = [self.to_arrays(layer) for layer in encoded.split(layers)]
        return {name: torch.stack([arrays[name] for arrays in each]) for name in each[0]}

    def unpack(self, blob: Tensor, rows: int, cols: int) -> Encoded:
        layout = self.layout(rows, cols)
        sizes = _sizes(layout)
        if not self.fits(cols) or (blob.dtype, blob.shape) != (torch.uint8, (sum(sizes),)):
            raise UserError(f"The stored bytes are not a {rows} x {cols} matrix in {self.name}.")
        arrays = {}
        for (name, (dtype, shape)), part in zip(layout.items(), blob.split(sizes), strict=True):
            arrays[name] = part.clone().view(dtype).view(shape)  # a copy is aligned for its type
        return self.from_arrays(arrays, rows, cols)


def decoded_chunks(out: Tensor) -> list[slice]:
    """The rows that are decoded at a time. A GPU pays for each launch, and takes them all."""
    return memory.chunks(out.shape) if out.is_cpu else [slice(None)]


def _sizes(layout: Layout) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for dtype, shape in layout.values()]


@dataclass(frozen=True)
class FloatScheme(Scheme):
    name: str
    bits: int
    dtype: torch.dtype
    is_float = True

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        return {}

    def nearest(self, weight: Tensor, qparams: QParams) -> Tensor:
        largest = torch.finfo(self.dtype).max
        return weight.clamp(-largest, largest).to(self.dtype)

    def decode(self, codes: Tensor, qparams: QParams, placement: Placement = IN_MEMORY) -> Tensor:
        return placement.empty(*codes.shape, device=codes.device).copy_(codes.detach())

    def layout(self, rows: int, cols: int) -> Layout:
        return {"codes": (self.dtype, (rows, cols))}

    def to_arrays(self, encoded: Encoded) -> Arrays:
        return {"codes": encoded.codes}

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        return Encoded(self, arrays["codes"], {})


FLOAT_SCHEMES = {
    torch.bfloat16: FloatScheme("BF16", 16, torch.bfloat16),
    torch.float16: FloatScheme("F16", 16, torch.float16),
    torch.float32: FloatScheme("F32", 32, torch.float32),
}


class ScaledScheme(Scheme):
    """A format whose weights decode as `scale * point + offset`, by groups along a row."""

    @abstractmethod
    def points(self, codes: Tensor) -> Tensor:
        """What the codes decode to at a scale of 1, float32 [rows, cols]."""

    @abstractmethod
    def grid(self, qparams: QParams) -> tuple[Tensor, Tensor]:
        """Float32 scale and offset, [rows, groups], exactly as a reader derives them."""

    def group_scales(self, qparams: QParams) -> Tensor:
        return self.grid(qparams)[0]


class GridScheme(ScaledScheme):
    """A format in which each weight has a code of its own, whose point is `levels[code]`."""

    @property
    @abstractmethod
    def levels(self) -> np.ndarray:
        """Ascending float32, at most 2**bits of them."""

    @property
    def code_type(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int32

    def points(self, codes: Tensor) -> Tensor:
        levels = beside(codes, self.levels)
        return levels.index_select(0, codes.flatten().int()).view(codes.shape)

    def normalized(self, weight: Tensor, qparams: QParams) -> tuple[Tensor, Tensor, Tensor]:
        """The weights in units of the levels, [rows, groups, span], and their scale and offset."""
        scale, offset = (side[..., None] for side in self.grid(qparams))
        divisor = scale.where(scale.abs() > 1e-18, torch.inf)  # its square must not underflow
        return (weight.reshape(*scale.shape[:2], -1) - offset) / divisor, scale, offset

    def nearest(self, weight: Tensor, qparams: QParams) -> Tensor:
        codes = self.nearest_level(self.normalized(weight, qparams)[0])
        return codes.view_as(weight).to(self.code_type)

    def nearest_level(self, units: Tensor) -> Tensor:
        levels = self.levels
        first, last = float(levels[0]), len(levels) - 1
        if levels[-1] - first == last:  # consecutive integers
            return (units.round() - first).clamp(0, last).long()
        return torch.bucketize(units.contiguous(), beside(units, (levels[1:] + levels[:-1]) / 2))

    def decode(self, codes: Tensor, qparams: QParams, placement: Placement = IN_MEMORY) -> Tensor:
        out, levels = placement.empty(*codes.shape, device=codes.device), beside(codes, self.levels)
        for rows in decoded_chunks(out):
            scale, offset = self.grid({name: values[rows] for name, values in qparams.items()})
            torch.index_select(levels, 0, codes[rows].flatten().int(), out=out[rows].view(-1))
            out[rows].view(*scale.shape, -1).mul_(scale[..., None]).add_(offset[..., None])
        return out

    def errors(self, weight: Tensor, importance: Tensor, candidates: list[QParams]) -> Tensor:
        """Weighted squared error of nearest rounding, [candidates, rows, groups]."""
        scales, offsets = zip(*map(self.grid, candidates), strict=True)
        return grid_errors(
            weight, importance, self.levels, torch.stack(scales), torch.stack(offsets)
        )

    def best_of(
        self, weight: Tensor, importance: Tensor, candidates: list[QParams], **shared: Tensor
    ) -> QParams:
        """For each group, the candidate of least error. Candidates must be [rows, groups]."""
        errors = self.errors(weight, importance, [shared | own for own in candidates])
        winner = errors.min(0, keepdim=True).indices
        return shared | {
            name: torch.stack([own[name] for own in candidates]).gather(0, winner)[0]
            for name in candidates[0]
        }


@dataclass(frozen=True)
class Activated(Scheme):
    """Quantized weights whose input is quantized too. A static input scale is stored last."""

    stored: Scheme
    inputs: InputFormat

    def __post_init__(self) -> None:
        vars(self).update(name=f"{self.stored.name}+{self.inputs.name}", bits=self.stored.bits)

    @property
    def weights(self) -> Scheme:
        return self.stored

    @property
    def activations(self) -> InputFormat:
        return self.inputs

    @property
    def shares_range(self) -> bool:
        return self.stored.shares_range

    def span(self, cols: int) -> int:
        return self.stored.span(cols)

    def fits(self, cols: int) -> bool:
        return self.stored.fits(cols)

    def fit(self, weight: Tensor, importance: Tensor | None) -> QParams:
        return self.stored.fit(weight, importance)

    def nearest(self, weight: Tensor, qparams: QParams) -> Tensor:
        return self.stored.nearest(weight, qparams)

    def decode(self, codes: Tensor, qparams: QParams, placement: Placement = IN_MEMORY) -> Tensor:
        return self.stored.decode(codes, qparams)

    def layout(self, rows: int, cols: int) -> Layout:
        layout = self.stored.layout(rows, cols)
        if self.inputs.static:
            layout["input_scale"] = (torch.bfloat16, (1,))
        return layout

    def to_arrays(self, encoded: Encoded) -> Arrays:
        arrays = self.stored.to_arrays(encoded)
        if self.inputs.static:
            assert encoded.inputs, "a static input scale must be calibrated before it is stored"
            arrays["input_scale"] = torch.tensor([encoded.inputs.scale], dtype=torch.bfloat16)
        return arrays

    def from_arrays(self, arrays: Arrays, rows: int, cols: int) -> Encoded:
        scale = float(arrays["input_scale"]) if self.inputs.static else None
        encoded = self.stored.from_arrays(arrays, rows, cols)
        return replace(encoded, inputs=InputQuantizer(self.inputs, scale))


def full_range(weight: Tensor, group: int, levels: np.ndarray) -> tuple[Tensor, Tensor]:
    """Scale and offset that clip nothing. Levels that start at 0 take an offset of at most 0."""
    low, high = weight.view(len(weight), -1, group).aminmax(dim=-1)
    low, high = low.clamp(max=0), high.clamp(min=0)
    first, last = float(levels[0]), float(levels[-1])
    if first == 0:
        return (high - low) / last, low
    return torch.maximum(low / first, high / last), torch.zeros_like(low)


def bracket(scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The 16-bit floats next to `scale`, towards and away from zero.

    Neither is infinite, and neither is 0 unless the scale is.
    """
    info = torch.finfo(dtype)
    size = scale.abs().clamp(max(info.smallest_normal * info.eps, 1e-30), info.max)
    nearest = size.to(dtype)
    pattern = nearest.view(torch.int16)  # positive floats are ordered as their bit patterns are
    below = (pattern - (nearest.float() > size).short()).view(dtype)
    above = (pattern + (nearest.float() < size).short()).view(dtype)
    sign = scale.sign().to(dtype)
    return below * sign, above * sign
