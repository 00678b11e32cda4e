"""`target=transformers`: a compressed-tensors folder that a plain `from_pretrained` loads."""

import copy
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.console import progress, silenced
from pipeline.errors import UserError, gist
from pipeline.files import read_json, write_json
from pipeline.formats.fp8 import code_values, value_codes
from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.integer import from_words
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.targets.base import Encoder, Schemes, Target, Tensors
from pipeline.targets.llamacpp import LlamaCpp
from pipeline.targets.stored import Stored
from pipeline.tensorfiles import (
    TYPE_NAMES,
    Slot,
    data_bytes,
    file_size,
    index_bytes,
    load_tensor,
    stream_tensors,
)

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
_STORABLE = re.compile(r"int[2-8]-|fp8-")  # how the names of its schemes begin
_PREAMBLE_BYTES = 64  # of a safetensors file: the header's length, metadata, braces and padding
_SHARD_WEIGHTS, _MOST_SHARDS = 500_000_000, 32


class CompressedFolder(Stored):
    """Integer or FP8 weights, written by us or by another tool."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = find_checkpoint(str(path)).tensors
        self.settings = read_json(path / "config.json").get("quantization_config") or {}
        if self.settings.get("kv_cache_scheme"):
            self.notes.append("The attention cache stays in fp32: its FP8 scales are not used.")

    def schemes(self) -> dict[str, str]:
        names = {}
        for key, stored in self._index.items():
            module, _, last = key.rpartition(".")
            if last in ("weight", "weight_packed") and f"{module}.weight_scale" in self._index:
                names[module] = self.scheme(module).name
            elif last == "weight" and len(stored.shape) == 2:
                names[module] = stored.dtype
        return names

    def scheme(self, module: str) -> Scheme:
        def names(target: str) -> bool:
            return target == module or bool(target[:3] == "re:" and re.match(target[3:], module))

        try:
            groups = list(self.settings["config_groups"].values())
            listed = [group for group in groups if any(map(names, group["targets"]))]
            return _parse_group((listed or [g for g in groups if "Linear" in g["targets"]])[0])
        except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
            raise UserError(
                f"{module} in {self.path} has a scheme that only transformers loads ({error})."
            ) from None

    def tensor(self, name: str) -> Tensor:
        if name not in self._index:
            raise UserError(f"{self.path} lacks {name}. Give a whole export of this model.")
        return load_tensor(self._index[name].file, name)

    def encoded(self, layer: Layer) -> Encoded:
        weight = layer.parameter
        if self.settings.get("transform_config") or f"{weight}_g_idx" in self._index:
            raise UserError(
                f"{self.path} has transforms or reordered groups. Load it with transformers."
            )
        if f"{weight}_scale" not in self._index:
            return self.unquantized(layer)
        scheme = self.scheme(layer.name)
        middle = 2 ** (scheme.bits - 1)
        if f"{weight}_packed" in self._index:
            codes = from_words(self.tensor(f"{weight}_packed"), scheme.bits, layer.cols)
        elif _is_fp8(scheme):
            codes = value_codes(self.tensor(weight))
        else:
            codes = (self.tensor(weight).short() + middle).to(torch.uint8)
        qparams = {"scale": self.tensor(f"{weight}_scale")}
        if not _weight_arguments(scheme)["symmetric"]:
            zero = self.tensor(f"{weight}_zero_point")
            if zero.dtype == torch.int32:
                qparams["zero"] = from_words(zero.T, scheme.bits, layer.rows).T
            else:
                qparams["zero"] = zero.short() + middle
        qparams = {k: v.reshape(len(v), -1).expand(layer.rows, -1) for k, v in qparams.items()}
        inputs = None
        if form := scheme.activations:
            scale = float(self.tensor(f"{layer.name}.input_scale")) if form.static else None
            inputs = InputQuantizer(form, scale)
        return Encoded(scheme.weights, codes, qparams, inputs)


class Transformers(Target):
    name = "transformers"
    reader = CompressedFolder
    snippet = (
        "python\nfrom transformers import AutoModelForCausalLM\n\n"
        'model = AutoModelForCausalLM.from_pretrained("model")  # needs compressed-tensors'
    )
    stays_packed = False
    takes_fp8_cache = True

    def prepare(self) -> None:
        source = self.source
        self._require_plain_language_model()
        if layer := next((layer for layer in source.layers if layer.transposed), None):
            try:
                remedy = LlamaCpp(source).name
            except UserError:
                remedy = "native"
            raise UserError(
                f"compressed-tensors cannot store Conv1D layers such as {layer.name}. "
                f"Use target={remedy} for this model."
            )
        if self.options.fp8_cache:
            # Each block's scales for its keys and values, which belong to its attention module.
            keys = [x.name for x in source.layers if x.name.endswith(".k_proj")]
            if len(keys) != source.depth:
                raise UserError(
                    "quantize.kv_cache=fp8 needs a k_proj in every block. Leave it out."
                )
            owners = [key.removesuffix(".k_proj") for key in keys]
            self.cache_scales = [f"{owner}.{side}_scale" for owner in owners for side in "kv"]
        self._unpacked = _read_while_loading(source)
        if self._unpacked:
            self.notes.append(
                "transformers cannot load this model with these layers packed, so they stay in "
                f"floating point: {', '.join(sorted(self._unpacked))}."
            )
        self._fixed_slots = self._untouched_slots()
        self._fixed_slots |= dict.fromkeys(self.cache_scales, ("BF16", (1,)))

    def defaults(self) -> list[Scheme]:
        # Halving fp32 is a choice; turning fp16 into bf16 would only lose bits.
        wide = self.source.head.original.bits > 16
        return [parse_scheme(name) for name in _DEFAULTS if wide or name != "BF16"]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        storable = _STORABLE.match(scheme.name) and scheme.fits(layer.cols)
        if not storable or layer.kind in self._unpacked:
            return scheme.is_float
        # transformers crashes on a packed embedding.
        return not layer.lookup or (_is_int8(scheme) and not scheme.activations)

    def fixed_bytes(self) -> int:
        index = index_bytes(self._fixed_slots, 4 * self.source.parameters)
        return _PREAMBLE_BYTES * len(self._shards) + index + data_bytes(self._fixed_slots)

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return data_bytes(_layout(layer, scheme))

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return index_bytes(_layout(layer, scheme), 4 * self.source.parameters)

    def file_bytes(self, schemes: Schemes) -> int:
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

    def _shard_slots(self, schemes: Schemes) -> list[dict[str, Slot]]:
        first, *rest = [
            {k: slot for x in layers for k, slot in _layout(x, schemes[x.name]).items()}
            for layers in self._shards
        ]
        return [first | self._fixed_slots, *rest]

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        def contents() -> Iterator[tuple[str, Tensor]]:
            counters = self.source.counters
            for name in self._fixed_slots:
                yield name, counters[name] if name in counters else tensors(name)
            for layer in progress(self.source.layers, "quantize"):
                names = _layout(layer, schemes[layer.name])
                yield from zip(names, _tensors(layer, encoder(layer)), strict=True)

        shards, stream = self._shard_slots(schemes), contents()
        places: dict[str, str] = {}
        for number, slots in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            own = stream if number == len(shards) else islice(stream, len(slots))
            stream_tensors(path / f"model{part}.safetensors", slots, own)
            places |= dict.fromkeys(slots, f"model{part}.safetensors")
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(map(data_bytes, shards))}, "weight_map": places}
            write_json(path / "model.safetensors.index.json", index)
        assert self.source.checkpoint
        self.source.checkpoint.copy_companions(path)
        config = read_json(self.source.checkpoint.folder / "config.json")
        if self.source.config.tie_word_embeddings and not self.source.head.lookup:
            config["tie_word_embeddings"] = False  # the source holds two different tables
        if self.cache_scales or not all(s.is_float for s in schemes.values()):
            config["quantization_config"] = self._quantization_config(schemes)
        write_json(path / "config.json", config)

    def _quantization_config(self, schemes: Schemes) -> dict[str, Any]:
        groups: dict[tuple[Scheme, str], list[str]] = {}
        ignored: list[str] = []
        for layer in self.source.layers:
            scheme = schemes[layer.name]
            if scheme.is_float:
                ignored.extend(layer.modules)
            else:
                groups.setdefault((scheme, _format(layer, scheme)), []).extend(layer.modules)
        formats = {name for _, name in groups} or {"dense"}
        config: dict[str, Any] = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "ignore": ignored,
            "config_groups": {
                f"group_{number}": {"targets": modules, "format": name, **_arguments(scheme)}
                for number, ((scheme, name), modules) in enumerate(groups.items())
            },
        }
        if self.cache_scales:
            config["kv_cache_scheme"] = _input_arguments(InputFormat("fp8", static=True))
        return config

    def load(self, path: Path) -> nn.Module:
        try:
            with silenced(), torch.no_grad():
                model = type(self.source.module).from_pretrained(path, dtype=torch.float32)
                model(torch.zeros(1, 1, dtype=torch.long))  # the first pass expands the weights
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"transformers cannot load this model once it is packed ({gist(error)}). Use "
                "target=native, which reuses the calibration."
            ) from None
        return model.requires_grad_(False)


def _read_while_loading(model: Model) -> set[str]:
    """The kinds of layer whose `weight`, which a packed one lacks, transformers would ask for."""
    module, kinds = copy.deepcopy(model.module), set()
    for layer in {x.kind: x for x in model.layers if not x.lookup}.values():
        linear, parts = module.get_submodule(layer.name), layer.name.split(".")
        weight = linear._parameters.pop("weight")
        try:
            with torch.random.fork_rng(devices=[]):
                for depth in range(1, len(parts) + 1):
                    module._init_weights(module.get_submodule(".".join(parts[:depth])))
        except AttributeError:
            kinds.add(layer.kind)
        linear.weight = weight
    return kinds


def _is_int8(scheme: Scheme) -> bool:
    return bool(re.match(r"int8-\w+-sym", scheme.name))


def _is_fp8(scheme: Scheme) -> bool:
    return scheme.name.startswith("fp8-")


def _format(layer: Layer, scheme: Scheme) -> str:
    """All but "pack-quantized" keep one byte a weight."""
    inputs = scheme.activations.dtype if scheme.activations else None
    if _is_fp8(scheme):
        return "float-quantized" if inputs == "fp8" else "naive-quantized"
    if layer.lookup:
        return "naive-quantized"
    return "int-quantized" if _is_int8(scheme) and inputs == "int8" else "pack-quantized"


def _layout(layer: Layer, scheme: Scheme) -> dict[str, Slot]:
    """The layer's tensors in the file: the scheme's own arrays, nearly."""
    weight, shape = layer.parameter, (layer.rows, layer.cols)
    own = {k: (TYPE_NAMES[dtype], size) for k, (dtype, size) in scheme.layout(*shape).items()}
    if scheme.is_float:
        return {weight: own["codes"]}
    slots: dict[str, Slot]
    if _format(layer, scheme) == "pack-quantized":
        slots = {f"{weight}_packed": own["codes"], f"{weight}_shape": ("I64", (2,))}
    else:
        slots = {weight: ("I8" if _is_int8(scheme) else "F8_E4M3", shape)}
    # A tied table is stored once, but each of its modules needs the scale.
    slots |= {f"{module}.weight_scale": own["scale"] for module in layer.modules}
    if "zero" in own:
        transposed = own["zero"][1][::-1]
        slots[f"{weight}_zero_point"] = ("I8" if scheme.shares_range else "I32", transposed)
    if "input_scale" in own:
        slots[f"{layer.name}.input_scale"] = own["input_scale"]
    return slots


def _tensors(layer: Layer, encoded: Encoded) -> list[Tensor]:
    """In the order of `_layout`. Packed codes and zero points are unsigned, as ours are."""
    scheme, codes = encoded.whole_scheme, encoded.codes
    if scheme.is_float:
        return [codes]
    own = scheme.to_arrays(encoded)
    if _format(layer, scheme) == "pack-quantized":
        tensors = [own["codes"], torch.tensor(codes.shape)]
    else:
        tensors = [(codes ^ 128).view(torch.int8) if _is_int8(scheme) else code_values(codes)]
    tensors += [own["scale"] for _ in layer.modules]
    if "zero" in own and scheme.shares_range:  # a lone zero point is not packed, and is signed
        tensors.append((own["zero"].short() - 2 ** (scheme.bits - 1)).to(torch.int8))
    elif "zero" in own:
        tensors.append(own["zero"].T)
    if "input_scale" in own:
        tensors.append(own["input_scale"])
    return tensors


def _arguments(scheme: Scheme) -> dict[str, Any]:
    arguments = {"weights": _weight_arguments(scheme)}
    if scheme.activations:
        arguments["input_activations"] = _input_arguments(scheme.activations)
    return arguments


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
    weights: Any = scheme.weights
    grouped = isinstance(weights.group, int)
    return {
        "type": "float" if _is_fp8(scheme) else "int",
        "num_bits": weights.bits,
        "symmetric": weights.symmetric,
        "strategy": "group" if grouped else weights.group,
        "group_size": weights.group if grouped else None,
        "dynamic": False,
    }


def _input_arguments(inputs: InputFormat) -> dict[str, Any]:
    return {
        "type": "int" if inputs.dtype == "int8" else "float",
        "num_bits": 8,
        "symmetric": True,
        "strategy": "tensor" if inputs.static else "token",
        "dynamic": not inputs.static,
    }


def _parse_group(group: dict[str, Any]) -> Scheme:
    """The inverse of `_arguments`."""
    weights, inputs = group["weights"], group.get("input_activations")
    types = {"int": "int", "float": "fp"}
    extent = f"g{weights['group_size']}" if weights["strategy"] == "group" else weights["strategy"]
    text = f"{types[weights['type']]}{weights['num_bits']}-{extent}"
    text += "-sym" if weights["symmetric"] else "-asym"
    if inputs:
        mode, strategy = ("dynamic", "token") if inputs["dynamic"] else ("static", "tensor")
        if not inputs["symmetric"] or inputs["strategy"] != strategy:
            raise ValueError("its activations are asymmetric or grouped")
        text += f"+{types[inputs['type']]}{inputs['num_bits']}-{mode}"
    return parse_scheme(text)
