"""`target=native`: every scheme, for any model, in one safetensors file that `pipeline.load` runs.

A layer is one uint8 tensor under its own name, laid out by `quant.blobs`. The header says which.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.algorithms.biases import BIAS_SCHEME, encode_bias, is_bias
from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.files import read_json, write_json
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.subject import Subject, Tensors, Weights
from pipeline.targets.base import Encoder, Target
from pipeline.tensorfiles import (
    TYPES,
    Slot,
    entry_bytes,
    file_size,
    load_tensor,
    read_header,
    slot_bytes,
    stream_tensors,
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
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Native(Target):
    name = "native"
    file = "model"
    stays_packed = True

    def __init__(self, source: Subject, int8_biases: bool = False) -> None:
        super().__init__(source)
        names = source.untouched if int8_biases else ()
        self._biases = {
            name: source.shape(name)[0] for name in names if is_bias(source.shape(name), name)
        }
        for name, tensor in source.counters.items():
            if tensor.dtype not in _TYPE_NAMES:
                raise UserError(f"{name} is {tensor.dtype}, which cannot be stored. Convert it.")
        if left := getattr(source, "left_alone", None):
            self.notes.append(
                f"Not layers of a known kind, so left as they are: {', '.join(left)}."
            )

    def defaults(self) -> list[Scheme]:
        halved = ["BF16"] if self.source.stored_as.bits > 16 else []
        return [parse_scheme(name) for name in (*_DEFAULTS, *halved)]

    def on_request(self) -> list[Scheme]:
        return [parse_scheme(name) for name in _ON_REQUEST]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        return scheme.fits(layer.cols) and (layer.owns_input or not scheme.activations)

    def untouched(self) -> dict[str, Scheme]:
        return super().untouched() | dict.fromkeys(self._biases, BIAS_SCHEME)

    def fixed_bytes(self) -> int:
        slots = self._fixed_slots()
        entries = sum(self._entry_bytes(*entry) + slot_bytes(entry[1]) for entry in slots.items())
        return file_size({}, self._header({})) + 8 + entries

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        listed = json.dumps({layer.name: _described(layer, scheme)}, separators=(",", ":"))
        return len(json.dumps(listed)) + self._entry_bytes(layer.name, self._slot(layer, scheme))

    def file_bytes(self, schemes: Mapping[str, Scheme]) -> int:
        return file_size(self._slots(schemes), self._header(schemes))

    def write(
        self,
        path: Path,
        schemes: Mapping[str, Scheme],
        encoder: Encoder,
        tensors: Tensors | None = None,
    ) -> None:
        """A `path` that ends in .safetensors gets the weights alone; any other is a folder."""
        source, lone = self.source, path.suffix == ".safetensors"

        def contents() -> Iterator[tuple[str, Tensor]]:
            yield from source.counters.items()
            for name in source.untouched:
                tensor = (tensors or source.tensor)(name)
                yield name, BIAS_SCHEME.pack(encode_bias(tensor)) if name in self._biases else tensor
            for layer in progress(source.layers, "quantize"):
                yield layer.name, schemes[layer.name].pack(encoder(layer))

        file = path if lone else path / WEIGHTS
        stream_tensors(file, self._slots(schemes), contents(), self._header(schemes))
        if lone:
            return
        if source.checkpoint:
            source.checkpoint.copy_companions(path)
            write_json(path / "config.json", read_json(source.checkpoint.folder / "config.json"))
        elif hasattr(getattr(source.model, "config", None), "save_pretrained"):
            source.model.config.save_pretrained(path)
            if settings := getattr(source.model, "generation_config", None):
                settings.to_json_file(path / "generation_config.json")

    def read(self, path: Path) -> tuple[Any, Weights]:
        return self.source.stored_network(NativeFile(path))

    def _slots(self, schemes: Mapping[str, Scheme]) -> dict[str, Slot]:
        slots = {x.name: self._slot(x, schemes[x.name]) for x in self.source.layers}
        return slots | self._fixed_slots()

    def _slot(self, layer: Layer, scheme: Scheme) -> Slot:
        return "U8", (self.tensor_bytes(layer, scheme),)

    def _fixed_slots(self) -> dict[str, Slot]:
        source = self.source
        slots = {name: (s.name, source.shape(name)) for name, s in source.untouched.items()}
        slots |= {k: ("U8", (BIAS_SCHEME.size_bytes(1, n),)) for k, n in self._biases.items()}
        return slots | {
            k: (_TYPE_NAMES[t.dtype], tuple(t.shape)) for k, t in source.counters.items()
        }

    def _entry_bytes(self, name: str, slot: Slot) -> int:
        return entry_bytes(name, slot, 8 * self.source.parameters)

    def _header(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
        layers = [layer for layer in self.source.layers if layer.name in schemes]
        return {
            "format": FORMAT,
            "version": VERSION,
            "class": type(self.source.model).__name__,
            "parameters": self.source.parameters,
            "layers": {x.name: _described(x, schemes[x.name]) for x in layers},
            "biases": {name: [BIAS_SCHEME.name, 1, size] for name, size in self._biases.items()},
        }


def _described(layer: Layer, scheme: Scheme) -> list[Any]:
    return [scheme.name, layer.rows, layer.cols]


class NativeFile:
    def __init__(self, path: Path) -> None:
        self.file = path / WEIGHTS if path.is_dir() else path
        header = read_header(self.file, FORMAT, VERSION)
        try:
            self.architecture, self.parameters = str(header["class"]), int(header["parameters"])
            self.layers, self._biases = (
                {
                    k: (parse_scheme(s), int(rows), int(cols))
                    for k, (s, rows, cols) in header[part].items()
                }
                for part in ("layers", "biases")
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"The header of {self.file} is damaged ({error}). Export again."
            ) from None

    def encoded(self, layer: Layer) -> Encoded:
        if self.layers.get(layer.name, ())[1:] != (layer.rows, layer.cols):
            raise UserError(
                f"{self.file} has no {layer.rows} x {layer.cols} layer {layer.name}. Give the "
                f"{self.architecture} that it was made from."
            )
        return self.layers[layer.name][0].unpack(load_tensor(self.file, layer.name), layer.rows, layer.cols)

    def tensor(self, name: str) -> Tensor:
        stored = load_tensor(self.file, name)
        return (
            BIAS_SCHEME.unpack(stored, *self._biases[name][1:]).decode()[0] if name in self._biases else stored
        )
