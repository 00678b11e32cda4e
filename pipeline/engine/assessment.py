"""The last step of a job: reload the written file, measure it, and hold it to the limits."""

import functools
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.allocate.plan import Assignment, Plan, names
from pipeline.engine import harness
from pipeline.engine.breakdown import breakdown, breakdown_key
from pipeline.engine.comparison import Original, score_file
from pipeline.engine.evaluate import (
    evaluate,
    generations,
    layer_figures,
    mean_loss,
    positions_of,
    size_metrics,
    worst_tokens,
)
from pipeline.engine.job import Job, model_key, originals_of, sample_prompts
from pipeline.engine.proof import TRANSFORMERS, kept_proof, prove
from pipeline.engine.reference import Reference, network_of
from pipeline.engine.served import ServedNetwork
from pipeline.engine.speeds import speeds
from pipeline.engine.splits import batches_digest
from pipeline.engine.steps import SUMMARY, Calibrated, export_key, remove_export, write_export
from pipeline.models.divergence import Divergence, broken_warning
from pipeline.models.model import Model
from pipeline.models.network import Network
from pipeline.support import memory
from pipeline.support.console import log
from pipeline.support.files import digest, read_json, write_json
from pipeline.support.notes import Note, notes_to_json
from pipeline.support.placement import CPU
from pipeline.targets.compressed.target import Transformers
from pipeline.targets.serving import FLOAT_CACHE


def evaluate_step(
    job: Job,
    calibrated: Calibrated,
    written: Path,
    attention: str,
    uniform: Assignment | None,
    details: bool,
) -> Path:
    """`attention` is the type of the runtime's cache, with which our files are measured."""
    cache, target, options = job.cache, job.target, job.options.evaluate
    model, placement, batches = calibrated.original, job.placement, calibrated.batches.report
    kept = originals_of(job)
    original = functools.cache(lambda: Reference.measure(model, placement, batches, cache=kept))
    speaks, quotes = model.task.continues_text, options.quote or not job.data.is_private
    prompts = sample_prompts(job)
    times, rounding = job.measures_speed, target.narrow_caches().get(attention)
    path, sources = written / target.file, list[Path | str]([written, batches_digest(batches)])
    proved_by = kept_proof(
        cache, sources, lambda: prove(model, placement, target.read(path), batches)
    )
    like = job.like and {"name": job.like.name} | score_file(
        job, model, batches, original, job.like
    )

    def build(folder: Path) -> None:
        summary = dict[str, Any](like=like, runtime=None)
        notes = [Note(f"{like['name']}: {note}") for note in like["notes"]] if like else []
        summary["uniform"] = uniform and _score_uniform(
            job, calibrated, uniform, attention, original
        )
        log.info("evaluate: measuring the reloaded file")
        summary["metrics"], measured, weights = _reloaded(job, original(), path, attention)
        is_stock = type(target) is Transformers and isinstance(weights, nn.Module)
        summary["proved_by"] = TRANSFORMERS if is_stock else proved_by
        if broken := broken_warning(summary["metrics"]):
            notes.insert(0, Note(broken))
        original.cache_clear()
        summary["sha256"] = {f.name: cache.content_digest(f) for f in target.weight_files(path)}
        summary |= {"tasks": {}, "tasks_runtime": None}
        if options.tasks:
            scored, remarks = _task_scores(job, model, path, weights, attention)
            summary, notes = summary | scored, notes + remarks
        summary |= {"layers": {}, "worst_tokens": [], "generations": []}
        if details:
            smoothed = calibrated.rounder.model
            summary["layers"] = layer_figures(smoothed, placement, target.read(path), batches[0])
        if details and speaks and quotes:
            summary["worst_tokens"] = worst_tokens(model, batches, measured)
        del weights
        memory.trim()
        if speaks:
            read = functools.partial(target.read, path)
            tables = breakdown(job, model, batches, measured, read, rounding)
            summary["metrics"]["breakdown"] = tables
        if details and speaks and (prompts or not placement.streamed):
            quoted, stored = batches if quotes else [], target.read(path)
            summary["generations"] = generations(model, placement, stored, quoted, kept, prompts)
        if times:
            summary["runtime"], remarks = speeds(target, written, batches[0], folder)
            notes += remarks
        write_json(folder / SUMMARY, summary | {"notes": notes_to_json(notes)})

    tasks, baseline = harness.key(options, cache), uniform and names(uniform)
    if tasks:  # a runtime that is installed later changes `proved_by`, and so gets its turn
        tasks = digest(tasks, job.options.objective.context)
    settings = [baseline, times, quotes, details, like, tasks, placement.streamed, proved_by]
    return cache.build(
        "evaluate", [settings, prompts, breakdown_key(job), attention], sources, build
    )


def _reloaded(
    job: Job, reference: Reference, path: Path, attention: str
) -> tuple[dict[str, Any], Divergence, Any]:
    """Its metrics, each prediction's figures, and its weights.

    The stock runtime loads it, where that is torch's and the model fits. transformers would run it
    on the CPU, so a job on a GPU reads the file itself.
    """
    target, placement = job.target, job.placement
    reads = placement.streamed or (placement.device != CPU and isinstance(target, Transformers))
    weights = (None if reads else target.load(path)) or target.read(path)
    size = sum(file.stat().st_size for file in target.weight_files(path))
    reference = replace(reference, cache_rounding=target.narrow_caches().get(attention))
    metrics, measured = evaluate(reference, weights, size)
    if job.loss:
        metrics["loss"] = mean_loss(reference, weights, job.loss)
        metrics["original_loss"] = mean_loss(reference, reference.network.model, job.loss)
    return metrics, measured, weights


