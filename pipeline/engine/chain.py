"""The five steps in order, each with its result kept in the job's cache.

The command, DVC, Ray's workers and `pipeline.compress` all come through here.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.algorithms.linalg import using_threads
from pipeline.allocate.plan import Assignment, Plan
from pipeline.engine import steps
from pipeline.engine.assessment import evaluate_step, metrics_of
from pipeline.engine.job import Job
from pipeline.engine.options import Stage
from pipeline.engine.quantize import Export
from pipeline.engine.steps import PLAN, SUMMARY, UNIFORM, Calibrated
from pipeline.formats.lowbit import lowbit_warning
from pipeline.support.console import log
from pipeline.support.files import read_json
from pipeline.support.notes import Note, caveat, notes_from_json
from pipeline.targets.serving import Serving


@dataclass
class Results:
    """What the chain has made for one size."""

    job: Job
    folders: dict[Stage, Path] = field(default_factory=dict)  # in the cache, by step
    seconds: dict[str, float] = field(default_factory=dict)
    calibrated: Calibrated | None = None
    export: Export | None = None  # unless the cache had the file already

    def summary(self, step: Stage) -> dict[str, Any]:
        return read_json(self.folders[step] / SUMMARY)

    @property
    def plan(self) -> Plan:
        return Plan.load(self.folders["search"] / PLAN)

    @property
    def serving(self) -> Serving:
        plan = self.plan
        return self.job.limits.memory.serving(self.job.target, plan.layers, plan.cache)

    def metrics(self) -> dict[str, Any]:
        return metrics_of(self.job, self.plan, self.summary("search"), self.summary("evaluate"))

    def notes(self) -> list[Note]:
        """Those that the work has added to the job's own."""
        assert self.calibrated
        job, kl = self.job, self.summary("evaluate")["metrics"]["kl"]
        notes = [*self.calibrated.notes]
        for step in ("search", "quantize", "evaluate"):
            notes += notes_from_json(self.summary(step)["notes"])
        notes += lowbit_warning(self.plan.layers.values(), kl)
        patterns = job.options.search.skip
        if skipped := [x.name for x in job.model.layers if any(map(x.matches, patterns))]:
            notes.append(caveat(f"Skipped as asked: {', '.join(skipped)}.", "info"))
        return notes


def run_chain(
    job: Job, last: Stage = "evaluate", details: bool = True, calibrated: Calibrated | None = None
) -> list[Results]:
    """One result for each size. `details` are the figures that only a report shows.

    A caller that has `calibrated` the model already starts from there.
    """
    everything = [Results(size, calibrated=calibrated) for size in job.sizes()]
    with using_threads(job.placement.threads):
        for step in _steps(job, everything, last, details):
            if step == last:
                break
    return everything


def _steps(job: Job, everything: list[Results], last: Stage, details: bool) -> Iterator[Stage]:
    """Yields each step's name once it is taken for all sizes."""
    calibrated = everything[0].calibrated
    # A saved table can be searched on a machine that never runs the model.
    only_the_table = last == "sensitivity" or (
        last == "search" and not job.search.measures(job.limits)
    )
    if not (job.table and only_the_table):
        with _timed("calibrate", everything):
            calibrated = calibrated or steps.calibrate_step(job)
            for results in everything:
                results.folders["calibrate"], results.calibrated = calibrated.folder, calibrated
        yield "calibrate"

    with _timed("sensitivity", everything):
        table = steps.sensitivity_step(job, calibrated)
        for results in everything:
            results.folders["sensitivity"] = table
    yield "sensitivity"

    with _timed("search", everything):
        for results in everything:
            results.folders["search"] = steps.search_step(results.job, calibrated, table)
    yield "search"

    assert calibrated
    compares = last == "evaluate" and job.options.evaluate.uniform is True
    plans = [results.plan.layers for results in everything]
    uniforms = [_uniform(results) if compares else None for results in everything]
    with _timed("quantize", everything):
        for results, plan, uniform in zip(everything, plans, uniforms, strict=True):
            chosen, wanted = calibrated, [*plans, *uniforms]  # one sweep rounds for all sizes
            if job.options.search.setting_trials:
                chosen, wanted = steps.with_chosen_settings(job, calibrated, plan), [uniform]
            written = steps.quantize_step(job, chosen, plan, [x for x in wanted if x])
            results.calibrated, (results.folders["quantize"], results.export) = chosen, written
    yield "quantize"

    with _timed("evaluate", everything):
        for results, uniform in zip(everything, uniforms, strict=True):
            assert results.calibrated
            file, attention = results.folders["quantize"], results.plan.cache
            results.folders["evaluate"] = evaluate_step(
                results.job, results.calibrated, file, attention, uniform, details
            )
    yield "evaluate"


def _uniform(results: Results) -> Assignment | None:
    path = results.folders["search"] / UNIFORM
    return Plan.load(path).layers if path.exists() else None


@contextmanager
def _timed(step: Stage, everything: list[Results]) -> Iterator[None]:
    """The sizes share their work, so each is charged an equal part."""
    started = time.monotonic()
    yield
    seconds = time.monotonic() - started
    for results in everything:
        results.seconds[step] = seconds / len(everything)
    made = any(results.folders[step] in results.job.cache.made for results in everything)
    log.info(f"{step}: " + (f"done in {seconds:.0f} s" if made else "reused"))
