"""`target=transformers`: a compressed-tensors folder that a plain `from_pretrained` loads."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from pipeline.console import progress, silenced
from pipeline.errors import UserError
from pipeline.files import read_json, write_json
from pipeline.formats.fp8 import Fp8Scheme, code_values
from pipeline.formats.inputs import InputFormat
from pipeline.formats.integer import GroupedScheme, IntScheme, to_words
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, FloatScheme, Scheme
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.source import Source
from pipeline.models.subject import Tensors, Weights
from pipeline.targets.base import Encoder, Target
from pipeline.targets.readers import compressed as reader
from pipeline.tensorfiles import Slot, entry_bytes, file_size, slot_bytes, stream_tensors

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
_SHARD_WEIGHTS, _MOST_SHARDS = 500_000_000, 32


class Transformers(Target):
    name = "transformers"
    file = "model"
    stays_packed = False
    source: Source

    def __init__(self, source: Source, fp8_cache: bool = False) -> None:
        super().__init__(source)
        if layer := next((layer for layer in source.layers if layer.transposed), None):
            raise UserError(
                f"compressed-tensors cannot store Conv1D layers such as {layer.name}. "
                "Use target=llamacpp for this model."
            )
        # Each block's scales for its keys and values, which belong to its attention module.
        owners = [x.name.rpartition(".")[0] for x in source.layers if x.name.endswith(".k_proj")]
        if fp8_cache and len(owners) != source.depth:
            raise UserError("quantize.kv_cache=fp8 needs a k_proj in every block. Leave it out.")
        self.cache_scales = [
            f"{owner}.{side}_scale" for owner in owners * fp8_cache for side in "kv"
        ]

    def defaults(self) -> list[Scheme]:
        # Halving fp32 is a choice; turning fp16 into bf16 would only lose bits.
        wide = self.source.head.original.bits > 16
        return [parse_scheme(name) for name in _DEFAULTS if wide or name != "BF16"]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        stored = scheme.weights
        if not isinstance(stored, IntScheme | Fp8Scheme):
            return isinstance(scheme, FloatScheme)
        if layer.lookup:  # transformers crashes on a packed embedding
            return isinstance(scheme, IntScheme) and _is_int8(scheme) and scheme.fits(layer.cols)
        return stored.bits <= 8 and stored.fits(layer.cols)

    def fixed_bytes(self) -> int:
        slots = self._fixed_slots()
        preambles = _PREAMBLE_BYTES * len(self._shards)
        return preambles + sum(map(slot_bytes, slots.values())) + self._index_bytes(slots)

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return sum(map(slot_bytes, _layout(layer, scheme).values()))

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return self._index_bytes(_layout(layer, scheme))

    def file_bytes(self, schemes: Mapping[str, Scheme]) -> int:
        return sum(map(file_size, self._shard_slots(schemes)))

    @cached_property
    def _shards(self) -> list[list[Layer]]:
        """By the model alone, so that a file's size depends on neither plan nor memory."""
        total = sum(layer.parameters for layer in self.source.layers)
        step, seen = max(_SHARD_WEIGHTS, total // _MOST_SHARDS + 1), 0
        shards: dict[int, list[Layer]] = {}
        for layer in self.source.layers:
            shards.setdefault(seen // step, []).append(layer)
            seen += layer.parameters
        return list(shards.values())

    def _shard_slots(self, schemes: Mapping[str, Scheme]) -> list[dict[str, Slot]]:
        found = [
            {k: slot for x in layers for k, slot in _layout(x, schemes[x.name]).items()}
            for layers in self._shards
        ]
        return [found[0] | self._fixed_slots(), *found[1:]]

    def _fixed_slots(self) -> dict[str, Slot]:
        slots = {name: (s.name, self.source.shape(name)) for name, s in self.untouched().items()}
        return slots | dict.fromkeys(self.cache_scales, ("BF16", (1,)))

    def _index_bytes(self, slots: Mapping[str, Slot]) -> int:
        return sum(entry_bytes(*entry, 4 * self.source.parameters) for entry in slots.items())

    def write(
        self,
        path: Path,
        schemes: Mapping[str, Scheme],
        encoder: Encoder,
        tensors: Tensors | None = None,
    ) -> None:
        def contents() -> Iterator[tuple[str, Tensor]]:
            yield from (
                (name, (tensors or self.source.tensor)(name)) for name in self._fixed_slots()
            )
            for layer in progress(self.source.layers, "quantize"):
                names = _layout(layer, schemes[layer.name])
                yield from zip(names, _tensors(layer, encoder(layer)), strict=True)

        shards, stream = self._shard_slots(schemes), contents()
        places: dict[str, str] = {}
        for number, slots in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1)
            own = stream if number == len(shards) else islice(stream, len(slots))
            stream_tensors(path / f"model{part}.safetensors", slots, own)
            places |= dict.fromkeys(slots, f"model{part}.safetensors")
        if len(shards) > 1:
            total = sum(slot_bytes(slot) for slots in shards for slot in slots.values())
            index = {"metadata": {"total_size": total}, "weight_map": places}
            write_json(path / "model.safetensors.index.json", index)
        self.source.checkpoint.copy_companions(path)
        config = read_json(self.source.checkpoint.folder / "config.json")
        if self.source.config.tie_word_embeddings and not self.source.head.lookup:
            config["tie_word_embeddings"] = False  # the source holds two different tables
        if self.cache_scales or not all(isinstance(s, FloatScheme) for s in schemes.values()):
            config["quantization_config"] = self._quantization_config(schemes)
        write_json(path / "config.json", config)

    def _quantization_config(self, schemes: Mapping[str, Scheme]) -> dict[str, Any]:
        groups: dict[tuple[Scheme, str], list[str]] = {}
        ignored: list[str] = []
        for layer in self.source.layers:
            scheme = schemes[layer.name]
            if isinstance(scheme, FloatScheme):
                ignored.extend(layer.modules)
            else:
                groups.setdefault((scheme, _format(layer, scheme)), []).extend(layer.modules)
        formats = {name for _, name in groups} or {"dense"}
        config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "ignore": ignored,
            "config_groups": {
                f"group_{number}": {"targets": modules, "format": name, **_arguments(scheme)}
                for number, ((scheme, name), modules) in enumerate(groups.items())
            },
        }
        cache = {"kv_cache_scheme": _input_arguments(InputFormat("fp8", static=True))}
        return config | (cache if self.cache_scales else {})

    def read(self, path: Path) -> tuple[Network, Weights]:
        with silenced(), torch.no_grad():
            model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            model(torch.zeros(1, 1, dtype=torch.long))  # the first pass expands the weights
        model.requires_grad_(False)
        return Network(model), lambda layer: model.get_submodule(layer.name).weight.float()

    def read_by_blocks(self, path: Path) -> tuple[Network, Weights]:
        """By our own reader: `from_pretrained` would expand every weight at once."""
        return self.source.stored_network(reader.read(path, self.source.model))


