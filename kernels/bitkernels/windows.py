"""What a convolution does around its product: gather windows, and threshold the sums."""

import numpy as np
from numba import njit, prange


@njit(cache=True, nogil=True, parallel=True)
def gather_windows(
    x: np.ndarray, kernel: tuple, stride: tuple, padding: tuple, dilation: tuple, out: np.ndarray
) -> None:
    """`x` [n, height, width, c] to `out` [n, out height, out width, taps * c]. Padding gives 0."""
    _, height, width, depth = x.shape
    for line in prange(len(out) * out.shape[1]):
        image, row = np.int64(line) // out.shape[1], np.int64(line) % out.shape[1]
        for column in range(out.shape[2]):
            window = out[image, row, column]
            for tap in range(kernel[0] * kernel[1]):
                y = row * stride[0] - padding[0] + tap // kernel[1] * dilation[0]
                z = column * stride[1] - padding[1] + tap % kernel[1] * dilation[1]
                if 0 <= y < height and 0 <= z < width:
                    for c in range(depth):
                        window[np.uint64(tap * depth + c)] = x[image, np.uint64(y), np.uint64(z), c]
                else:
                    for c in range(depth):
                        window[np.uint64(tap * depth + c)] = 0


@njit(cache=True, nogil=True, parallel=True)
def to_dots(
    differences: np.ndarray, bases: np.ndarray, edge_of: np.ndarray, out: np.ndarray
) -> None:
    """`bases[edge] - 2 * differences`, [places, channels]. `edge_of` repeats for each image."""
    for place in prange(len(out)):
        base = bases[edge_of[np.int64(place) % len(edge_of)]]
        for c in range(out.shape[1]):
            out[place, c] = base[c] - 2 * differences[place, c]


@njit(cache=True, nogil=True, parallel=True)
def threshold_bits(
    differences: np.ndarray,
    limits: np.ndarray,
    edge_of: np.ndarray,
    flips: np.ndarray,
    out: np.ndarray,
) -> None:
    """Pack `differences <= limits[edge]`, xor `flips`, into uint32 `out` [places, words]."""
    channels = differences.shape[1]
    for place in prange(len(out)):
        limit, found = limits[edge_of[np.int64(place) % len(edge_of)]], differences[place]
        for word in range(out.shape[1]):
            bits = np.uint32(0)
            for c in range(min(32, channels - 32 * word)):
                at = np.uint64(32 * word + c)
                bits = np.uint32(
                    bits | np.uint32(np.uint32(found[at] <= limit[at]) << np.uint32(c))
                )
            out[place, word] = bits ^ flips[word]


@njit(cache=True, nogil=True)
def logic(operation: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """And (0), or (1) or xor (2) of flat packed words."""
    out = np.empty_like(a)
    for i in range(len(a)):
        out[i] = a[i] & b[i] if operation == 0 else a[i] | b[i] if operation == 1 else a[i] ^ b[i]
    return out
