"""`target=transformers`: a compressed-tensors folder that a plain `from_pretrained` loads."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from bitkernels.packing import pack_words
from pipeline.console import progress, silenced
from pipeline.errors import UserError
from pipeline.files import read_json, write_json
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.source import Source, Weights
from pipeline.quant.integer import IntScheme
from pipeline.quant.registry import parse_scheme
from pipeline.quant.schemes import Encoded, FloatScheme, Scheme
from pipeline.targets.base import Encoder, Target
from pipeline.tensorfiles import save_tensors

_DEFAULTS = (
    "int2-g32-asym",
    "int3-g64-asym",
    "int4-channel-asym",
    "int4-g64-asym",
    "int4-g32-asym",
    "int5-channel-asym",
    "int5-g64-asym",
    "int6-g64-asym",
    "int7-g64-asym",
    "int8-channel-sym",
    "int8-g64-sym",
    "BF16",
)
_PREAMBLE_BYTES = 64  # of a safetensors file: the header's length, metadata, braces and padding
_ITEM_BYTES = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "I8": 1}  # in the file's order
_Slot = tuple[str, tuple[int, ...]]  # a stored tensor's type and shape


class Transformers(Target):
    name = "transformers"
    file = "model"
    stays_packed = False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if layer := next((layer for layer in source.layers if layer.transposed), None):
            raise UserError(
                f"compressed-tensors cannot store Conv1D layers such as {layer.name}. "
                "Use target=llamacpp for this model."
            )

    def defaults(self) -> list[Scheme]:
        # Halving fp32 is a choice; turning fp16 into bf16 would only lose bits.
        wide = self.source.head.original.bits > 16
        return [parse_scheme(name) for name in _DEFAULTS if wide or name != "BF16"]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if not isinstance(scheme, IntScheme):
            return isinstance(scheme, FloatScheme)
        if _unpacked(layer) and not (scheme.bits == 8 and scheme.symmetric):
            return False
        return scheme.fits(layer.cols)

    def fixed_bytes(self) -> int:
        total = _PREAMBLE_BYTES
        for name, scheme in self.untouched().items():
            shape = self.source.shape(name)
            total += scheme.size_bytes(1, math.prod(shape)) + self._entry_bytes(name, shape)
        return total

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return sum(map(_size, _layout(layer, scheme).values()))

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        names = _layout(layer, scheme)
        return sum(self._entry_bytes(name, (layer.rows, layer.cols)) for name in names)

    def file_bytes(self, schemes: Mapping[str, Scheme]) -> int:
        """Lays the header out as safetensors does: by type and then name, padded to 8 bytes."""
        slots = {name: (s.name, self.source.shape(name)) for name, s in self.untouched().items()}
        for layer in self.source.layers:
            slots |= _layout(layer, schemes[layer.name])
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end, types = 0, list(_ITEM_BYTES)
        for name in sorted(slots, key=lambda name: (types.index(slots[name][0]), name)):
            start, end = end, end + _size(slots[name])
            dtype, shape = slots[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        length = len(json.dumps(header, separators=(",", ":")))
        return 8 + length + -length % 8 + end

    def _entry_bytes(self, name: str, shape: tuple[int, ...]) -> int:
        """A header entry, with the longest offsets that this model can have."""
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [4 * self.source.parameters] * 2}
        return len(json.dumps({name: entry}, separators=(",", ":")))

    def write(self, path: Path, schemes: Mapping[str, Scheme], encoder: Encoder) -> None:
        tensors = {name: self.source.tensor(name) for name in self.source.untouched}
        for layer in progress(self.source.layers, "quantize"):
            encoded = encoder(layer)
            names = _layout(layer, encoded.scheme)
            tensors.update(zip(names, _tensors(layer, encoded), strict=True))
        save_tensors(path / "model.safetensors", tensors)
        folder = self.source.checkpoint.folder
        for companion in self.source.checkpoint.companions:
            destination = path / companion.relative_to(folder)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(companion, destination)
        config = read_json(folder / "config.json")
        if self.source.config.tie_word_embeddings and not self.source.head.lookup:
            config["tie_word_embeddings"] = False  # the source holds two different tables
        if any(isinstance(scheme, IntScheme) for scheme in schemes.values()):
            config["quantization_config"] = self._quantization_config(schemes)
        write_json(path / "config.json", config)

    def _quantization_config(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
        groups: dict[tuple[IntScheme, str], list[str]] = {}
        ignored: list[str] = []
        for layer in self.source.layers:
            scheme = schemes[layer.name]
            if isinstance(scheme, IntScheme):
                layout = "naive-quantized" if _unpacked(layer) else "pack-quantized"
                groups.setdefault((scheme, layout), []).extend(layer.modules)
            else:
                ignored.extend(layer.modules)
        layouts = {layout for _, layout in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "ignore": ignored,
            "config_groups": {
                f"group_{number}": {"targets": names, "format": layout, "weights": _args(scheme)}
                for number, ((scheme, layout), names) in enumerate(groups.items())
            },
        }

    def read(self, path: Path) -> tuple[Network, Weights]:
        with silenced(), torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            model(torch.zeros(1, 1, dtype=torch.long))  # the first pass expands the weights
        model.requires_grad_(False)
        return Network(model), lambda layer: model.get_submodule(layer.name).weight.float()


def _unpacked(layer: Layer) -> bool:
    """transformers crashes on a packed embedding, so a table keeps one int8 a weight."""
    return layer.lookup


def _layout(layer: Layer, scheme: Scheme) -> dict[str, _Slot]:
    """The layer's tensors in the file."""
    weight, rows, cols = f"{layer.name}.weight", layer.rows, layer.cols
    if not isinstance(scheme, IntScheme):
        return {weight: (scheme.name, (rows, cols))}
    groups, per_tensor = cols // scheme.width(cols), scheme.group == "tensor"
    scale: _Slot = ("BF16", (1,) if per_tensor else (rows, groups))
    if _unpacked(layer):  # a tied table is stored once, but each of its modules needs the scale
        return {weight: ("I8", (rows, cols)), **{f"{m}.weight_scale": scale for m in layer.modules}}
    slots: dict[str, _Slot] = {
        f"{weight}_packed": ("I32", (rows, math.ceil(cols * scheme.bits / 32))),
        f"{weight}_scale": scale,
        f"{weight}_shape": ("I64", (2,)),
    }
    if not scheme.symmetric:
        packed = ("I32", (math.ceil(rows * scheme.bits / 32), groups))
        slots[f"{weight}_zero_point"] = ("I8", (1,)) if per_tensor else packed
    return slots


