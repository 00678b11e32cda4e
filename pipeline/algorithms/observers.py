"""Online calibration of one tensor's range, in bounded memory."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkernels.histograms import EDGES, OCTAVE_BINS, OCTAVES, count_magnitudes, extremes
from pipeline.algorithms import thresholds
from pipeline.formats.inputs import FP8_MAX, to_fp8
from pipeline.support.errors import UserError, suggestion
from pipeline.support.files import check_format, read_json, save_state

FORMAT, VERSION = "bitbudget-observer", 2
METHODS = ("maxabs", "minmax", "ema", "percentile", "entropy", "mse")
_LARGEST_CODES = {"int8": 127, "int4": 7, "fp8": FP8_MAX}
_TYPE_NAMES = {"torch.int8": "int8", "torch.float8_e4m3fn": "fp8", "fp8_e4m3": "fp8", "e4m3": "fp8"}
_MOST_BINS = 65536
_LOCK = threading.RLock()  # not one for each observer, which could then not be copied


class Observer:
    """Watches values, and gives the scale that maps them to codes.

    `max_code` replaces the type's largest code. `bins` is 512 for percentile, and 2048 for
    entropy and mse, unless given. These three count magnitudes in logarithmic bins, so that no
    outlier blurs the other values, and choose their limit among `bins` equal ones.
    """

    def __init__(
        self,
        method: str = "maxabs",
        dtype: str = "int8",
        *,
        max_code: float | None = None,
        percentile: float = 99.9,
        bins: int | None = None,
        momentum: float = 0.999,
    ) -> None:
        self.method = _choice("method", method, METHODS)
        self.dtype = _choice("dtype", _TYPE_NAMES.get(str(dtype).lower(), dtype), _LARGEST_CODES)
        self.max_code = _LARGEST_CODES[self.dtype] if max_code is None else max_code
        self.percentile, self.momentum = percentile, momentum
        self.bins = (512 if self.method == "percentile" else 2048) if bins is None else bins
        most = FP8_MAX if self.dtype == "fp8" else 2**23
        for name, valid, wanted in (
            ("max_code", 1 <= self.max_code <= most, f"from 1 to {most:,.0f}"),
            ("percentile", 0 < percentile <= 100, "above 0 and up to 100"),
            ("momentum", 0 <= momentum <= 1, "from 0 to 1"),
            ("bins", self.bins in range(2, _MOST_BINS + 1), f"from 2 to {_MOST_BINS:,}"),
        ):
            if not valid:
                raise UserError(f"{name}={getattr(self, name)} must be {wanted}.")
        if (self.method, self.dtype) == ("minmax", "fp8"):
            raise UserError("FP8 has no zero point. Use maxabs in place of minmax.")
        self.reset()

    def reset(self) -> None:
        with _LOCK:
            self.count = 0  # batches observed
            self.values = 0
            self.min, self.max, self._average = math.inf, -math.inf, 0.0
            self._octaves: dict[int, np.ndarray] = {}  # counts, by float32 exponent
            self._limit: float | None = None

    def observe(self, tensor: Any, name: str = "The observed tensor") -> None:
        values = torch.as_tensor(tensor).detach().to("cpu", torch.float32).contiguous()
        if not values.numel():
            return
        flat = values.view(-1).numpy()
        with _LOCK:  # numba's simplest threading layer also forbids two callers at once
            low, high = extremes(flat)
            if not (math.isfinite(low) and math.isfinite(high)):
                strays = f"{np.isnan(flat).sum()} NaN and {np.isinf(flat).sum()} inf"
                raise UserError(f"{name} holds {strays}. It was not counted: mend what made it.")
            peak = max(-low, high)
            if self.method in thresholds.METHODS:
                self._add_counts(count_magnitudes(flat))
            kept = self.momentum if self.count else 0.0
            self._add(1, len(flat), low, high, kept * self._average + (1 - kept) * peak)

    def merge(self, other: "Observer") -> "Observer":
        """Take in another worker's observations. Moving averages are weighted by their counts."""
        if other.settings != self.settings:
            raise UserError(f"Cannot merge {other.settings} into {self.settings}. Match them.")
        with _LOCK:
            if other.count:
                self._add_counts(other._counts())
                total = self._average * self.count + other._average * other.count
                average = total / (self.count + other.count)
                self._add(other.count, other.values, other.min, other.max, average)
        return self

    @property
    def max_abs(self) -> float | None:
        """The largest magnitude so far; for `ema`, the moving average of each batch's."""
        if not self.count:
            return None
        return self._average if self.method == "ema" else abs(max(-self.min, self.max))

    @property
    def scale(self) -> float | None:
        with _LOCK:
            if (peak := self.max_abs) is None:
                return None
            if self.method == "minmax" and peak:
                return (max(self.max, 0) - min(self.min, 0)) / (2 * self.max_code + 1)
            return max((self._clipping_limit() or peak or 1.0) / self.max_code, 1e-38)

    @property
    def histogram(self) -> np.ndarray:
        """Magnitudes in `bins` equal bins from 0. The last also holds the outliers beyond it."""
        if self.method not in thresholds.METHODS:
            return np.zeros(0, np.int64)
        return _rebinned(self._counts().ravel(), EDGES, np.linspace(0, self._top(), self.bins + 1))

    @property
    def zero_point(self) -> int | None:
        """The code that stands for 0. Only `minmax` has one other than 0."""
        if (scale := self.scale) is None:
            return None
        if self.method != "minmax" or not self.max_abs:
            return 0
        return round(-self.max_code - 1 - min(self.min, 0) / scale)

    @property
    def range(self) -> tuple[float, float]:
        """The values beyond which codes saturate."""
        scale, zero = self._calibrated()
        return (self._lowest_code - zero) * scale, (self.max_code - zero) * scale

    def quantize(self, tensor: Any) -> Tensor:
        """Saturating codes: float8_e4m3fn, or the narrowest integers that hold them."""
        (scale, zero), values = self._calibrated(), torch.as_tensor(tensor).detach().float()
        if values.isnan().any():
            raise UserError("The tensor holds NaN, which no code stands for. Mend what made it.")
        codes = self.round(values / scale + zero)
        if self.dtype == "fp8":
            return to_fp8(codes)
        wide = torch.int16 if self.max_code < 2**15 else torch.int32
        return codes.to(torch.int8 if self.max_code < 2**7 else wide)

    def dequantize(self, codes: Any) -> Tensor:
        scale, zero = self._calibrated()
        return (torch.as_tensor(codes).float() - zero) * scale

    def round(self, units: Tensor) -> Tensor:
        """The nearest codes, as floats."""
        units = units.clamp(self._lowest_code, self.max_code)
        return to_fp8(units).float() if self.dtype == "fp8" else units.round()

    @property
    def settings(self) -> dict[str, Any]:
        names = ("method", "dtype", "max_code", "percentile", "bins", "momentum")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        with _LOCK:
            seen: dict[str, Any] = {"count": self.count, "values": self.values}
            seen["average"] = self._average
            if self.count:
                seen |= {"min": self.min, "max": self.max}
            seen["limit"] = self._clipping_limit()
            seen["histogram"] = {
                str(octave): " ".join(map(str, counts.tolist()))
                for octave, counts in sorted(self._octaves.items())
            }
        return {"format": FORMAT, "version": VERSION, "settings": self.settings, **seen}

    @classmethod
    def from_state_dict(cls, state: Any, origin: Any = "The state") -> "Observer":
        check_format(state, FORMAT, VERSION, origin)
        try:
            observer = cls(**state["settings"])
            if state["count"]:
                figures = [float(state[name]) for name in ("min", "max", "average")]
                if not all(map(math.isfinite, figures)):
                    raise ValueError("a figure is not finite")
                observer._add(int(state["count"]), int(state["values"]), *figures)
            if observer.method in thresholds.METHODS:
                observer._restore_counts(state)
            elif state["histogram"]:
                raise ValueError(f"{observer.method} has no histogram")
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
            raise UserError(f"{origin} is not a whole observer ({error}). Save it again.") from None
        return observer

    def save(self, path: str | Path) -> None:
        save_state(Path(path), self.state_dict())

    @classmethod
    def load(cls, path: str | Path) -> "Observer":
        return cls.from_state_dict(read_json(Path(path)), path)

    @property
    def _lowest_code(self) -> float:
        return -self.max_code - 1 if self.method == "minmax" else -self.max_code

    def _calibrated(self) -> tuple[float, int]:
        scale, zero = self.scale, self.zero_point
        if scale is None or zero is None:
            raise UserError("The observer has seen no values, so it has no scale. Observe some.")
        return scale, zero

    def _add(self, count: int, values: int, low: float, high: float, average: float) -> None:
        self.count, self.values = self.count + count, self.values + values
        self.min, self.max = min(self.min, low), max(self.max, high)
        self._average, self._limit = average, None

    def _counts(self) -> np.ndarray:
        """[octaves, bins]. Only the octaves in use are kept, as a model has many observers."""
        counts = np.zeros((OCTAVES, OCTAVE_BINS), np.int64)
        for octave, row in self._octaves.items():
            counts[octave] = row
        return counts

    def _add_counts(self, counts: np.ndarray) -> None:
        for octave in np.flatnonzero(counts.sum(1)).tolist():
            self._octaves[octave] = self._octaves.get(octave, 0) + counts[octave]

    def _restore_counts(self, state: dict[str, Any]) -> None:
        """The limit stays what it was when saved, until more is observed."""
        if state["version"] == 1:  # `bins` equal bins, up to 2**exponent
            histogram = np.array(state["histogram"], np.int64).reshape(self.bins)
            edges = np.linspace(0, 2.0 ** state["exponent"], self.bins + 1)
            counts = _rebinned(histogram, edges, EDGES).reshape(OCTAVES, OCTAVE_BINS)
            self._limit = self._threshold(histogram, float(edges[1]))
        else:
            counts = self._counts()
            for octave, row in state["histogram"].items():
                counts[int(octave)] = [int(count) for count in row.split()]
            self._limit = float(state["limit"]) if self.max_abs else None
        if counts.sum() != self.values or not 0 <= (self._limit or 0) <= (self.max_abs or 0):
            raise ValueError("its histogram does not match its other figures")
        self._add_counts(counts)

    def _top(self) -> float:
        """Where the equal bins end: a power of two, above the values that decide the limit."""
        counts, reach = self._counts().ravel(), self.max_abs or 0.0
        if self.method == "percentile":
            reach = EDGES[thresholds.percentile_bin(counts, self.percentile)] or reach
        elif self.method == "entropy":  # zeros aside; for mse, the farthest values weigh most
            reach = min(reach, 8 * EDGES[1 + thresholds.percentile_bin(counts[1:], 99.9)])
        return 2.0 ** math.frexp(reach)[1]

    def _threshold(self, histogram: np.ndarray, width: float) -> float | None:
        peak = self.max_abs
        return thresholds.METHODS[self.method](self, histogram, width, peak) if peak else None

    def _clipping_limit(self) -> float | None:
        if self._limit is None and self.method in thresholds.METHODS:
            self._limit = self._threshold(self.histogram, self._top() / self.bins)
        return self._limit


def _rebinned(counts: np.ndarray, edges: np.ndarray, new_edges: np.ndarray) -> np.ndarray:
    """Each bin's values are taken to be evenly spread. The last new bin has no upper end."""
    totals = np.append(0, counts.cumsum())
    below = np.interp(new_edges[:-1], edges, totals).astype(np.int64)
    return np.diff(below, append=totals[-1])


def _choice(what: str, given: Any, valid: Any) -> str:
    name = str(given).lower().replace("-", "").replace("_", "")
    if name not in valid:
        raise UserError(
            f"Unknown {what} {given!r}.{suggestion(name, valid)} Choose from {', '.join(valid)}."
        )
    return name
