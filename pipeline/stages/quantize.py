"""Stage 4: round each layer as the plan says, and write the target's file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.allocate.plan import Plan
from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import digest, read_json, remove, write_json
from pipeline.formats.schemes import Encoded, GridScheme
from pipeline.models.layers import Layer
from pipeline.stages import inputs, refinement, search
from pipeline.stages.run import Run

VERSION = 3
RECORDED_PLAN = "bitbudget_plan.json"
_FILE = "facts.json"


def key(run: Run, plan: Plan | None = None) -> str:
    plan, options = plan or search.plan(run), run.config.quantize
    return digest(VERSION, refinement.key(run), plan.to_json(), options.bias, options.kv_cache)


def execute(run: Run) -> Path:
    plan = search.plan(run)

    def build(folder: Path) -> None:
        log.info(f"quantize: writing {run.target.file}")
        found = export(run, plan, folder / run.target.file)
        write_json(folder / _FILE, found | {"digests": _digests(run, folder)})

    return run.store.build("quantize", key(run, plan), build)


def _digests(run: Run, folder: Path) -> dict[str, str]:
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != _FILE]
    return {file.relative_to(folder).as_posix(): run.store.content_digest(file) for file in files}


def written(run: Run) -> Path:
    """The export in the store, checked against what was written."""
    if _digests(run, folder := execute(run)) != facts(run)["digests"]:
        raise UserError(f"The export in {folder} is damaged. Delete that folder and run again.")
    return folder / run.target.file


def facts(run: Run) -> dict[str, Any]:
    return read_json(execute(run) / _FILE)


def export(run: Run, plan: Plan, path: Path) -> dict[str, Any]:
    """Write the model. Returns `layers`, each one's scales and any fallback, and `notes`."""
    refined, layers = refinement.Refined(run, plan.layers), {}
    source = refined.rounding.source
    added = inputs.cache_scales(run, source)

    def encoder(layer: Layer) -> Encoded:
        encoded = refined.encoded(layer)
        layers[layer.name] = {"fallback": refined.fallback(layer), **_scales(encoded)}
        return encoded

    def tensors(name: str) -> Tensor:
        return added[name] if name in added else source.tensor(name)

    remove(path)  # what a killed run left
    run.target.write(path, plan.layers, encoder, tensors)
    if path.is_dir():  # in a GGUF file, the tensors' types are the plan
        plan.save(path / RECORDED_PLAN)
    notes = [*refined.rounding.notes, *refined.notes]
    return {"layers": layers, "notes": notes}


def _scales(encoded: Encoded) -> dict[str, Any]:
    if not isinstance(encoded.scheme, GridScheme):
        return {"scale_min": None, "scale_mean": None, "scale_max": None}
    scale = encoded.scheme.grid(encoded.qparams)[0].abs()
    figures = {"min": scale.min(), "mean": scale.mean(), "max": scale.max()}
    return {f"scale_{name}": float(value) for name, value in figures.items()}
