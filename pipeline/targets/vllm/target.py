"""`target=vllm`: the compressed-tensors folders that vLLM's loaders and kernels accept."""

import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pipeline.formats.fp4 import MXFP4, NVFP4
from pipeline.formats.fp8 import FP8_BLOCK
from pipeline.formats.inputs import to_fp8
from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.arithmetic import CacheRounding, can_round_cache
from pipeline.models.layers import Layer
from pipeline.models.tasks import CausalLanguageModel
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.targets.base import Schemes
from pipeline.targets.compressed.heads import DraftHead
from pipeline.targets.compressed.layout import MICROSCALED, is_storable
from pipeline.targets.compressed.target import ANY_MODEL, Transformers
from pipeline.targets.serving import FLOAT_CACHE, Footprints, MemoryModel, Serving
from pipeline.targets.vllm.checks import family_of, role
from pipeline.targets.vllm.families import DRAFTING
from pipeline.targets.vllm.layers import (
    experts_of,
    head_counts,
    layer_inputs,
    rank_shape,
    server_pattern,
    tower_patterns,
)
from pipeline.targets.vllm.memory import SEQUENCES, VllmMemory
from pipeline.targets.vllm.options import VllmOptions

_DEFAULTS = (
    "int4-channel-sym",
    "int4-g128-asym",
    "int4-g64-asym",
    "int4-g32-asym",
    "int8-channel-sym",
    "int8-g128-sym",
)
_SYMMETRIC = ("int4-g128-sym", "int4-g64-sym", "int4-g32-sym", "int8-g32-sym")
_RECENT_DEFAULTS = ("int2-g32-asym", *(f"int{bits}-g64-asym" for bits in (3, 5, 6, 7)))
_GROUPS = (32, 64, 128, "channel")
_RECENT = (0, 35)  # the release whose rules are known
_LEAST_CAPABILITY, _MXFP4_CAPABILITY, _FP8_CAPABILITY, _FP4_CAPABILITY = 7.5, 8.0, 8.9, 10.0
_INT8_PRODUCTS = "int8-channel-sym+int8"
_DRAFTS = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