def _task_scores(
    job: Job, model: Model, path: Path, weights: Any, attention: str
) -> tuple[dict[str, Any], list[Note]]:
    """The file runs in its own runtime if that is installed, and otherwise as the `weights`."""
    options, placement, notes = job.options.evaluate, job.placement, []
    context = min(job.options.objective.context, positions_of(model) or sys.maxsize)

    def build(folder: Path) -> None:
        served = ServedNetwork(TRANSFORMERS, Network(model, placement))
        scores, _ = harness.scores(options, served, model.tokenizer, context)
        (folder / SUMMARY).write_text(json.dumps(scores), "utf-8")  # a score may be infinite

    key = [harness.key(options, job.cache), context]
    folder = job.cache.build("scores", key, [model_key(model)], build)
    with job.target.read(path).serve(context, attention, model.tokenizer) as runtime:
        name = TRANSFORMERS if isinstance(weights, nn.Module) else "our reading of the file"
        rounding = job.target.narrow_caches().get(attention)
        network = functools.partial(network_of, model, placement, weights, cache_rounding=rounding)
        served = runtime or ServedNetwork(name, network())
        scores, cut = harness.scores(options, served, model.tokenizer, context)
    if cut:
        notes.append(
            Note(f"{cut:,} of lm-eval's requests were cut to their last {context:,} tokens.")
        )
    tasks = harness.paired(json.loads((folder / SUMMARY).read_bytes()), scores)
    return {"tasks": tasks, "tasks_runtime": served.name}, notes


def _score_uniform(
    job: Job, calibrated: Calibrated, uniform: Assignment, attention: str, original: Original
) -> dict[str, Any]:
    """The baseline's file is written, measured like the result, and deleted."""

    def build(folder: Path) -> None:
        log.info("evaluate: the uniform plan")
        write_export(job, calibrated, uniform, folder)
        path = folder / job.target.file
        write_json(folder / SUMMARY, _reloaded(job, original(), path, attention)[0])
        remove_export(job, folder)

    settings, sources = export_key(job, calibrated, uniform)
    sources.append(batches_digest(calibrated.batches.report))
    folder = job.cache.build(
        "scores", [settings, job.placement.streamed, attention], sources, build
    )
    return read_json(folder / SUMMARY)


def metrics_of(
    job: Job, plan: Plan, searched: dict[str, Any], evaluated: dict[str, Any]
) -> dict[str, Any]:
    """What metrics.json holds, from the summaries of those two steps."""
    model, target = job.model, job.target

    def without_original(figures: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in figures.items() if not k.startswith(("original_", "notes"))}

    measured = evaluated["metrics"]
    metrics = {"format": "bitbudget-metrics", "version": 1, **without_original(measured)}
    metrics["original"] = {"bytes": model.size_bytes, "parameters": model.parameters} | {
        k.removeprefix("original_"): v for k, v in measured.items() if k.startswith("original_")
    }
    metrics["uniform"] = None
    if uniform := evaluated["uniform"]:
        metrics["uniform"] = {"scheme": searched["uniform"], **without_original(uniform)}
    elif job.options.evaluate.uniform and (predicted := searched["uniform_prediction"]):
        metrics["uniform"] = {"scheme": searched["uniform"], "predicted": True}
        metrics["uniform"] |= size_metrics(model, predicted["bytes"])
        metrics["uniform"]["kl"] = predicted["excess"] * metrics["kl"]
    if like := evaluated["like"]:
        metrics["like"] = without_original(like)
    if target.stays_packed:
        metrics |= _memory_metrics(job, plan)
        metrics["original"]["memory_mb"] = _original_bytes(job) / 1e6
    if "latency_ms" in searched:
        metrics["predicted_latency_ms"] = searched["latency_ms"]
    breaches = job.limits.breaches(metrics)
    return metrics | {
        "budget_bytes": searched["budget_bytes"],
        "gate": {"passed": not breaches, "breaches": breaches},
        "tasks": evaluated["tasks"],
        "tasks_runtime": evaluated["tasks_runtime"],
        "runtime": evaluated["runtime"],
        "proved_by": evaluated["proved_by"],
        "task": model.task.reported_name,
        "divergence": model.task.divergence_name,
        "sha256": evaluated["sha256"],
    }


def _original_bytes(job: Job) -> int:
    """That the runtime would hold, in all its memories."""
    floats = {layer.name: layer.original for layer in job.model.layers}
    return sum(own.total for own in job.limits.memory.usual(job.target, floats, FLOAT_CACHE) if own)


def _memory_metrics(job: Job, plan: Plan) -> dict[str, Any]:
    serving = job.limits.memory.serving(job.target, plan.layers, plan.cache)
    device, host = job.target.memory(plan.layers)(serving)
    offload = serving.offload._asdict() if serving.offload else {}
    started = {"context": serving.context, "batch": serving.batch, "cache": serving.cache}
    return {
        "memory_mb": device.total / 1e6,
        "memory": {"device": vars(device), "host": host and vars(host)},
        "serving": started | {f"host_{name}": count for name, count in offload.items()},
    }
