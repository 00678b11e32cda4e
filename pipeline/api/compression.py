"""`compress`, which takes the engine's five steps in memory, and `adjust`, which moves bits."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline import machine, memory
from pipeline.algorithms import devices
from pipeline.algorithms.observers import Observer
from pipeline.algorithms.solver import Options
from pipeline.allocate.choices import Choices, Constraints, find_choices
from pipeline.allocate.journals import Journal
from pipeline.allocate.limits import Limits, size_limits
from pipeline.allocate.plan import Assignment
from pipeline.allocate.problem import Problem
from pipeline.allocate.table import Table
from pipeline.api import inputs
from pipeline.api.result import Result
from pipeline.console import Listener, log, reporting_to
from pipeline.data.splits import DataOptions
from pipeline.engine import estimates, splits
from pipeline.engine.calibrate import CalibrationOptions, calibrate, calibration_options
from pipeline.engine.evaluate import evaluate, layer_figures
from pipeline.engine.quantize import Export, quantize
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement
from pipeline.engine.rounder import Rounder, entry_name
from pipeline.engine.search import PlanScorer, SearchOptions, search
from pipeline.engine.sensitivity import sensitivity
from pipeline.engine.sweep import loading_blocks
from pipeline.engine.verify import verify
from pipeline.errors import UserError, suggestion
from pipeline.files import digest
from pipeline.formats.lowbit import lowbit_warning
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models import tasks
from pipeline.models.divergence import useless_warning
from pipeline.models.layers import Layer
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network
from pipeline.sizes import DEFAULT_BITS, check_numbers, parse_size
from pipeline.targets.base import TargetOptions
from pipeline.targets.registry import TARGETS

_SAMPLED_ROWS = 128
_TEXT = {"samples": 64, "search_samples": 8, "report_samples": 8, "length": 512}  # of a data file
_GRADIENT_SAMPLES = 16


@dataclass(frozen=True)
class _Session:
    """What one calibration has measured, and what was asked of it."""

    rounder: Rounder
    table: Table
    report: Sequence[Any]  # the held-out batches
    choices: Choices
    budget_bytes: int


def compress(
    model: nn.Module | str | Path,
    data: Iterable[Any] | str | Path,
    *,
    bits: float | None = None,
    max_bytes: int | str | None = None,
    ratio: float | None = None,
    target: str = "native",
    trials: int = 0,
    task: str = "auto",
    loss: tasks.Loss | None = None,
    schemes: Sequence[str] | str | None = None,
    skip: Sequence[str] | str = (),
    pins: Mapping[str, str] | None = None,
    vision: bool = False,
    activations: str = "none",
    observer: str = "mse",
    bias: str = "none",
    rounding: str = "gptq",
    tokenizer: Any = None,
    device: str = "cpu",
    memory_limit: int | str | None = None,
    max_batches: int = 256,
    seed: int = 0,
    progress: Listener | None = None,
) -> Result:
    """The most faithful copy of `model` whose saved file is within every budget that is given.

    With no budget it is 6 bits a weight, or as large as the given `schemes` allow. `loss(output,
    batch)` replaces the task's own measure of what matters. `progress(what, done, total)` is
    called along the way.
    """
    _check("target", target, list(TARGETS))
    _check("activations", activations, ("none", "dynamic", "static"))
    _check("bias", bias, ("none", "int8"))
    _check("rounding", rounding, ("gptq", "nearest"))
    _check("observer", Observer(observer).method, ("maxabs", "ema", "percentile", "entropy", "mse"))
    if bits is None and max_bytes is None and ratio is None and schemes is None:
        bits = DEFAULT_BITS
    max_bytes, memory_limit = parse_size(max_bytes), parse_size(memory_limit)
    _check_positive(bits=bits, max_bytes=max_bytes, ratio=ratio, memory_limit=memory_limit)
    for name, value in (("trials", trials), ("seed", seed)):
        if not (isinstance(value, int) and 0 <= value < 2**32):
            raise UserError(f"{name}={value} must be a whole number from 0 to {2**32 - 1}.")

    given = None if isinstance(data, str | Path) else inputs.take_batches(data, max_batches)
    source = inputs.open_model(model, task, given and given[0])
    if target != "native" or tokenizer or not given:
        inputs.add_companions(source, tokenizer)
    writer = TARGETS[target](source, TargetOptions(int8_biases=bias == "int8"))
    constraints = Constraints(
        schemes=None if schemes is None else [parse_scheme(name) for name in _listed(schemes)],
        skip=_listed(skip),
        pins={pattern: parse_scheme(name) for pattern, name in (pins or {}).items()},
        activations=activations,
        vision=vision,
    )
    choices = find_choices(writer, constraints)
    smallest, largest = choices.reach()
    limits = Limits(size_limits(choices, max_bytes, ratio, bits) | {"The largest plan": largest})
    limits.check_reach(smallest, source)

    with reporting_to(progress), memory.spilling_ends(), tempfile.TemporaryDirectory() as scratch:
        limit = memory_limit or machine.available_bytes()
        batches, work, notes = _batches(source, given, data, bool(trials), seed)
        estimates.place(source, work, devices.choose(device), limit, Path(scratch))
        verify(source, batches.fit[:2], with_tail=loss is None)
        options = calibration_options(
            choices,
            None,
            constraints.skip if source.blocks else ["*"],
            observer,
            gradient_batches=batches.gradient_batches,
            seed=seed,
            loss=loss,
        )
        needed = estimates.memory_bytes(source, work, False) + estimates.kept_bytes(source, work)
        solving = Options(rounding=rounding)
        rounder, table = _measure(source, batches.fit, options, choices, solving, needed <= limit)
        scorer, study = PlanScorer(rounder, batches.search, {}), SearchOptions(trials, seed=seed)
        searched = search(
            table, choices, limits, study, scorer, lambda *key: Journal(Path(scratch, digest(key)))
        )
        rounder.round(searched.plan, searched.uniform or {})
        session = _Session(rounder, table, batches.report, choices, limits.max_bytes or largest)
        result, reference = _finish(session, searched.plan)
        result.measured["uniform"] = None
        if searched.uniform:
            baseline = _score(session, reference, _export(session, searched.uniform))
            result.measured["uniform"] = {"scheme": searched.summary["uniform"], **baseline}
    notes = [*source.notes, *writer.notes, *choices.notes, *searched.summary["notes"], *notes]
    return _noted(result, notes)


def _batches(
    model: Model, given: list[Any] | None, path: Any, searches: bool, seed: int
) -> tuple[splits.Batches, estimates.Workload, list[str]]:
    if given:
        batches, notes = inputs.split_batches(inputs.with_answers(model, given), searches)
        return batches, inputs.workload_of(given[0], len(batches.fit)), notes
    if not model.checkpoint:
        raise UserError("data must be an iterable of batches, such as a DataLoader or a list.")
    options = DataOptions(str(path), None, None, **_TEXT, seed=seed)  # type: ignore[arg-type]
    read = splits.read_data(model, options)
    log.info(read.description)
    batches = splits.make_batches(model, read, options, _GRADIENT_SAMPLES, "fp32", {})
    return batches, splits.workload(model, read, options, _GRADIENT_SAMPLES), read.notes


def _measure(
    model: Model,
    batches: Sequence[Any],
    options: CalibrationOptions,
    choices: Choices,
    solving: Options,
    keeps_hessians: bool,
) -> tuple[Rounder, Table]:
    calibration = calibrate(model, batches, options, {})
    calibration = replace(calibration, hessians={} if keeps_hessians else None)
    schemes = {layer: unit.schemes for unit in choices.units for layer in unit.layers}
    table = sensitivity(model, calibration, choices.target, schemes, solving, _SAMPLED_ROWS, {})
    return Rounder(model, calibration, solving, {}), table


def _export(session: _Session, plan: Assignment) -> Export:
    return quantize(session.rounder, plan, session.choices.target, Refinement(), [], {})


def _finish(session: _Session, plan: Assignment) -> tuple[Result, Reference]:
    model, export = session.rounder.model, _export(session, plan)
    reference = Reference.measure(model, session.report)
    measured = {"budget_bytes": session.budget_bytes} | _score(session, reference, export)
    notes = [*export.notes, *lowbit_warning(plan.values(), measured["kl"], "pipeline.distil")]
    if warning := useless_warning(measured):
        notes.append(warning)
    return Result(model, export, notes, measured, session=session), reference


def _score(session: _Session, reference: Reference, export: Export) -> dict[str, Any]:
    metrics = evaluate(reference, export, export.target.file_bytes(export.plan.layers))[0]
    if loss := session.rounder.calibration.options.loss:
        model = session.rounder.model
        metrics["loss"] = _mean_loss(model, export, session.report, loss)
        metrics["original_loss"] = _mean_loss(model, model, session.report, loss)
    return metrics


@torch.no_grad()
def _mean_loss(model: Model, weights: Weights, batches: Sequence[Any], loss: tasks.Loss) -> float:
    network = Network(model, weights)
    with loading_blocks(network), network.running():
        values = [loss(network.predict(batch)[1], batch).mean() for batch in batches]
    return float(torch.stack(values).mean())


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
    if result.session is None:
        raise UserError("Only a result of `compress` or `adjust` can be adjusted.")
    if data is None and not errors and not latencies:
        raise UserError("adjust needs live `data`, observed `errors` or observed `latencies`.")
    errors, latencies = errors or {}, latencies or {}
    session, model, now = result.session, result.source, result.plan.layers
    for name, value in (*errors.items(), *latencies.items()):
        if name not in now:
            raise UserError(f"{name} is no layer.{suggestion(name, now)} `result.plan` lists them.")
        if not 0 <= value < math.inf:
            raise UserError(f"The figure for {name} is {value}. Give finite ones of 0 or more.")
    check_numbers({"errors": errors, "latencies": latencies, "cost_weight": cost_weight})
    total_latency = sum(latencies.values()) or 1

    def price(layer: Layer, scheme: Scheme) -> float:
        sizes = [s.size_bytes(layer.rows, layer.cols) for s in (scheme, now[layer.name])]
        return cost_weight * latencies.get(layer.name, 0) / total_latency * sizes[0] / sizes[1]

    with reporting_to(progress):
        multipliers, notes = {}, list[str]()
        if errors:
            figures = layer_figures(model, result.export, session.report[0])
            for name, error in errors.items():
                multipliers[name] = (error / max(figures[name]["output_error"], 1e-6)) ** 2
        if data is not None:
            batches, _, notes = _batches(
                model, inputs.take_batches(data, max_batches), None, False, 0
            )
            session = _recalibrated(session, batches, now)
        problem = Problem(session.choices, session.table)
        Limits({"The budget": session.budget_bytes}).check_reach(problem.smallest, model)
        plan = problem.solve(session.budget_bytes, multipliers, price if latencies else None)
        adjusted, reference = _finish(session, plan)
        if data is not None:
            adjusted.measured["before"] = _score(session, reference, result.export)
    adjusted.changed = [name for name in plan if plan[name] != now[name]]
    return _noted(adjusted, [*problem.notes, *notes])


def _recalibrated(session: _Session, batches: splits.Batches, kept: Assignment) -> _Session:
    """On other data, with the roundings of the `kept` plan and the smoothing that they assume."""
    old = session.rounder
    options = replace(old.calibration.options, gradient_batches=len(batches.fit), smoothed=())
    keeps_hessians = old.calibration.hessians is not None
    rounder, table = _measure(
        old.model, batches.fit, options, session.choices, old.options, keeps_hessians
    )
    names = {entry_name(layer, kept[layer.name]) for layer in old.model.layers}
    rounder.cache.update({name: entry for name, entry in old.cache.items() if name in names})
    return replace(session, rounder=rounder, table=table, report=batches.report)


def _noted(result: Result, notes: list[str]) -> Result:
    result.notes = [*notes, *result.notes]
    for note in result.notes:
        log.warning(note)
    return result


def _check(name: str, value: str, valid: Sequence[str]) -> None:
    if value not in valid:
        raise UserError(f"{name}={value!r} must be one of {', '.join(valid)}.")


def _check_positive(**numbers: Any) -> None:
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{name}={value} must be a positive number.")
    check_numbers(numbers)


def _listed(names: Sequence[str] | str) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
