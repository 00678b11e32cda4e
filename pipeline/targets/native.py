"""`target=native`: every scheme, for any model, in one safetensors file that `pipeline.load` runs.

A layer is one uint8 tensor under its own name, as its scheme packs it. The header says which.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.algorithms.biases import BIAS_SCHEME, encode_bias, is_bias
from pipeline.console import progress
from pipeline.errors import UserError, parsing
from pipeline.files import write_json
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer, find_layers
from pipeline.targets.base import Encoder, Schemes, Target, Tensors
from pipeline.targets.stored import Stored
from pipeline.tensorfiles import (
    Slot,
    data_bytes,
    file_size,
    index_bytes,
    load_tensor,
    read_header,
    stream_tensors,
    tensor_names,
)

FORMAT, VERSION = "bitbudget-native", 1
# Not model.safetensors, which `from_pretrained` would take, and fill the gaps with random weights.
WEIGHTS = "native.safetensors"
_DEFAULTS = (
    "int2-channel-asym",
    "int2-g32-asym",
    "int3-channel-asym",
    "int3-g64-asym",
    "int4-channel-asym",
    "int4-g64-asym",
    "int4-g32-asym",
    "int5-channel-asym",
    "int6-channel-asym",
    "int8-channel-sym",
    "int12-channel-sym",
)
_ON_REQUEST = (
    "binary-channel-sym",
    "binary-g64-asym",
    "int7-channel-asym",
    *(f"int{bits}-channel-sym" for bits in (9, 10, 11, 13, 14, 15)),
)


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


class Native(Target):
    name = "native"
    reader = NativeFile
    snippet = 'python\nimport pipeline\n\nmodel = pipeline.load("model")  # needs bitbudget'
    stores_int8_biases = True

    def prepare(self) -> None:
        self.cache_value_bytes = 4
        self._fixed_slots = self._untouched_slots()
        self._biases: dict[str, int] = {}  # the length of each that is stored as codes
        for name in self.source.untouched:
            if self.options.int8_biases and is_bias(shape := self.source.shape(name), name):
                self._biases[name] = shape[0]
                self._fixed_slots[name] = ("U8", (BIAS_SCHEME.size_bytes(1, shape[0]),))

    def defaults(self) -> list[Scheme]:
        halved = ["BF16"] if self.source.stored_as.bits > 16 else []
        return [*map(parse_scheme, (*_DEFAULTS, *halved)), *self._inherited()]

    def on_request(self) -> list[Scheme]:
        return [parse_scheme(name) for name in _ON_REQUEST]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        return scheme.fits(layer.cols) and (layer.owns_input or not scheme.activations)

    def untouched(self) -> dict[str, Scheme]:
        return super().untouched() | dict.fromkeys(self._biases, BIAS_SCHEME)

    def fixed_bytes(self) -> int:
        entries = index_bytes(self._fixed_slots, 8 * self.source.parameters)
        return file_size({}, self._header({})) + 8 + entries + data_bytes(self._fixed_slots)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        listed = json.dumps({layer.name: _described(layer, scheme)}, separators=(",", ":"))
        slots = {layer.name: self._slot(layer, scheme)}
        return len(json.dumps(listed)) + index_bytes(slots, 8 * self.source.parameters)

    def file_bytes(self, schemes: Schemes) -> int:
        return file_size(self._slots(schemes), self._header(schemes))

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        """A `path` that ends in .safetensors gets the weights alone; any other is a folder."""
        source, lone = self.source, path.suffix == ".safetensors"

        def contents() -> Iterator[tuple[str, Tensor]]:
            yield from source.counters.items()
            for name in source.untouched:
                tensor = tensors(name)
                if name in self._biases:
                    tensor = BIAS_SCHEME.pack(encode_bias(tensor))
                yield name, tensor
            for layer in progress(source.layers, "quantize"):
                yield layer.name, schemes[layer.name].pack(encoder(layer))

        file = path if lone else path / WEIGHTS
        stream_tensors(file, self._slots(schemes), contents(), self._header(schemes))
        if lone:
            return
        if source.checkpoint:
            source.checkpoint.copy_companions(path)
            write_json(path / "config.json", source.checkpoint.settings)
        elif hasattr(getattr(source.module, "config", None), "save_pretrained"):
            source.module.config.save_pretrained(path)
            if settings := getattr(source.module, "generation_config", None):
                settings.to_json_file(path / "generation_config.json")

    def _slots(self, schemes: Schemes) -> dict[str, Slot]:
        slots = {x.name: self._slot(x, schemes[x.name]) for x in self.source.layers}
        return slots | self._fixed_slots

    def _slot(self, layer: Layer, scheme: Scheme) -> Slot:
        return "U8", (self.tensor_bytes(layer, scheme),)

    def _header(self, schemes: Schemes) -> dict[str, Any]:
        layers = [layer for layer in self.source.layers if layer.name in schemes]
        return {
            "format": FORMAT,
            "version": VERSION,
            "class": type(self.source.module).__name__,
            "parameters": self.source.parameters,
            "layers": {x.name: _described(x, schemes[x.name]) for x in layers},
            "biases": {name: [BIAS_SCHEME.name, 1, size] for name, size in self._biases.items()},
        }


def _described(layer: Layer, scheme: Scheme) -> list[Any]:
    return [scheme.name, layer.rows, layer.cols]
