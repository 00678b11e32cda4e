"""The byte layout of ggml's block formats. `gguf.dequantize` is the oracle for each.

Blocks are packed on the device that rounded them, and unpacked on the host, which reads the files.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from bitkernels.packing import pack_plane, pack_trits, unpack_plane, unpack_trits
from pipeline.formats.kernels import kernels_for

SUPER_BLOCK = 256
Parts = dict[str, Tensor]  # the codes and each qparam, as uint8 [blocks, bytes]
ReadParts = dict[str, np.ndarray]


class Member(Protocol):
    """A run of a block's bytes."""

    @property
    def size_bytes(self) -> int: ...

    def pack(self, parts: Parts) -> Tensor: ...

    def unpack(self, raw: np.ndarray) -> ReadParts: ...


class Plane(NamedTuple):
    """`bits` of each byte of a part, from bit `shift` up, interleaved as `pack_plane` says.

    A part is the sum of its planes, modulo 256. `bias` is added to it before it is stored.
    """

    part: str
    size_bytes: int
    bits: int = 8
    span: int = 1
    shift: int = 0
    bias: int = 0

    def pack(self, parts: Parts) -> Tensor:
        part = parts[self.part] + self.bias if self.bias else parts[self.part]
        return kernels_for(part).pack_plane(part, self.shift, self.bits, self.span)

    def unpack(self, raw: np.ndarray) -> ReadParts:
        plane = unpack_plane(raw, self.shift, self.bits, self.span)
        return {self.part: plane - np.uint8(self.bias)}


class FourBitPairs:
    """16 scales, each under its min."""

    size_bytes = 16

    def pack(self, parts: Parts) -> Tensor:
        return parts["scales"] | (parts["mins"] << 4)

    def unpack(self, raw: np.ndarray) -> ReadParts:
        return {"scales": raw & 15, "mins": raw >> 4}


class SixBitPairs:
    """8 scales and 8 mins.

    Bytes 0-3 and 4-7 hold the first four scales and mins, under the top two bits of the last
    four. Bytes 8-11 hold the low nibbles of the last four: the scale's, then the min's.
    """

    size_bytes = 12

    def pack(self, parts: Parts) -> Tensor:
        scales, mins = parts["scales"], parts["mins"]
        heads = [part[:, :4] | (part[:, 4:] >> 4 << 6) for part in (scales, mins)]
        return torch.hstack([*heads, (scales[:, 4:] & 15) | (mins[:, 4:] << 4)])

    def unpack(self, raw: np.ndarray) -> ReadParts:
        scales, mins, nibbles = np.hsplit(raw, 3)
        return {
            "scales": np.hstack([scales & 63, (nibbles & 15) | (scales >> 6 << 4)]),
            "mins": np.hstack([mins & 63, (nibbles >> 4) | (mins >> 6 << 4)]),
        }


class Trits:
    """256 ternary codes: five a byte in runs of 32 and 16 bytes, then four a byte."""

    size_bytes = 52

    def pack(self, parts: Parts) -> Tensor:
        runs = parts["codes"].hsplit([160, 240])
        return torch.hstack(list(map(pack_trits, runs, (5, 5, 4), (32, 16, 4))))

    def unpack(self, raw: np.ndarray) -> ReadParts:
        runs = np.hsplit(raw, [32, 48])
        return {"codes": np.hstack(list(map(unpack_trits, runs, (5, 5, 4), (32, 16, 4))))}


