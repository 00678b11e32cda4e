"""The byte layout of ggml's block formats. `gguf.dequantize` is the oracle for each."""

from typing import NamedTuple

import numpy as np

from bitkernels.packing import pack_plane, pack_trits, unpack_plane, unpack_trits

Parts = dict[str, np.ndarray]  # the codes and each qparam, as uint8 [blocks, bytes]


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

    def pack(self, parts: Parts) -> np.ndarray:
        return pack_plane(parts[self.part] + np.uint8(self.bias), self.shift, self.bits, self.span)

    def unpack(self, raw: np.ndarray) -> Parts:
        plane = unpack_plane(raw, self.shift, self.bits, self.span)
        return {self.part: plane - np.uint8(self.bias)}


class FourBitPairs:
    """16 scales, each under its min."""

    size_bytes = 16

    def pack(self, parts: Parts) -> np.ndarray:
        return parts["scales"] | (parts["mins"] << 4)

    def unpack(self, raw: np.ndarray) -> Parts:
        return {"scales": raw & 15, "mins": raw >> 4}


class SixBitPairs:
    """8 scales and 8 mins.

    Bytes 0-3 and 4-7 hold the first four scales and mins, under the top two bits of the last
    four. Bytes 8-11 hold the low nibbles of the last four: the scale's, then the min's.
    """

    size_bytes = 12

    def pack(self, parts: Parts) -> np.ndarray:
        scales, mins = parts["scales"], parts["mins"]
        heads = [part[:, :4] | (part[:, 4:] >> 4 << 6) for part in (scales, mins)]
        return np.hstack([*heads, (scales[:, 4:] & 15) | (mins[:, 4:] << 4)])

    def unpack(self, raw: np.ndarray) -> Parts:
        scales, mins, nibbles = np.hsplit(raw, 3)
        return {
            "scales": np.hstack([scales & 63, (nibbles & 15) | (scales >> 6 << 4)]),
            "mins": np.hstack([mins & 63, (nibbles >> 4) | (mins >> 6 << 4)]),
        }


class Trits:
    """256 ternary codes: five a byte in runs of 32 and 16 bytes, then four a byte."""

    size_bytes = 52

    def pack(self, parts: Parts) -> np.ndarray:
        runs = np.hsplit(parts["codes"], [160, 240])
        return np.hstack(list(map(pack_trits, runs, (5, 5, 4), (32, 16, 4))))

    def unpack(self, raw: np.ndarray) -> Parts:
        runs = np.hsplit(raw, [32, 48])
        return {"codes": np.hstack(list(map(unpack_trits, runs, (5, 5, 4), (32, 16, 4))))}


_D, _M, _DMIN = (Plane(name, 2) for name in ("d", "m", "dmin"))
_LOW_32, _FIFTH_32 = Plane("codes", 16, 4, 16), Plane("codes", 4, 1, shift=4)
_LOW_256, _FIFTH_256 = Plane("codes", 128, 4, 32), Plane("codes", 32, 1, 32, shift=4)
_TWO_BITS, _THIRD = Plane("codes", 64, 2, 32), Plane("codes", 32, 1, 32, shift=2)

# A block's members, in the order of ggml's structs. Signed 6-bit scales are stored plus 32.
MEMBERS: dict[str, list[Plane | FourBitPairs | SixBitPairs | Trits]] = {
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
}
