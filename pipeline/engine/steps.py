"""The first four steps of a job: what decides each one's result, and how it is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.algorithms.solver import SolverOptions
from pipeline.allocate.journals import Journal
from pipeline.allocate.plan import Assignment, names
from pipeline.allocate.table import Table
from pipeline.engine.calibrate import Calibration, CalibrationSpec, calibrate, calibration_spec
from pipeline.engine.estimates import kept_bytes
from pipeline.engine.job import Job, model_key
from pipeline.engine.outliers import smoothed_outliers
from pipeline.engine.quantize import Export, plan_for, quantize, refined, trained
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement
from pipeline.engine.rounder import Rounder
from pipeline.engine.search import PlanScorer, SearchResult, search
from pipeline.engine.sensitivity import candidates, predict_layers, sensitivity
from pipeline.engine.settings import choose_settings
from pipeline.engine.smoothing import Factors, rescaled
from pipeline.engine.splits import Batches, batches_digest, count_tokens
from pipeline.engine.training import learning_key, learning_of
from pipeline.engine.verify import verified
from pipeline.models.model import Model
from pipeline.support import memory
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.files import digest, read_json, remove, size_bytes, write_json
from pipeline.support.notes import Note, notes_from_json, notes_to_json
from pipeline.support.tensorfiles import tensors_digest

TABLE, PLAN, UNIFORM, SUMMARY = "sensitivity.parquet", "plan.json", "uniform.json", "summary.json"
STATISTICS = "statistics.json"


@dataclass(frozen=True)
class Calibrated:
    """What the later steps take from the first."""

    folder: Path
    original: Model  # verified, and not smoothed: what every result is measured against
    batches: Batches
    rounder: Rounder
    rounding_key: str
    refinement: Refinement
    notes: Sequence[Note] = ()


def calibrate_step(job: Job) -> Calibrated:
    options, cache, placement = job.options, job.cache, job.placement
    model = verified(job.model, placement, job.data.examples(), with_tail=job.loss is None)
    memory.trim()
    own_text = cache.tensors(cache.place("splits", {}, model_key(model)))
    batches = job.data.batches(model, placement, own_text)
    kept = options.search.skip if options.quantize.smoothing else ["*"]
    spec = calibration_spec(
        job.choices,
        job.search.given,
        kept,
        gradient_batches=batches.gradient_batches,
        seed=options.seed,
        observer=options.calibrate.observer,
        loss=job.loss,
    )
    factors, notes = smoothed_outliers(job, model, batches.fit[0], kept)
    if job.model.blocks and not model.blocks:
        notes.append(Note("The model cannot be run a block at a time, so it is held whole."))
    return replace(calibrated_on(job, model, batches, spec, factors), notes=notes)


def calibrated_on(
    job: Job, original: Model, batches: Batches, spec: CalibrationSpec, factors: Factors
) -> Calibrated:
    """For an `original` that has been verified, and is first rescaled by the `factors`."""
    cache, placement, model = job.cache, job.placement, rescaled(original, factors)

    def build(folder: Path) -> None:
        made = calibrate(model, placement, batches.fit, spec, cache.tensors(folder))
        write_json(
            folder / SUMMARY,
            {"input_scales": made.input_scales, "notes": notes_to_json(made.notes)},
        )
        header = {"format": "bitbudget-statistics", "version": 2}
        tokens = sum(map(count_tokens, batches.fit))
        write_json(folder / STATISTICS, header | {"tokens": tokens, "layers": made.statistics})

    arithmetic = [placement.device.type, placement.precision]  # a GPU's sums differ a little
    sources = [model_key(model), batches_digest(batches.fit)]
    sources += [tensors_digest([factors])] if factors else []
    folder = cache.build("calibrate", [spec, arithmetic], sources, build)
    statistics, summary = read_json(folder / STATISTICS)["layers"], read_json(folder / SUMMARY)
    scales, notes = summary["input_scales"], notes_from_json(summary["notes"])
    calibration = Calibration(batches.fit, spec, cache.tensors(folder), statistics, scales, notes)
    room, size = job.hessian_bytes, kept_bytes(model, job.work)
    if size <= room:
        hessians = cache.place("hessians", {}, folder)
        calibration = replace(calibration, hessians=cache.tensors(hessians))
        room -= max(0, size - size_bytes(hessians))  # they are yet to come
    cache.trim("hessians", room)
    settings = job.options.quantize
    solving = SolverOptions(**settings.model_dump(include=set(vars(SolverOptions()))))
    refinement = Refinement(**settings.model_dump(include=set(vars(Refinement()))))
    roundings = cache.place("rounded", solving, folder)
    smoothed = calibration.applied_to(model)
    rounder = Rounder(smoothed, placement, calibration, solving, cache.tensors(roundings))
    return Calibrated(folder, original, batches, rounder, roundings.name, refinement)


def sensitivity_step(job: Job, calibrated: Calibrated | None) -> Path:
    cache, saved, options = job.cache, job.table, job.options.sensitivity
    if saved:
        contents = digest(saved.model, saved.weights_id, saved.target, saved.frame.to_csv())
        return cache.build("sensitivity", {}, [contents], lambda folder: saved.save(folder / TABLE))
    assert calibrated
    schemes = candidates(job.choices)

    def build(folder: Path) -> None:
        if job.spread:
            job.spread(_predict_share, folder, "sensitivity", len(schemes))
        layers = cache.tensors(folder / "layers")
        table = sensitivity(calibrated.rounder, job.target, schemes, options.rows, layers)
        table.save(folder / TABLE)
        remove(folder / "layers")

    listed = {layer.name: [scheme.name for scheme in own] for layer, own in schemes.items()}
    key = [options.rows, job.target.name, listed]
    return cache.build("sensitivity", key, [calibrated.rounding_key], build)


def _predict_share(job: Job, calibrated: Calibrated, folder: Path, share: slice) -> None:
    schemes, rows = dict(list(candidates(job.choices).items())[share]), job.options.sensitivity.rows
    predict_layers(calibrated.rounder, schemes, rows, job.cache.tensors(folder / "layers"))


def search_step(job: Job, calibrated: Calibrated | None, table: Path) -> Path:
    spec, cache = job.search, job.cache
    goal = [job.limits, replace(spec, given=None), spec.given and names(spec.given), job.model.name]
    sources = [_problem_key(job, calibrated, table)]
    if (folder := cache.place("search", goal, *sources)).is_dir():
        return folder
    # Searched outside the store's lock, so that runs which want the same study share its trials.
    if job.spread and (trials := spec.trials + spec.frontier):
        job.spread(_search_share, (table, job.limits), "search", trials + 2)
    result = _search(job, calibrated, table)

    def build(folder: Path) -> None:
        plans = {PLAN: result.plan, UNIFORM: result.uniform, **result.frontier}
        for name, schemes in plans.items():
            if schemes:
                replace(plan_for(job.target, schemes), cache=result.cache).save(folder / name)
        write_json(folder / SUMMARY, result.summary)

    return cache.build("search", goal, sources, build)


def _search_share(job: Job, calibrated: Calibrated, argument: Any, share: slice) -> None:
    """Each worker takes the trials that no other holds."""
    table, limits = argument
    _search(replace(job, limits=limits), calibrated, table)


def _problem_key(job: Job, calibrated: Calibrated | None, table: Path) -> str:
    """Everything that decides what a trial's parameters mean and score."""
    units = [([x.name for x in u.layers], [s.name for s in u.schemes]) for u in job.choices.units]
    rules = [job.target.name, job.target.fixed_bytes(), units, job.search.protect_above]
    scores = []
    if calibrated and job.search.measures(job.limits):
        scores = [calibrated.rounding_key, batches_digest(calibrated.batches.search)]
    return job.cache.key("search", rules, table, *scores)


