"""Step 3: from the table and the limits to a plan, its uniform baseline and the frontier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from optuna.trial import FrozenTrial, TrialState

from pipeline.allocate.choices import Choices
from pipeline.allocate.hardware import Hardware
from pipeline.allocate.journals import Journal
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment, assignment_digest, names
from pipeline.allocate.problem import HIGH_PRECISION_BITS, Price, Problem
from pipeline.allocate.search import BASELINES, Search, plan_of
from pipeline.allocate.table import Table
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounder
from pipeline.formats.schemes import Scheme
from pipeline.models.arithmetic import Arithmetic
from pipeline.models.divergence import Divergence, joined
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.notes import notes_to_json
from pipeline.support.tensorfiles import TensorCache

_CURVE_POINTS = 16


@dataclass(frozen=True)
class SearchSpec:
    trials: int = 0
    frontier: int = 0
    protect_above: float | None = None
    hardware: Hardware | None = None
    seed: int = 0
    given: Assignment | None = None  # a plan to take, in place of choosing one
    stops_early: bool = True

    def measures(self, limits: Limits) -> bool:
        """Whether any plan will be run, which needs a calibration."""
        chooses_by_measuring = self.trials or limits.quality_nats is not None
        return bool(self.frontier or (chooses_by_measuring and not self.given))


@dataclass(frozen=True)
class SearchResult:
    plan: Assignment
    uniform: Assignment | None
    frontier: dict[str, Assignment]  # by the name of its file
    summary: dict[str, Any]


class PlanScorer:
    """Measures plans on the search split, each once, as the target's runtime would run them."""

    def __init__(
        self,
        original: Model,
        rounder: Rounder,
        batches: Sequence[Any],
        cache: TensorCache,
        arithmetic: Arithmetic,
    ) -> None:
        self._rounder, self._batches, self._cache = rounder, batches, cache
        self._model, self._arithmetic = original, arithmetic
        self._first = max(1, len(batches) // 4)
        self._references: dict[int, Reference] = {}  # by their first batch

    def prepare(self, *plans: Assignment) -> None:
        self._rounder.round(*plans)

    def first_rows(self, schemes: Assignment) -> Divergence:
        return self._compare(schemes, slice(0, self._first))

    def measure(self, schemes: Assignment) -> Divergence:
        return joined([self.first_rows(schemes), self._compare(schemes, slice(self._first, None))])

    def attribute(self, schemes: Assignment) -> dict[str, float]:
        """The rows that trials are pruned on stay unseen."""
        if (name := f"{assignment_digest(schemes)}-shares") not in self._cache:
            weights = self._rounder.weights(schemes)
            shares = self._original(slice(self._first, None)).attribute(weights)
            self._cache[name] = {layer: torch.tensor(share) for layer, share in shares.items()}
        return {layer: float(share) for layer, share in sorted(self._cache[name].items())}

    def _compare(self, schemes: Assignment, batches: slice) -> Divergence:
        if (name := f"{assignment_digest(schemes)}-{batches.start}") not in self._cache:
            weights = self._rounder.weights(schemes)
            self._cache[name] = vars(self._original(batches).compare(weights, "search, measuring"))
        return Divergence(**self._cache[name])

    def _original(self, batches: slice) -> Reference:
        if batches.start not in self._references:
            model, placement = self._model, self._rounder.placement
            measured = Reference.measure(
                model, placement, self._batches[batches], self._arithmetic, self._cache
            )
            network = next(iter(self._references.values()), measured).network  # one head is held
            self._references[batches.start] = replace(measured, network=network)
        return self._references[batches.start]


def search(
    table: Table,
    choices: Choices,
    limits: Limits,
    spec: SearchSpec,
    scorer: PlanScorer | None,
    journal: Callable[..., Journal],
) -> SearchResult:
    """`scorer` is needed if `spec.measures`. `journal` is as for `Search`."""
    problem = Problem(choices, table, spec.protect_above)
    studies = Search(problem, scorer, spec.trials, spec.seed, journal, spec.stops_early)  # type: ignore[arg-type]
    latency = _latency(spec.hardware, problem)
    chosen, trials = spec.given, list[FrozenTrial]()
    if chosen is None:
        limits.check_reach(problem.smallest, choices.target.source)
        price = _price(latency or choices.target.tensor_bytes, limits.cost_weight, problem.layers)
        chosen, trials = studies.choose(limits, price)

    # The baseline gets what the plan was allowed or, if quality set the size, what it took.
    by_size = limits.quality_nats is None and not limits.cost_weight and not spec.given
    uniform = problem.uniform(
        limits.max_bytes if by_size and limits.max_bytes else problem.size(chosen)
    )
    points = studies.frontier(spec.frontier) if spec.frontier else []
    frontier = {f"frontier/{number:02}.json": trial for number, trial in enumerate(points)}
    summary = {
        "format": "bitbudget-search",
        "version": 1,
        "uniform": uniform[0] if uniform else None,
        "uniform_prediction": uniform and _against(problem, uniform[1], chosen),
        "trials": [_record(t) | {"chosen": t.user_attrs["plan"] == names(chosen)} for t in trials],
        "frontier": [_record(trial) | {"plan": file} for file, trial in frontier.items()],
        "curve": _predicted_curve(problem),
        "notes": notes_to_json(problem.notes),
    }
    if 0 < len(trials) < BASELINES + spec.trials:
        log.info(f"search: stopped after trial {len(trials)}, since more are unlikely to pay")
    if latency:
        summary["latency_ms"] = sum(latency(x, chosen[x.name]) for x in problem.layers)
    plans = {file: plan_of(trial) for file, trial in frontier.items()}
    return SearchResult(chosen, uniform[1] if uniform else None, plans, summary)


def _against(problem: Problem, other: Assignment, plan: Assignment) -> dict[str, float] | None:
    """Another plan's bytes, and how many times the plan's loss it should have.

    None for an edited plan with schemes that the table lacks.
    """
    is_known = all((name, scheme.name) in problem.predicted for name, scheme in plan.items())
    if not (is_known and problem.loss(plan) > 0):
        return None
    return {"bytes": problem.size(other), "excess": problem.loss(other) / problem.loss(plan)}


def _latency(hardware: Hardware | None, problem: Problem) -> Price | None:
    """Milliseconds a token for a layer in a scheme, where the hardware profile can say."""
    if hardware is None or not hardware.has_latency:
        return None

    def latency_ms(layer: Layer, scheme: Scheme) -> float:
        time = hardware.latency_ms(layer, scheme, problem.calls[layer.name])
        if time is None:
            raise UserError(
                f"There is no latency for {scheme.name} in {hardware.name}. Add it to "
                "hardware.ns_per_weight, or set hardware.bandwidth_gb_s."
            )
        return time

    return latency_ms


def _price(cost: Price, weight: float | None, layers: Sequence[Layer]) -> Price | None:
    if weight is None:
        return None
    original = sum(cost(layer, layer.original) for layer in layers)
    return lambda layer, scheme: weight * cost(layer, scheme) / original


def _record(trial: FrozenTrial) -> dict[str, Any]:
    figures = {name: value for name, value in trial.user_attrs.items() if name != "plan"}
    return figures | {"culled": trial.state == TrialState.PRUNED, "parameters": trial.params}


def _predicted_curve(problem: Problem) -> list[dict[str, float]]:
    high = problem.size(problem.narrowest(HIGH_PRECISION_BITS))
    sizes = np.unique(np.geomspace(problem.smallest, high, _CURVE_POINTS).round().astype(int))
    plans = [problem.solve(int(size)) for size in sizes]
    return [{"bytes": problem.size(plan), "kl": problem.loss(plan)} for plan in plans]
