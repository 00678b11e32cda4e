"""`adjust`: move bits between the layers of a result, from what is seen in use."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment
from pipeline.allocate.problem import Problem
from pipeline.allocate.table import Table
from pipeline.api import inputs
from pipeline.api.compression import scratch_cache
from pipeline.api.result import Result, result_of
from pipeline.engine import steps
from pipeline.engine.chain import run_chain
from pipeline.engine.evaluate import evaluate, layer_figures
from pipeline.engine.job import Job
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import entry_name
from pipeline.engine.search import SearchSpec
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.console import Listener, reporting_to
from pipeline.support.errors import UserError, suggestion
from pipeline.support.sizes import check_numbers


def adjust(
    result: Result,
    data: Iterable[Any] | None = None,
    *,
    errors: Mapping[str, float] | None = None,
    latencies: Mapping[str, float] | None = None,
    cost_weight: float = 0.1,
    max_batches: int = 256,
    progress: Listener | None = None,
) -> Result:
    """A new result within the same budget. Only the layers whose scheme changes are rounded again.

    `data` is a sample of live inputs. `errors` are layers' relative output errors as seen in use.
    `latencies` are layers' times in any unit; each is taken to scale with the layer's bytes, and
    their whole is worth `cost_weight` nats.
    """
    if not (result.made and result.made.calibrated and result.table):
        raise UserError("Only a result of `compress` or `adjust` can be adjusted.")
    if data is None and not errors and not latencies:
        raise UserError("adjust needs live `data`, observed `errors` or observed `latencies`.")
    errors, latencies, now = errors or {}, latencies or {}, result.plan.layers
    _check_figures(errors, latencies, now)
    check_numbers({"errors": errors, "latencies": latencies, "cost_weight": cost_weight})
    total_latency = sum(latencies.values()) or 1

    def price(layer: Layer, scheme: Scheme) -> float:
        sizes = [s.size_bytes(layer.rows, layer.cols) for s in (scheme, now[layer.name])]
        return cost_weight * latencies.get(layer.name, 0) / total_latency * sizes[0] / sizes[1]

    model, calibrated, table = result.source, result.made.calibrated, result.table
    budget = result.metrics["budget_bytes"] or result.metrics["bytes"]
    with reporting_to(progress), scratch_cache() as cache:
        job, multipliers = _plain(result.made.job, budget, result.plan.cache), {}
        job = replace(job, cache=cache)
        if errors:
            held_out = calibrated.batches.report[0]
            figures = layer_figures(model, job.placement, result.export, held_out)
            for name, error in errors.items():
                multipliers[name] = (error / max(figures[name]["output_error"], 1e-6)) ** 2
        if data is not None:
            given = inputs.take_batches(data, max_batches)
            live = inputs.GivenBatches(model, given, job.options.quantize.checks_itself)
            job = replace(job, data=live, notes=live.notes)
            calibrated, table = _recalibrated(job, calibrated, now)
        problem = Problem(job.choices, table, job.options.search.protect_above)
        job.limits.check_reach(problem.smallest, model)
        plan = problem.solve(budget, multipliers, price if latencies else None)
        job = replace(job, table=table, search=SearchSpec(given=plan))
        adjusted = result_of(run_chain(job, details=False, calibrated=calibrated))
        if data is not None:
            batches, arithmetic = calibrated.batches.report, job.target.reader.input_rounding
            reference = Reference.measure(calibrated.original, job.placement, batches, arithmetic)
            before = evaluate(reference, result.export, result.metrics["bytes"])[0]
            adjusted.measured["before"] = before
    adjusted.changed = [name for name in plan if plan[name] != now[name]]
    return adjusted


def _check_figures(
    errors: Mapping[str, float], latencies: Mapping[str, float], plan: Assignment
) -> None:
    for name, value in (*errors.items(), *latencies.items()):
        if name not in plan:
            raise UserError(
                f"{name} is no layer.{suggestion(name, plan)} `result.plan` lists them."
            )
        if not 0 <= value < math.inf:
            raise UserError(f"The figure for {name} is {value}. Give finite ones of 0 or more.")


def _plain(job: Job, budget_bytes: int, attention: str) -> Job:
    """The job for one size, with no trials, no baseline and no saved table."""
    options = job.options.with_keys(
        {"objective.bits": None, "search.setting_trials": 0, "evaluate.uniform": False}
    )
    limits = Limits({"The budget": budget_bytes}, replace(job.limits.memory, caches=(attention,)))
    return replace(job, options=options, limits=limits, table=None, notes=[])


def _recalibrated(
    job: Job, old: steps.Calibrated, kept: Assignment
) -> tuple[steps.Calibrated, Table]:
    """On the job's data, with the `kept` plan's roundings and the smoothing that they assume."""
    model = old.rounder.model
    batches = job.data.batches(model, job.placement, {})
    spec = replace(old.rounder.calibration.spec, gradient_batches=len(batches.fit), smoothed=())
    new = replace(steps.calibrated_on(job, model, batches, spec, {}), original=old.original)
    names = {entry_name(layer, kept[layer.name]) for layer in model.layers}
    new.rounder.cache.update({k: entry for k, entry in old.rounder.cache.items() if k in names})
    return new, Table.load(steps.sensitivity_step(job, new) / steps.TABLE)
