"""The engine's five steps in order, each with its result kept in the store.

The command, DVC and Ray's workers all come through here.
"""

import functools
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.algorithms.solver import Options
from pipeline.allocate.journals import Journal
from pipeline.allocate.plan import Assignment, Plan, names
from pipeline.allocate.table import Table
from pipeline.config import Config, Stage
from pipeline.console import log
from pipeline.engine.calibrate import Calibration, calibrate, calibration_options
from pipeline.engine.estimates import kept_bytes
from pipeline.engine.evaluate import evaluate, generations, layer_figures, worst_tokens
from pipeline.engine.quantize import plan_for, quantize
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement
from pipeline.engine.rounder import Rounder
from pipeline.engine.search import PlanScorer, SearchResult, search
from pipeline.engine.sensitivity import candidates, predict_layers, sensitivity
from pipeline.engine.settings import choose_settings
from pipeline.engine.splits import Batches, examples, make_batches
from pipeline.engine.verify import verify
from pipeline.errors import UserError
from pipeline.files import read_json, remove, size_bytes, write_json
from pipeline.models.checkpoint import find_checkpoint
from pipeline.runtime import speed
from pipeline.stages import cluster, tasks
from pipeline.stages.checks import hessian_limit
from pipeline.stages.compare import score_file
from pipeline.stages.inputs import Inputs, model_key, open_inputs, wants
from pipeline.targets.foreign import weight_files
from pipeline.tensorfiles import TensorFolder, tensors_digest

TABLE, PLAN, UNIFORM, SUMMARY = "sensitivity.parquet", "plan.json", "uniform.json", "summary.json"
STATISTICS = "statistics.json"


@dataclass
class Results:
    """Each stage's folder in the store, whose name is its key, and the seconds that it took."""

    folders: dict[str, Path] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)

    def add(self, stage: str, folder: Path, made: bool) -> None:
        now = time.monotonic()
        self.folders[stage], self.seconds[stage], self._started = folder, now - self._started, now
        log.info(f"{stage}: " + (f"done in {self.seconds[stage]:.0f} s" if made else "reused"))


@dataclass(frozen=True)
class Calibrated:
    """What the later stages take from the first."""

    folder: Path
    batches: Batches
    rounder: Rounder
    rounding_key: str
    refinement: Refinement


def run_stages(inputs: Inputs, last: Stage) -> Results:
    results, store = Results(), inputs.store

    def finish(stage: Stage, folder: Path) -> bool:
        results.add(stage, folder, folder in store.made)
        return stage == last

    calibrated = None
    # A saved table can be searched on a machine that never runs the model.
    only_the_table = last == "sensitivity" or (
        last == "search" and not inputs.search.measures(inputs.limits)
    )
    if not (inputs.table and only_the_table):
        calibrated = calibrate_stage(inputs)
        if finish("calibrate", calibrated.folder):
            return results
    if finish("sensitivity", table := sensitivity_stage(inputs, calibrated)):
        return results
    if finish("search", searched := search_stage(inputs, calibrated, table)):
        return results
    assert calibrated
    plan, uniform = Plan.load(searched / PLAN).layers, None
    if inputs.config.search.setting_trials:
        calibrated = _with_chosen_settings(inputs, calibrated, plan)
    compares = last == "evaluate" and wants(inputs.config.evaluate.uniform, inputs.model)
    if compares and (searched / UNIFORM).exists():
        uniform = Plan.load(searched / UNIFORM).layers
    if finish("quantize", written := quantize_stage(inputs, calibrated, plan, uniform)):
        return results
    finish("evaluate", evaluate_stage(inputs, calibrated, written, uniform))
    return results


