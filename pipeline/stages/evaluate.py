"""Stage 5: reload the written file and measure it on the report split, beside its baselines."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline import memory
from pipeline.algorithms.linalg import row_squares
from pipeline.algorithms.rounding import row_losses
from pipeline.allocate.plan import Plan
from pipeline.console import log, progress
from pipeline.errors import UserError
from pipeline.files import digest, file_digest, read_json, remove, write_json
from pipeline.models.divergence import Divergence, Reference
from pipeline.models.generation import continue_rows
from pipeline.models.network import Network
from pipeline.models.source import Source
from pipeline.models.subject import Weights
from pipeline.runtime import speed
from pipeline.stages import calibrate, quantize, rounder, search, tasks
from pipeline.stages.run import Run

VERSION = 2
_FILE = "evaluation.json"
_WORST_TOKENS, _CONTEXT_TOKENS = 10, 16
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 16, 24
_ERROR_ROWS = 128  # evenly spaced rows that a layer's output error is taken from


def key(run: Run) -> str:
    options = run.config.evaluate
    baseline = _uniform(run)
    parts = (quantize.key(run), baseline and quantize.key(run, baseline), tasks.key(run))
    return digest(VERSION, parts, options.uniform, options.speed, run.streamed)


def execute(run: Run) -> Path:
    def build(folder: Path) -> None:
        plan, path = search.plan(run), quantize.written(run)
        found = {"result": _score(run, plan, path), "uniform": None}
        if uniform := _uniform(run):
            found["uniform"] = _score(run, uniform, None)
        found["tasks"] = tasks.scores(run, path)
        write_json(folder / _FILE, found | _speed(run, path))

    return run.store.build("evaluate", key(run), build)


def evaluation(run: Run) -> dict[str, Any]:
    return read_json(execute(run) / _FILE)


def _speed(run: Run, path: Path) -> dict[str, Any]:
    """The file in our packed runtime, on this machine."""
    if run.streamed or not (run.config.evaluate.speed and isinstance(run.source, Source)):
        return {"runtime": None, "notes": []}
    log.info("evaluate: timing the packed runtime")
    try:
        return {
            "runtime": speed.measure(path, calibrate.reference(run, "report").ids[:1]),
            "notes": [],
        }
    except UserError as error:
        return {"runtime": None, "notes": [f"Speed was not measured: {error}"]}


def _uniform(run: Run) -> Plan | None:
    wanted = run.config.evaluate.uniform and search.summary(run)["uniform"]
    return search.plan(run, search.UNIFORM) if wanted else None


def _score(run: Run, plan: Plan, written: Path | None) -> Any:
    """A baseline has no file yet: one is written, measured like the result, and deleted."""

    def build(folder: Path) -> None:
        what = "evaluate" if written else "evaluate, uniform plan"
        log.info(f"{what}: measuring the reloaded file")
        path = written or folder / run.target.file
        if not written:
            quantize.export(run, plan, path)
        write_json(folder / _FILE, _measure(run, path, what, folder, detailed=bool(written)))
        if not written:
            remove(path)

    name = digest(VERSION, quantize.key(run, plan), bool(written), run.streamed)
    return read_json(run.store.build("scores", name, build) / _FILE)


def _measure(run: Run, path: Path, what: str, folder: Path, detailed: bool) -> dict[str, Any]:
    reference, files = calibrate.reference(run, "report"), run.target.weight_files(path)
    network, weights = run.reloaded(path)
    measured = reference.compare(network, what, run.progress_in(folder))
    if not measured.kl.isfinite().all():
        raise UserError("The written model gives inf or NaN. Raise the budget, or skip layers.")
    size = sum(file.stat().st_size for file in files)
    metrics = {
        "bytes": size,
        "ratio": run.checkpoint.size_bytes / size,
        "bits": 8 * size / run.source.parameters,
        **measured.summary(run.source.task),
    }
    if not detailed:
        return {"metrics": metrics}
    decoder = isinstance(reference, Reference)
    return {
        "metrics": metrics,
        "sha256": {file.name: file_digest(file) for file in files},
        "layers": _layer_errors(run, weights),
        "worst_tokens": _worst_tokens(run, reference.ids, measured) if decoder else [],
        "generations": _generations(run, reference, network)
        if decoder and not run.streamed
        else [],
    }


def _layer_errors(run: Run, weights: Weights) -> dict[str, dict[str, float]]:
    """Relative errors: of the weights, and of the layer's output on the calibration inputs."""
    rounding, errors = rounder.Rounder(run), {}
    curvature = rounding.curvature
    for layer in progress(run.source.layers, "evaluate, layers"):
        weight = rounding.source.weight(layer)
        error = memory.floats(weights(layer)).sub_(weight)
        noise, signal = row_squares(error).sum(), row_squares(weight).sum()
        errors[layer.name] = {"weight_error": _root_ratio(noise, signal)}
        if layer.product:
            rows, hessian = (
                slice(0, None, max(1, layer.rows // _ERROR_ROWS)),
                curvature.plain(layer),
            )
            noise, signal = (row_losses(part[rows], hessian).sum() for part in (error, weight))
        errors[layer.name]["output_error"] = _root_ratio(noise, signal)
    return errors


def _root_ratio(noise: Tensor, signal: Tensor) -> float:
    return float((noise / signal.clamp(min=1e-30)).sqrt())


def _worst_tokens(run: Run, ids: Tensor, measured: Divergence) -> list[dict[str, Any]]:
    decode, worst = run.tokenizer.decode, []
    for place in measured.kl.flatten().argsort(descending=True, stable=True)[:_WORST_TOKENS]:
        row, at = divmod(int(place), measured.kl.shape[1])
        worst.append(
            {
                "kl": float(measured.kl[row, at]),
                "context": decode(ids[row, max(0, at + 1 - _CONTEXT_TOKENS) : at + 1]),
                "next": decode(ids[row, at + 1 : at + 2]),
                "original": decode(measured.original_top[row, at : at + 1]),
                "compressed": decode(measured.top[row, at : at + 1]),
            }
        )
    return worst


def _generations(run: Run, reference: Reference, network: Network) -> list[dict[str, str]]:
    start = min(_PROMPT_TOKENS, reference.ids.shape[1] // 2)
    length = min(start + _NEW_TOKENS, reference.ids.shape[1])
    prompts, decode = reference.ids[:_PROMPTS, :start], run.tokenizer.decode
    before, after = (
        continue_rows(model, prompts, length, None, "evaluate, samples")[:, start:]
        for model in (reference.network, network)
    )
    return [
        {"prompt": decode(prompt), "original": decode(old), "compressed": decode(new)}
        for prompt, old, new in zip(prompts, before, after, strict=True)
    ]
