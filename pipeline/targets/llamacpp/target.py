"""`target=llamacpp`: one GGUF file, and a second for a vision tower."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import gguf
import torch

from pipeline.algorithms.biases import rounded_bias
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.registry import NAMED_SCHEMES
from pipeline.formats.schemes import FLOAT_SCHEMES, Scheme
from pipeline.models.arithmetic import CacheRounding, can_round_cache
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.models.sentences import Normalize
from pipeline.models.tasks import CausalLanguageModel, Embedding, Reranking
from pipeline.support.errors import UserError
from pipeline.support.notes import caveat
from pipeline.targets.base import Encoder, Preset, Schemes, Target, Tensors
from pipeline.targets.gguf_container import (
    FLOAT_TYPES,
    block_of,
    number_of,
    parts_of,
    projector_of,
    record,
)
from pipeline.targets.lineage import lineage_of
from pipeline.targets.llamacpp.architecture import ARCHITECTURES, Architecture, window_note
from pipeline.targets.llamacpp.arithmetic import cache_roundings
from pipeline.targets.llamacpp.bench import bench_speed
from pipeline.targets.llamacpp.builtin import builtin_template
from pipeline.targets.llamacpp.converted import Conversion
from pipeline.targets.llamacpp.labels import label_of, size_stem, unlabelled
from pipeline.targets.llamacpp.memory import FileShares, LlamaCppMemory, launch_options
from pipeline.targets.llamacpp.metadata import with_name
from pipeline.targets.llamacpp.ollama import modelfile_of, modelfiles, serving_settings, settings
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import TRACE_KEY
from pipeline.targets.llamacpp.programs import INSTALL
from pipeline.targets.llamacpp.reader import GgufFile
from pipeline.targets.llamacpp.split import PART_BYTES, split
from pipeline.targets.llamacpp.template import Template, blueprints_of
from pipeline.targets.llamacpp.trial import Trial
from pipeline.targets.llamacpp.vocabulary import Vocabulary
from pipeline.targets.llamacpp.writer import Entry
from pipeline.targets.names import prediction_heads
from pipeline.targets.serving import MemoryModel, Offload, Serving
from pipeline.targets.stored import Outputs
from pipeline.targets.timing import Speed, prompt_of

# IQ4_NL has Q4_0's size and less error. The ternary types need a model trained for them, and CUDA
# has no kernel for them, as Metal has none for NVFP4.
_NOT_DEFAULTS = ("Q4_0", "TQ1_0", "TQ2_0")
_ON_REQUEST = ("MXFP4", "NVFP4")  # for processors that multiply 4-bit floats
_POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


class LlamaCpp(Target):
    name = "llamacpp"
    file = "model.gguf"
    suffix = ".gguf"
    hub_tag = "gguf"
    options: LlamaCppOptions
    options_type = LlamaCppOptions
    reader = GgufFile
    snippet = "sh\nllama-cli -m model.gguf"
    install = f"Put llama-bench on the PATH, as `{INSTALL}` does."
    batches = (512, 256, 128, 64)
    presets = (
        *(Preset(name, "Q5_K") for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")),
        *(Preset(name, "Q6_K") for name in ("Q3_K", "Q4_K", "Q5_K", "Q6_K")),
        # Q4_K_M widens half of the values and of `ffn_down`: up to this share, with a fused qkv.
        Preset("Q4_K", "Q6_K", widened=0.3),
        *(Preset(name, name) for name in ("Q8_0", "F16")),
    )
    repacked: ClassVar = {"Q2_K": "Q3_K", "Q4_K": "Q5_K"}
    repacked |= dict.fromkeys(("Q4_0", "IQ4_NL", "MXFP4"), "Q5_0")
    usual_ns: ClassVar = {
        **dict.fromkeys(repacked, 0.02),
        **dict.fromkeys(("Q?_K", "IQ4_XS"), 0.031),
        "Q5_0": 0.034,
        "Q4_1": 0.04,
        "IQ3_S": 0.08,
        "IQ[23]_*": 0.05,
        "F32": 0.09,
        "*F16": 0.06,
        "*": 0.036,
    }

    def prepare(self) -> None:
        source = self.source
        self._require_task(CausalLanguageModel, Embedding, Reranking)
        if lost := _not_in_gguf(source):
            raise UserError(
                f"A GGUF has no place for this model's {', '.join(lost)}, so llama.cpp would give "
                "other embeddings. Use target=onnx or target=native, which keep them."
            )
        assert source.checkpoint
        if source.task.ranks and getattr(source.config, "type_vocab_size", 1) > 1:
            raise UserError(
                "llama.cpp gives a query and its passage one token type, and this reranker has "
                "two, so llama.cpp would give other scores. Use target=onnx or target=native."
            )
        self._trial: Trial | None = None  # the built-in writer leaves nothing in doubt
        templates = self._templates()
        if name := self.chosen_name:
            templates = [replace(own, records=with_name(own.records, name)) for own in templates]
        self.blueprints, notes = blueprints_of(source, templates)
        self.notes += lineage_of(source.checkpoint).notes + notes
        self._entries: dict[str, list[Entry]] = {}  # by parameter, those that hold it
        for entry in (entry for blueprint in self.blueprints for entry in blueprint.entries):
            for piece in entry.pieces:
                self._entries.setdefault(piece.parameter, []).append(entry)
        if any(layer.vision for layer in source.layers):
            self.snippet = "sh\nllama-cli -m model.gguf --mmproj mmproj.gguf --image my.png"
        if not source.task.continues_text:
            mode = "--reranking" if source.task.ranks else "--embeddings"
            self.snippet = f"sh\nllama-server -m model.gguf {mode}"
        records = self.blueprints[0].records
        if self.options.dry_run or any(key.endswith(".nextn_predict_layers") for key in records):
            self.carried = set(prediction_heads(source))
        self._note_what_is_not_searched()
        if self.options.int8_biases and not self.options.dry_run:
            self._refuse_lost_changes(lambda name: rounded_bias(name, source.tensor(name)))

    def _is_built_in(self) -> bool:
        source, options = self.source, self.options
        assert source.checkpoint
        is_gguf = source.checkpoint.gguf and not source.in_memory
        wants_template = options.template or options.converter or is_gguf
        is_known = source.task.continues_text and source.config.model_type in ARCHITECTURES
        return is_known and not wants_template

    def _templates(self) -> list[Template]:
        source = self.source
        if not self._is_built_in():
            return self._converted()
        try:
            architecture = Architecture(source)
            try:
                vocabulary = Vocabulary(source)
            except UserError as refusal:
                return self._for_another_tokenizer(refusal)
        except UserError as error:
            if any(layer.transposed for layer in source.layers):  # compressed-tensors has no Conv1D
                raise UserError(str(error).replace("=transformers", "=native")) from None
            raise
        self.notes += architecture.notes + vocabulary.notes
        return [builtin_template(source, architecture, vocabulary)]

    def _for_another_tokenizer(self, refusal: UserError) -> list[Template]:
        """The converter knows more tokenizers than the built-in writer does."""
        try:
            return self._converted()
        except UserError as error:
            raise UserError(f"{refusal} {error}") from None

    def _converted(self) -> list[Template]:
        conversion = Conversion(self.source, self.options)
        self._trial = trial = Trial(self.source)
        if self.options.dry_run:
            return []
        template, *others = conversion.templates()
        trial.account_for(template)
        task, numbers = self.source.task, dict[str, int]()  # that the converter does not know of
        if isinstance(task, Embedding):
            numbers["pooling_type"] = _POOLINGS[task.sentences.poolings[0]]
        if trial.context:
            numbers["context_length"] = trial.context
            self.notes.append(window_note(self.source.config.model_type, trial.context))
        if trial.doubts:
            self.notes.append(
                caveat(
                    f"No test has run {', '.join(trial.doubts)} in llama.cpp. This model is tried "
                    "in it on one short row, which cannot show what long texts do."
                )
            )
        records = {f"{template.architecture}.{key}": record(n) for key, n in numbers.items()}
        return [replace(template, records=template.records | records), *others]

    def try_out(self, original: Outputs) -> None:
        if self._trial:
            self._trial.run(original)

    def _note_what_is_not_searched(self) -> None:
        source = self.source
        for name, scheme in self.untouched().items():
            if scheme.bits < source.untouched[name].bits:
                self.notes.append(caveat(f"{name} is rounded to {scheme.name}, and not searched."))
        if lost := [x for x in source.layers if x.parameter not in self._entries]:
            self.notes.append(
                caveat(
                    f"{_kinds(lost)} cannot be traced in the template. The file keeps in floating "
                    "point whatever the converter made of it, and the measurements use the "
                    "original."
                )
            )
        floats = [x for x in source.layers if any(e.kind for e in self._holders(x))]
        if floats := [layer for layer in floats if not layer.router]:
            self.notes.append(
                caveat(
                    f"{_kinds(floats)} stays in floating point: llama.cpp needs that, or holds it "
                    "in a layout that our blocks do not fit."
                )
            )

    def _holders(self, layer: Layer) -> list[Entry]:
        return self._entries.get(layer.parameter, [])

    @property
    def files(self) -> list[str]:
        parts = ["model-*-of-*.gguf"] if self.options.split_bytes else []
        return [self.file, *parts, *(["mmproj.gguf"] if self.blueprints[1:] else [])]

    @property
    def trace(self) -> str | None:
        """Where the model's tensors lie, unless their names tell."""
        stored = self.blueprints[0].records.get(TRACE_KEY)
        return stored[len(record("")) :].decode() if stored else None

    def identity(self) -> Any:
        origins = [blueprint.origin for blueprint in self.blueprints]
        name = filter(None, [self.chosen_name])
        return [origins, self.options.int8_biases, self.options.split_bytes, *name]

    def defaults(self) -> list[Scheme]:
        halved = [FLOAT_SCHEMES[torch.float16]] if self.source.stored_as.bits > 16 else []
        usual = [s for name, s in GGML_SCHEMES.items() if name not in _NOT_DEFAULTS + _ON_REQUEST]
        return [*usual, *halved, *self._inherited()]

    def on_request(self) -> list[Scheme]:
        return [GGML_SCHEMES[name] for name in _ON_REQUEST]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        holders = self._holders(layer)
        if not holders or any(entry.kind for entry in holders):
            return scheme == layer.original
        if scheme != GGML_SCHEMES.get(scheme.name) and scheme.name not in FLOAT_TYPES:
            return False
        span, _ = block_of(scheme.name)
        orders = [piece.columns for entry in holders for piece in entry.pieces if piece.columns]
        return layer.cols % span == 0 and all(order.moves_whole(span) for order in orders)

    def input_span(self, scheme: Scheme) -> int | None:
        """On a CPU. One outlier coarsens a whole span, which can cost more than the weights do."""
        if scheme.is_float:
            return None
        return 256 if block_of(scheme.name)[0] == 256 else 32

    def units(self) -> list[tuple[Layer, ...]]:
        """A tensor has one type, which its layers share with any that they are tied to."""
        units = {layer.name: {layer.name} for layer in self.source.layers}
        for layers in (own for blueprint in self.blueprints for own in blueprint.layers.values()):
            joined = set().union(*(units[layer.name] for layer in layers))
            units.update(dict.fromkeys(joined, joined))
        members: dict[int, list[Layer]] = {}
        for layer in self.source.layers:
            members.setdefault(id(units[layer.name]), []).append(layer)
        return list(map(tuple, members.values()))

    def untouched(self) -> dict[str, Scheme]:
        return {
            name: NAMED_SCHEMES[str(self._entries[name][0].kind)] if name in self._entries else kept
            for name, kept in self.source.untouched.items()
        }

    def learnable(self) -> list[str]:
        return [name for name in super().learnable() if name in self._entries]

    def fixed_bytes(self) -> int:
        size = sum(blueprint.fixed_bytes for blueprint in self.blueprints)
        if most := self.options.split_bytes:  # two neighbouring parts hold more than `most`
            parts = 2 * (size + 4 * self.source.parameters) // most + 2
            size += PART_BYTES * min(parts, len(self.blueprints[0].entries) + 1)
        return size

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return sum(blueprint.tensor_bytes(layer, scheme) for blueprint in self.blueprints)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return sum(blueprint.overhead_bytes(layer, scheme) for blueprint in self.blueprints)

    @cached_property
    def _memory(self) -> LlamaCppMemory:
        return LlamaCppMemory(self.source)

    def memory(self, schemes: Schemes) -> MemoryModel:
        if not self.source.task.continues_text:
            return super().memory(schemes)
        costs = {layer: self.cost(layer, schemes[layer.name]) for layer in self.source.layers}
        return partial(self._memory.footprints, FileShares.of(self.fixed_bytes(), costs))

    def narrow_caches(self) -> dict[str, CacheRounding]:
        is_open = can_round_cache(self.source) and self._memory.takes_blocks
        return cache_roundings() if is_open else {}

    def offloads(self) -> list[Offload]:
        """Experts leave the card first, since a token reads few of them."""
        if not self.source.task.continues_text:
            return []
        depth = self.source.config.get_text_config().num_hidden_layers
        moved = depth if any(layer.expert is not None for layer in self.source.layers) else 0
        experts = [Offload(0, count) for count in range(moved + 1)]
        return experts + [Offload(count, moved) for count in range(1, depth + 1)]

    def launch_options(self, serving: Serving) -> list[object]:
        if not self.source.task.continues_text:
            return []
        return launch_options(serving, self._block_count)

    @property
    def _block_count(self) -> int:
        """With those of a prediction head."""
        records = self.blueprints[0].records
        return next(number_of(v) for key, v in records.items() if key.endswith(".block_count"))

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        self._refuse_lost_changes(tensors)
        for blueprint, file in zip(self.blueprints, (path, projector_of(path)), strict=False):
            blueprint.write(file, schemes, encoder, tensors)
        if self.options.split_bytes:
            split(path, self.options.split_bytes)

    def _refuse_lost_changes(self, tensors: Tensors) -> None:
        """A small tensor with no known place in the file is copied from the template."""
        for name in (name for name in self.source.untouched if name not in self._entries):
            if not tensors(name).float().equal(self.source.tensor(name).float()):
                raise UserError(
                    f"{name} cannot be traced in the template, so a change to it would not reach "
                    "the file. Leave out quantize.bias, or use target=native."
                )

    @property
    def stem(self) -> str:
        return unlabelled(super().stem)

    def release_globs(self) -> list[str]:
        sizes = f"{self.stem}-*bpw*"
        return [f"{sizes}.gguf", f"Modelfile.{sizes}", f"mmproj-{self.stem}*.gguf"]

    def release_files(self, folder: Path, size: str, own_tower: bool) -> dict[str, Path]:
        path = folder / self.file
        name = f"{self.stem}-{size}-{label_of(path)}"
        files = {name + part.name.removeprefix(path.stem): part for part in parts_of(path)}
        if self.blueprints[1:]:
            files[f"mmproj-{name if own_tower else self.stem}.gguf"] = projector_of(path)
        return files

    def globs_of(self, name: str) -> list[str]:
        return [f"*{size_stem(name)}*"]

    def launch_files(
        self, bits: Mapping[tuple[str, ...], float], servings: Mapping[tuple[str, ...], Serving]
    ) -> dict[str, str]:
        source, records = self.source, self.blueprints[0].records
        if source.task.ranks:  # Ollama serves no rerankers
            return {}
        lines = {names: settings(source, records, own.context) for names, own in servings.items()}
        for names, own in servings.items() if source.task.continues_text else ():
            lines[names][:0] = serving_settings(own, self._block_count, names[0])
        return modelfiles(bits, lines, self._ollama_name)

    def import_snippet(self, name: str, alone: bool) -> str | None:
        if self.source.task.ranks:
            return None
        file, model = "Modelfile" if alone else modelfile_of(name), self._ollama_name
        text = "" if self.source.task.continues_text else ' "Some text"'
        return f"sh\nollama create {model} -f {file}\nollama run {model}{text}"

    @property
    def _ollama_name(self) -> str:
        """Ollama takes up to 80 characters of ASCII."""
        return re.sub(r"[^a-z0-9_.-]", "", self.stem.lower()).lstrip(".-")[:80] or "model"

    def read(self, path: Path) -> GgufFile:
        return GgufFile(path, self.source.tensor)

    def speed(self, path: Path, batch: Any, runs: int) -> Speed | None:
        return bench_speed(path, prompt_of(batch).shape[1], self.source.task.continues_text, runs)

    def weight_files(self, path: Path) -> list[Path]:
        return [*parts_of(path), *([projector_of(path)] if self.blueprints[1:] else [])]


def _not_in_gguf(source: Model) -> list[str]:
    """llama.cpp pools every token in one of three ways, and can only normalize the result."""
    if not isinstance(source.task, Embedding):
        return []
    sentences = source.task.sentences
    lost = [f"{type(x).__name__} module" for x in sentences.modules if type(x) is not Normalize]
    if (pooling := " and ".join(sentences.poolings)) not in _POOLINGS:
        lost.append(f"pooling by {pooling}")
    settings = {
        "include_prompt=false": not sentences.pools_prompt,
        "truncate_dim": sentences.dimensions,
        "do_lower_case": sentences.lower_case
        and not getattr(source.tokenizer, "do_lower_case", False),
    }
    return lost + [name for name, is_set in settings.items() if is_set]


def _kinds(layers: Iterable[Layer]) -> str:
    return ", ".join(dict.fromkeys(layer.kind for layer in layers))
