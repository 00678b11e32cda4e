"""Share the device among the weights and the attention cache, at the speed that is asked for."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pipeline.allocate.hardware import Hardware
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment
from pipeline.allocate.problem import USUAL_EXCESS, Price, Problem
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.divergence import Divergence
from pipeline.models.layers import Layer
from pipeline.support.errors import UserError
from pipeline.support.notes import Note
from pipeline.targets.serving import FLOAT_CACHE, Offload

_EQUAL = 1.02  # plans within this factor of KL are equally good: no split can tell them apart
_SLACK = 1.03  # times the presets' time
_SIZE_PRECISION = 0.002
_LEAST_RATE, _MOST_RATE, _RATE_STEPS = 1e-7, 1e4, 11  # nats for a whole token's time
_BARRED = 100 * _MOST_RATE


class CacheScorer(Protocol):
    def first_rows(self, schemes: Assignment) -> Divergence: ...

    def cache_kl(self, attention: str, context: int) -> float: ...


@dataclass(frozen=True)
class Fit:
    """The best that the knapsack can do beside one type of cache."""

    cache: str
    size: int  # the bytes that the file may have
    plan: Assignment
    price: Price | None = None  # of time, which makes the plan as fast as it is
    most_ms: float = math.inf  # for a token, to keep up with the runtime's presets
    cache_kl: float | None = None  # if it was measured
    weights_kl: float | None = None  # predicted, and scaled to a plan that was measured

    @property
    def kl(self) -> float:
        return (self.cache_kl or 0) + (self.weights_kl or 0)


@dataclass(frozen=True)
class Fitter:
    problem: Problem
    limits: Limits
    hardware: Hardware | None
    keeps_speed: bool

    def choose(self, scorer: CacheScorer | None) -> list[Fit]:
        """One for each type of cache that was weighed. The best is first."""
        target, memory, fits = self.problem.choices.target, self.limits.memory, list[Fit]()
        smallest = self.problem.choices.smallest_plan()
        for cache in memory.caches:
            if memory.device_bytes and memory.lacking(target, smallest, cache):
                continue
            fits.append(fit := self._timed(cache, self._size(cache)))
            if fit.size >= self._wanted and not self._spill(fit):
                break  # a narrower cache would gain nothing
        self.check_speed(fits)
        fast = [fit for fit in fits if self._is_fast(fit.plan, fit.cache)]
        return self._ranked(fast, scorer) if fast[1:] and scorer else fast[:1]

    def holds(self, plan: Assignment, fit: Fit) -> bool:
        """A plan of the right size may still have its bytes in the wrong memory, or be too slow."""
        target, memory = self.problem.choices.target, self.limits.memory
        if memory.device_bytes and memory.lacking(target, plan, fit.cache):
            return False
        usual = self._usual_latency(self._offload(fit.plan, fit.cache))
        lags = usual and self._ms(plan, usual) > fit.most_ms
        return self._is_fast(plan, fit.cache) and not lags

    def speed_note(self, fit: Fit) -> list[Note]:
        """What keeping up with the presets has cost, if that could be seen."""
        if not (fit.price and math.isfinite(fit.most_ms)):
            return []
        least, loss = map(self.problem.loss, (self.problem.solve(fit.size), fit.plan))
        if not loss > _EQUAL * least > 0:
            return []
        cost = f"the plan should lose {loss / least:.2g} times as much as the closest one does"
        remedy = "search.keep_speed=false takes that one."
        return [Note(f"To keep the runtime's usual speed at this size, {cost}. {remedy}", "info")]

    def latency_ms(self, plan: Assignment, cache: str) -> float | None:
        """For one token, where the hardware profile can say."""
        latency = self.latency(self._offload(plan, cache))
        return latency and self._ms(plan, latency)

    def latency(self, offload: Offload | None = None) -> Price | None:
        """Milliseconds a token for a layer in a scheme, where the hardware profile can say."""
        return self._latency(self.hardware, offload)

    def _usual_latency(self, offload: Offload | None) -> Price | None:
        """By a profile that times every scheme, or else by a usual processor's, if no card runs."""
        hardware, target = self.hardware, self.problem.choices.target
        if hardware and hardware.has_latency:
            return self._latency(hardware, offload) if self._times_every_scheme else None
        if not self.keeps_speed or (hardware and hardware.host_memory_mb):
            return None
        return self._latency(Hardware(runtime=target.name, ns_per_weight=target.usual_ns), None)

    def _ms(self, plan: Assignment, latency: Price) -> float:
        return sum(latency(layer, plan[layer.name]) for layer in self.problem.layers)

    def _latency(self, device: Hardware | None, offload: Offload | None) -> Price | None:
        if device is None or not device.has_latency:
            return None
        host = Hardware(name=device.name, bandwidth_gb_s=device.host_bandwidth_gb_s)
        if any(offload or ()) and not host.has_latency:
            return None
        target, memory = self.problem.choices.target, self.limits.memory
        slower = target.repacked if device.runtime == target.name and memory.is_one_limit else {}

        def latency_ms(layer: Layer, scheme: Scheme) -> float:
            hardware = host if offload and offload.leaves(layer) else device
            scheme = parse_scheme(slower[scheme.name]) if scheme.name in slower else scheme
            time = hardware.latency_ms(layer, scheme, self.problem.calls[layer.name])
            if time is None:
                raise UserError(
                    f"There is no latency for {scheme.name} in {hardware.name}. Add it to "
                    "hardware.ns_per_weight, or set hardware.bandwidth_gb_s."
                )
            return time

        return latency_ms

    @property
    def _wanted(self) -> int:
        return min(self.limits.max_bytes or self.problem.largest, self.problem.largest)

    @property
    def _times_every_scheme(self) -> bool:
        """A profile may have been measured for a few."""
        hardware, units = self.hardware, self.problem.choices.units
        return hardware is not None and all(
            hardware.latency_ms(unit.layers[0], scheme, 1) is not None
            for unit in units
            for scheme in unit.schemes
        )

    def _size(self, cache: str) -> int:
        problem, memory = self.problem, self.limits.memory
        if not memory.device_bytes:
            return self.limits.max_bytes or problem.largest
        target = problem.choices.target
        most = min(self._wanted, memory.room(target, problem.choices.smallest_plan(), cache))
        if not memory.host_bytes:
            return most

        def largest(high: int, spills: bool) -> int:
            low, size = problem.smallest, high
            while high - low > _SIZE_PRECISION * high:
                fits = memory.fits(target, problem.solve(size), cache, spills)
                low, high = (size, high) if fits else (low, size)
                size = (low + high) // 2
            return low

        if memory.spill_bytes is None:
            return largest(most, spills=True)
        on_card, spill_bytes = largest(most, spills=False), min(memory.spill_bytes, most)
        return on_card if on_card >= spill_bytes else largest(spill_bytes, spills=True)

    def _timed(self, cache: str, size: int) -> Fit:
        """Time is priced as high as the speed needs, or as costs no quality that could be seen."""
        problem, plain = self.problem, Fit(cache, size, self.problem.solve(size))
        is_free = self.limits.quality_nats is None and not self.limits.cost_weight
        is_slow, offload = not self._is_fast(plain.plan, cache), self._offload(plain.plan, cache)
        latency = self.latency(offload) if is_slow else self._usual_latency(offload)
        if latency is None or not (is_slow or is_free):
            return plain
        whole, equal = self._ms(plain.plan, latency), _EQUAL * problem.loss(plain.plan)
        preset_ms = self._preset_ms(size, latency)
        largest = max(problem.layers, key=lambda layer: layer.parameters)

        @functools.cache
        def priced(rate: float, pinned: Scheme | None) -> Fit:
            def price(layer: Layer, scheme: Scheme) -> float:
                is_barred = pinned and layer is largest and scheme != pinned
                return _BARRED if is_barred else rate * latency(layer, scheme) / whole

            return Fit(cache, size, problem.solve(size, price=price), price, preset_ms)

        def is_fast(fit: Fit) -> bool:
            return self._is_fast(fit.plan, cache) and self._ms(fit.plan, latency) <= preset_ms

        def is_past(fit: Fit) -> bool:
            return is_fast(fit) and (not is_free or problem.loss(fit.plan) > equal)

        def around_the_mark(pinned: Scheme | None) -> list[Fit]:
            rates = _bracket(lambda rate: is_past(priced(rate, pinned)))
            return [priced(rate, pinned) for rate in rates]

        slower, faster = near = around_the_mark(None)
        # A price moves a large table in one jump, which may give up far more than the speed needs.
        if not is_fast(slower) and slower.plan[largest.name] != faster.plan[largest.name]:
            near += around_the_mark(slower.plan[largest.name])
        fit = min(filter(is_fast, near), key=lambda own: problem.loss(own.plan), default=faster)
        is_wanted = whole > preset_ms or problem.loss(fit.plan) <= equal
        is_gain = is_wanted and fit.plan != plain.plan and self.holds(fit.plan, fit)
        return fit if is_slow or is_gain else replace(plain, most_ms=max(preset_ms, whole))

    def _preset_ms(self, size: int, latency: Price) -> float:
        """The most time that a file may take, to keep up with the runtime's presets of its size."""
        problem, choices = self.problem, self.problem.choices
        if not self.keeps_speed or self.limits.min_tokens_per_s or size >= problem.largest:
            return math.inf
        times = {}
        for preset in choices.target.presets:
            narrow, wide = parse_scheme(preset.blocks), parse_scheme(preset.tables)
            blocks, tables = choices.nearest_to(narrow), choices.nearest_to(wide)
            plan = {
                x.name: (tables if x.lookup or x.head else blocks)[x.name] for x in problem.layers
            }
            wider = plan | {name: wide for name in plan if tables[name] == wide}
            ends = [(problem.size(own), self._ms(own, latency)) for own in (plan, wider)]
            shares = (1 - preset.widened, preset.widened)
            preset_bytes, ms = np.average(ends, axis=0, weights=shares)
            times[preset_bytes] = ms
        if not times:
            return math.inf
        sizes = sorted(times)
        return _SLACK * float(np.interp(size, sizes, [times[x] for x in sizes], left=math.inf))

    def _ranked(self, fits: list[Fit], scorer: CacheScorer) -> list[Fit]:
        """The likely winner is rounded and measured, which scales the predictions for the rest."""
        context, loss = self.limits.memory.context, self.problem.loss
        narrow = [fit.cache for fit in fits if fit.cache != FLOAT_CACHE]
        kls = {cache: scorer.cache_kl(cache, context) for cache in narrow}

        def scaled(excess: float) -> list[Fit]:
            return [
                replace(fit, cache_kl=kls.get(fit.cache, 0.0), weights_kl=excess * loss(fit.plan))
                for fit in fits
            ]

        likely = min(scaled(USUAL_EXCESS), key=lambda fit: fit.kl).plan
        excess = float(scorer.first_rows(likely).kl.mean()) / loss(likely) if loss(likely) else 1.0
        ranked = sorted(scaled(excess), key=lambda fit: fit.kl)
        best = min((fit for fit in ranked if fit.kl <= _EQUAL * ranked[0].kl), key=self._spill)
        return [best, *(fit for fit in ranked if fit is not best)]

    def _offload(self, plan: Assignment, cache: str) -> Offload | None:
        memory, target = self.limits.memory, self.problem.choices.target
        return memory.serving(target, plan, cache).offload if memory.host_bytes else None

    def _spill(self, fit: Fit) -> int:
        return sum(self._offload(fit.plan, fit.cache) or ())

    def _is_fast(self, plan: Assignment, cache: str) -> bool:
        least = self.limits.min_tokens_per_s
        return not least or least * (self.latency_ms(plan, cache) or 0) <= 1000

    def check_speed(self, fits: list[Fit]) -> None:
        if any(self._is_fast(fit.plan, fit.cache) for fit in fits):
            return
        fastest = 1000 / min(self.latency_ms(fit.plan, fit.cache) or math.inf for fit in fits)
        raise UserError(
            f"objective.min_tokens_per_s={self.limits.min_tokens_per_s:g} cannot be met: the "
            f"hardware profile gives the fastest plan {fastest:.4g} tokens a second. Ask for "
            "less, or take a smaller model."
        )


def _bracket(is_past: Callable[[float], bool]) -> tuple[float, float]:
    """Two close prices of time. The first is not past the mark and the second is, if any are."""
    low, high = _LEAST_RATE, _MOST_RATE
    for _ in range(_RATE_STEPS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return low, high
