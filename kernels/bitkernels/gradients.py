"""Packing, selection and sketching of flat float32 gradients.

The kernels are serial and release the GIL: they run inside a backward pass, on a rank that shares
its machine with other ranks. `gradients_torch` holds their twins.
"""

import numpy as np
from numba import njit

_FAST = {"contract", "nsz", "reassoc", "nnan", "ninf"}
_SAMPLE = 16384  # values from which the selection guesses its threshold


@njit(cache=True, inline="always")
def mix(index: int, seed: int) -> int:
    """32 well-mixed bits. No product overflows int64, so it works on torch tensors too."""
    x = (index ^ seed) & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x45D9F3B + seed) & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


@njit(cache=True, inline="always")
def top_level(bits: int) -> float:
    """Code c decodes as `scale * (c - top_level)`. From 4 bits on, one level is exactly 0."""
    return (2**bits - (1 if bits <= 2 else 2)) / 2


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def quantize_blocks(
    values: np.ndarray, bits: int, block: int, seed: int, refit: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Codes, the first in the lowest bits of each byte, and a float32 scale for each block.

    A `seed` of 0 or more rounds stochastically. `refit` gives each block the scale of least
    squared error for its codes, which trades unbiasedness for an error smaller than the input.
    """
    count, top, per_byte = len(values), np.float32(top_level(bits)), 8 // bits
    codes = np.zeros((count + per_byte - 1) // per_byte * per_byte, np.uint8)
    scales = np.zeros((count + block - 1) // block, np.float32)
    for b in range(len(scales)):
        part, out = values[b * block : (b + 1) * block], codes[b * block :]
        peak, squares = np.float32(0), 0.0
        for i in range(len(part)):
            peak = max(peak, abs(part[i]))
            squares += np.float64(part[i]) ** 2
        step = peak / top
        if bits == 2 and seed < 0:  # four levels must clip: this step suits a bell curve
            step = np.float32(np.sqrt(squares / len(part)))
        divisor = step if step > 0 else np.float32(1)
        cross, norm = 0.0, 0.0
        for i in range(len(part)):
            shift = np.float32(0.5)
            if seed >= 0:
                shift = np.float32(mix(b * block + i, seed) >> 8) * np.float32(2.0**-24)
            code = min(max(np.floor(part[i] / divisor + top + shift), np.float32(0)), top + top)
            out[i] = np.uint8(code)
            cross += np.float64(part[i]) * (code - top)
            norm += (code - top) ** 2  # type: ignore[assignment]
        scales[b] = cross / norm if refit and norm > 0 else step
    if bits == 8:
        return codes, scales
    packed = np.zeros(len(codes) // per_byte, np.uint8)
    for field in range(per_byte):
        for i in range(len(packed)):
            packed[i] |= codes[i * per_byte + field] << (field * bits)
    return packed, scales


@njit(cache=True, nogil=True, fastmath=_FAST)
def dequantize_blocks(
    packed: np.ndarray, scales: np.ndarray, bits: int, block: int, count: int
) -> np.ndarray:
    values, top, mask = np.empty(count, np.float32), np.float32(top_level(bits)), 2**bits - 1
    for b in range(len(scales)):
        for i in range(b * block, min((b + 1) * block, count)):
            code = (packed[np.uint64(i * bits) >> 3] >> (i * bits & 7)) & mask
            values[np.uint64(i)] = scales[b] * (np.float32(code) - top)
    return values


@njit(cache=True, nogil=True, fastmath=_FAST)
def settle(residual: np.ndarray, owed: np.ndarray, sent: np.ndarray) -> np.ndarray:
    """Make `residual` what is owed and was not sent. Returns its squared change, in one pass."""
    total = 0.0
    for i in range(len(residual)):
        left = owed[i] - sent[i]
        total += np.float64(left - residual[i]) ** 2
        residual[i] = left
    return np.array(total)


@njit(cache=True, nogil=True)
def _scan(values: np.ndarray, threshold: float, found: np.ndarray) -> int:
    """Fill `found` without branches, and return how many values pass, which may be more."""
    count, last = 0, len(found) - 1
    for i in range(len(values)):
        found[np.uint64(min(count, last))] = i
        count += abs(values[i]) > threshold
    return count


def select_above(values: np.ndarray, threshold: float, expected: int = 0) -> np.ndarray:
    """Ascending indices of the values whose magnitude is above the threshold."""
    found = np.empty(max(expected, len(values) // 16) + 1, np.int64)
    count = _scan(values, np.float32(threshold), found)
    return found[:count] if count < len(found) else select_above(values, threshold, count)


def select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Ascending indices of the `count` largest magnitudes. Among equals, the first win.

    A sample gives a threshold that nearly always lets a few too many through, so one pass over
    the values leaves a short list to partition.
    """
    if len(values) > 4 * _SAMPLE:
        sample = np.abs(values[:: len(values) // _SAMPLE | 1])
        expected = count * len(sample) / len(values)
        place = max(0, len(sample) - int(expected + 4 * expected**0.5 + 4))
        listed = select_above(values, np.partition(sample, place)[place], 2 * count)
        if count <= len(listed) < len(values) // 2:
            return listed[select_largest(values[listed], count)]
    sizes = np.abs(values)
    least = np.partition(sizes, len(sizes) - count)[len(sizes) - count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


@njit(cache=True, nogil=True)
def sketch(values: np.ndarray, rows: int, width: int, seed: int) -> np.ndarray:
    """A count sketch [rows, width]. A hash's lowest bit is the sign, and the rest the column."""
    table = np.zeros((rows, width), np.float32)
    for row in range(rows):
        cells, row_seed = table[row], mix(row, seed)
        for i in range(len(values)):
            bits = mix(i, row_seed)
            cells[np.uint64((bits >> 1) * width >> 31)] += values[i] * (1 - 2 * (bits & 1))
    return table


@njit(cache=True, nogil=True)
def unsketch(table: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each value's estimate: the lower median of its cells."""
    rows, width = table.shape
    estimates, seen = np.empty(count, np.float32), np.empty((rows, 256), np.float32)
    for start in range(0, count, 256):
        size = min(256, count - start)
        for row in range(rows):
            row_seed = mix(row, seed)
            for i in range(size):
                bits = mix(start + i, row_seed)
                seen[row, i] = table[row, (bits >> 1) * width >> 31] * (1 - 2 * (bits & 1))
            for at in range(row, 0, -1):  # an insertion sort of every column at once
                for i in range(size):
                    low, high = seen[at - 1, i], seen[at, i]
                    seen[at - 1, i], seen[at, i] = min(low, high), max(low, high)
        for i in range(size):
            estimates[start + i] = seen[(rows - 1) // 2, i]
    return estimates