def _is_int8(scheme: Scheme) -> bool:
    return isinstance(scheme, IntScheme) and scheme.bits == 8 and scheme.symmetric


def _format(layer: Layer, scheme: Scheme) -> str:
    """All but "pack-quantized" keep one byte a weight."""
    inputs = scheme.activations.dtype if scheme.activations else None
    if isinstance(scheme.weights, Fp8Scheme):
        return "float-quantized" if inputs == "fp8" else "naive-quantized"
    if layer.lookup:
        return "naive-quantized"
    return "int-quantized" if _is_int8(scheme.weights) and inputs == "int8" else "pack-quantized"


def _layout(layer: Layer, whole: Scheme) -> dict[str, Slot]:
    """The layer's tensors in the file."""
    weight, rows, cols, scheme = f"{layer.name}.weight", layer.rows, layer.cols, whole.weights
    if not isinstance(scheme, GroupedScheme):
        return {weight: (scheme.name, (rows, cols))}
    groups, per_tensor = cols // scheme.span(cols), scheme.shares_range
    scale: Slot = ("BF16", (1,) if per_tensor else (rows, groups))
    slots: dict[str, Slot]
    if _format(layer, whole) != "pack-quantized":
        # A tied table is stored once, but each of its modules needs the scale.
        slots = {weight: ("F8_E4M3" if isinstance(scheme, Fp8Scheme) else "I8", (rows, cols))}
        slots |= {f"{module}.weight_scale": scale for module in layer.modules}
    else:
        slots = {
            f"{weight}_packed": ("I32", (rows, math.ceil(cols * scheme.bits / 32))),
            f"{weight}_scale": scale,
            f"{weight}_shape": ("I64", (2,)),
        }
    if isinstance(scheme, IntScheme) and not scheme.symmetric:
        packed = ("I32", (math.ceil(rows * scheme.bits / 32), groups))
        slots[f"{weight}_zero_point"] = ("I8", (1,)) if per_tensor else packed
    if whole.activations and whole.activations.static:
        slots[f"{layer.name}.input_scale"] = ("BF16", (1,))
    return slots


def _tensors(layer: Layer, encoded: Encoded) -> list[Tensor]:
    """In the order of `_layout`. Packed codes and zero points are unsigned, as ours are."""
    scheme, codes = encoded.scheme, encoded.codes
    if not isinstance(scheme, GroupedScheme):
        return [codes]
    scale = encoded.qparams["scale"][0] if scheme.shares_range else encoded.qparams["scale"]
    if _format(layer, encoded.whole_scheme) != "pack-quantized":
        weight = (
            code_values(codes) if isinstance(scheme, Fp8Scheme) else (codes ^ 128).view(torch.int8)
        )
        tensors = [weight, *(scale.clone() for _ in layer.modules)]
    else:
        tensors = [to_words(codes, scheme.bits), scale, torch.tensor(codes.shape)]
    if (zero := encoded.qparams.get("zero")) is not None:
        if scheme.shares_range:  # a lone zero point is not packed, and is signed
            tensors.append((zero[0].short() - 2 ** (scheme.bits - 1)).to(torch.int8))
        else:
            tensors.append(to_words(zero.T, scheme.bits).T)
    if encoded.inputs and encoded.inputs.format.static:
        tensors.append(torch.tensor([encoded.inputs.scale], dtype=torch.bfloat16))
    return tensors


def _arguments(whole: Scheme) -> dict[str, Any]:
    scheme = whole.weights
    assert isinstance(scheme, GroupedScheme)
    grouped = isinstance(scheme.group, int)
    weights = {
        "type": "int" if isinstance(scheme, IntScheme) else "float",
        "num_bits": scheme.bits,
        "symmetric": not isinstance(scheme, IntScheme) or scheme.symmetric,
        "strategy": "group" if grouped else scheme.group,
        "group_size": scheme.group if grouped else None,
        "dynamic": False,
    }
    inputs = whole.activations
    return {"weights": weights} | (
        {"input_activations": _input_arguments(inputs)} if inputs else {}
    )


def _input_arguments(inputs: InputFormat) -> dict[str, Any]:
    return {
        "type": "int" if inputs.dtype == "int8" else "float",
        "num_bits": 8,
        "symmetric": True,
        "strategy": "tensor" if inputs.static else "token",
        "dynamic": not inputs.static,
    }
