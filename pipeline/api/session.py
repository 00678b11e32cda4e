"""What one calibration in memory has measured, and the plans that follow from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.solver import Options
from pipeline.allocate.choices import Choices
from pipeline.allocate.plan import Assignment
from pipeline.allocate.table import Table, frame_of, layer_rows
from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.formats.schemes import Encoded
from pipeline.models import tasks, whole
from pipeline.models.curvature import Curvature
from pipeline.models.input_errors import Found, InputErrors, formats_of, quantizer
from pipeline.models.module import ModuleSource

_SAMPLED_ROWS = 128


def take_batches(data: Iterable[Any] | Tensor, most: int) -> list[Any]:
    """As float32 on the CPU. A lone tensor or mapping is one batch."""
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UserError("data must be an iterable of batches, such as a DataLoader or a list.")
    lone = isinstance(data, Tensor | Mapping)
    batches = [tasks.moved(batch) for batch in islice([data] if lone else data, most)]
    if not batches:
        raise UserError("data holds no batches. A generator can be read only once.")
    if isinstance(batches[0], str):
        raise UserError(
            "data holds strings. Tokenize them: a batch is what the model is called on."
        )
    return batches


def open_source(model: nn.Module, task: str, batch: Any) -> ModuleSource:
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    return ModuleSource(model, tasks.task_of(model, task, batch))


def prepared(source: ModuleSource, batches: list[Any]) -> list[Any]:
    if source.task != "seq2seq" or not hasattr(source.model, "generate"):
        return batches
    return [tasks.with_answers(source.model, batch) for batch in batches]


@dataclass(frozen=True)
class Settings:
    choices: Choices
    budget_bytes: int
    options: Options
    observer: str
    loss: tasks.Loss | None
    seed: int


@dataclass(frozen=True)
class Session:
    source: ModuleSource
    settings: Settings
    curvature: Curvature
    input_errors: Found
    table: Table

    @classmethod
    def calibrate(
        cls, source: ModuleSource, settings: Settings, batches: Sequence[Any]
    ) -> "Session":
        passes, how = partial(progress, batches), (settings.seed, settings.loss)
        factors, statistics = whole.measure(source, passes("calibrate"), *how)
        curvature = Curvature(lambda layer, part: factors.get(f"{layer.name}/{part}"))
        schemes = {x.name: unit.schemes for unit in settings.choices.units for x in unit.layers}
        found: Found = {}
        if formats := formats_of(scheme for own in schemes.values() for scheme in own):
            errors = InputErrors(formats, settings.observer)
            count = whole.measure_inputs(source, partial(passes, "activations"), errors, *how)
            found = errors.results(source, curvature, count)
        rows = [
            row
            for layer in progress(source.layers, "sensitivity")
            for row in layer_rows(
                settings.choices.target,
                layer,
                schemes[layer.name],
                source.weight(layer),
                curvature,
                settings.options,
                _SAMPLED_ROWS,
                statistics[layer.name]["calls"],
                found,
            )
        ]
        table = Table(frame_of(rows), type(source.model).__name__, source.weights_id, "native")
        return cls(source, settings, curvature, found, table)

    def round(
        self, schemes: Assignment, kept: Mapping[str, Encoded]
    ) -> tuple[dict[str, Encoded], list[str]]:
        """The layers, and notes on fallbacks. Those `kept` in the same scheme are not touched."""
        encoded, notes = {}, []
        for layer in progress(self.source.layers, "quantize"):
            name, scheme = layer.name, schemes[layer.name]
            if name in kept and kept[name].whole_scheme == scheme:
                encoded[name] = kept[name]
                continue
            solver = self.curvature.solver(layer, self.settings.options)
            found = solver.solve(self.source.weight(layer), scheme)
            encoded[name] = replace(found, inputs=quantizer(self.input_errors, layer, scheme))
            if solver.fallback:
                notes.append(f"{name} {solver.fallback}.")
        return encoded, notes

    @torch.no_grad()
    def score(self, network: Any, batches: Sequence[Any]) -> dict[str, float]:
        source, loss = self.source, self.settings.loss
        found = whole.Batches(source, batches).compare(network, "evaluate").summary(source.task)
        for name, run in (("loss", network), ("original_loss", source.network())) if loss else ():
            values = [loss(run(batch).output, batch).mean() for batch in batches]  # type: ignore[misc]
            found[name] = float(torch.stack(values).mean())
        return found
