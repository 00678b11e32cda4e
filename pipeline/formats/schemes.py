"""Scheme: a storage format that knows its exact bytes, and encodes and decodes a matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitkernels.rounding import grid_errors
from pipeline import memory
from pipeline.formats.inputs import InputFormat, InputQuantizer

Fields = dict[str, Tensor]  # what a format stores beside its codes, each with one row a row


class Scheme(ABC):
    name: str
    bits: int  # of one code, scales aside

    @property
    def weights(self) -> "Scheme":
        """The scheme without its activation format."""
        return self

    @property
    def activations(self) -> InputFormat | None:
        """How the layer's input is quantized."""
        return None

    def fits(self, cols: int) -> bool:
        """Whether rows of this width can be stored."""
        return True

    @abstractmethod
    def size_bytes(self, rows: int, cols: int) -> int:
        """Codes, scales, zero points and padding."""


@dataclass(frozen=True)
class FloatScheme(Scheme):
    name: str
    bits: int
    dtype: torch.dtype

    def size_bytes(self, rows: int, cols: int) -> int:
        return rows * cols * self.bits // 8

    def cast(self, weight: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max
        return weight.clamp(-largest, largest).to(self.dtype)


FLOAT_SCHEMES = {
    scheme.dtype: scheme
    for scheme in (
        FloatScheme("BF16", 16, torch.bfloat16),
        FloatScheme("F16", 16, torch.float16),
        FloatScheme("F32", 32, torch.float32),
    )
}


class GridScheme(Scheme):
    """A format whose weights decode as `scale * levels[code] + offset`, by groups along a row."""

    @property
    @abstractmethod
    def levels(self) -> np.ndarray:
        """Ascending float32, at most 2**bits of them."""

    @property
    def code_type(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int32

    @property
    def shares_range(self) -> bool:
        """Whether all rows have one scale, so that they cannot be rounded apart."""
        return False

    @abstractmethod
    def span(self, cols: int) -> int:
        """The fewest neighbouring columns that can be fitted alone."""

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None) -> Fields:
        """Choose the fields for float32 `weight` [rows, cols].

        With `importance` [cols], search for the least weighted squared error. Without it, span
        each group's whole range.
        """

    @abstractmethod
    def grid(self, fields: Fields) -> tuple[Tensor, Tensor]:
        """Float32 scale and offset, [rows, groups], exactly as a reader derives them."""

    def errors(self, weight: Tensor, importance: Tensor, candidates: list[Fields]) -> Tensor:
        """Weighted squared error of nearest rounding, [candidates, rows, groups]."""
        scales, offsets = zip(*map(self.grid, candidates), strict=True)
        arrays = (torch.stack(scales).numpy(), torch.stack(offsets).numpy())
        return torch.from_numpy(
            grid_errors(weight.numpy(), importance.numpy(), self.levels, *arrays)
        )

    def best_of(self, weight: Tensor, importance: Tensor, candidates: list[Fields]) -> Fields:
        """For each group, the candidate of least error. Fields must be [rows, groups]."""
        return least_error(candidates, self.errors(weight, importance, candidates))


@dataclass(frozen=True)
class Activated(Scheme):
    """Quantized weights whose input is quantized too."""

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

    def fits(self, cols: int) -> bool:
        return self.stored.fits(cols)

    def size_bytes(self, rows: int, cols: int) -> int:
        return self.stored.size_bytes(rows, cols) + 2 * self.inputs.static  # a bf16 scale


def least_error(candidates: list[Fields], errors: Tensor) -> Fields:
    winner = errors.min(0, keepdim=True).indices
    return {
        name: torch.stack([fields[name] for fields in candidates]).gather(0, winner)[0]
        for name in candidates[0]
    }


@dataclass(frozen=True)
class Encoded:
    """A matrix in a scheme. `codes` is [rows, cols]: indices of levels, or floats."""

    scheme: Scheme
    codes: Tensor
    fields: Fields
    inputs: InputQuantizer | None = None

    @property
    def whole_scheme(self) -> Scheme:
        """`scheme` is that of the weights alone."""
        return Activated(self.scheme, self.inputs.format) if self.inputs else self.scheme

    def decode(self) -> Tensor:
        if not isinstance(self.scheme, GridScheme):
            return memory.floats(self.codes)
        out, levels = memory.empty(*self.codes.shape), torch.from_numpy(self.scheme.levels)
        for rows in memory.chunks(out.shape):
            part = self.take(rows)
            scale, offset = self.scheme.grid(part.fields)
            torch.index_select(levels, 0, part.codes.flatten().int(), out=out[rows].view(-1))
            out[rows].view(*scale.shape, -1).mul_(scale[..., None]).add_(offset[..., None])
        return out

    def take(self, rows: slice) -> "Encoded":
        return Encoded(self.scheme, self.codes[rows], {k: v[rows] for k, v in self.fields.items()})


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
