"""Step 3: from the table and the limits to a plan, its uniform baseline and the frontier."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from pipeline.engine.estimates import longest_row
from pipeline.engine.fitting import Fit, Fitter
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounder
from pipeline.models.arithmetic import CacheRounding
from pipeline.models.batches import token_ids
from pipeline.models.divergence import Divergence, joined
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.notes import Note, caveat, notes_to_json
from pipeline.support.placement import CPU
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import Target
from pipeline.targets.serving import FLOAT_CACHE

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
    keeps_speed: bool = True

    def measures(self, limits: Limits) -> bool:
        """Whether any plan will be run, which needs a calibration."""
        has_caches = len(limits.memory.caches) > 1
        chooses_by_measuring = self.trials or limits.quality_nats is not None or has_caches
        return bool(self.frontier or (chooses_by_measuring and not self.given))


@dataclass(frozen=True)
class SearchResult:
    plan: Assignment
    cache: str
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
        target: Target,
    ) -> None:
        self._rounder, self._batches, self._cache = rounder, batches, cache
        self._model, self._arithmetic = original, target.reader.input_rounding
        self._roundings: Mapping[str, CacheRounding] = target.narrow_caches()
        self._attention = FLOAT_CACHE
        self._first = max(1, len(batches) // 4)
        self._references: dict[int, Reference] = {}  # by their first batch

    def with_cache(self, attention: str) -> "PlanScorer":
        """One that runs plans with an attention cache of this type."""
        scorer = copy.copy(self)
        scorer._attention = attention
        return scorer

    def cache_kl(self, attention: str, context: int) -> float:
        """What that type alone loses, on the rows joined into one of up to `context` tokens."""
        row = self.joined_row(context)
        if (name := f"cache-{attention}-{row.numel()}") not in self._cache:
            model, batches = self._model, [{"input_ids": row}]
            original = Reference.measure(model, self._rounder.placement, batches, cache=self._cache)
            original = replace(original, cache_rounding=self._roundings[attention])
            self._cache[name] = {"kl": original.compare(model, f"search, {attention} cache").kl}
        return float(self._cache[name]["kl"].mean())

    def joined_row(self, context: int) -> torch.Tensor:
        """[1, tokens], without padding: as many as one block can run at once.

        The fit split follows the search split, since a cache is fitted to neither.
        """
        placement, rows = self._rounder.placement, []
        room = placement.memory_bytes if placement.device == CPU else placement.device_bytes
        context = min(context, longest_row(self._model, room // 2))
        for batch in (*self._batches, *self._rounder.calibration.batches):
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            rows.append(token_ids(batch).flatten() if mask is None else token_ids(batch)[mask > 0])
        return torch.cat(rows)[None, :context]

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
        rounding = self._roundings.get(self._attention)
        name = f"{assignment_digest(schemes)}-{batches.start}" + (
            self._attention if rounding else ""
        )
        if name not in self._cache:
            weights = self._rounder.weights(schemes)
            original = replace(self._original(batches), cache_rounding=rounding)
            self._cache[name] = vars(original.compare(weights, "search, measuring"))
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
    problem, memory = Problem(choices, table, spec.protect_above), limits.memory
    fitter = Fitter(problem, limits, spec.hardware, spec.keeps_speed)
    fits, notes = list[Fit](), list[Note]()
    chosen, trials = spec.given, list[FrozenTrial]()
    if chosen is None:
        memory.check(choices.target, problem.choices.smallest_plan())
        limits.check_reach(problem.smallest, choices.target.source)
        fits = fitter.choose(scorer)
    else:
        fitter.check_speed([Fit(memory.caches[0], problem.size(chosen), chosen)])
    cache = fits[0].cache if fits else memory.caches[0]
    if fits and memory.device_bytes:
        limits = replace(limits, sizes={**limits.sizes, memory.setting: fits[0].size})
    if cache != FLOAT_CACHE:
        scorer, journal = scorer and scorer.with_cache(cache), partial(journal, cache)
    studies = Search(problem, scorer, spec.trials, spec.seed, journal, spec.stops_early)  # type: ignore[arg-type]
    if chosen is None:
        cost = fitter.latency() or choices.target.tensor_bytes
        price = fits[0].price or _price(cost, limits.cost_weight, problem.layers)
        chosen, trials = studies.choose(limits, price)
        notes += fitter.speed_note(fits[0])
        if not fitter.holds(chosen, fits[0]):
            log.info("search: the best trial does not fit the device or its speed")
            chosen = fits[0].plan
    if scorer and fits[1:]:
        notes.append(_cache_note(fits, scorer.joined_row(memory.context).numel(), memory.context))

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
        "notes": notes_to_json([*problem.notes, *notes]),
        "budget_bytes": limits.max_bytes,
        "caches": [_cache_record(fit) for fit in fits if fit.weights_kl is not None],
    }
    if 0 < len(trials) < BASELINES + spec.trials:
        log.info(f"search: stopped after trial {len(trials)}, since more are unlikely to pay")
    if latency_ms := fitter.latency_ms(chosen, cache):
        summary["latency_ms"] = latency_ms
    plans = {file: plan_of(trial) for file, trial in frontier.items()}
    return SearchResult(chosen, cache, uniform[1] if uniform else None, plans, summary)


def _against(problem: Problem, other: Assignment, plan: Assignment) -> dict[str, float] | None:
    """Another plan's bytes, and how many times the plan's loss it should have.

    None for an edited plan with schemes that the table lacks.
    """
    is_known = all((name, scheme.name) in problem.predicted for name, scheme in plan.items())
    if not (is_known and problem.loss(plan) > 0):
        return None
    return {"bytes": problem.size(other), "excess": problem.loss(other) / problem.loss(plan)}


def _cache_record(fit: Fit) -> dict[str, Any]:
    losses = {"cache_kl": fit.cache_kl, "weights_kl": fit.weights_kl}
    return {"cache": fit.cache, "bytes": fit.size, **losses}


def _cache_note(fits: Sequence[Fit], tokens: int, context: int) -> Note:
    losses = ", ".join(f"{fit.kl:.2g} with {fit.cache}" for fit in fits)
    short = f", fewer than the context's {context:,}" if tokens < context else ""
    return caveat(
        f"The attention cache is {fits[0].cache}. With the weights that each type leaves room for, "
        f"KL should be {losses}. The types were measured on {tokens:,} tokens{short}.",
        "info",
    )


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