def _size(slot: _Slot) -> int:
    return _ITEM_BYTES[slot[0]] * math.prod(slot[1])


def _tensors(layer: Layer, encoded: Encoded) -> list[Tensor]:
    """In the order of `_layout`. Packed codes and zero points are unsigned, as ours are."""
    scheme = encoded.scheme
    if not isinstance(scheme, IntScheme):
        return [encoded.codes]
    per_tensor = scheme.group == "tensor"
    scale = encoded.fields["scale"][0] if per_tensor else encoded.fields["scale"]
    if _unpacked(layer):
        return [(encoded.codes ^ 128).view(torch.int8), *(scale.clone() for _ in layer.modules)]
    tensors = [_packed(encoded.codes, scheme.bits), scale, torch.tensor([layer.rows, layer.cols])]
    if not scheme.symmetric:
        zero = encoded.fields["zero"]
        if per_tensor:  # a lone zero point is not packed, and is signed
            tensors.append((zero[0].short() - 2 ** (scheme.bits - 1)).to(torch.int8))
        else:
            tensors.append(_packed(zero.T, scheme.bits).T)
    return tensors


def _packed(codes: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(pack_words(codes.contiguous().numpy(), bits))


def _args(scheme: IntScheme) -> dict[str, Any]:
    grouped = isinstance(scheme.group, int)
    return {
        "type": "int",
        "num_bits": scheme.bits,
        "symmetric": scheme.symmetric,
        "strategy": "group" if grouped else scheme.group,
        "group_size": scheme.group if grouped else None,
        "dynamic": False,
    }