def calibrate_stage(inputs: Inputs) -> Calibrated:
    config, model, store = inputs.config, inputs.model, inputs.store
    verify(model, examples(model, inputs.splits))
    source = model_key(model)
    written = TensorFolder(store.place("splits", {}, source))
    batches = make_batches(
        model, inputs.splits, inputs.data, config.data.gradient_samples, inputs.precision, written
    )
    options = calibration_options(
        inputs.choices,
        inputs.search.given,
        config.search.skip if config.quantize.smoothing else ["*"],
        gradient_batches=batches.gradient_batches,
        precision=inputs.precision,
        seed=config.seed,
        observer=config.calibrate.observer,
    )

    def build(folder: Path) -> None:
        made = calibrate(model, batches.fit, options, TensorFolder(folder))
        write_json(folder / SUMMARY, {"input_scales": made.input_scales, "notes": made.notes})
        header = {"format": "bitbudget-statistics", "version": 2, "tokens": _tokens(batches.fit)}
        write_json(folder / STATISTICS, header | {"layers": made.statistics})

    device = model.device.type  # a GPU's sums differ a little
    folder = store.build(
        "calibrate", [options, device], [source, tensors_digest(batches.fit)], build
    )
    statistics = read_json(folder / STATISTICS)["layers"]
    calibration = Calibration(
        batches.fit, options, TensorFolder(folder), statistics, **read_json(folder / SUMMARY)
    )
    limit, size = hessian_limit(inputs), kept_bytes(model, inputs.work)
    if size <= limit:
        hessians = store.place("hessians", {}, folder)
        calibration = replace(calibration, hessians=TensorFolder(hessians))
        limit -= max(0, size - size_bytes(hessians))  # they are yet to come
    store.prune(keep_bytes=limit, kinds=["hessians"])
    rounding = Options(**config.quantize.model_dump(include=set(vars(Options()))))
    roundings = store.place("rounded", rounding, folder)
    rounder = Rounder(model, calibration, rounding, TensorFolder(roundings))
    return Calibrated(folder, batches, rounder, roundings.name, _refinement(config))


def _tokens(batches: list[Any]) -> int:
    """Or images."""
    if "input_ids" not in batches[0]:
        return sum(len(batch["pixel_values"]) for batch in batches)
    return sum(
        int(b["attention_mask"].sum()) if "attention_mask" in b else b["input_ids"].numel()
        for b in batches
    )


def sensitivity_stage(inputs: Inputs, calibrated: Calibrated | None) -> Path:
    config, store, saved = inputs.config, inputs.store, inputs.table
    if saved:
        contents = store.content_digest(Path(str(config.sensitivity.table)))
        return store.build("sensitivity", {}, [contents], lambda folder: saved.save(folder / TABLE))
    assert calibrated
    rounder, schemes, rows = calibrated.rounder, candidates(inputs.choices), config.sensitivity.rows

    def build(folder: Path) -> None:
        cache = TensorFolder(folder / "layers")
        _spread(inputs, _predict_share, folder, "sensitivity")
        model, calibration = inputs.model, rounder.calibration
        table = sensitivity(
            model, calibration, inputs.target, schemes, rounder.options, rows, cache
        )
        table.save(folder / TABLE)
        remove(folder / "layers")

    listed = {layer.name: [scheme.name for scheme in own] for layer, own in schemes.items()}
    options = [rows, inputs.target.name, listed]
    return store.build("sensitivity", options, [calibrated.rounding_key], build)


def search_stage(inputs: Inputs, calibrated: Calibrated | None, table: Path) -> Path:
    options, store = inputs.search, inputs.store
    given = options.given and names(options.given)
    goal = [inputs.limits, replace(options, given=None), given, inputs.model.name]
    sources = [_problem_key(inputs, calibrated, table)]
    if (folder := store.place("search", goal, *sources)).is_dir():
        return folder
    # Searched outside the store's lock, so that runs which want the same study share its trials.
    if options.trials + options.frontier:
        _spread(inputs, _search_share, table, "search", options.trials + options.frontier + 2)
    result = _search(inputs, calibrated, table)

    def build(folder: Path) -> None:
        for name, schemes in {
            PLAN: result.plan,
            UNIFORM: result.uniform,
            **result.frontier,
        }.items():
            if schemes:
                plan_for(inputs.target, schemes).save(folder / name)
        write_json(folder / SUMMARY, result.summary)

    return store.build("search", goal, sources, build)


def _problem_key(inputs: Inputs, calibrated: Calibrated | None, table: Path) -> str:
    """Everything that decides what a trial's parameters mean and score."""
    units = [
        ([x.name for x in u.layers], [s.name for s in u.schemes]) for u in inputs.choices.units
    ]
    rules = [inputs.target.name, inputs.target.fixed_bytes(), units, inputs.search.protect_above]
    scores = []
    if calibrated and inputs.search.measures(inputs.limits):
        scores = [calibrated.rounding_key, tensors_digest(calibrated.batches.search)]
    return inputs.store.key("search", rules, table, *scores)


