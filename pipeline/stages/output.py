"""Fill the output folder from the store, and hand the findings to the report."""

import importlib.metadata
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline import __version__, manifest, outputs
from pipeline.allocate.plan import Plan
from pipeline.allocate.table import Table
from pipeline.config import Config, Stage
from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import json_text, read_json
from pipeline.formats.lowbit import lowbit_warning
from pipeline.models.cache import cache_bytes
from pipeline.overrides import command_for
from pipeline.report import card, page, summary
from pipeline.report.findings import Findings, Written
from pipeline.report.tracking import Tracker
from pipeline.stages.chain import PLAN, STATISTICS, SUMMARY, TABLE, Results
from pipeline.stages.inputs import Inputs, data_sha256
from pipeline.targets.foreign import weight_files
from pipeline.targets.registry import find_export

METRICS, REPORT = "metrics.json", "report.html"
_LIBRARIES = ("torch", "transformers", "compressed-tensors", "gguf", "numba", "optuna", "mlflow")


def check_places(config: Config, source: Path, export: str) -> None:
    output, store = Path(config.output), Path(config.store)
    if source == output or any(path.is_relative_to(output / export) for path in (source, store)):
        raise UserError(f"output={output} would overwrite the model or the store. Choose another.")
    if (like := config.objective.like) and manifest.written(output) & set(
        weight_files(find_export(like))
    ):
        raise UserError(f"This run would replace objective.like={like}. Choose another output.")


def check(inputs: Inputs) -> None:
    """Writing must destroy nothing but an earlier run's output."""
    config, frontier = inputs.config, bool(inputs.config.search.frontier)
    kept = kept_inputs(inputs)
    outputs.check(Path(config.output), config.stop_after, inputs.target.files, frontier, kept)


def kept_inputs(inputs: Inputs) -> list[Path]:
    config, checkpoint = inputs.config, inputs.model.checkpoint
    assert checkpoint
    read = (*checkpoint.places, config.sensitivity.table, config.search.plan)
    return outputs.inputs_to_keep(Path(config.output), read, bool(config.search.frontier))


def publish(inputs: Inputs, results: Results, last: Stage, texts: dict[str, str]) -> None:
    """What the stages up to `last` have made."""
    export = inputs.target.files
    names = {"sensitivity": [TABLE], "search": [PLAN, "frontier"], "quantize": export}
    if last == "calibrate":
        names = {"calibrate": [STATISTICS]}
    contents = {
        path.name: path
        for stage, folder in results.folders.items()
        for pattern in names.get(stage, [])
        for path in folder.glob(pattern)
    }
    outputs.publish(Path(inputs.config.output), last, {**contents, **texts}, kept_inputs(inputs))


def conclude(inputs: Inputs, results: Results) -> tuple[Findings, str]:
    """Write the output folder. Also returns what it printed."""
    output, findings = Path(inputs.config.output), gather_findings(inputs, results)
    export = findings.metrics["file"]
    texts = {
        "model/README.md" if export == "model" else "model-card.md": card.render(findings),
        REPORT: page.render(findings),
        METRICS: json_text(findings.metrics),
    }
    publish(inputs, results, "evaluate", texts)
    print(table := summary.render(findings, output / export, output / REPORT), flush=True)
    return findings, table


def track(config: Config, family: Sequence[Findings], started: float) -> tuple[str, str]:
    """Log each size to MLflow. Returns the id of the run, or their parent, and what it printed."""
    tracker, options = Tracker(Path(config.store), config.tracking.experiment), config.tracking
    run_ids, lines = [], []
    for findings in family:
        run_ids.append(
            tracker.log_run(findings, started, bool(options.log_model or options.register_as))
        )
        if (name := options.register_as) and findings.metrics["gate"]["passed"]:
            version = tracker.register(run_ids[-1], name)
            lines.append(f"Registered as models:/{name}/{version}")
        elif name:
            lines.append(f"Not registered as {name}, since it failed the gate.")
    run_id = tracker.log_family(run_ids, started) if config.is_family else run_ids[0]
    print(
        pointer := "\n".join([*lines, f"MLflow run {run_id}. {tracker.how_to_open()}"]), flush=True
    )
    return run_id, pointer


