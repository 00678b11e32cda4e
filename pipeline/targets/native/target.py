"""`target=native`: every scheme, for any model, in one file that `pipeline.load` runs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.algorithms.biases import BIAS_SCHEME, encode_bias, is_bias
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.console import progress
from pipeline.support.files import write_json
from pipeline.support.tensorfiles import (
    Slot,
    data_bytes,
    file_size,
    index_bytes,
    stream_tensors,
)
from pipeline.targets.base import Encoder, Schemes, Target, Tensors
from pipeline.targets.native.reader import FORMAT, VERSION, WEIGHTS, NativeFile, described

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


class Native(Target):
    name = "native"
    suffix = ".safetensors"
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
        listed = json.dumps({layer.name: described(layer, scheme)}, separators=(",", ":"))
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
            "layers": {x.name: described(x, schemes[x.name]) for x in layers},
            "biases": {name: [BIAS_SCHEME.name, 1, size] for name, size in self._biases.items()},
        }
