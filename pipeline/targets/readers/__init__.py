"""Open an export without expanding its weights. Each format is imported only when it is met."""

import importlib
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.files import read_json


def find_export(path: str | Path) -> Path:
    """A run's output folder stands for the model in it."""
    place = Path(path).expanduser()
    if not place.exists():
        raise UserError(f"{place} does not exist. Give a model's folder or file.")
    if place.is_dir() and not (place / "config.json").exists():
        inside = [place / name for name in ("model.gguf", "model") if (place / name).exists()]
        return max(inside, key=lambda found: found.stat().st_mtime, default=place)
    return place


def format_of(place: Path) -> str | None:
    """None for a model in which nothing is packed, and for what is no model."""
    if place.is_file() and place.suffix.lower() != ".safetensors":
        with place.open("rb") as file:
            return "gguf" if file.read(4) == b"GGUF" else None
    if place.is_file():
        with place.open("rb") as file:
            return "native" if b"bitbudget-native" in file.read(256) else None
    if (place / "native.safetensors").is_file():
        return "native"
    config = read_json(place / "config.json") if (place / "config.json").exists() else None
    settings = config.get("quantization_config") if isinstance(config, dict) else None
    return str(settings.get("quant_method", "unknown")) if isinstance(settings, dict) else None


def reader(place: Path) -> Any:
    """A module with `describe(place)` and `read(place, model)`."""
    found = format_of(place) or ("compressed-tensors" if place.is_dir() else None)
    names = {
        "gguf": "ggml",
        "native": "native",
        "compressed-tensors": "compressed",
        "bitnet": "bitnet",
    }
    if found not in names:
        raise UserError(
            f"{place} is {f'in the format {found}' if found else 'not a quantized model'}. "
            f"These can be read: {', '.join(names)}."
        )
    return importlib.import_module(f"{__name__}.{names[found]}")
