"""`target=transformers`: a compressed-tensors folder that a plain `from_pretrained` loads."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pipeline.formats.fp4 import GGML_NVFP4, MXFP4, NVFP4, global_scale
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.models.tasks import CausalLanguageModel
from pipeline.support.console import progress, silenced
from pipeline.support.errors import UserError, gist
from pipeline.support.files import write_json
from pipeline.support.notes import Note, caveat
from pipeline.support.tensorfiles import Slot, data_bytes
from pipeline.targets.base import Encoder, Schemes, Tensors
from pipeline.targets.compressed.config import quantization_config
from pipeline.targets.compressed.heads import DraftHead
from pipeline.targets.compressed.layout import (
    MICROSCALED,
    is_fp4,
    is_fp8,
    is_int8,
    is_storable,
    module_slots,
    module_tensors,
)
from pipeline.targets.compressed.reader import CompressedFolder
from pipeline.targets.names import Names
from pipeline.targets.sharded import Sharded
from pipeline.targets.timing import Speed, writing_speed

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
# Experts take no zero points. They move all together, so their steps in size must be small.
_EXPERT_DEFAULTS = (
    "int2-g32-sym",
    *(f"int{bits}-g{group}-sym" for bits in (3, 4, 5) for group in (128, 64, 32)),
    "int6-g64-sym",
    "int7-g64-sym",
)
ANY_MODEL = "Use target=native, which takes any model."


class Transformers(Sharded):
    name = "transformers"
    hub_tag = "compressed-tensors"
    reader = CompressedFolder
    snippet = (
        "python\nfrom transformers import AutoModelForCausalLM\n\n"
        'model = AutoModelForCausalLM.from_pretrained("model")  # needs compressed-tensors'
    )
    stays_packed = False
    takes_fp8_cache = True

    def prepare(self) -> None:
        source = self.source
        self._require_task(CausalLanguageModel)
        assert source.checkpoint
        if any(layer.vision for layer in source.layers):
            self.snippet = self.snippet.replace(
                "AutoModelForCausalLM", type(source.module).__name__
            )
        self._names = Names(source.module, source.checkpoint.tensors)
        self._experts = tuple(layer for layer in source.layers if layer.expert is not None)
        self._refuse_layouts()
        self._prepare_experts()
        if self.options.fp8_cache:
            self.cache_scales = _cache_scales(source)
        self._floats = self._find_floats()
        self._head = self._draft_head()
        self.carried = set(self._head.keys)
        if self._head.keys and not self._head.packed:
            self.notes.append(
                caveat(
                    "transformers does not load these tensors, which are copied as they are and "
                    f"count towards the size: {_some(self._head.keys)}."
                )
            )
        # The model's name for each tensor that is no layer, by its stored name.
        untouched = self._untouched_slots()
        self._fixed_names = {self._names.tensor(name): name for name in untouched}
        self._fixed_slots = {key: untouched[name] for key, name in self._fixed_names.items()}
        for name in self.cache_scales:
            attention, _, side = name.rpartition(".")
            key = self._names.module(f"{attention}.k_proj").removesuffix("k_proj") + side
            self._fixed_names[key], self._fixed_slots[key] = name, ("BF16", (1,))
        self._fixed_slots |= self._head.slots()

    def _draft_head(self) -> DraftHead:
        """transformers drafts only with one in floating point."""
        return DraftHead(self.source, None)

    def _refuse_layouts(self) -> None:
        source = self.source
        others = [layer for layer in source.layers if layer.expert is None]
        if layer := next((layer for layer in others if layer.transposed), None):
            raise UserError(
                f"compressed-tensors cannot store Conv1D layers such as {layer.name}. "
                f"{ANY_MODEL} target=llamacpp takes GPT-2 too."
            )
        for name in [*source.untouched, *(layer.parameter for layer in others)]:
            if self._names.converted(self._names.tensor(name)):
                raise UserError(
                    f"transformers rearranges {name} whenever it loads it, so it cannot load a "
                    f"quantized copy of this model. {ANY_MODEL}"
                )

    def _prepare_experts(self) -> None:
        if layer := self._unstackable_expert():
            raise UserError(
                "transformers cannot load this model's experts once they are quantized, since it "
                f"reads {layer.parameter} only as one floating-point tensor. {ANY_MODEL} "
                "target=llamacpp and target=vllm take many such models too."
            )
        if self._experts:
            self.notes.append(
                caveat(
                    "transformers decodes all of a model's experts by one symmetric scheme, so "
                    "they share one."
                )
            )

    def _unstackable_expert(self) -> Layer | None:
        return next((x for x in self._experts if not self._names.stacked_from(x.parameter)), None)

    def _find_floats(self) -> set[str]:
        """The names of the layers that cannot be packed. The notes say why."""
        source = self.source
        routers = [layer for layer in source.layers if layer.router]
        others = [layer for layer in source.layers if layer.expert is None and not layer.router]
        irregular = [layer for layer in others if not _is_plain(source, layer)]
        plain = [layer for layer in others if _is_plain(source, layer)]
        kinds = _read_while_loading(source, plain)
        if irregular:
            self.notes.append(
                caveat(
                    "compressed-tensors packs only the weight of one Linear or embedding, so these "
                    f"stay in floating point: {_some(layer.kind for layer in irregular)}."
                )
            )
        if kinds:
            self.notes.append(
                caveat(
                    "transformers cannot load this model with these layers packed, so they stay in "
                    f"floating point: {', '.join(sorted(kinds))}."
                )
            )
        read = [layer for layer in plain if layer.kind in kinds]
        return {layer.name for layer in (*routers, *irregular, *read)}

    def defaults(self) -> list[Scheme]:
        names = (*_DEFAULTS, *_EXPERT_DEFAULTS) if self._experts else _DEFAULTS
        # Halving fp32 is a choice; turning fp16 into bf16 would only lose bits.
        wide = self.source.head.original.bits > 16
        return [parse_scheme(name) for name in names if wide or name != "BF16"]

    def on_request(self) -> list[Scheme]:
        return list(MICROSCALED)

    def advice(self, scheme: Scheme) -> str:
        if scheme.weights != GGML_NVFP4:
            return ""
        return "That is GGUF's form: write NVFP4A16, or NVFP4A4 to round the inputs too. "

    def caveats(self, schemes: Schemes) -> list[Note]:
        if not any(map(is_fp4, schemes.values())):
            return []
        return [
            caveat(
                "transformers expands four-bit floats to bfloat16 only, so the config asks for "
                "that type. Do not load this model with another dtype."
            )
        ]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if not is_storable(scheme) or not scheme.fits(layer.cols) or layer.name in self._floats:
            return scheme.is_float
        if layer.expert is not None:
            return transformers_decodes_experts(scheme)
        # transformers crashes on a packed embedding.
        return not layer.lookup or (is_int8(scheme) and not scheme.activations)

    def units(self) -> list[tuple[Layer, ...]]:
        units = [(layer,) for layer in self.source.layers if layer.expert is None]
        return [*units, self._experts] if self._experts else list(units)

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return data_bytes(self._slots(layer, scheme))

    def _slots(self, layer: Layer, scheme: Scheme) -> dict[str, Slot]:
        if scheme.is_float and layer.expert is None:
            shape = self.source.shape(layer.parameter)
            return {self._names.tensor(layer.parameter): (scheme.name, shape)}
        slots: dict[str, Slot] = {}
        for part in self._names.parts(layer):
            own = module_slots(scheme, part.rows.stop - part.rows.start, layer.cols, layer.lookup)
            slots |= {f"{part.module}.{name}": slot for name, slot in own.items()}
        for module in layer.modules[1:]:  # a tied table is stored once, but not its scale
            slots[f"{self._names.module(module)}.weight_scale"] = own["weight_scale"]
        return slots

    def _tensors(self, layer: Layer, encoded: Encoded, divisor: float | None) -> dict[str, Tensor]:
        """What fills `_slots`."""
        if encoded.scheme.is_float and layer.expert is None:
            shape = self.source.shape(layer.parameter)
            return {self._names.tensor(layer.parameter): encoded.codes.reshape(shape)}
        tensors: dict[str, Tensor] = {}
        for part in self._names.parts(layer):
            rows = replace(encoded.take(part.rows), inputs=encoded.inputs)
            own = module_tensors(rows, layer.lookup, divisor)
            tensors |= {f"{part.module}.{name}": tensor for name, tensor in own.items()}
        for module in layer.modules[1:]:
            tensors[f"{self._names.module(module)}.weight_scale"] = own["weight_scale"]
        return tensors

    def _global_scales(self, schemes: Schemes, encoder: Encoder) -> dict[Layer, float]:
        """For the layers in NVFP4. vLLM keeps only one for those that it fuses.

        So a module's layers of one width share theirs, whichever runtime the export is for.
        """
        siblings: dict[tuple[str, int], list[Layer]] = {}
        for layer in self.source.layers:
            if schemes[layer.name].weights == NVFP4:
                parent = self._names.parts(layer)[0].module.rpartition(".")[0]
                siblings.setdefault((parent, layer.cols), []).append(layer)
        scales: dict[Layer, float] = {}
        for layers in siblings.values():
            scales |= dict.fromkeys(layers, min(global_scale(encoder(x)) for x in layers))
        return scales

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        source, checkpoint = self.source, self.source.checkpoint
        assert checkpoint
        divisors = self._global_scales(schemes, encoder)

        def contents() -> Iterator[tuple[str, Tensor]]:
            for key, name in self._fixed_names.items():
                yield key, source.counters[name] if name in source.counters else tensors(name)
            yield from self._head.tensors()
            for layer in progress(source.layers, "quantize"):
                yield from self._tensors(layer, encoder(layer), divisors.get(layer)).items()

        self._write_shards(path, schemes, contents())
        checkpoint.copy_companions(path)
        config = checkpoint.settings | {"architectures": [type(source.module).__name__]}
        if getattr(source.config, "tie_word_embeddings", False) and not source.head.lookup:
            config["tie_word_embeddings"] = False  # the source holds two different tables
        if any(map(is_fp4, schemes.values())):
            config = _in_bfloat16(config)
        is_packed = self._head.packed or not all(scheme.is_float for scheme in schemes.values())
        if is_packed or self.cache_scales:
            config["quantization_config"] = quantization_config(
                source.layers,
                schemes,
                self._names,
                self._head,
                bool(self.cache_scales),
                self._other_names,
            )
        write_json(path / "config.json", config)

    def _other_names(self, layers: Sequence[Layer]) -> list[str]:
        """Patterns for what a server calls these layers."""
        return []

    def load(self, path: Path) -> nn.Module | None:
        try:
            with silenced(), torch.no_grad():
                model = type(self.source.module).from_pretrained(path, dtype=torch.float32)
                # The first pass expands the weights, and four-bit floats come out as bfloat16.
                with model.register_forward_pre_hook(_to_float):
                    model(torch.zeros(1, 1, dtype=torch.long))
        except (AttributeError, KeyError, RuntimeError, ValueError) as error:
            raise UserError(
                f"transformers cannot load this model once it is packed ({gist(error)}). Use "
                "target=native, which reuses the calibration."
            ) from None
        return model.requires_grad_(False)

    def speed(self, path: Path, batch: Any, runs: int) -> Speed | None:
        load = partial(type(self.source.module).from_pretrained, path)
        with silenced():
            return writing_speed("transformers, on the CPU", load, batch, runs)


def transformers_decodes_experts(scheme: Scheme) -> bool:
    """It reads no zero points or global scales, and takes FP8 scales as they are stored."""
    if is_fp8(scheme):
        return scheme.name in ("fp8-channel", "fp8-tensor")
    return scheme.name.endswith("-sym") or scheme == MXFP4


def _in_bfloat16(config: dict[str, Any]) -> dict[str, Any]:
    """A model of several parts has a config, and a type, for each."""
    parts = {k: v for k, v in config.items() if isinstance(v, dict) and "model_type" in v}
    types = dict.fromkeys(["dtype", *config.keys() & {"torch_dtype"}], "bfloat16")
    return config | {key: _in_bfloat16(part) for key, part in parts.items()} | types


def _to_float(model: nn.Module, args: Any) -> None:
    nn.Module.float(model)  # transformers refuses to cast a quantized model


def _cache_scales(model: Model) -> list[str]:
    """Each block's scales for its keys and values, which belong to its attention module."""
    keys = [layer.name for layer in model.layers if layer.name.endswith(".k_proj")]
    if len(keys) != model.depth or any(layer.vision for layer in model.layers):
        raise UserError(
            "quantize.kv_cache=fp8 needs a k_proj in every block and no vision tower. Leave it out."
        )
    return [f"{key.removesuffix('.k_proj')}.{side}_scale" for key in keys for side in "kv"]


def _is_plain(model: Model, layer: Layer) -> bool:
    """Whether it is a table, or the matrix of one Linear."""
    return layer.lookup or (layer.owns_input and len(model.shape(layer.parameter)) == 2)


def _read_while_loading(model: Model, layers: list[Layer]) -> set[str]:
    """The kinds of layer whose `weight`, which a packed one lacks, transformers would ask for."""
    module, kinds = copy.deepcopy(model.module), set()
    for layer in {x.kind: x for x in layers if not x.lookup}.values():
        linear, parts = module.get_submodule(layer.name), layer.name.split(".")
        weight = linear._parameters.pop("weight")
        owner = module  # the innermost model, whose rules initialize its parts
        try:
            with torch.random.fork_rng(devices=[]):
                for depth in range(1, len(parts) + 1):
                    part = module.get_submodule(".".join(parts[:depth]))
                    owner = part if isinstance(part, PreTrainedModel) else owner
                    owner._init_weights(part)
        except AttributeError:
            kinds.add(layer.kind)
        linear.weight = weight
    return kinds


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:6]) + (f" and {len(distinct) - 6} more" if distinct[6:] else "")
