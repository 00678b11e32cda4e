"""Fill the output folder from the store, and hand the findings to the report."""

import importlib.metadata
import platform
from pathlib import Path

import pandas as pd

from pipeline import __version__, manifest, outputs
from pipeline.algorithms import devices
from pipeline.config import Stage
from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import json_text
from pipeline.formats.lowbit import lowbit_warning
from pipeline.overrides import command_for
from pipeline.report import card, page, summary
from pipeline.report.findings import Findings
from pipeline.report.tracking import Tracker
from pipeline.stages import calibrate, evaluate, quantize, search, sensitivity
from pipeline.stages.run import Run

METRICS, REPORT = "metrics.json", "report.html"
_SCORES = ("perplexity", "accuracy")
_LIBRARIES = ("torch", "transformers", "compressed-tensors", "gguf", "numba", "optuna", "mlflow")


def check(run: Run) -> None:
    """Writing must destroy nothing but an earlier run's output."""
    output, source = Path(run.config.output), run.checkpoint.folder
    model = output / run.target.file
    if source == output or source.is_relative_to(model) or run.store.root.is_relative_to(model):
        raise UserError(f"output={output} would overwrite the model or the store. Choose another.")
    manifest.check_folder(run.store.root)
    config = run.config
    outputs.check(
        output, config.stop_after, run.target.file, bool(config.search.frontier), _kept(run)
    )


def write_partial(run: Run, last: Stage) -> None:
    """What the stages up to `last` have made."""
    outputs.publish(Path(run.config.output), last, _results(run, last), _kept(run))
    log.info(f"Stopped after {last}. Results are in {run.config.output}")


def conclude(run: Run, seconds: dict[str, float]) -> tuple[Findings, str]:
    """Write the output folder. Also returns what it printed."""
    output, findings = Path(run.config.output), _findings(run, seconds)
    card_name = "model/README.md" if run.target.file == "model" else "model-card.md"
    texts = {
        card_name: card.render(findings),
        REPORT: page.render(findings),
        METRICS: json_text(findings.metrics),
    }
    outputs.publish(output, "evaluate", {**_results(run, "evaluate"), **texts}, _kept(run))
    print(table := summary.render(findings, output / run.target.file, output / REPORT), flush=True)
    return findings, table


def track(run: Run, findings: Findings, started: float) -> tuple[str, str]:
    """Log the written output to MLflow. Returns the run's id and what it printed."""
    output = Path(run.config.output)
    tracker = Tracker(run.store.root, run.config.tracking.experiment)
    artifacts = [output / name for name in (search.PLAN, sensitivity.FILE, METRICS, REPORT)]
    run_id = tracker.log_run(findings, artifacts, started)
    print(pointer := f"MLflow run {run_id}. {tracker.how_to_open()}", flush=True)
    return run_id, pointer


def _kept(run: Run) -> list[Path]:
    config = run.config
    inputs = (run.checkpoint.folder, config.sensitivity.table, config.search.plan)
    return outputs.inputs_to_keep(Path(config.output), inputs, bool(config.search.frontier))


def _results(run: Run, last: Stage) -> dict[str, Path]:
    if last == "calibrate":
        return {calibrate.STATISTICS: calibrate.execute(run) / calibrate.STATISTICS}
    results = {sensitivity.FILE: sensitivity.execute(run) / sensitivity.FILE}
    if last != "sensitivity":
        searched = search.execute(run)
        results[search.PLAN] = searched / search.PLAN
        if (searched / search.FRONTIER).is_dir():
            results[search.FRONTIER] = searched / search.FRONTIER
    if last in ("quantize", "evaluate"):
        results[run.target.file] = quantize.written(run)
    return results


def _findings(run: Run, seconds: dict[str, float]) -> Findings:
    plan, searched, evaluated = search.plan(run), search.summary(run), evaluate.evaluation(run)
    result, table = evaluated["result"], sensitivity.table(run)
    metrics = {"format": "bitbudget-metrics", "version": 1, **result["metrics"]}
    metrics["original"] = {
        "bytes": run.checkpoint.size_bytes,
        "parameters": run.source.parameters,
        **{k: metrics.pop(f"original_{k}") for k in _SCORES if k in metrics},
    }
    metrics["uniform"] = None
    if uniform := evaluated["uniform"]:
        own = {k: v for k, v in uniform["metrics"].items() if not k.startswith("original_")}
        metrics["uniform"] = {"scheme": searched["uniform"], **own}
    if run.target.stays_packed:
        metrics["memory_mb"] = (metrics["bytes"] + run.cache_bytes) / 1e6
    if "latency_ms" in searched:
        metrics["predicted_latency_ms"] = searched["latency_ms"]
    breaches = run.limits.breaches(metrics)
    metrics |= {
        "budget_bytes": run.limits.max_bytes,
        "gate": {"passed": not breaches, "breaches": breaches},
        "tasks": evaluated["tasks"],
        "runtime": evaluated["runtime"],
        "task": run.task,
        "file": run.target.file,
        "sha256": result["sha256"],
    }

    statistics, facts, predicted = calibrate.statistics(run), quantize.facts(run), table.predicted()
    sensitivities, rounded, rows = table.by_layer("sensitivity"), facts["layers"], []
    notes = [*searched["notes"], *facts["notes"], *evaluated["notes"]]
    notes += lowbit_warning(plan.layers.values(), metrics["kl"], "quantize.train_steps")
    for layer in run.source.layers:
        name, scheme = layer.name, plan.layers[layer.name]
        if fallback := rounded[name].pop("fallback"):
            notes.append(f"{name} {fallback}.")
        rows.append(
            {"layer": name, "kind": layer.kind, "block": layer.block, "scheme": scheme.name}
            | {"parameters": layer.parameters, "bytes": run.target.tensor_bytes(layer, scheme)}
            | {"bits": 8 * run.target.tensor_bytes(layer, scheme) / layer.parameters}
            | {
                "sensitivity": sensitivities[name],
                "predicted_kl": predicted.get((name, scheme.name)),
            }
            | result["layers"][name]
            | rounded[name]
            | {f"input_{k}": statistics[name][k] for k in ("min", "max", "mean", "std")}
        )
    if skipped := [
        x.name for x in run.source.layers if any(map(x.matches, run.config.search.skip))
    ]:
        notes.append(f"Skipped as asked: {', '.join(skipped)}.")
    for note in notes:
        log.warning(note)
    metrics["notes"] = [*run.notes, *notes]

    config = run.config
    pinned = config.model.model_copy(update={"revision": run.checkpoint.revision})
    config = config.model_copy(update={"model": pinned, "threads": run.threads})
    return Findings(
        metrics=metrics,
        layers=pd.DataFrame(rows).astype({"block": "Int64"}),
        search=searched,
        worst_tokens=result["worst_tokens"],
        generations=result["generations"],
        config=config.model_dump(),
        command=command_for(config),
        provenance={
            "model": run.checkpoint.name,
            "model_revision": run.checkpoint.revision or "a local folder",
            "weights_id": run.weights_id,
            "data_sha256": run.text_id or "no data was given",
            "precision": run.precision,
            "device": str(devices.current.passes),
            "bitbudget": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        seconds=seconds,
    )
