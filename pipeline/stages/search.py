"""Stage 3: from the table and the objectives to a plan, its uniform baseline and the frontier."""

from pathlib import Path
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from pipeline.allocate.journals import Journal
from pipeline.allocate.plan import Assignment, Plan, assignment_digest, names
from pipeline.allocate.problem import HIGH_PRECISION_BITS, Price, Problem
from pipeline.allocate.search import Search, plan_of
from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import digest, read_json, write_json
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.stages import cluster, judge, rounder, sensitivity
from pipeline.stages.run import Run

VERSION = 1
PLAN, UNIFORM, SUMMARY, FRONTIER = "plan.json", "uniform.json", "search.json", "frontier"
_CURVE_POINTS = 16


def key(run: Run) -> str:
    search, given = run.config.search, run.given_plan
    goal = (vars(run.limits), search.trials, search.frontier, run.config.hardware)
    plan = given and assignment_digest(given.layers)
    return digest(_problem_key(run), goal, plan, run.checkpoint.name)


def execute(run: Run) -> Path:
    if (folder := run.store.path("search", key(run))).is_dir():
        return folder
    # Searched outside the store's lock, so that runs which want the same study share its trials.
    options = run.config.search
    if run.config.cluster.address and (trials := options.trials + options.frontier):
        sensitivity.execute(run)
        helpers = min(trials + 2, cluster.places(run.config, run.threads))
        cluster.spread(run, _take_part, range(helpers), "search")
    plans, summary = _search(run)

    def build(folder: Path) -> None:
        for name, layers in plans.items():
            run.plan(layers).save(folder / name)
        write_json(folder / SUMMARY, summary)

    return run.store.build("search", key(run), build)


def _take_part(run: Run, number: int) -> None:
    _search(run)


def plan(run: Run, name: str = PLAN) -> Plan:
    return Plan.load(execute(run) / name)


def summary(run: Run) -> dict[str, Any]:
    return read_json(execute(run) / SUMMARY)


def _problem_key(run: Run) -> str:
    """Everything that decides what a trial's parameters mean and score."""
    units = [([x.name for x in u.layers], [s.name for s in u.schemes]) for u in run.choices.units]
    rules = (run.target.name, run.target.fixed_bytes(), units, run.config.search.protect_above)
    return digest(VERSION, judge.VERSION, sensitivity.key(run), rounder.key(run), rules)


def _latency(run: Run, problem: Problem) -> Price | None:
    """Milliseconds a token for a layer in a scheme, where the hardware profile can say."""
    hardware = run.config.hardware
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


def _price(run: Run, cost: Price) -> Price | None:
    if (weight := run.limits.cost_weight) is None:
        return None
    original = sum(cost(layer, layer.original) for layer in run.source.layers)
    return lambda layer, scheme: weight * cost(layer, scheme) / original


def _search(run: Run) -> tuple[dict[str, Assignment], dict[str, Any]]:
    options, limits = run.config.search, run.limits
    problem = Problem(run.choices, sensitivity.table(run), options.protect_above)
    latency = _latency(run, problem)

    def journal(*parts: Any) -> Journal:
        priced = run.config.hardware if limits.cost_weight else None
        path = run.store.path("studies", digest(_problem_key(run), priced, parts) + ".log")
        return Journal(path, run.config.cluster.studies)

    search = Search(problem, judge.StoredJudge(run), options.trials, run.config.seed, journal)
    trials: list[FrozenTrial] = []
    if run.given_plan:
        chosen = run.given_plan.layers
    else:
        run.check_reach(problem.smallest)
        log.info("search: choosing a scheme for each layer")
        chosen, trials = search.choose(limits, _price(run, latency or run.target.tensor_bytes))
    plans = {PLAN: chosen}
    # The baseline gets what the plan was allowed or, if quality set the size, what it took.
    by_size = limits.quality_nats is None and not limits.cost_weight and not run.given_plan
    allowed = limits.max_bytes if by_size and limits.max_bytes else problem.size(chosen)
    if uniform := problem.uniform(allowed):
        plans[UNIFORM] = uniform[1]
    frontier = []
    for number, trial in enumerate(search.frontier(options.frontier) if options.frontier else ()):
        plans[file := f"{FRONTIER}/{number:02}.json"] = plan_of(trial)
        frontier.append(_record(trial) | {"plan": file})
    result = {
        "format": "bitbudget-search",
        "version": 1,
        "uniform": uniform[0] if uniform else None,
        "trials": [_record(t) | {"chosen": t.user_attrs["plan"] == names(chosen)} for t in trials],
        "frontier": frontier,
        "curve": _predicted_curve(problem),
        "notes": problem.notes,
    }
    if latency:
        result["latency_ms"] = sum(latency(x, chosen[x.name]) for x in problem.layers)
    return plans, result


def _record(trial: FrozenTrial) -> dict[str, Any]:
    figures = {name: value for name, value in trial.user_attrs.items() if name != "plan"}
    return figures | {"culled": trial.state == TrialState.PRUNED, "parameters": trial.params}


def _predicted_curve(problem: Problem) -> list[dict[str, float]]:
    high = problem.size(problem.narrowest(HIGH_PRECISION_BITS))
    sizes = np.unique(np.geomspace(problem.smallest, high, _CURVE_POINTS).round().astype(int))
    plans = [problem.solve(int(size)) for size in sizes]
    return [{"bytes": problem.size(plan), "kl": problem.predict(plan)} for plan in plans]
