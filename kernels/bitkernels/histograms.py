"""The two passes that an observer makes over flat float32 values."""

import numpy as np
from numba import njit, prange

_CHUNK = 1 << 18  # values that a thread takes at a time
_RUN = 1024


def extremes(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value. A NaN anywhere makes one of them NaN."""
    keys = np.array(_extreme_keys(values.view(np.int32)), np.int32)
    low, high = (keys ^ ((keys >> 31) & 0x7FFFFFFF)).view(np.float32).tolist()
    return low, high


@njit(cache=True, parallel=True)
def _extreme_keys(bits: np.ndarray) -> tuple[int, int]:
    """With a negative float's magnitude flipped, floats order as integers, and NaN outermost."""
    chunks = (len(bits) + _CHUNK - 1) // _CHUNK
    ends = np.empty((2, chunks), np.int32)
    for chunk in prange(chunks):
        ends[0, chunk], ends[1, chunk] = _chunk_keys(bits[chunk * _CHUNK : (chunk + 1) * _CHUNK])
    low, high = ends[0, 0], ends[1, 0]
    for chunk in range(chunks):
        low, high = min(low, ends[0, chunk]), max(high, ends[1, chunk])
    return low, high


@njit(cache=True)
def _chunk_keys(bits: np.ndarray) -> tuple[np.int32, np.int32]:
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    for i in range(len(bits)):
        key = np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF))
        low, high = min(low, key), max(high, key)
    return low, high


def count_magnitudes(values: np.ndarray, bins: int, top: float) -> np.ndarray:
    """Counts of finite |values| in equal bins from 0 to `top`, a power of two above them all."""
    counts = np.zeros((min(64, -(-len(values) // _CHUNK)), 4, bins), np.int64)
    _count(values, bins / top, counts)
    return counts.sum((0, 1))


@njit(cache=True, parallel=True)
def _count(values: np.ndarray, factor: float, counts: np.ndarray) -> None:
    share = (len(values) + len(counts) - 1) // len(counts)
    for part in prange(len(counts)):
        _count_part(values[part * share : (part + 1) * share], factor, counts[part])


@njit(cache=True, fastmath={"nnan", "ninf", "nsz"})
def _count_part(values: np.ndarray, factor: float, counts: np.ndarray) -> None:
    """Neighbours go to four copies of the counts, so that equal values do not wait in line."""
    places, flat, bins = np.empty(_RUN, np.uint32), counts.ravel(), counts.shape[1]
    for start in range(0, len(values), _RUN):
        run = values[start : start + _RUN]
        for i in range(len(run)):
            places[i] = min(np.int32(abs(run[i]) * factor), np.int32(bins - 1)) + (i & 3) * bins
        for i in range(len(run)):
            flat[places[i]] += 1