def _search(job: Job, calibrated: Calibrated | None, table: Path) -> SearchResult:
    cache, problem, scorer = job.cache, _problem_key(job, calibrated, table), None
    if calibrated:
        batches = calibrated.batches.search
        sources, reader = [calibrated.rounding_key, batches_digest(batches)], job.target.reader
        scores = cache.tensors(cache.place("trials", reader.__name__, *sources))
        original, rounder = calibrated.original, calibrated.rounder
        scorer = PlanScorer(original, rounder, batches, scores, job.target)

    def journal(*parts: Any) -> Journal:
        hardware = job.search.hardware
        priced = [hardware, job.limits] if hardware and hardware.has_latency else None
        return _journal(job, [priced, job.search.keeps_speed, parts], problem)

    return search(Table.load(table / TABLE), job.choices, job.limits, job.search, scorer, journal)


def _journal(job: Job, study: Any, *sources: str) -> Journal:
    path = job.cache.place("studies", study, *sources).with_suffix(".log")
    return Journal(path, job.cache.studies_url)


def with_chosen_settings(job: Job, calibrated: Calibrated, plan: Assignment) -> Calibrated:
    """With the solver's settings that trials on this plan prefer."""
    cache, rounder, batches = job.cache, calibrated.rounder, calibrated.batches.search
    trials, given = job.options.search.setting_trials, [names(plan), calibrated.refinement]
    sources = [calibrated.rounding_key, batches_digest(batches)]

    def build(folder: Path) -> None:
        journal = _journal(job, ["settings", given], *sources)
        chosen = choose_settings(rounder, plan, calibrated.refinement, batches, trials, journal)
        write_json(folder / SUMMARY, vars(chosen))

    chosen = read_json(cache.build("search", [trials, given], sources, build) / SUMMARY)
    solving = SolverOptions(**chosen)
    log.info(f"search: the settings are damping {solving.damping:.3g} and mix {solving.mix:.2g}")
    roundings = cache.place("rounded", solving, calibrated.folder)
    rounder = replace(rounder, options=solving, cache=cache.tensors(roundings))
    return replace(calibrated, rounder=rounder, rounding_key=roundings.name)


