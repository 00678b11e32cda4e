"""The targets by name, and the reader of any export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.support.errors import UserError, suggestion
from pipeline.support.files import read_json
from pipeline.targets.base import Target
from pipeline.targets.compressed.bitnet import BitnetFolder
from pipeline.targets.compressed.target import Transformers
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.mlx.target import Mlx
from pipeline.targets.native.reader import FORMAT, WEIGHTS
from pipeline.targets.native.target import Native
from pipeline.targets.onnx.reader import find_graph
from pipeline.targets.onnx.target import Onnx
from pipeline.targets.stored import Stored
from pipeline.targets.vllm.target import Vllm

TARGETS: dict[str, type[Target]] = {
    t.name: t for t in (Transformers, Vllm, LlamaCpp, Mlx, Onnx, Native)
}


def target_named(name: str) -> type[Target]:
    if name not in TARGETS:
        raise UserError(
            f"Unknown target {name!r}.{suggestion(name, TARGETS)} Choose from "
            f"{', '.join(sorted(TARGETS))}."
        )
    return TARGETS[name]


def own_keys(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `target.*` keys that are this target's. Another's must have its default."""
    keys = {target.name: target.options_type.own_defaults() for target in TARGETS.values()}
    own = target_named(name).options_type.own_defaults()
    for key in sorted(given.keys() - own.keys()):
        if not (owners := [other for other in keys if key in keys[other]]):
            valid = [f"target.{known}" for known in own]
            raise UserError(
                f"Unknown key target.{key}.{suggestion(f'target.{key}', valid)} target={name} "
                f"takes {', '.join(valid) or 'no keys'}."
            )
        if given[key] != keys[owners[0]][key]:
            raise UserError(f"target.{key} needs target={' or '.join(owners)}. Leave it out.")
    return {key: value for key, value in given.items() if key in own}


def find_export(path: str | Path) -> Path:
    """A run's output folder stands for the model in it."""
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"{place} does not exist. Give a model's folder or file.")
    if place.is_dir() and not (place / "config.json").exists():
        inside = [
            *place.glob("model.gguf"),
            *place.glob("model-00001-of-*.gguf"),
            *place.glob("model"),
        ]
        if (metrics := place / "metrics.json").is_file():  # a file may have a name of the user's
            inside += [x for x in place.glob("*bpw*.gguf") if x.name in metrics.read_text("utf-8")]
        return max(inside, key=lambda export: export.stat().st_mtime, default=place)
    return place


def format_of(place: Path) -> str | None:
    """None for a model in which nothing is packed, and for what is no model."""
    if place.is_file():
        if place.suffix.lower() == ".onnx":
            return "onnx"
        with place.open("rb") as file:
            head = file.read(256)
        if place.suffix.lower() == ".safetensors":
            return "native" if FORMAT.encode() in head else None
        return "gguf" if head.startswith(b"GGUF") else None
    if (place / WEIGHTS).is_file():
        return "native"
    if find_graph(place) and not any(place.glob("*.safetensors")):
        return "onnx"
    config = read_json(place / "config.json") if (place / "config.json").exists() else None
    if isinstance(config, dict) and isinstance(config.get("quantization"), dict):
        return "mlx"
    settings = config.get("quantization_config") if isinstance(config, dict) else None
    return str(settings.get("quant_method", "unknown")) if isinstance(settings, dict) else None


def open_export(place: Path) -> Stored:
    kind = format_of(place) or ("compressed-tensors" if place.is_dir() else None)
    readers = {target.hub_tag or target.name: target.reader for target in TARGETS.values()}
    readers["bitnet"] = BitnetFolder  # which no target writes
    if kind not in readers:
        raise UserError(
            f"{place} is {f'in the format {kind}' if kind else 'not a quantized model'}. "
            f"These can be read: {', '.join(readers)}."
        )
    return readers[kind](place)
