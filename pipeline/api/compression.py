"""`compress`, and `adjust`, which moves a result's bits to where they are now needed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from pipeline.algorithms.observers import Observer
from pipeline.algorithms.rounding import row_losses
from pipeline.algorithms.solver import Options
from pipeline.allocate.choices import Constraints, find_choices
from pipeline.allocate.problem import Problem
from pipeline.api.result import Result
from pipeline.api.session import Session, Settings, open_source, prepared, take_batches
from pipeline.console import Listener, log, reporting_to
from pipeline.errors import UserError, suggestion
from pipeline.formats.lowbit import lowbit_warning
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models import tasks
from pipeline.models.layers import Layer
from pipeline.sizes import DEFAULT_BITS, parse_size
from pipeline.targets.base import TargetOptions
from pipeline.targets.native import Native

_HELD_OUT = 5  # one batch in this many


def compress(
    model: nn.Module,
    data: Iterable[Any],
    *,
    bits: float | None = None,
    max_bytes: int | str | None = None,
    ratio: float | None = None,
    task: str = "auto",
    loss: tasks.Loss | None = None,
    schemes: Sequence[str] | str | None = None,
    skip: Sequence[str] | str = (),
    pins: Mapping[str, str] | None = None,
    activations: str = "none",
    observer: str = "mse",
    bias: str = "none",
    rounding: str = "gptq",
    max_batches: int = 256,
    seed: int = 0,
    progress: Listener | None = None,
) -> Result:
    """The most faithful copy of `model` whose saved file is within every budget that is given.

    With no budget it is 6 bits a weight, or as large as the given `schemes` allow. `loss(output,
    batch)` replaces the task's own measure of what matters. `progress(what, done, total)` is
    called along the way.
    """
    _check("activations", activations, ("none", "dynamic", "static"))
    _check("bias", bias, ("none", "int8"))
    _check("rounding", rounding, ("gptq", "nearest"))
    _check("observer", Observer(observer).method, ("maxabs", "ema", "percentile", "entropy", "mse"))
    batches = take_batches(data, max_batches)
    source = open_source(model, task, batches[0])
    target = Native(source, TargetOptions(int8_biases=bias == "int8"))
    constraints = Constraints(
        schemes=None if schemes is None else [parse_scheme(name) for name in _listed(schemes)],
        skip=_listed(skip),
        pins={pattern: parse_scheme(name) for pattern, name in (pins or {}).items()},
        activations=activations,
    )
    choices = find_choices(target, constraints)
    if bits is None and max_bytes is None and ratio is None and schemes is None:
        bits = DEFAULT_BITS
    limits = {"bits": bits, "max_bytes": parse_size(max_bytes), "ratio": ratio}
    allowed = {
        "bits": lambda b: b * source.parameters / 8,
        "ratio": lambda r: source.size_bytes / r,
    }
    smallest, budget = choices.reach()
    for name, value in limits.items():
        if value is not None:
            if not 0 < value < math.inf:
                raise UserError(f"{name}={value} must be a positive number.")
            budget = min(budget, math.floor(allowed.get(name, float)(value)))
            _check_reach(f"{name}={value}", budget, smallest, source.parameters)
    settings = Settings(choices, budget, Options(rounding=rounding), observer, loss, seed)
    with reporting_to(progress):
        fit, held, notes = _split(prepared(source, batches))
        session = Session.calibrate(source, settings, fit)
        problem = Problem(choices, session.table)
        _check_reach("The budget", budget, problem.smallest, source.parameters)
        result = _finish(session, problem.solve(budget), held, bias == "int8")
        result.measured["uniform"] = None
        if uniform := problem.uniform(budget):
            baseline = Result(source, session.round(uniform[1], result.encoded)[0], bias == "int8")
            baseline.measured = session.score(baseline.network(), held)
            result.measured["uniform"] = {"scheme": uniform[0], **baseline.metrics}
    return _noted(result, [*target.notes, *choices.notes, *problem.notes, *notes])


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
    session, source, now = result.session, result.source, result.plan.layers
    for name, value in (*(errors or {}).items(), *(latencies or {}).items()):
        if name not in now:
            raise UserError(f"{name} is no layer.{suggestion(name, now)} `result.plan` lists them.")
        if not 0 <= value < math.inf:
            raise UserError(f"The figure for {name} is {value}. Give finite ones of 0 or more.")
    multipliers = {
        layer.name: (errors[layer.name] / max(_output_error(result, layer), 1e-6)) ** 2
        for layer in source.layers
        if errors and layer.name in errors
    }

    def price(layer: Layer, scheme: Scheme) -> float:
        share = (latencies or {}).get(layer.name, 0) / (sum((latencies or {}).values()) or 1)
        sizes = [s.size_bytes(layer.rows, layer.cols) for s in (scheme, now[layer.name])]
        return cost_weight * share * sizes[0] / sizes[1]

    with reporting_to(progress):
        held: list[Any] = []
        notes: list[str] = []
        if data is not None:
            fit, held, notes = _split(prepared(source, take_batches(data, max_batches)))
            session = Session.calibrate(source, session.settings, fit)
        problem = Problem(session.settings.choices, session.table)
        _check_reach(
            "The budget", session.settings.budget_bytes, problem.smallest, source.parameters
        )
        plan = problem.solve(
            session.settings.budget_bytes, multipliers, price if latencies else None
        )
        adjusted = _finish(session, plan, held, result.int8_biases, result)
        if held:
            adjusted.measured["before"] = session.score(result.network(), held)
    adjusted.changed = [name for name in plan if plan[name] != now[name]]
    return _noted(adjusted, [*problem.notes, *notes])


def _output_error(result: Result, layer: Layer) -> float:
    """Relative, on the calibration inputs."""
    assert result.session
    weight, hessian = result.source.weight(layer), result.session.curvature.plain(layer)
    error = result.encoded[layer.name].decode() - weight
    noise, signal = (float(row_losses(part, hessian).sum()) for part in (error, weight))
    return math.sqrt(noise / (signal or 1))


def _finish(
    session: Session, plan: Any, held: list[Any], int8_biases: bool, earlier: Result | None = None
) -> Result:
    encoded, notes = session.round(plan, earlier.encoded if earlier else {})
    result = Result(session.source, encoded, int8_biases, notes, session=session)
    result.measured["budget_bytes"] = session.settings.budget_bytes
    if held:
        result.measured |= session.score(result.network(), held)
        result.notes += lowbit_warning(plan.values(), result.measured["kl"], "pipeline.distil")
    return result


def _noted(result: Result, notes: list[str]) -> Result:
    result.notes = [*notes, *result.notes]
    for note in result.notes:
        log.warning(note)
    return result


def _split(batches: list[Any]) -> tuple[list[Any], list[Any], list[str]]:
    """Batches to fit on, batches to measure on, and a note if they are the same."""
    if len(batches) < _HELD_OUT:
        note = f"With under {_HELD_OUT} batches none is held out, so the metrics are optimistic."
        return batches, batches, [note]
    fit = [batch for index, batch in enumerate(batches, 1) if index % _HELD_OUT]
    return fit, batches[_HELD_OUT - 1 :: _HELD_OUT], []


def _check_reach(setting: str, budget: int, smallest: int, parameters: int) -> None:
    if budget < smallest:
        raise UserError(
            f"{setting} allows {budget:,} bytes, but the smallest possible file has {smallest:,} "
            f"({8 * smallest / parameters:.2f} bits a weight). Raise the budget, skip or pin "
            "fewer layers, or list narrower `schemes`."
        )


def _check(name: str, value: str, valid: Sequence[str]) -> None:
    if value not in valid:
        raise UserError(f"{name}={value!r} must be one of {', '.join(valid)}.")


def _listed(names: Sequence[str] | str) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