def _search(inputs: Inputs, calibrated: Calibrated | None, table: Path) -> SearchResult:
    store, problem, scorer = inputs.store, _problem_key(inputs, calibrated, table), None
    if calibrated:
        batches = calibrated.batches.search
        scores = store.place("trials", {}, calibrated.rounding_key, tensors_digest(batches))
        scorer = PlanScorer(calibrated.rounder, batches, TensorFolder(scores))

    def journal(*parts: Any) -> Journal:
        priced = inputs.search.hardware if inputs.limits.cost_weight else None
        path = store.place("studies", [priced, parts], problem).with_suffix(".log")
        return Journal(path, inputs.config.cluster.studies)

    saved = Table.load(table / TABLE)
    return search(saved, inputs.choices, inputs.limits, inputs.search, scorer, journal)


def quantize_stage(
    inputs: Inputs, calibrated: Calibrated, plan: Assignment, uniform: Assignment | None
) -> Path:
    """The `uniform` plan, which will be measured next, is rounded in the same sweep."""
    store, plans = inputs.store, [plan, uniform] if uniform else [plan]

    def build(folder: Path) -> None:
        _spread(inputs, _round_share, plans, "rounding")
        calibrated.rounder.round(*plans)
        notes = _write(inputs, calibrated, plan, folder)
        write_json(folder / SUMMARY, {"notes": notes, "digests": digests(folder)})

    def digests(folder: Path) -> dict[str, str]:
        files = [file for file in folder.rglob("*") if file.is_file() and file.name != SUMMARY]
        return {file.relative_to(folder).as_posix(): store.content_digest(file) for file in files}

    folder = store.build("quantize", *_export_key(inputs, calibrated, plan), build)
    if digests(folder) != read_json(folder / SUMMARY)["digests"]:
        raise UserError(f"The export in {folder} is damaged. Delete that folder and run again.")
    return folder


def _refinement(config: Config) -> Refinement:
    return Refinement(**config.quantize.model_dump(include=set(vars(Refinement()))))


def _with_chosen_settings(inputs: Inputs, calibrated: Calibrated, plan: Assignment) -> Calibrated:
    store, rounder, batches = inputs.store, calibrated.rounder, calibrated.batches.search
    trials, refinement = inputs.config.search.setting_trials, calibrated.refinement
    key = [names(plan), refinement], [calibrated.rounding_key, tensors_digest(batches)]

    def build(folder: Path) -> None:
        path = store.place("studies", ["settings", key[0]], *key[1]).with_suffix(".log")
        journal = Journal(path, inputs.config.cluster.studies)
        chosen = choose_settings(rounder, plan, refinement, batches, trials, journal)
        write_json(folder / SUMMARY, list(map(vars, chosen)))

    solving, refining = read_json(store.build("search", [trials, key[0]], key[1], build) / SUMMARY)
    options, refinement = Options(**solving), Refinement(**refining)
    chosen = (
        f"damping {options.damping:.3g}, mix {options.mix:.2g}, rate {refinement.train_rate:.2g}"
    )
    log.info(f"search: the settings are {chosen}")
    roundings = store.place("rounded", options, calibrated.folder)
    rounder = rounder.changed(rounder.calibration, options, TensorFolder(roundings))
    return replace(calibrated, rounder=rounder, rounding_key=roundings.name, refinement=refinement)


def _export_key(inputs: Inputs, calibrated: Calibrated, plan: Assignment) -> tuple[Any, list[str]]:
    refinement, sources = calibrated.refinement, [calibrated.rounding_key]
    if refinement.train_steps:
        sources.append(tensors_digest(calibrated.batches.search))
    return [plan_for(inputs.target, plan).to_json(), refinement, inputs.target.identity()], sources


def _write(inputs: Inputs, calibrated: Calibrated, plan: Assignment, folder: Path) -> list[str]:
    target, refinement = inputs.target, calibrated.refinement
    settings, sources = _export_key(inputs, calibrated, plan)
    refined = inputs.store.place("corrected", settings, *sources)
    held_out = calibrated.batches.search
    export = quantize(calibrated.rounder, plan, target, refinement, held_out, TensorFolder(refined))
    _remove_export(inputs, folder)  # what a killed run left
    export.write(folder / target.file)
    return export.notes


def _remove_export(inputs: Inputs, folder: Path) -> None:
    for file in [file for pattern in inputs.target.files for file in folder.glob(pattern)]:
        remove(file)


