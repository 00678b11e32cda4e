"""Where to clip, from magnitudes counted in equal bins, a bin's width and the largest value."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

_CANDIDATES = 128


class Settings(Protocol):
    """What these methods need of an `Observer`."""

    bins: int
    max_code: float
    percentile: float

    def round(self, units: torch.Tensor, /) -> torch.Tensor: ...


def percentile_bin(histogram: np.ndarray, percent: float) -> int:
    totals = histogram.cumsum()
    rank = math.ceil(round(totals[-1] * percent / 100, 6))
    return int(np.searchsorted(totals, max(rank, 1)))


def percentile(observer: Settings, histogram: np.ndarray, width: float, peak: float) -> float:
    """The upper edge of the bin in which the percentile falls."""
    return min((percentile_bin(histogram, observer.percentile) + 1) * width, peak)


def _codes(observer: Settings, values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """[limits, values]"""
    units = torch.from_numpy(values / limits[:, None] * observer.max_code)
    return observer.round(units.float()).double().numpy()


def mse(observer: Settings, histogram: np.ndarray, width: float, peak: float) -> float:
    """The limit of least squared error, with each bin's values spread over four points."""
    points = (np.arange(4 * observer.bins) + 0.5) * width / 4
    counts = histogram.repeat(4)
    points, counts = np.minimum(points[counts > 0], peak), counts[counts > 0]
    limits = np.geomspace(peak, min(peak, 4 * width), _CANDIDATES)
    decoded = _codes(observer, points, limits) * limits[:, None] / observer.max_code
    return float(limits[(((decoded - points) / peak) ** 2 @ counts).argmin()])


def entropy(observer: Settings, histogram: np.ndarray, width: float, peak: float) -> float:
    """The limit whose codes keep the distribution best, by KL divergence (Migacz 2017).

    The reference piles what is clipped into its last bin. The candidate spreads each code's
    count evenly over the bins of that code that are not empty.
    """
    used = int(np.flatnonzero(histogram)[-1]) + 1
    counts = histogram[:used].astype(np.float64)
    counts[0] = counts[min(1, used - 1)]  # exact zeros, as a ReLU gives, lose nothing at any limit
    # A limit that leaves a bin or less to each code would look lossless.
    fewest = min(used, max(int(observer.max_code) + 1, used // 16))
    best = (math.inf, -peak)
    for stop in np.unique(np.linspace(fewest, used, _CANDIDATES).round().astype(int)):
        reference = counts[:stop].copy()
        reference[-1] += counts[stop:].sum()
        filled = reference > 0
        codes = _codes(observer, np.flatnonzero(filled) + 0.5, np.array([float(stop)]))[0]
        cell = np.unique(codes, return_inverse=True)[1]
        spread = (np.bincount(cell, counts[:stop][filled]) / np.bincount(cell))[cell]
        p, q = reference[filled] / counts.sum(), spread / counts.sum()
        best = min(best, (float(p @ np.log(p / np.maximum(q, 1e-12))), -stop * width))
    return min(float(-best[1]), peak)


METHODS: dict[str, Callable[[Settings, np.ndarray, float, float], float]] = {
    "percentile": percentile,
    "entropy": entropy,
    "mse": mse,
}
