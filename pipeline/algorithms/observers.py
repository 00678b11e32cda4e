"""Online calibration of one tensor's range, in bounded memory."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitkernels.histograms import count_magnitudes, extremes
from pipeline.algorithms import thresholds
from pipeline.errors import UserError, suggestion
from pipeline.files import check_format, read_json, write_json
from pipeline.formats.inputs import FP8_MAX, to_fp8

FORMAT, VERSION = "bitbudget-observer", 1
METHODS = ("maxabs", "minmax", "ema", "percentile", "entropy", "mse")
_LARGEST_CODES = {"int8": 127, "int4": 7, "fp8": FP8_MAX}
_MOST_BINS = 65536
_LOCK = threading.RLock()  # not one for each observer, which could then not be copied


class Observer:
    """Watches values, and gives the scale that maps them to codes.

    `max_code` replaces the type's largest code. `bins` is 512 for percentile, and 2048 for
    entropy and mse, unless given.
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
            counted = self.method in thresholds.METHODS
            self.histogram = np.zeros(self.bins * counted, np.int64)  # of magnitudes
            # The histogram ends at 2**exponent, so growing and merging move whole bins.
            self._exponent = -160
            self._limit: float | None = None

    def observe(self, tensor: Any, name: str = "The observed tensor") -> None:
        values = torch.as_tensor(tensor).detach().to("cpu", torch.float32).contiguous()
        if not values.numel():
            return
        flat = values.view(-1).numpy()
        with _LOCK:  # numba's simplest threading layer also forbids two callers at once
            low, high = extremes(flat)
            if not (math.isfinite(low) and math.isfinite(high)):
                found = f"{np.isnan(flat).sum()} NaN and {np.isinf(flat).sum()} inf"
                raise UserError(f"{name} holds {found}. It was not counted: mend what made it.")
            peak = max(-low, high)
            if len(self.histogram):
                self._grow(math.frexp(peak)[1] if peak else self._exponent)
                self.histogram += count_magnitudes(flat, self.bins, 2.0**self._exponent)
            kept = self.momentum if self.count else 0.0
            self._add(1, len(flat), low, high, kept * self._average + (1 - kept) * peak)

    def merge(self, other: "Observer") -> "Observer":
        """Take in another worker's observations. Moving averages are weighted by their counts."""
        if other.settings != self.settings:
            raise UserError(f"Cannot merge {other.settings} into {self.settings}. Match them.")
        with _LOCK:
            if other.count:
                self._grow(other._exponent)
                self.histogram += _coarser(other.histogram, self._exponent - other._exponent)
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
            if len(self.histogram) and peak and self._limit is None:
                width = 2.0**self._exponent / self.bins
                self._limit = thresholds.METHODS[self.method](self, width, peak)
            return max((self._limit or peak or 1.0) / self.max_code, 1e-38)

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
            seen = {"count": self.count, "values": self.values, "average": self._average}
            seen |= {"min": self.min, "max": self.max} if self.count else {}
            counts = {"exponent": self._exponent, "histogram": self.histogram.tolist()}
        return {"format": FORMAT, "version": VERSION, "settings": self.settings, **seen, **counts}

    @classmethod
    def from_state_dict(cls, state: Any, origin: Any = "The state") -> "Observer":
        check_format(state, FORMAT, VERSION, origin)
        try:
            observer = cls(**state["settings"])
            observer.histogram += np.array(state["histogram"], np.int64).reshape(
                observer.histogram.shape
            )
            observer._exponent = range(-160, 129)[state["exponent"] + 160]
            if state["count"]:
                figures = [float(state[name]) for name in ("min", "max", "average")]
                if not all(map(math.isfinite, figures)):
                    raise ValueError("a figure is not finite")
                observer._add(int(state["count"]), int(state["values"]), *figures)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise UserError(f"{origin} is not a whole observer ({error}). Save it again.") from None
        return observer

    def save(self, path: str | Path) -> None:
        write_json(Path(path), self.state_dict())

    @classmethod
    def load(cls, path: str | Path) -> "Observer":
        return cls.from_state_dict(read_json(Path(path)), path)

    @property
    def _lowest_code(self) -> float:
        return -self.max_code - (self.method == "minmax")

    def _calibrated(self) -> tuple[float, int]:
        scale, zero = self.scale, self.zero_point
        if scale is None or zero is None:
            raise UserError("The observer has seen no values, so it has no scale. Observe some.")
        return scale, zero

    def _add(self, count: int, values: int, low: float, high: float, average: float) -> None:
        self.count, self.values = self.count + count, self.values + values
        self.min, self.max = min(self.min, low), max(self.max, high)
        self._average, self._limit = average, None

    def _grow(self, exponent: int) -> None:
        if exponent > self._exponent:
            self.histogram = _coarser(self.histogram, exponent - self._exponent)
            self._exponent = exponent


_TYPE_NAMES = dict.fromkeys(("fp8_e4m3", "e4m3", "torch.float8_e4m3fn"), "fp8")
_TYPE_NAMES["torch.int8"] = "int8"


def _coarser(histogram: np.ndarray, doublings: int) -> np.ndarray:
    merged = np.zeros_like(histogram)
    np.add.at(merged, np.arange(len(histogram)) >> min(doublings, 32), histogram)
    return merged


def _choice(what: str, given: Any, valid: Any) -> str:
    name = str(given).lower().replace("-", "").replace("_", "")
    if name not in valid:
        raise UserError(
            f"Unknown {what} {given!r}.{suggestion(name, valid)} Choose from {', '.join(valid)}."
        )
    return name