def evaluate_stage(
    inputs: Inputs, calibrated: Calibrated, written: Path, uniform: Assignment | None
) -> Path:
    store, target, options = inputs.store, inputs.target, inputs.config.evaluate
    model, batches = calibrated.rounder.model, calibrated.batches.report
    rows, speaks = tensors_digest(batches), model.task.continues_text
    quotes = options.quote or not (inputs.data.path or inputs.data.report_path)
    reference = functools.cache(lambda: Reference.measure(model, batches))

    def reloaded(path: Path) -> tuple[Any, int]:
        """By the stock runtime where that is torch's and the model fits, and its size."""
        stock = None if model.streamed else target.load(path)
        return stock or target.read(path), sum(f.stat().st_size for f in target.weight_files(path))

    def score_uniform(folder: Path) -> None:
        """The baseline's file is written, measured like the result, and deleted."""
        assert uniform
        log.info("evaluate: the uniform plan")
        _write(inputs, calibrated, uniform, folder)
        write_json(folder / SUMMARY, evaluate(reference(), *reloaded(folder / target.file))[0])
        _remove_export(inputs, folder)

    def build(folder: Path) -> None:
        summary: dict[str, Any] = {"uniform": None, "worst_tokens": [], "generations": []}
        if uniform:
            settings, sources = _export_key(inputs, calibrated, uniform)
            scores = store.build(
                "scores", [settings, model.streamed], [*sources, rows], score_uniform
            )
            summary["uniform"] = read_json(scores / SUMMARY)
        log.info("evaluate: measuring the reloaded file")
        path = written / target.file
        weights, size = reloaded(path)
        summary["metrics"], measured = evaluate(reference(), weights, size)
        summary |= {"like": None, "runtime": None, "notes": []}
        if like := inputs.like:
            summary["like"] = {"name": like.name} | score_file(inputs, batches, reference, like)
            summary["notes"] += [f"{like.name}: {note}" for note in summary["like"]["notes"]]
        reference.cache_clear()
        summary["sha256"] = {f.name: store.content_digest(f) for f in target.weight_files(path)}
        summary["layers"] = layer_figures(model, target.read(path), batches[0])
        summary["tasks"] = tasks.scores(options, model, weights)
        if speaks and quotes:
            summary["worst_tokens"] = worst_tokens(model, batches, measured)
        if speaks and not model.streamed:
            summary["generations"] = generations(model, weights, batches if quotes else [])
        del weights
        if speaks and wants(options.speed, model) and not model.streamed:
            log.info("evaluate: timing the packed runtime")
            try:
                summary["runtime"] = speed.measure(
                    target.export(written), batches[0]["input_ids"][:1]
                )
            except UserError as error:
                summary["notes"].append(f"Speed was not measured: {error}")
        write_json(folder / SUMMARY, summary)

    settings = [
        uniform and names(uniform),
        wants(options.speed, model),
        quotes,
        inputs.like and [inputs.like.name, *map(store.content_digest, weight_files(inputs.like))],
        model.streamed,
        tasks.key(options, store),
    ]
    return store.build("evaluate", settings, [written, rows], build)


# On a Ray cluster, workers take shares of a stage's work and leave the results in the store.


def _spread(inputs: Inputs, work: Any, argument: Any, what: str, most: int = 10**6) -> None:
    config = inputs.config
    if config.cluster.address:
        count = min(most, cluster.places(config, inputs.threads))
        shares = [slice(number, None, count) for number in range(count)]
        started = [
            cluster.submit(config, inputs.threads, _on_worker, work, argument, s) for s in shares
        ]
        cluster.gather(started, f"{what}, on the cluster")


def _on_worker(config: Config, work: Any, argument: Any, share: slice) -> None:
    inputs = open_inputs(config, find_checkpoint(str(config.model.path), config.model.revision))
    work(inputs, calibrate_stage(inputs), argument, share)


def _predict_share(inputs: Inputs, calibrated: Calibrated, folder: Path, share: slice) -> None:
    rounder, schemes = calibrated.rounder, dict(list(candidates(inputs.choices).items())[share])
    rows, cache = inputs.config.sensitivity.rows, TensorFolder(folder / "layers")
    predict_layers(inputs.model, rounder.calibration, schemes, rounder.options, rows, cache)


def _search_share(inputs: Inputs, calibrated: Calibrated, table: Path, share: slice) -> None:
    _search(inputs, calibrated, table)  # each worker takes the trials that no other holds


def _round_share(
    inputs: Inputs, calibrated: Calibrated, plans: list[Assignment], share: slice
) -> None:
    calibrated.rounder.round(*(dict(list(plan.items())[share]) for plan in plans))
