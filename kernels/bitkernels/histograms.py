"""The two passes that an observer makes over flat float32 values."""

import functools

import numpy as np
from numba import get_num_threads, njit, prange

_CHUNK = 1 << 18  # values that a thread takes at a time
_RUN = 1024

# A magnitude's bin is its float32 exponent, the octave, and the 7 bits after it.
OCTAVES, OCTAVE_BINS = 255, 128
_BINS = OCTAVES * OCTAVE_BINS
EDGES = np.append((np.arange(_BINS, dtype=np.int32) << 16).view(np.float32), [2.0**128])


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


def count_magnitudes(values: np.ndarray) -> np.ndarray:
    """[octaves, bins]: counts of finite |values| between `EDGES`, which are under 0.8% apart."""
    parts = min(get_num_threads(), -(-len(values) // _CHUNK))
    copies = 4 if len(values) > 8 * _CHUNK else 1  # they pay only on many values
    counts = np.zeros((parts, copies, _BINS), np.int64)
    _count(values.view(np.int32), counts)
    return functools.reduce(np.add, counts.reshape(-1, _BINS)).reshape(OCTAVES, OCTAVE_BINS)


@njit(cache=True, parallel=True)
def _count(bits: np.ndarray, counts: np.ndarray) -> None:
    share = (len(bits) + len(counts) - 1) // len(counts)
    for part in prange(len(counts)):
        _count_part(bits[part * share : (part + 1) * share], counts[part])


@njit(cache=True)
def _count_part(bits: np.ndarray, counts: np.ndarray) -> None:
    """Neighbours go to different copies of the counts, so that equal values do not wait in line."""
    places, flat, last_copy = np.empty(_RUN, np.uint32), counts.ravel(), len(counts) - 1
    for start in range(0, len(bits), _RUN):
        run = bits[start : start + _RUN]
        for i in range(len(run)):
            places[i] = min((run[i] >> 16) & 0x7FFF, _BINS - 1) + (i & last_copy) * _BINS
        for i in range(len(run)):
            flat[places[i]] += 1
