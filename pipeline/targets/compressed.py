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
        size = super().tensor_bytes(layer, scheme)
        if not isinstance(scheme, IntScheme):
            return size
        if not _unpacked(layer):
            return size + 16  # weight_shape
        scales = math.prod(_scale_shape(layer, scheme))
        return layer.parameters + 2 * scales * len(layer.modules)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        names = _tensor_names(layer, scheme)
        return sum(self._entry_bytes(name, (layer.rows, layer.cols)) for name in names)

    def _entry_bytes(self, name: str, shape: tuple[int, ...]) -> int:
        """A header entry, with the longest offsets that this model can have."""
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": [4 * self.source.parameters] * 2}
        return len(json.dumps({name: entry}, separators=(",", ":")))

    def write(self, path: Path, schemes: Mapping[str, Scheme], encoder: Encoder) -> None:
        tensors = {name: self.source.tensor(name) for name in self.source.untouched}
        for layer in progress(self.source.layers, "quantize"):
            encoded = encoder(layer)
            names = _tensor_names(layer, encoded.scheme)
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


def _scale_shape(layer: Layer, scheme: IntScheme) -> tuple[int, ...]:
    if scheme.group == "tensor":
        return (1,)
    return (layer.rows, layer.cols // scheme.width(layer.cols))


def _tensor_names(layer: Layer, scheme: Scheme) -> list[str]:
    if not isinstance(scheme, IntScheme):
        return [f"{layer.name}.weight"]
    if _unpacked(layer):  # a tied table is stored once, but each of its modules needs the scale
        return [f"{layer.name}.weight", *(f"{module}.weight_scale" for module in layer.modules)]
    parts = ["packed", "scale", "shape"] + ([] if scheme.symmetric else ["zero_point"])
    return [f"{layer.name}.weight_{part}" for part in parts]


def _tensors(layer: Layer, encoded: Encoded) -> list[Tensor]:
    """In the order of `_tensor_names`. Packed codes and zero points are unsigned, as ours are."""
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
