"""The byte layout of ggml's block formats. `gguf.dequantize` is the oracle for each."""

from collections.abc import Callable

import numpy as np

from bitkernels.packing import pack_plane
from pipeline.quant.ggml import BlockScheme
from pipeline.quant.schemes import Encoded

Parts = dict[str, np.ndarray]  # the codes "q" and each field, as uint8 [blocks, bytes]


def _six_bit_pairs(p: Parts) -> np.ndarray:
    """8 scales and 8 mins of 6 bits in 12 bytes.

    Bytes 0-3 and 4-7 hold the first four scales and mins, under the top two bits of the last
    four. Bytes 8-11 hold the low nibbles of the last four: the scale's, then the min's.
    """
    heads = [v[:, :4] | (v[:, 4:] >> 4 << 6) for v in (p["scales"], p["mins"])]
    return np.hstack([*heads, (p["scales"][:, 4:] & 15) | (p["mins"][:, 4:] << 4)])


def _low(p: Parts, span: int) -> np.ndarray:
    return pack_plane(p["q"], 0, 4, span)


def _biased(p: Parts, shift: int, bits: int, span: int) -> np.ndarray:
    """A bit field of the signed 6-bit scales, which are stored plus 32."""
    return pack_plane(p["scales"] + np.uint8(32), shift, bits, span)


# A block's members, in the order of ggml's structs.
_LAYOUTS: dict[str, Callable[[Parts], list[np.ndarray]]] = {
    "Q4_0": lambda p: [p["d"], _low(p, 16)],
    "Q4_1": lambda p: [p["d"], p["m"], _low(p, 16)],
    "Q5_0": lambda p: [p["d"], pack_plane(p["q"], 4, 1, 1), _low(p, 16)],
    "Q5_1": lambda p: [p["d"], p["m"], pack_plane(p["q"], 4, 1, 1), _low(p, 16)],
    "Q8_0": lambda p: [p["d"], p["q"] ^ 128],
    "IQ4_NL": lambda p: [p["d"], _low(p, 16)],
    "IQ4_XS": lambda p: [p["d"], _biased(p, 4, 2, 1), _biased(p, 0, 4, 1), _low(p, 16)],
    "Q2_K": lambda p: [
        p["scales"] | (p["mins"] << 4),
        pack_plane(p["q"], 0, 2, 32),
        p["d"],
        p["dmin"],
    ],
    "Q3_K": lambda p: [
        pack_plane(p["q"], 2, 1, 32),
        pack_plane(p["q"], 0, 2, 32),
        _biased(p, 0, 4, 8),
        _biased(p, 4, 2, 4),
        p["d"],
    ],
    "Q4_K": lambda p: [p["d"], p["dmin"], _six_bit_pairs(p), _low(p, 32)],
    "Q5_K": lambda p: [
        p["d"],
        p["dmin"],
        _six_bit_pairs(p),
        pack_plane(p["q"], 4, 1, 32),
        _low(p, 32),
    ],
    "Q6_K": lambda p: [_low(p, 64), pack_plane(p["q"], 4, 2, 32), p["scales"], p["d"]],
}


def pack_blocks(encoded: Encoded) -> np.ndarray:
    """The matrix as ggml stores it: uint8 [rows, bytes of a row]."""
    scheme = encoded.scheme
    assert isinstance(scheme, BlockScheme)
    blocks = encoded.codes.numel() // scheme.block
    parts = {
        name: tensor.contiguous().numpy().view(np.uint8).reshape(blocks, -1)
        for name, tensor in {"q": encoded.codes, **encoded.fields}.items()
    }
    return np.hstack(_LAYOUTS[scheme.name](parts)).reshape(len(encoded.codes), -1)