def quantize_step(
    job: Job, calibrated: Calibrated, plan: Assignment, others: Sequence[Assignment] = ()
) -> tuple[Path, Export | None]:
    """The folder, and the export if it had to be made. The `others` share its sweep."""
    made: list[Export] = []

    def build(folder: Path) -> None:
        plans = [plan, *others]
        if job.spread:
            job.spread(_round_share, plans, "rounding", len(calibrated.rounder.model.blocks) + 1)
        calibrated.rounder.round(*plans)
        made.append(write_export(job, calibrated, plan, folder))
        summary = {"notes": notes_to_json(made[0].notes), "curve": made[0].curve}
        write_json(folder / SUMMARY, summary | {"digests": digests(folder)})

    def digests(folder: Path) -> dict[str, str]:
        files = [file for file in folder.rglob("*") if file.is_file() and file.name != SUMMARY]
        return {f.relative_to(folder).as_posix(): job.cache.content_digest(f) for f in files}

    folder = job.cache.build("quantize", *export_key(job, calibrated, plan), build)
    if not made and digests(folder) != read_json(folder / SUMMARY)["digests"]:
        raise UserError(f"The export in {folder} is damaged. Delete that folder and run again.")
    return folder, next(iter(made), None)


def _round_share(job: Job, calibrated: Calibrated, plans: list[Assignment], share: slice) -> None:
    calibrated.rounder.round(*plans, share=share)


def export_key(job: Job, calibrated: Calibrated, plan: Assignment) -> tuple[Any, list[str]]:
    settings, sources = _refined_key(job, calibrated, plan)
    if job.options.quantize.learns:
        settings.append(learning_key(job, calibrated.rounder.model))
    if job.options.quantize.checks_itself:
        sources.append(batches_digest(calibrated.batches.search))
    return settings, sources


def _refined_key(job: Job, calibrated: Calibrated, plan: Assignment) -> tuple[Any, list[str]]:
    settings = [plan_for(job.target, plan).to_json(), calibrated.refinement, job.target.identity()]
    return settings, [calibrated.rounding_key]


def write_export(job: Job, calibrated: Calibrated, plan: Assignment, folder: Path) -> Export:
    cache, rounder, options = job.cache, calibrated.rounder, job.options.quantize
    model, batches, refinement = calibrated.original, calibrated.batches, calibrated.refinement
    export = quantize(rounder, plan, job.target)
    if options.checks_itself:
        arithmetic = job.target.reader.input_rounding
        held_out = Reference.measure(model, job.placement, batches.search, arithmetic)
    if refinement.refiners:
        settings, sources = _refined_key(job, calibrated, plan)
        corrected = cache.tensors(cache.place("corrected", settings, *sources))
        export = refined(export, rounder, refinement, held_out, corrected)
    if options.learns:
        settings, sources = export_key(job, calibrated, plan)
        learnt = cache.tensors(cache.place("learnt", settings, *sources))
        export = trained(export, learning_of(job, model, batches.given), held_out, learnt)
    remove_export(job, folder)  # what a killed run left
    export.write(folder / job.target.file)
    return export


def remove_export(job: Job, folder: Path) -> None:
    for file in [file for pattern in job.target.files for file in folder.glob(pattern)]:
        remove(file)
