"""The native format, and its reader.

A layer is one uint8 tensor under its own name, as its scheme packs it. The header says which.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer, find_layers
from pipeline.support.errors import UserError, parsing
from pipeline.support.tensorfiles import (
    load_tensor,
    read_header,
    tensor_names,
)
from pipeline.targets.stored import Stored

FORMAT, VERSION = "bitbudget-native", 1
# Not model.safetensors, which `from_pretrained` would take, and fill the gaps with random weights.
WEIGHTS = "native.safetensors"


class NativeFile(Stored):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.file = path / WEIGHTS if path.is_dir() else path
        header = read_header(self.file, FORMAT, VERSION)
        with parsing(f"The header of {self.file}", "Export again."):
            self.architecture = str(header["class"])
            self.layers, self._biases = (
                {k: (parse_scheme(s), int(rows), int(cols)) for k, (s, rows, cols) in part.items()}
                for part in (header["layers"], header["biases"])
            )

    def schemes(self) -> dict[str, str]:
        return {name: scheme.name for name, (scheme, _, _) in self.layers.items()}

    def encoded(self, layer: Layer) -> Encoded:
        if layer.name not in self.layers and layer.parameter in tensor_names(self.file):
            return self.unquantized(layer)  # a table of positions
        if self.layers.get(layer.name, ())[1:] != (layer.rows, layer.cols):
            raise UserError(
                f"{self.file} has no {layer.rows} x {layer.cols} layer {layer.name}. Give the "
                f"{self.architecture} that it was made from."
            )
        scheme, rows, cols = self.layers[layer.name]
        return scheme.unpack(load_tensor(self.file, layer.name), rows, cols)

    def tensor(self, name: str) -> Tensor:
        if name not in self._biases:
            return load_tensor(self.file, name)
        scheme, rows, cols = self._biases[name]
        return scheme.unpack(load_tensor(self.file, name), rows, cols).decode()[0]

    def skeleton(self, model: nn.Module | None) -> Any:
        path, kind = self.path, self.architecture
        if model is None and not (path / "config.json").is_file():
            raise UserError(
                f"{path} holds the weights of a {kind}, and code is never stored. Build one, and "
                "call load(path, model=that)."
            )
        built = super().skeleton(model)
        if missing := self.layers.keys() - {layer.name for layer in find_layers(built)}:
            raise UserError(f"The model lacks {min(missing)}. Give the {kind} of {path}.")
        return built


def described(layer: Layer, scheme: Scheme) -> list[Any]:
    return [scheme.name, layer.rows, layer.cols]
