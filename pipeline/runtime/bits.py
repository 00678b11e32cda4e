"""Activations packed as bits, and binary or ternary layers that work on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bitkernels import windows
from bitkernels.xnor import BitMatrix, pack_signs, unpack_signs
from pipeline.runtime.matrix import threads

Pair = tuple[int, int]
Allocate = Callable[[tuple[int, ...], type], np.ndarray]


@dataclass(frozen=True)
class Bits:
    """±1 values or booleans, packed along their channels, which come last."""

    words: np.ndarray  # uint32 [..., words]
    channels: int
    axis: int  # where the channels are in the tensor: 1 or -1
    dtype: torch.dtype

    @classmethod
    def of(cls, value: "Tensor | Bits", axis: int) -> "Bits":
        if isinstance(value, Bits):
            return value if value.axis == axis else cls.of(value.tensor(), axis)
        positive = (value if value.dtype == torch.bool else value > 0).movedim(axis, -1)
        return cls(pack_signs(positive.contiguous().numpy()), positive.shape[-1], axis, value.dtype)

    def tensor(self) -> Tensor:
        flags = torch.from_numpy(unpack_signs(self.words, self.channels)).movedim(-1, self.axis)
        return flags if self.dtype == torch.bool else flags.to(self.dtype).mul_(2).sub_(1)

    def logic(self, operation: int, other: "Bits") -> "Bits":
        words = windows.logic(operation, self.words.ravel(), other.words.ravel())
        return Bits(words.reshape(self.words.shape), self.channels, self.axis, self.dtype)


@dataclass(frozen=True)
class Window:
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def sides(self, height: int, width: int) -> Pair:
        parts = zip(
            (height, width), self.kernel, self.stride, self.padding, self.dilation, strict=True
        )
        rows, columns = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in parts)
        return rows, columns

    def gather(self, x: np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        """[n, height, width, c] as [windows, taps * c]."""
        if self == Window():
            return x.reshape(-1, x.shape[3])
        shape = (len(x), *self.sides(*x.shape[1:3]), self.kernel[0] * self.kernel[1] * x.shape[3])
        out = allocate(shape, x.dtype.type)
        windows.gather_windows(x, self.kernel, self.stride, self.padding, self.dilation, out)
        return out.reshape(-1, shape[3])


class BitProduct:
    """Exact dot products of ±1 inputs with `levels` [rows, channels of a group, height, width].

    A ternary row is the mean of two binary ones, which disagree where it is 0. Zero padding is
    packed as -1, so each kind of edge has its own base, which takes that back.
    """

    def __init__(self, levels: np.ndarray, window: Window, groups: int, sides: Pair) -> None:
        self.rows, self.window, self.groups = len(levels), window, groups
        taps = levels.transpose(0, 2, 3, 1).reshape(self.rows, -1, levels.shape[1])
        halves = [taps > 0] if levels.all() else [taps > 0, taps >= 0]
        self.divisor = len(halves)  # of `dots`
        self._matrices = [
            [
                BitMatrix.of(words)
                for words in np.split(pack_signs(half).reshape(self.rows, -1), groups)
            ]
            for half in halves
        ]
        inside = window.gather(np.ones((1, *sides, 1), np.uint32))  # [places, taps]
        kinds, edge_of = np.unique(inside.astype(np.int64), axis=0, return_inverse=True)
        ones = np.sum([half.sum(2) for half in halves], 0)  # [rows, taps]
        real = len(halves) * levels.shape[1] * kinds.sum(1, keepdims=True)
        self._bases = (real + 2 * (1 - kinds) @ ones.T).astype(np.int32)  # [kinds, rows]
        self._edge_of = edge_of.ravel()

    @cached_property
    def nbytes(self) -> int:
        tiles = sum(matrix.tiles.nbytes for half in self._matrices for matrix in half)
        return tiles + 2 * self._bases.nbytes + self._edge_of.nbytes

    def differences(self, x: np.ndarray, channels: int, allocate: Allocate) -> np.ndarray:
        """int32 [windows, rows], from packed `x` [n, height, width, words]."""
        count, parts = threads(), [x]
        if self.groups > 1:
            parts = [pack_signs(p) for p in np.split(unpack_signs(x, channels), self.groups, -1)]
        found = []
        for group, part in enumerate(parts):
            patches = self.window.gather(part, allocate)
            shape = (len(patches), self.rows // self.groups)
            first, *rest = (
                m[group].differences(patches, count, allocate(shape, np.int32))
                for m in self._matrices
            )
            found.append(np.add(first, rest[0], out=first) if rest else first)
        return found[0] if len(found) == 1 else np.hstack(found)

    def dots(self, differences: np.ndarray, out: np.ndarray) -> np.ndarray:
        """`divisor` times each dot product."""
        windows.to_dots(differences, self._bases, self._edge_of, out)
        return out

    def thresholds(
        self, gain: Tensor, shift: Tensor, strict: bool
    ) -> Callable[[np.ndarray], np.ndarray]:
        """From differences to the packed bits of `gain * dots + shift >= 0`, or `> 0` if strict."""
        a, b = gain.double().numpy(), shift.double().numpy()
        crossing = (self._bases + b / np.where(a == 0, 1, a)) / 2
        limits = np.where((a < 0) == strict, np.floor(crossing), np.ceil(crossing) - 1)
        limits = np.where(a == 0, np.where(b > 0 if strict else b >= 0, np.inf, -1), limits)
        limits, flips = limits.clip(-1, 2**30).astype(np.int32), pack_signs(a < 0)

        def apply(differences: np.ndarray) -> np.ndarray:
            out = np.empty((len(differences), len(flips)), np.uint32)
            windows.threshold_bits(differences, limits, self._edge_of, flips, out)
            return out

        return apply
