"""Stage 4: round each layer as the plan says, and write the target's file."""

from pathlib import Path
from typing import Any

from pipeline.allocate.plan import Plan
from pipeline.console import log
from pipeline.files import digest, read_json, remove, write_json
from pipeline.models.layers import Layer
from pipeline.quant.schemes import Encoded, GridScheme
from pipeline.stages import rounder, search
from pipeline.stages.run import Run

VERSION = 1
RECORDED_PLAN = "bitbudget_plan.json"


def key(run: Run, plan: Plan | None = None) -> str:
    plan = plan or search.plan(run)
    return digest(VERSION, rounder.key(run), plan.to_json())


def execute(run: Run) -> Path:
    plan = search.plan(run)

    def build(folder: Path) -> None:
        log.info(f"quantize: writing {run.target.file}")
        write_json(folder / "layers.json", export(run, plan, folder / run.target.file))

    return run.store.build("quantize", key(run, plan), build)


def layers(run: Run) -> dict[str, dict[str, Any]]:
    return read_json(execute(run) / "layers.json")


def export(run: Run, plan: Plan, path: Path) -> dict[str, dict[str, Any]]:
    """Write the model, and return each layer's scales and any fallback."""
    rounding, facts = rounder.Rounder(run), {}

    def encoder(layer: Layer) -> Encoded:
        scheme = plan.layers[layer.name]
        encoded = rounding.encoded(layer, scheme)
        facts[layer.name] = {"fallback": rounding.fallback(layer, scheme), **_scales(encoded)}
        return encoded

    remove(path)  # what a killed run left
    run.target.write(path, plan.layers, encoder)
    if path.is_dir():  # in a GGUF file, the tensors' types are the plan
        plan.save(path / RECORDED_PLAN)
    return facts


def _scales(encoded: Encoded) -> dict[str, Any]:
    if not isinstance(encoded.scheme, GridScheme):
        return {"scale_min": None, "scale_mean": None, "scale_max": None}
    scale = encoded.scheme.grid(encoded.fields)[0].abs()
    figures = {"min": scale.min(), "mean": scale.mean(), "max": scale.max()}
    return {f"scale_{name}": float(value) for name, value in figures.items()}
