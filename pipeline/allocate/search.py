"""Choose a plan: the knapsack proposes, and KL measured on the search split decides.

Optuna does not choose among layers' schemes, where almost no point would fit. It chooses
multipliers on predicted KL, and the knapsack turns each set into a plan that fits.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from pipeline.allocate.journals import Journal
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment, names
from pipeline.allocate.problem import HIGH_PRECISION_BITS, Multipliers, Price, Problem
from pipeline.allocate.study import WAVE, Outcome, Parameters, run_study
from pipeline.formats.registry import parse_scheme
from pipeline.models.divergence import Divergence
from pipeline.models.layers import Layer

_LABELS = ("knapsack", "uniform", "corrected", "sampled")  # of the slots, the last for all the rest
BASELINES = 2
_PROBE_BITS = 4
_OFFSET = 0.4  # the sampler's reach around a multiplier, in natural logarithms
_SIZING_STEPS = 5
_CLEAR_ERRORS = 2  # standard errors by which a plan wins clearly
# Trials pay where errors interact: from this KL up, or where KL is this many times the prediction.
_INTERACTING_KL, _SURPRISING_EXCESS = 0.1, 3


class Scorer(Protocol):
    """Measures plans on the search split."""

    def prepare(self, *plans: Assignment) -> None:
        """These are about to be measured."""

    def first_rows(self, schemes: Assignment) -> Divergence: ...

    def measure(self, schemes: Assignment) -> Divergence: ...

    def attribute(self, schemes: Assignment) -> Mapping[str, float]:
        """Each layer's share of the plan's measured KL."""


@dataclass
class Search:
    problem: Problem
    scorer: Scorer
    trials: int  # besides the two baselines; 0 takes the plain knapsack's plan unmeasured
    seed: int
    journal: Callable[..., Journal]  # where a study is kept, from whatever sets it apart
    stops_early: bool = False  # once further trials are unlikely to pay

    def choose(self, limits: Limits, price: Price | None) -> tuple[Assignment, list[FrozenTrial]]:
        most = limits.max_bytes or self.problem.largest
        if price or limits.quality_nats is None:
            plan, trials = self._improve(most, price, limits.cost_weight)
            if limits.quality_nats is None or limits.strain(self.scorer.measure(plan)) <= 1:
                return plan, trials
        sized = self._smallest_within(limits, most)
        plan, trials = self._improve(self.problem.size(sized))
        strain, sized_strain = (limits.strain(self.scorer.measure(p)) for p in (plan, sized))
        return plan if strain <= sized_strain else sized, trials

    def frontier(self, points: int) -> list[FrozenTrial]:
        """Plans that no other trial beats on both size and KL, from the smallest."""
        problem = self.problem
        low, high = problem.smallest, problem.size(problem.narrowest(HIGH_PRECISION_BITS))
        even = max(2, math.ceil(2 * points / 3))  # evenly spread; the sampler places the rest
        probe = problem.narrowest(_PROBE_BITS)
        given = [self._point(1) | {"size": step / (even - 1)} for step in range(even)]

        def plan_at(point: Parameters) -> Assignment:
            size = round(low * (high / low) ** point["size"])
            return problem.solve(size, self._multipliers(point, probe))

        def prepare(points: dict[int, Parameters]) -> None:
            self.scorer.prepare(*map(plan_at, points.values()))

        def evaluate(slot: int, point: Parameters, earlier: list[FrozenTrial]) -> Outcome:
            plan = plan_at(point)
            kl = float(self.scorer.measure(plan).kl.mean())
            return Outcome([problem.size(plan), kl], self._describe("frontier", plan, kl))

        space = self._space() | {"size": FloatDistribution(0, 1)}
        best: list[FrozenTrial] = []
        journal = self.journal("frontier", points)
        trials = run_study(journal, 2, space, given, points, self.seed, evaluate, prepare)
        for trial in sorted(trials, key=lambda trial: trial.values):
            if not best or trial.values[1] < best[-1].values[1]:
                best.append(trial)
        return best

    def _improve(
        self, size_bytes: int, price: Price | None = None, price_id: Any = None
    ) -> tuple[Assignment, list[FrozenTrial]]:
        problem, scorer = self.problem, self.scorer
        plain: Assignment = problem.solve(size_bytes, price=price)
        uniform = problem.uniform(problem.size(plain) if price else size_bytes)
        if uniform and not price:
            # Sized exactly, the uniform plan can fit where the knapsack's bound says it does not.
            plain = min(plain, uniform[1], key=problem.loss)
        if not self.trials:
            return plain, []

        # Below the usual probe, which serves every larger budget, some layers' errors grow much
        # faster than the prediction. Only a probe of about the right size shows which.
        probe = min(problem.narrowest(_PROBE_BITS), plain, key=problem.size)

        def cost(plan: Assignment) -> float:
            """In nats, besides what is measured."""
            return sum(price(x, plan[x.name]) for x in problem.layers) if price else 0.0

        def trails(plan: Assignment, rival: Assignment, errors: float) -> bool:
            """On the first rows, and by more than so many standard errors."""
            first = scorer.first_rows(plan)
            gaps = first.kl - scorer.first_rows(rival).kl
            return float(gaps.mean()) + cost(plan) - cost(rival) > errors * first.standard_error(
                gaps
            )

        # Where the first rows bear the prediction out, no other plan is worth a second rounding.
        settled = self.stops_early and not _interact(
            float(scorer.first_rows(plain).kl.mean()), problem.loss(plain)
        )
        measure = scorer.first_rows if settled else scorer.measure

        def plan_at(slot: int, point: Parameters) -> tuple[str, Assignment]:
            label = _LABELS[min(slot, len(_LABELS) - 1)]
            if label == "uniform":
                return ("uniform", uniform[1]) if uniform else ("knapsack", plain)
            if label == "knapsack":
                return label, plain
            return label, problem.solve(size_bytes, self._multipliers(point, probe), price)

        def prepare(points: dict[int, Parameters]) -> None:
            scorer.prepare(*(plan_at(*item)[1] for item in points.items()))

        def evaluate(slot: int, point: Parameters, earlier: list[FrozenTrial]) -> Outcome:
            label, plan = plan_at(slot, point)
            leader = _leader(earlier) if label in ("uniform", "sampled") else None
            # The uniform plan must be seen to lose, and not merely trail.
            if leader and trails(plan, plan_of(leader), _CLEAR_ERRORS * (label == "uniform")):
                gaps = scorer.first_rows(plan).kl - scorer.first_rows(plan_of(leader)).kl
                kl = max(leader.user_attrs["kl"] + float(gaps.mean()), 0.0)
                return Outcome([kl + cost(plan)], self._describe(label, plan, kl), pruned=True)
            kl = float(measure(plan).kl.mean())
            return Outcome([kl + cost(plan)], self._describe(label, plan, kl))

        journal, total = self.journal(size_bytes, price_id, settled), BASELINES + self.trials
        given = [self._point(0), {}, self._point(1)]
        counts = [BASELINES, *range(WAVE, total, WAVE), total] if self.stops_early else [total]
        for count in [1] if settled else counts:
            study = (journal, 1, self._space(), given, count, self.seed)
            trials = run_study(*study, evaluate, prepare)
            if not _may_pay(trials):
                break
        # The best of several noisy trials looks better than it is, so a small lead is no reason
        # to leave the better of the two baselines.
        best, baseline = plan_of(_leader(trials)), plan_of(_leader(trials[:BASELINES]))
        measured = measure(best)
        gap = measured.kl - measure(baseline).kl
        lead = cost(baseline) - cost(best) - float(gap.mean())
        return best if lead > _CLEAR_ERRORS * measured.standard_error(gap) else baseline, trials

    def _smallest_within(self, limits: Limits, most_bytes: int) -> Assignment:
        """Aim at a predicted KL, measure, and correct the aim by the error."""
        problem = self.problem
        point = self._point(1 if self.trials else 0)
        multipliers = self._multipliers(point, problem.narrowest(_PROBE_BITS))
        assert limits.quality_nats is not None
        aim, passing = 0.7 * limits.quality_nats, []
        for _ in range(_SIZING_STEPS):
            plan = problem.smallest_below(aim, most_bytes, multipliers)
            strain = limits.strain(self.scorer.measure(plan))
            if strain <= 1:
                passing.append(plan)
            if 0.9 <= strain <= 1:
                break
            aim *= 0.95 / max(strain, 0.25)
        return min(passing, key=problem.size, default=problem.solve(most_bytes, multipliers))

    def _corrections(self, probe: Assignment) -> dict[str, float]:
        """Measured over predicted KL, by layer, under the plan `probe`."""
        predicted = {name: self.problem.predict({name: scheme}) for name, scheme in probe.items()}
        return corrections(self.problem.layers, predicted, self.scorer.attribute(probe))

    def _space(self) -> dict[str, BaseDistribution]:
        kinds = dict.fromkeys(layer.kind for layer in self.problem.layers)
        offsets = {name: FloatDistribution(-_OFFSET, _OFFSET) for name in ("depth", *kinds)}
        return {"correction": FloatDistribution(0, 1.5), **offsets}

    def _point(self, correction: float) -> Parameters:
        return dict.fromkeys(self._space(), 0.0) | {"correction": float(correction)}

    def _multipliers(self, point: Parameters, probe: Assignment) -> Multipliers:
        layers = self.problem.layers
        corrected = self._corrections(probe) if point["correction"] else {}
        last = max(layer.block or 0 for layer in layers) or 1
        multipliers = {}
        for layer in layers:
            depth = 0 if layer.block is None else 2 * layer.block / last - 1
            offset = math.exp(point[layer.kind] + point["depth"] * depth)
            multipliers[layer.name] = offset * corrected.get(layer.name, 1) ** point["correction"]
        return multipliers

    def _describe(self, label: str, plan: Assignment, kl: float) -> dict[str, Any]:
        problem = self.problem
        figures = {"bytes": problem.size(plan), "kl": kl, "predicted_kl": problem.loss(plan)}
        return {"label": label, **figures, "plan": names(plan)}


def plan_of(trial: FrozenTrial) -> Assignment:
    return {layer: parse_scheme(name) for layer, name in trial.user_attrs["plan"].items()}


def _leader(trials: list[FrozenTrial]) -> Any:
    """The best of the trials that were not pruned, or None."""
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    return min(complete, key=lambda trial: trial.values[0], default=None)


def _may_pay(trials: list[FrozenTrial]) -> bool:
    """Whether more are worth their time: after the baselines, or after a wave."""
    leader, plain = _leader(trials).user_attrs, trials[0].user_attrs
    if len(trials) > BASELINES:
        return leader["slot"] >= max(BASELINES, len(trials) - WAVE)
    return leader["slot"] > 0 or _interact(plain["kl"], plain["predicted_kl"])


def _interact(measured_kl: float, predicted_kl: float) -> bool:
    return measured_kl > min(_INTERACTING_KL, _SURPRISING_EXCESS * predicted_kl)


def corrections(
    layers: tuple[Layer, ...], predicted: Mapping[str, float], measured: Mapping[str, float]
) -> dict[str, float]:
    """A factor for each layer that brings its predicted KL towards its measured share.

    One layer's share is noisy, the more so the smaller it is. So the factor is built from coarse
    to fine (all layers, a kind, a block, the layer), and each step is shrunk towards 1 by a prior
    worth a fixed part of the total KL.
    """
    total = sum(measured.values())
    if not total > 0 or not sum(predicted.values()) > 0:
        return dict.fromkeys(predicted, 1.0)
    factors = dict.fromkeys(predicted, total / sum(predicted.values()))
    for attribute, prior in (("kind", 0.02), ("block", 0.02), ("name", 0.02)):
        seen: dict[Any, float] = defaultdict(lambda: prior * total)  # noqa: B023
        expected = seen.copy()
        for layer in layers:
            seen[getattr(layer, attribute)] += measured[layer.name]
            expected[getattr(layer, attribute)] += factors[layer.name] * predicted[layer.name]
        for layer in layers:
            ratio = seen[getattr(layer, attribute)] / expected[getattr(layer, attribute)]
            factors[layer.name] *= min(max(ratio, 0.2), 5)
    return factors