class Vllm(Transformers):
    name = "vllm"
    options: VllmOptions
    options_type = VllmOptions
    snippet = "sh\nvllm serve model"
    stays_packed = True
    batches = (2048, 1024, 512)

    def prepare(self) -> None:
        self._read_options()
        self._require_task(CausalLanguageModel)
        source, ranks = self.source, self.options.tensor_parallel
        self._family = family_of(source)
        # To name a release of vLLM, or its CPU, is to ask for vLLM alone.
        either = self._on_gpu and not self._version
        self._for_sglang = either and self._family.suits_sglang(source.head.lookup)
        if either and not self._for_sglang:
            self.notes.append(caveat("SGLang is not known to load this model once it is packed."))
        super().prepare()
        self.cache_value_bytes = 1 if self.options.fp8_cache else 2
        self._note_rebuilt()
        self._shapes = {layer.name: rank_shape(source, layer, ranks) for layer in source.layers}
        split = [x for x in source.layers if x.block is not None and not (x.router or x.vision)]
        uneven = any(side % 1 for layer in split for side in self._shapes[layer.name])
        for heads, shared in head_counts(source):
            if uneven or heads % ranks or (shared % ranks and ranks % shared):
                raise UserError(
                    f"vLLM cannot split {heads} heads, {shared} key-value heads and this model's "
                    f"widths over {ranks} ranks. Choose a target.tensor_parallel that divides them."
                )
        self._inputs = layer_inputs(source)
        ends = [x.name for x in source.layers_in(None) if not (self._takes_head(x) or x.vision)]
        self.notes.append(
            caveat(f"Left in floating point, which every vLLM release loads: {', '.join(ends)}.")
        )

    def _read_options(self) -> None:
        capability, version = self.options.capability, self.options.version
        self._on_gpu = self.options.device == "gpu"
        if capability and not self._on_gpu:
            raise UserError("target.capability describes a GPU. With target.device=cpu, omit it.")
        if capability and not _LEAST_CAPABILITY <= capability < 20:
            raise UserError(
                f"vLLM's quantized kernels need a compute capability of {_LEAST_CAPABILITY} or "
                f"more, written as in 8.9, and target.capability is {capability:g}. For an older "
                "GPU use target=llamacpp."
            )
        self._capability = capability or _FP8_CAPABILITY
        if self.options.fp8_cache and self._capability < _FP8_CAPABILITY:
            raise UserError(
                f"An FP8 attention cache needs a GPU of compute capability {_FP8_CAPABILITY} or "
                f"more, and target.capability is {capability:g}. Leave quantize.kv_cache out."
            )
        self._version = _parse_version(version) if version else None
        self._recent = self._on_gpu and (self._version or (0, 0)) >= _RECENT
        if self._on_gpu and (capability or version) and not self._recent:
            self.notes.append(
                Note("Only 4 and 8 bits are offered. Other widths need target.version=0.35.")
            )

    def _note_rebuilt(self) -> None:
        parameters = [layer.parameter for layer in self.source.layers if layer.expert is None]
        if rebuilt := next((x for x in parameters if self._names.is_rebuilt(x)), None):
            self.notes.append(
                caveat(
                    f"{rebuilt} is stored as transformers holds it, and not as the original does. "
                    "Start vLLM with `--model-impl transformers`."
                )
            )

    def _draft_head(self) -> DraftHead:
        is_proved = self.source.config.model_type in DRAFTING and self._on_gpu
        head = DraftHead(self.source, self.options.tensor_parallel if is_proved else None)
        if head.packed:
            self.notes.append(
                caveat(
                    "The feed-forward matrices of the head that drafts further tokens are rounded "
                    f"plainly to 4 bits. `{_DRAFTS}` uses it, in more memory than is stated."
                )
            )
        return head

    def _find_floats(self) -> set[str]:
        roles = set(self._family.floats.split())
        if self._for_sglang:
            roles |= set((self._family.sglang or "").split())
        layers = [layer for layer in self.source.layers if role(layer) in roles]
        if inner := sorted({role(layer) for layer in layers} - {"head"}):
            servers = "vLLM or SGLang" if self._for_sglang else "vLLM"
            self.notes.append(
                caveat(
                    f"{servers} cannot load these layers packed, so they stay in floating point: "
                    f"{', '.join(inner)}."
                )
            )
        return super()._find_floats() | {layer.name for layer in layers}

    def _prepare_experts(self) -> None:
        for layer in self._experts:
            known = layer.parameter.endswith((".gate_up_proj", ".up_proj", ".down_proj"))
            if not self._names.stacked_from(layer.parameter) and (layer.transposed or not known):
                raise UserError(
                    f"vLLM cannot load {layer.parameter} from compressed-tensors, which stores "
                    f"each expert's gate, up and down projections apart. {ANY_MODEL} "
                    "target=llamacpp takes many such models too."
                )
        self._only_vllm = bool(self._experts and (self._recent or self._unstackable_expert()))
        if self._only_vllm:
            self.notes.append(
                caveat(
                    "Each block's experts share a scheme. vLLM and `pipeline.load` read them, and "
                    "transformers does not."
                )
            )
        else:
            super()._prepare_experts()

    def defaults(self) -> list[Scheme]:
        names = list(_DEFAULTS)
        if self._recent or any(map(experts_of, self.source.layers)):
            names += _SYMMETRIC
        if self._recent:
            names += [*_RECENT_DEFAULTS, NVFP4.name]
        schemes = [parse_scheme(name) for name in names]
        usable = [scheme for scheme in schemes if self._on_gpu or scheme.bits == 4]
        return usable + [scheme for scheme in super().defaults() if scheme.bits >= 16]

    def advice(self, scheme: Scheme) -> str:
        if not is_storable(scheme) or not self._on_gpu:
            return super().advice(scheme)
        if scheme.name.startswith(_INT8_PRODUCTS) and self._capability >= _FP4_CAPABILITY:
            return "vLLM multiplies in int8 only below compute capability 10.0: use FP8. "
        return "Some schemes need target.version=0.35, or another target.capability. "

    def caveats(self, schemes: Schemes) -> list[Note]:
        """With no GPU named, they say which ones differ from the one that is assumed."""
        notes, used = super().caveats(schemes), set(schemes.values())
        if self.options.capability or not self._on_gpu:
            return notes
        differences = {
            "From compute capability 10.0 on, vLLM also rounds the inputs of MXFP4 layers to four "
            "bits, which these figures leave out.": MXFP4 in used,
            "From compute capability 10.0 on, vLLM cannot run W8A8 layers.": any(
                scheme.name.startswith(_INT8_PRODUCTS) for scheme in used
            ),
            "A GPU below compute capability 8.9 has no FP8 for the cache.": self.options.fp8_cache,
        }
        remedy = "For such a GPU, set target.capability."
        return notes + [caveat(f"{text} {remedy}") for text, holds in differences.items() if holds]

    def memory(self, schemes: Schemes) -> MemoryModel:
        memory, size = self._memory(), self.file_bytes(schemes)
        return lambda serving: Footprints(memory.footprint(size, serving))

    def _memory(self) -> VllmMemory:
        return VllmMemory(self.source, self.options.tensor_parallel, self.cache_value_bytes)

    def narrow_caches(self) -> dict[str, CacheRounding]:
        """With no scales in the file. A file that has them has an FP8 cache already."""
        has_fp8 = self._on_gpu and self._capability >= _FP8_CAPABILITY
        is_open = has_fp8 and not self.options.fp8_cache and can_round_cache(self.source)
        return {"fp8": _through_fp8} if is_open else {}

    def launch_options(self, serving: Serving) -> list[object]:
        ranks, options = self.options.tensor_parallel, list[object]()
        if ranks > 1:
            options += ["--tensor-parallel-size", ranks]
        if serving.cache != FLOAT_CACHE:
            options += ["--kv-cache-dtype", serving.cache]
        if serving.limit:
            options += ["--max-model-len", serving.context, "--max-num-seqs", SEQUENCES]
            options += ["--max-num-batched-tokens", serving.batch]
            cache = self._memory().footprint(0, serving).cache
            options += ["--kv-cache-memory-bytes", cache // ranks]
        return options

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if scheme.is_float or layer.name in self._floats or layer.lookup:
            return scheme.is_float
        if layer.block is None:
            plain = isinstance(scheme, IntScheme) and scheme.symmetric
            return self._takes_head(layer) and plain and self._runs_integers(layer, scheme)
        if scheme.weights in MICROSCALED:
            return self._runs_microscaled(layer, scheme)
        if self._experts_of(layer):
            return self._runs_experts(layer, scheme)
        if scheme.activations:
            return self._runs_activations(layer, scheme)
        if scheme.name == "fp8-channel":
            return self._recent and self._fits_humming(layer)
        return self._runs_integers(layer, scheme)

    def _takes_head(self, layer: Layer) -> bool:
        """A tied head is the embedding, which vLLM and transformers pack in different ways."""
        takes = self._recent and layer.name not in self._floats
        return takes and bool(layer.head) and not layer.lookup

    def _runs_integers(self, layer: Layer, scheme: Scheme) -> bool:
        """Marlin's and the CPU's weight-only schemes, and in recent releases Humming's."""
        if not isinstance(scheme, IntScheme) or scheme.group not in _GROUPS:
            return False
        usual = scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric and self._on_gpu)
        if not usual and not (self._recent and scheme.bits <= 8):
            return False
        # On each rank: whole groups, and whole words of codes and of zero points.
        tile = 8 if self._on_gpu and usual else 32
        rows, cols = self._shapes[layer.name]
        if layer.head or (self._recent and scheme.symmetric):  # rows are padded
            if not (usual or self._fits_humming(layer)):
                return False
            rows = 0
        elif layer.expert is not None:
            rows /= len(self._names.parts(layer))
        return cols % tile == 0 and rows % tile == 0 and scheme.fits(int(cols))

    def _runs_experts(self, layer: Layer, scheme: Scheme) -> bool:
        if not isinstance(scheme, IntScheme) or scheme.group == "channel":
            return False
        takes_zero_points = self._recent and scheme.bits < 8
        return (scheme.symmetric or takes_zero_points) and self._runs_integers(layer, scheme)

    def _runs_microscaled(self, layer: Layer, scheme: Scheme) -> bool:
        """A GPU without the products for a type would leave its activations as they are."""
        known_release = self._recent or (self._on_gpu and not self._version)
        if not known_release or not is_storable(scheme):
            return False
        weights, capability = scheme.weights, self._capability
        if scheme.activations:
            runs = capability >= (_FP8_CAPABILITY if weights == FP8_BLOCK else _FP4_CAPABILITY)
        elif weights == MXFP4:  # with FP4 products, vLLM rounds the inputs whatever the config
            runs = _MXFP4_CAPABILITY <= capability < _FP4_CAPABILITY
        else:
            runs = True
        (rows, cols), tile = self._shapes[layer.name], 128 if weights == FP8_BLOCK else 32
        if experts_of(layer):
            runs &= scheme == MXFP4 or (scheme == NVFP4 and self._only_vllm)
            rows, tile = rows / len(self._names.parts(layer)), 128
        return runs and rows % tile == 0 and cols % tile == 0

    def _runs_activations(self, layer: Layer, scheme: Scheme) -> bool:
        assert scheme.activations
        weights, inputs = scheme.weights, scheme.activations
        if scheme.name.startswith(_INT8_PRODUCTS):
            # vLLM picks CUTLASS's kernel on any GPU, and that aborts on the later ones.
            return self._capability < _FP4_CAPABILITY
        if (weights.name, inputs.dtype) == ("fp8-channel", "fp8"):
            # An older GPU would leave the activations as they are.
            return self._on_gpu and self._capability >= _FP8_CAPABILITY
        is_w4a8 = re.fullmatch(r"int4-\w+-sym\+int8-dynamic", scheme.name)
        runs = self._recent and bool(is_w4a8) and self._runs_integers(layer, weights)
        return runs and self._fits_humming(layer)

    def _fits_humming(self, layer: Layer) -> bool:
        """vLLM pads a vocabulary, and no other layer's rows."""
        return bool(layer.head) or self._shapes[layer.name][0] % 8 == 0

    def units(self) -> list[tuple[Layer, ...]]:
        """A block's experts, and the layers of one module that have one input."""
        units: dict[Hashable, list[Layer]] = {}
        for layer in self.source.layers:
            key: Hashable = layer.name
            if experts := self._experts_of(layer):
                key = "experts" if self._experts and not self._only_vllm else experts
            elif layer.block is not None and not (layer.router or layer.lookup or layer.bare):
                parent = self._names.module(layer.name).rpartition(".")[0]
                key = (parent, self._inputs[layer.name])
            units.setdefault(key, []).append(layer)
        return [tuple(unit) for unit in units.values()]

    def _experts_of(self, layer: Layer) -> str | None:
        """The experts whose scheme the layer must have."""
        shared = re.match(r"(.*)\.shared_experts?\.", layer.name)
        if shared and self._for_sglang and self._family.fuses_shared:
            return f"{shared[1]}.experts"
        return experts_of(layer)

    def _other_names(self, layers: Sequence[Layer]) -> list[str]:
        def modules(own: Iterable[Layer]) -> list[str]:
            return [name for layer in own for name in (self._names.module(layer.name), layer.name)]

        inner = [x for x in layers if x.block is not None and x.expert is None and not x.vision]
        patterns = [server_pattern(modules(inner))] if inner else []
        tower = {layer for layer in self.source.layers if layer.vision}
        if tower <= set(layers):  # as when it stays in floating point
            patterns += tower_patterns(modules(tower), modules(set(self.source.layers) - tower))
        return patterns

    def load(self, path: Path) -> nn.Module | None:
        return None if self._only_vllm else super().load(path)

    def speed(self, path: Path, batch: Any, runs: int) -> None:
        """A server's speed depends on its load, which `vllm bench` can give it."""


def _parse_version(version: str) -> tuple[int, int]:
    if not (match := re.match(r"v?(\d+)\.(\d+)", version)):
        raise UserError(f"target.version={version} is no release of vLLM. Write it as in 0.35.")
    return int(match[1]), int(match[2])


def _through_fp8(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return to_fp8(keys).to(keys.dtype), to_fp8(values).to(values.dtype)
