"""Bit packing of uint8 codes."""

import numpy as np
from numba import njit, prange


@njit(cache=True, parallel=True)
def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack [rows, cols] codes densely into [rows, ceil(cols * bits / 32)] int32 words.

    A row is one little-endian bit stream: code i starts at bit `i * bits`, and may straddle two
    words. Spare bits at the end of a row are 0.
    """
    rows, cols = codes.shape
    words = np.empty((rows, (cols * bits + 31) // 32), np.uint32)
    for r in prange(rows):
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


@njit(cache=True, parallel=True)
def unpack_words(words: np.ndarray, bits: int, cols: int) -> np.ndarray:
    """The inverse of `pack_words`."""
    codes = np.empty((len(words), cols), np.uint8)
    mask = (1 << bits) - 1
    for r in prange(len(words)):
        pending, filled, w = np.int64(0), 0, 0
        for c in range(cols):
            if filled < bits:
                pending |= (np.int64(words[r, w]) & 0xFFFFFFFF) << filled
                filled, w = filled + 32, w + 1
            codes[r, c] = pending & mask
            pending, filled = pending >> bits, filled - bits
    return codes


@njit(cache=True, parallel=True)
def pack_plane(codes: np.ndarray, shift: int, bits: int, span: int) -> np.ndarray:
    """Pack one bit field of each code, interleaved as ggml's block formats are.

    Takes `bits` (1, 2 or 4) bits from position `shift` of [blocks, n] codes, and returns
    [blocks, n * bits / 8] bytes. Within each run of `span * 8 / bits` codes, code i goes to byte
    `i % span`, at bit `(i // span) * bits`.
    """
    blocks, n = codes.shape
    fields, mask = 8 // bits, (1 << bits) - 1
    packed = np.zeros((blocks, n // fields), np.uint8)
    for b in prange(blocks):
        for run in range(n // (span * fields)):
            for field in range(fields):
                start = (run * fields + field) * span
                for i in range(span):
                    value = (codes[b, start + i] >> shift) & mask
                    packed[b, run * span + i] |= value << (field * bits)
    return packed