class Words(NamedTuple):
    """`number` little-endian words, each filled with fields from its lowest bit up.

    A field is (part, values, bits): the low bits of that many of the part's next values.
    """

    number: int
    fields: tuple[tuple[str, int, int], ...]

    @property
    def size_bytes(self) -> int:
        return self.number * sum(values * bits for _, values, bits in self.fields) // 8

    def _places(self) -> Iterator[tuple[str, slice, int, int]]:
        """For each value in a word: its part, the columns of the part, its shift and its mask."""
        shift = 0
        for part, values, bits in self.fields:
            for value in range(values):
                yield part, slice(value, None, values), shift, 2**bits - 1
                shift += bits

    def pack(self, parts: Parts) -> Tensor:
        kind = {2: torch.int16, 4: torch.int32, 8: torch.int64}[self.size_bytes // self.number]
        words = parts["d"].new_zeros((len(parts["d"]), self.number), dtype=kind)
        for part, columns, shift, mask in self._places():
            words |= (parts[part][:, columns] & mask).to(kind) << shift
        return words.view(torch.uint8)

    def unpack(self, raw: np.ndarray) -> ReadParts:
        words = np.ascontiguousarray(raw).view(f"<u{self.size_bytes // self.number}")
        parts = {
            part: np.empty((len(raw), self.number * values), np.uint8)
            for part, values, _ in self.fields
        }
        for part, columns, shift, mask in self._places():
            parts[part][:, columns] = (words >> shift) & mask
        return parts


class HighsUnderSigns:
    """32 nibbles, each with three high bits of an index under a sign."""

    size_bytes = 16

    def pack(self, parts: Parts) -> Tensor:
        nibbles = parts["high"] | parts["signs"] << 3
        return kernels_for(nibbles).pack_plane(nibbles, 0, 4, 1)

    def unpack(self, raw: np.ndarray) -> ReadParts:
        nibbles = unpack_plane(raw, 0, 4, 1)
        return {"high": nibbles & 7, "signs": nibbles >> 3}


class ScalesUnderD:
    """Four 16-bit words, each with four 3-bit scales under the next four bits of `d`."""

    size_bytes = 8
    _words = Words(4, (("scales", 4, 3), ("d", 1, 4)))

    def pack(self, parts: Parts) -> Tensor:
        nibbles = torch.stack([parts["d"] & 15, parts["d"] >> 4], 2).flatten(1)
        return self._words.pack(parts | {"d": nibbles})

    def unpack(self, raw: np.ndarray) -> ReadParts:
        parts = self._words.unpack(raw)
        return parts | {"d": pack_plane(parts["d"], 0, 4, 1)}


_D, _M, _DMIN = (Plane(name, 2) for name in ("d", "m", "dmin"))
_LOW_32, _FIFTH_32 = Plane("codes", 16, 4, 16), Plane("codes", 4, 1, shift=4)
_LOW_256, _FIFTH_256 = Plane("codes", 128, 4, 32), Plane("codes", 32, 1, 32, shift=4)
_TWO_BITS, _THIRD = Plane("codes", 64, 2, 32), Plane("codes", 32, 1, 32, shift=2)

# A block's members, in the order of ggml's structs. Signed 6-bit scales are stored plus 32.
# The codebook types split a point's index into its `low` byte and its `high` bits.
MEMBERS: dict[str, list[Member]] = {
    "Q4_0": [_D, _LOW_32],
    "Q4_1": [_D, _M, _LOW_32],
    "Q5_0": [_D, _FIFTH_32, _LOW_32],
    "Q5_1": [_D, _M, _FIFTH_32, _LOW_32],
    "Q8_0": [_D, Plane("codes", 32, 8, 32, bias=128)],
    "IQ4_NL": [_D, _LOW_32],
    "IQ4_XS": [
        _D,
        Plane("scales", 2, 2, 1, 4, 32),
        Plane("scales", 4, 4),
        Plane("codes", 128, 4, 16),
    ],
    "Q2_K": [FourBitPairs(), _TWO_BITS, _D, _DMIN],
    "Q3_K": [_THIRD, _TWO_BITS, Plane("scales", 8, 4, 8), Plane("scales", 4, 2, 4, 4, 32), _D],
    "Q4_K": [_D, _DMIN, SixBitPairs(), _LOW_256],
    "Q5_K": [_D, _DMIN, SixBitPairs(), _FIFTH_256, _LOW_256],
    "Q6_K": [Plane("codes", 128, 4, 64), Plane("codes", 64, 2, 32, 4), Plane("scales", 16), _D],
    "TQ1_0": [Trits(), _D],
    "TQ2_0": [_TWO_BITS, _D],
    "MXFP4": [Plane("scales", 1), _LOW_32],
    "NVFP4": [Plane("scales", 4), Plane("codes", 32, 4, 8)],
    "IQ1_S": [_D, Plane("low", 32), Words(8, (("high", 4, 3), ("scales", 1, 3), ("signs", 1, 1)))],
    "IQ1_M": [Plane("low", 32), HighsUnderSigns(), ScalesUnderD()],
    "IQ2_XXS": [_D, Words(8, (("low", 4, 8), ("signs", 4, 7), ("scales", 1, 4)))],
    "IQ2_XS": [
        _D,
        Words(32, (("low", 1, 8), ("high", 1, 1), ("signs", 1, 7))),
        Plane("scales", 8, 4),
    ],
    "IQ2_S": [_D, Plane("low", 32), Plane("signs", 32), Plane("high", 8, 2), Plane("scales", 8, 4)],
    "IQ3_XXS": [_D, Plane("low", 64), Words(8, (("signs", 4, 7), ("scales", 1, 4)))],
    "IQ3_S": [_D, Plane("low", 64), Plane("high", 8, 1), Plane("signs", 32), Plane("scales", 4, 4)],
}


def block_bytes(name: str) -> int:
    return sum(member.size_bytes for member in MEMBERS[name])


def pack_blocks(name: str, parts: Parts) -> Tensor:
    """Uint8 [blocks, block bytes]."""
    return torch.hstack([member.pack(parts) for member in MEMBERS[name]])


def unpack_blocks(name: str, blocks: np.ndarray) -> ReadParts:
    parts: ReadParts = {}
    start = 0
    for member in MEMBERS[name]:
        for part, plane in member.unpack(blocks[:, start : start + member.size_bytes]).items():
            parts[part] = parts[part] + plane if part in parts else plane
        start += member.size_bytes
    return parts
