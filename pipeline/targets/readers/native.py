"""Our own format."""

from pathlib import Path

from torch import nn

from pipeline.errors import UserError
from pipeline.models.layers import find_layers
from pipeline.targets.native import NativeFile
from pipeline.targets.readers.stored import Stored, stock_model


def describe(place: Path) -> dict[str, str]:
    return {name: scheme.name for name, (scheme, _, _) in NativeFile(place).layers.items()}


def read(place: Path, model: nn.Module | None) -> Stored:
    file = NativeFile(place)
    if model is None and not (place / "config.json").is_file():
        raise UserError(
            f"{place} holds the weights of a {file.architecture}, and code is never stored. Build "
            "one, and call load(path, model=that)."
        )
    model = stock_model(place, file.architecture) if model is None else model
    if missing := file.layers.keys() - {layer.name for layer in find_layers(model)}:
        raise UserError(f"The model lacks {min(missing)}. Give the {file.architecture} of {place}.")
    return Stored(model, file.encoded, file.tensor)
