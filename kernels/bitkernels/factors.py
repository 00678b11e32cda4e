"""The thin factors of a low-rank gradient, each float32 [rank, length].

On so few rows, a call to LAPACK or torch costs more than its arithmetic, so each kernel does all
that lies between two large products. `factors_torch` holds their twins.
"""

import numpy as np
from numba import njit

from bitkernels.gradients import mix

_FAST = {"contract", "nsz", "reassoc", "nnan", "ninf"}

# A factor's 4-bit code c stands for LEVELS[c] times its row's peak. Singular vectors have heavy
# tails, so the levels crowd towards 0. Code 7 is exactly 0, and 15 is not used.
LEVELS = np.array([np.sign(c) * abs(c / 7) ** 1.5 for c in (*range(-7, 8), 0)], np.float32)
EDGES = (LEVELS[7:14] + LEVELS[8:15]) / 2  # between neighbouring magnitudes


@njit(cache=True, nogil=True)
def random_start(like: np.ndarray, rank: int, seed: int) -> np.ndarray:
    """Uniform noise [rank, columns of `like`] about 0."""
    noise = np.empty(rank * like.shape[1], np.float32)
    for i in range(len(noise)):
        noise[i] = np.float32(np.int32(mix(i, seed) >> 8)) * np.float32(2.0**-24) - np.float32(0.5)
    return noise.reshape(rank, -1)


@njit(cache=True, nogil=True, fastmath=_FAST)
def _dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@njit(cache=True, nogil=True, fastmath=_FAST)
def _subtract(row: np.ndarray, times: np.float32, other: np.ndarray) -> None:
    for i in range(len(row)):
        row[i] -= times * other[i]


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def _gram_schmidt(rows: np.ndarray) -> np.ndarray:
    """Turn `rows` into Q and return L, where they were L Q. A dependent row becomes zeros."""
    lower = np.zeros((len(rows), len(rows)), np.float32)
    for k in range(len(rows)):
        row, before = rows[k], _dot(rows[k], rows[k])
        for _ in range(2):  # one pass leaves a nearly dependent row far from orthogonal
            for j in range(k):
                share = _dot(row, rows[j])
                lower[k, j] += share
                _subtract(row, share, rows[j])
        after = _dot(row, row)
        if after > 1e-12 * before + 1e-30:
            lower[k, k] = np.sqrt(after)
            row *= np.float32(1) / lower[k, k]
        else:
            row[:] = 0
    return lower


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def directions(sketch: np.ndarray) -> np.ndarray:
    """Orthonormal rows with the span of `sketch`, over its peak.

    The peak has the gradient's size, so two more products with it neither underflow nor overflow.
    """
    inverse = np.float32(1) / max(np.abs(sketch).max(), np.float32(1e-36))
    rows = sketch * inverse
    _gram_schmidt(rows)
    rows *= inverse
    return rows


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def rounded_basis(sketch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of a basis B for `sketch`, and (B Bᵀ)⁻¹ B, which fits the other factor to it."""
    codes, _ = quantize_factor(directions(sketch))
    dual = factor_levels(codes, sketch.shape[1])
    lower = _gram_schmidt(dual)
    for k in range(len(dual) - 1, -1, -1):
        if lower[k, k] > 0:
            for j in range(k + 1, len(dual)):
                _subtract(dual[k], lower[j, k], dual[j])
            dual[k] *= np.float32(1) / lower[k, k]
    return codes, dual


@njit(cache=True, nogil=True, fastmath=_FAST, error_model="numpy")
def quantize_factor(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, ceil(cols / 2)] and each row's scale of least squared error.

    A row's first half is in the low four bits of its bytes, and its second half in the high ones.
    """
    count, half = rows.shape[1], (rows.shape[1] + 1) // 2
    packed, scales = np.empty((len(rows), half), np.uint8), np.zeros(len(rows), np.float32)
    codes = np.full(2 * half, 7, np.int32)
    for r in range(len(rows)):
        row, peak = rows[r], np.float32(0)
        for i in range(count):
            peak = max(peak, abs(row[i]))
        divisor, cross, norm = peak if peak > 0 else np.float32(1), np.float32(0), np.float32(0)
        for i in range(count):
            size, steps, level = abs(row[i]) / divisor, np.int32(0), np.float32(0)
            for edge in range(7):
                steps += np.int32(size > EDGES[edge])
                level = LEVELS[8 + edge] if size > EDGES[edge] else level
            codes[i] = 7 - steps if row[i] < 0 else 7 + steps
            cross += size * level
            norm += level * level
        out, high = packed[r], codes[half:]
        for i in range(half):
            out[i] = codes[i] | high[i] << 4
        scales[r] = peak * (cross / norm) if peak > 0 else 0
    return packed, scales


@njit(cache=True, nogil=True)
def factor_levels(packed: np.ndarray, count: int) -> np.ndarray:
    """[rows, count], without the scales."""
    levels, half = np.empty((len(packed), count), np.float32), packed.shape[1]
    for r in range(len(packed)):
        for shift, out in ((0, levels[r, :half]), (4, levels[r, half:])):
            for i in range(len(out)):
                out[i] = LEVELS[packed[r, i] >> shift & 15]
    return levels


@njit(cache=True, nogil=True)
def unpack_factors(
    left: np.ndarray, right: np.ndarray, scales: np.ndarray, rows: int, cols: int
) -> tuple[np.ndarray, np.ndarray]:
    """From flat codes, [rank, rows] with the scales and [rank, cols]."""
    scaled = factor_levels(left.reshape(len(scales), -1), rows)
    for k in range(len(scales)):
        scaled[k] *= scales[k]
    return scaled, factor_levels(right.reshape(len(scales), -1), cols)


@njit(cache=True, nogil=True, fastmath=_FAST)
def thin_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` for an inner size of a few, where BLAS takes longer than at 8."""
    product = np.empty((len(left), right.shape[1]), np.float32)
    for row, out in enumerate(product):
        out[:] = 0
        for k in range(len(right)):
            weight, line = left[row, k], right[k]
            for i in range(len(out)):
                out[i] += weight * line[i]
    return product