def gather_findings(inputs: Inputs, results: Results) -> Findings:
    config, model, folders = inputs.config, inputs.model, results.folders
    searched, written, evaluated = (
        read_json(folders[stage] / SUMMARY) for stage in ("search", "quantize", "evaluate")
    )
    plan, metrics = Plan.load(folders["search"] / PLAN), _metrics(inputs, searched, evaluated)
    export = inputs.target.export(folders["quantize"])
    metrics["file"] = export.name
    notes = [*searched["notes"], *written["notes"], *evaluated["notes"]]
    notes += lowbit_warning(plan.layers.values(), metrics["kl"], "quantize.train_steps")
    if skipped := [x.name for x in model.layers if any(map(x.matches, config.search.skip))]:
        notes.append(f"Skipped as asked: {', '.join(skipped)}.")
    notes += [note for note in model.notes if note not in inputs.notes]  # from checking it
    for note in notes:
        log.warning(note)
    metrics["notes"] = [*inputs.notes, *notes]

    table, rows = Table.load(folders["sensitivity"] / TABLE), []
    sensitivities, predicted = table.by_layer("sensitivity"), table.predicted()
    statistics = read_json(folders["calibrate"] / STATISTICS)["layers"]
    for layer in model.layers:
        name, scheme = layer.name, plan.layers[layer.name]
        size = inputs.target.tensor_bytes(layer, scheme)
        rows.append(
            {"layer": name, "kind": layer.kind, "block": layer.block, "scheme": scheme.name}
            | {"expert": layer.expert, "tokens": statistics[name]["tokens"]}
            | {"parameters": layer.parameters, "bytes": size, "bits": 8 * size / layer.parameters}
            | {
                "sensitivity": sensitivities[name],
                "predicted_kl": predicted.get((name, scheme.name)),
            }
            | evaluated["layers"][name]
            | {f"input_{k}": statistics[name][k] for k in ("min", "max", "mean", "std")}
        )
    assert model.checkpoint
    pinned = config.model.model_copy(update={"revision": model.checkpoint.revision})
    config = config.model_copy(update={"model": pinned, "threads": inputs.threads})
    data = data_sha256(inputs.data, inputs.store, inputs.splits.picture_files)
    return Findings(
        metrics=metrics,
        layers=pd.DataFrame(rows).astype({"block": "Int64", "expert": "Int64"}),
        search=searched,
        worst_tokens=evaluated["worst_tokens"],
        generations=evaluated["generations"],
        config=config.model_dump(),
        command=command_for(config),
        snippet=inputs.target.snippet.replace(inputs.target.file, export.name),
        provenance={
            "model": model.name,
            "model_revision": model.checkpoint.revision or "a local folder",
            "weights_id": model.weights_id,
            "data_sha256": data or "no data was given",
            "precision": inputs.precision,
            "device": str(model.device),
            "bitbudget": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        seconds=results.seconds,
        export=Written(
            files=[export]
            if export.is_dir()
            else inputs.target.weight_files(export.with_name(inputs.target.file)),
            reports=[folders["search"] / PLAN, folders["sensitivity"] / TABLE],
            checkpoint=model.checkpoint,
            task=model.task,
        ),
    )


def _metrics(inputs: Inputs, searched: dict[str, Any], evaluated: dict[str, Any]) -> dict[str, Any]:
    model, target = inputs.model, inputs.target
    metrics = {"format": "bitbudget-metrics", "version": 1, **evaluated["metrics"]}
    metrics["original"] = {
        "bytes": model.size_bytes,
        "parameters": model.parameters,
        **{k: metrics.pop(f"original_{k}") for k in ("perplexity", "accuracy") if k in metrics},
    }
    metrics["uniform"] = None
    if uniform := evaluated["uniform"]:
        own = {k: v for k, v in uniform.items() if not k.startswith("original_")}
        metrics["uniform"] = {"scheme": searched["uniform"], **own}
    if like := evaluated["like"]:
        metrics["like"] = {
            k: v for k, v in like.items() if not k.startswith(("original_", "notes"))
        }
    if target.stays_packed:
        cache = cache_bytes(model, inputs.config.objective.context, target.cache_value_bytes)
        metrics["memory_mb"] = (metrics["bytes"] + cache) / 1e6
    if "latency_ms" in searched:
        metrics["predicted_latency_ms"] = searched["latency_ms"]
    breaches = inputs.limits.breaches(metrics)
    return metrics | {
        "budget_bytes": inputs.limits.max_bytes,
        "gate": {"passed": not breaches, "breaches": breaches},
        "tasks": evaluated["tasks"],
        "runtime": evaluated["runtime"],
        "task": model.task.reported_name,
        "divergence": model.task.divergence_name,
        "sha256": evaluated["sha256"],
    }
