"""Gather what the chain has left in the store into the values that the report takes."""

import importlib.metadata
import platform
from collections.abc import Callable

import pandas as pd

from pipeline import __version__
from pipeline.allocate.table import Table
from pipeline.engine.chain import Results
from pipeline.engine.steps import PLAN, STATISTICS, TABLE
from pipeline.report.findings import Findings, Written
from pipeline.stages.config import Config
from pipeline.stages.inputs import data_sha256
from pipeline.support.files import read_json
from pipeline.support.notes import log_notes

CommandFor = Callable[[Config], str]  # the shell command that gives a configuration

_LIBRARIES = ("torch", "transformers", "compressed-tensors", "gguf", "numba", "optuna", "mlflow")


def gather_findings(config: Config, results: Results, command_for: CommandFor) -> Findings:
    job, folders, plan, notes = results.job, results.folders, results.plan, results.notes()
    model, export = job.model, job.target.export(folders["quantize"])
    searched, evaluated = results.summary("search"), results.summary("evaluate")
    log_notes(notes)
    metrics = results.metrics() | {"file": export.name, "notes": [*job.notes, *notes]}

    table, rows = Table.load(folders["sensitivity"] / TABLE), []
    sensitivities, predicted = table.by_layer("sensitivity"), table.predicted()
    statistics = read_json(folders["calibrate"] / STATISTICS)["layers"]
    for layer in model.layers:
        name, scheme = layer.name, plan.layers[layer.name]
        size = job.target.tensor_bytes(layer, scheme)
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
    pinned = {"model.revision": model.checkpoint.revision, "threads": job.placement.threads}
    config = config.with_keys(pinned | job.options.budgets())
    return Findings(
        metrics=metrics,
        layers=pd.DataFrame(rows).astype({"block": "Int64", "expert": "Int64"}),
        search=searched,
        worst_tokens=evaluated["worst_tokens"],
        generations=evaluated["generations"],
        config=config.model_dump(),
        command=command_for(config),
        snippet=job.target.launch(results.serving).replace(job.target.file, export.name),
        provenance={
            "model": model.name,
            "model_revision": model.checkpoint.revision or "a local folder",
            "weights_id": model.weights_id,
            "data_sha256": data_sha256(job) or "no data was given",
            "precision": job.placement.precision,
            "device": str(job.placement.device),
            "bitbudget": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
        seconds=results.seconds,
        curve=results.summary("quantize")["curve"],
        export=Written(
            files=[export]
            if export.is_dir()
            else job.target.weight_files(export.with_name(job.target.file)),
            reports=[folders["search"] / PLAN, folders["sensitivity"] / TABLE],
            checkpoint=model.checkpoint,
            task=model.task,
            target=job.target,
        ),
    )
