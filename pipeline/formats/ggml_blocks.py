"""The byte layout of ggml's block formats. `gguf.dequantize` is the oracle for each."""

from collections.abc import Callable

import numpy as np
import torch

from bitkernels.packing import pack_plane, pack_trits, unpack_plane, unpack_trits
from pipeline.formats.ggml import BlockScheme
from pipeline.formats.schemes import Encoded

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
    "TQ1_0": lambda p: [
        pack_trits(p["q"][:, :160], 5, 32),
        pack_trits(p["q"][:, 160:240], 5, 16),
        pack_trits(p["q"][:, 240:], 4, 4),
        p["d"],
    ],
    "TQ2_0": lambda p: [pack_plane(p["q"], 0, 2, 32), p["d"]],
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


def _from_pairs(raw: np.ndarray) -> Parts:
    tails = {"scales": raw[:, 8:] & 15, "mins": raw[:, 8:] >> 4}
    heads = {"scales": raw[:, :4], "mins": raw[:, 4:8]}
    return {k: np.hstack([v & 63, tails[k] | (v >> 6 << 4)]) for k, v in heads.items()}


def _codes(low: np.ndarray, span: int, high: np.ndarray | None = None, *plane: int) -> np.ndarray:
    codes = unpack_plane(low, 0, 4, span)
    return codes if high is None else codes | unpack_plane(high, 4, *plane)


# The bytes of each member, and the parts that the members hold.
_READERS: dict[str, tuple[tuple[int, ...], Callable[..., Parts]]] = {
    "Q4_0": ((2, 16), lambda d, q: {"d": d, "q": _codes(q, 16)}),
    "Q4_1": ((2, 2, 16), lambda d, m, q: {"d": d, "m": m, "q": _codes(q, 16)}),
    "Q5_0": ((2, 4, 16), lambda d, h, q: {"d": d, "q": _codes(q, 16, h, 1, 1)}),
    "Q5_1": ((2, 2, 4, 16), lambda d, m, h, q: {"d": d, "m": m, "q": _codes(q, 16, h, 1, 1)}),
    "Q8_0": ((2, 32), lambda d, q: {"d": d, "q": q ^ 128}),
    "IQ4_NL": ((2, 16), lambda d, q: {"d": d, "q": _codes(q, 16)}),
    "IQ4_XS": (
        (2, 2, 4, 128),
        lambda d, h, s, q: {"d": d, "scales": _codes(s, 1, h, 2, 1) - 32, "q": _codes(q, 16)},
    ),
    "Q2_K": (
        (16, 64, 2, 2),
        lambda s, q, d, m: (
            {"d": d, "dmin": m, "scales": s & 15, "mins": s >> 4, "q": unpack_plane(q, 0, 2, 32)}
        ),
    ),
    "Q3_K": (
        (32, 64, 8, 4, 2),
        lambda h, q, s, t, d: {
            "d": d,
            "scales": _codes(s, 8, t, 2, 4) - 32,
            "q": unpack_plane(q, 0, 2, 32) | unpack_plane(h, 2, 1, 32),
        },
    ),
    "Q4_K": (
        (2, 2, 12, 128),
        lambda d, m, s, q: {"d": d, "dmin": m, "q": _codes(q, 32), **_from_pairs(s)},
    ),
    "Q5_K": (
        (2, 2, 12, 32, 128),
        lambda d, m, s, h, q: {"d": d, "dmin": m, "q": _codes(q, 32, h, 1, 32), **_from_pairs(s)},
    ),
    "Q6_K": (
        (128, 64, 16, 2),
        lambda q, h, s, d: {"d": d, "scales": s, "q": _codes(q, 64, h, 2, 32)},
    ),
    "TQ1_0": (
        (32, 16, 4, 2),
        lambda a, b, c, d: {
            "d": d,
            "q": np.hstack([unpack_trits(a, 5, 32), unpack_trits(b, 5, 16), unpack_trits(c, 4, 4)]),
        },
    ),
    "TQ2_0": ((64, 2), lambda q, d: {"d": d, "q": unpack_plane(q, 0, 2, 32)}),
}


def unpack_blocks(raw: np.ndarray, scheme: BlockScheme) -> Encoded:
    """The inverse of `pack_blocks`."""
    sizes, read = _READERS[scheme.name]
    blocks = np.asarray(raw).reshape(-1, scheme.block_bytes)
    parts = read(*np.split(blocks, np.cumsum(sizes)[:-1], axis=1))
    types = {"q": torch.uint8, "scales": torch.int8, "mins": torch.int8}
    fields = {
        name: torch.from_numpy(part.copy()).view(types.get(name, torch.float16)).view(len(raw), -1)
        for name, part in parts.items()
    }
    return Encoded(scheme, fields.pop("q"), fields)
