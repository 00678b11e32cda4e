"""Bit packing of unsigned codes: uint8, or int32 where they are wider than 8 bits."""

import numpy as np
from numba import njit
from torch import Tensor


@njit(cache=True, nogil=True)
def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack [rows, cols] codes densely into [rows, ceil(cols * bits / 32)] int32 words.

    A row is one little-endian bit stream: code i starts at bit `i * bits`, and may straddle two
    words. Spare bits at the end of a row are 0.
    """
    rows, cols = codes.shape
    words = np.empty((rows, (cols * bits + 31) // 32), np.uint32)
    for r in range(rows):
        pending, filled, w = np.int64(0), 0, 0
        for c in range(cols):
            pending |= np.int64(codes[r, c]) << filled
            filled += bits
            if filled >= 32:
                words[r, w] = pending & 0xFFFFFFFF
                pending, filled, w = pending >> 32, filled - 32, w + 1
        if filled:
            words[r, w] = pending
    return words.view(np.int32)


def unpack_words(words: np.ndarray, bits: int, cols: int) -> np.ndarray:
    """The inverse of `pack_words`."""
    if words.shape[1] * 32 < cols * bits:
        raise ValueError(f"{words.shape[1]} words cannot hold {cols} codes of {bits} bits")
    codes = np.empty((len(words), cols), np.uint8 if bits <= 8 else np.int32)
    _unpack_words(np.ascontiguousarray(words), bits, codes)
    return codes


@njit(cache=True, nogil=True)
def _unpack_words(words: np.ndarray, bits: int, codes: np.ndarray) -> None:
    cols, mask = codes.shape[1], (1 << bits) - 1
    for r in range(len(words)):
        pending, filled, w = np.int64(0), 0, 0
        for c in range(cols):
            if filled < bits:
                pending |= (np.int64(words[r, w]) & 0xFFFFFFFF) << filled
                filled, w = filled + 32, w + 1
            codes[r, c] = pending & mask
            pending, filled = pending >> bits, filled - bits


@njit(cache=True, nogil=True)
def pack_plane(codes: np.ndarray, shift: int, bits: int, span: int) -> np.ndarray:
    """Pack one bit field of each code, interleaved as ggml's block formats are.

    Takes `bits` (1, 2 or 4) bits from position `shift` of [blocks, n] codes, and returns
    [blocks, n * bits / 8] bytes. Within each run of `span * 8 / bits` codes, code i goes to byte
    `i % span`, at bit `(i // span) * bits`.
    """
    blocks, n = codes.shape
    fields, mask = 8 // bits, (1 << bits) - 1
    packed = np.zeros((blocks, n // fields), np.uint8)
    for b in range(blocks):
        for run in range(n // (span * fields)):
            for field in range(fields):
                start = (run * fields + field) * span
                for i in range(span):
                    value = (codes[b, start + i] >> shift) & mask
                    packed[b, run * span + i] |= value << (field * bits)
    return packed


def unpack_plane(packed: np.ndarray, shift: int, bits: int, span: int) -> np.ndarray:
    """The inverse of `pack_plane`: [blocks, n] codes whose other bits are 0."""
    positions = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (packed.reshape(len(packed), -1, 1, span) >> positions) & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), -1) << np.uint8(shift)


def pack_trits(codes: Tensor, digits: int, span: int) -> Tensor:
    """Up to five codes of 0, 1 or 2 a byte, interleaved as in `pack_plane`, on any device.

    A byte is their base-3 fraction, the first code foremost, in 256ths rounded up.
    """
    trits = codes.reshape(len(codes), -1, digits, span).unbind(2)
    numbers = sum((trit * 3 ** (4 - n) for n, trit in enumerate(trits[1:], 1)), trits[0] * 81)
    return ((numbers.int() * 256 + 242) // 243).byte().flatten(1)


def unpack_trits(packed: np.ndarray, digits: int, span: int) -> np.ndarray:
    """The inverse of `pack_trits`."""
    powers = 3 ** np.arange(digits, dtype=np.uint8)[:, None]
    shifted = packed.reshape(len(packed), -1, 1, span) * powers  # wraps, dropping earlier digits
    return (shifted.astype(np.uint16) * 3 >> 8).astype(np.uint8).reshape(len(packed), -1)
