"""A compressed model in memory."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.allocate.plan import Plan
from pipeline.allocate.table import Table
from pipeline.engine.chain import Results
from pipeline.engine.evaluate import size_metrics
from pipeline.engine.quantize import Export
from pipeline.engine.steps import TABLE
from pipeline.formats.schemes import Encoded
from pipeline.models.divergence import useless_warning
from pipeline.models.model import Model
from pipeline.support import manifest
from pipeline.support.console import reporting_to
from pipeline.support.errors import GateError, UserError
from pipeline.support.notes import Note, log_notes
from pipeline.targets.serving import FLOAT_CACHE

_SINGLE_FILES = (".safetensors", ".gguf")


@dataclass
class Result:
    source: Model = field(repr=False)  # with its outliers smoothed, if they were
    export: Export = field(repr=False)
    notes: list[Note] = field(default_factory=list)  # fallbacks, and what was left alone
    measured: dict[str, Any] = field(default_factory=dict, repr=False)
    changed: list[str] = field(default_factory=list, repr=False)  # the layers that `adjust` moved
    table: Table | None = field(default=None, repr=False)  # the sensitivities
    frontier: list[Plan] = field(default_factory=list, repr=False)
    sizes: list["Result"] = field(default_factory=list, repr=False)  # all that `bits` listed
    made: Results | None = field(default=None, repr=False)  # what `adjust` carries on from

    @cached_property
    def model(self) -> nn.Module:
        """An ordinary module that computes what the saved file does, with expanded weights."""
        return self.source.rebuilt(self.export).to(self.source.home)

    @cached_property
    def encoded(self) -> dict[str, Encoded]:
        """Each layer's codes and scales."""
        return {layer.name: self.export.encoded(layer) for layer in self.source.layers}

    @property
    def plan(self) -> Plan:
        cache = self.measured.get("serving", {}).get("cache", FLOAT_CACHE)
        return replace(self.export.plan, cache=cache)

    @property
    def metrics(self) -> dict[str, Any]:
        """The saved file's exact size, and whatever was measured."""
        size = self.export.target.file_bytes(self.plan.layers)
        return size_metrics(self.source, size) | self.measured

    def save(self, path: str | Path) -> Path:
        """Write the target's folder, or its one file if the name says so. Other files are kept."""
        place, target = Path(path).expanduser().absolute(), self.export.target
        ending = Path(target.file).suffix  # the target has no folder
        if place.suffix in _SINGLE_FILES and place.suffix != target.suffix:
            raise UserError(
                f"A result for target={target.name} is no {place.suffix} file. Name a folder."
            )
        if ending and place.suffix != ending:
            place /= target.file
        with reporting_to(None):
            save_model(place, self.export.write)
        return place


def save_model(path: Path, write: Callable[[Path], object]) -> None:
    """`write` makes a folder or, if the name ends in .safetensors or .gguf, one file."""
    if path.suffix in _SINGLE_FILES:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Choose another path.")
        manifest.check(path.parent, path.name, [glob.escape(path.name)])
        with manifest.staging(path.parent) as scratch:
            write(scratch / path.name)
            manifest.install(scratch, path.name)
    else:
        manifest.check(path, "model", ["config.json"])  # the folder may hold another model
        with manifest.staging(path) as scratch:
            write(scratch)
            manifest.install(scratch, "model")


def result_of(everything: Sequence[Results]) -> Result:
    """The largest size. Call it while the chain's cache is open."""
    *smaller, largest = sizes = [_result(results) for results in everything]
    largest.sizes = sizes if smaller else []
    log_notes(note for size in sizes for note in size.notes)
    if breaches := [breach for size in sizes for breach in size.metrics["gate"]["breaches"]]:
        raise GateError(
            f"The result fails the quality gate: {'; '.join(breaches)}. It is this error's "
            "`result`. Loosen the limit, raise the budget, or give more data.",
            largest,
        )
    return largest


def _result(results: Results) -> Result:
    assert results.calibrated and results.export
    metrics, notes = results.metrics(), [*results.job.notes, *results.notes()]
    if warning := useless_warning(metrics):
        notes.append(Note(warning))
    return Result(
        results.calibrated.rounder.model,
        results.export,
        notes,
        metrics,
        table=Table.load(results.folders["sensitivity"] / TABLE),
        frontier=list(map(Plan.load, sorted(results.folders["search"].glob("frontier/*.json")))),
        made=results,
    )
