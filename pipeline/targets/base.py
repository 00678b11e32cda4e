"""Target: a runtime's rules, its writer and its reader. The search sees only what it allows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from pipeline.algorithms.biases import is_bias, rounded_bias
from pipeline.formats.fp4 import MXFP4
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.arithmetic import CacheRounding
from pipeline.models.cache import cache_bytes
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.models.tasks import Task
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.support.settings import Section
from pipeline.support.sizes import DEFAULT_BITS
from pipeline.support.tensorfiles import TYPE_NAMES, Slot
from pipeline.targets.lineage import tuned_name
from pipeline.targets.publishing import remove_local_names
from pipeline.targets.serving import Footprint, Footprints, MemoryModel, Offload, Serving
from pipeline.targets.stored import Outputs, Stored
from pipeline.targets.timing import Speed

Encoder = Callable[[Layer], Encoded]
Tensors = Callable[[str], Tensor]  # those that are not layers, by name
Schemes = Mapping[str, Scheme]  # by layer name
INPUT_SPANS = (32, 256)  # what `Target.input_span` may be


class Preset(NamedTuple):
    """A usual file of a runtime, by the names of its schemes."""

    blocks: str
    tables: str  # and the head
    widened: float = 0  # the share of the blocks that has the tables' scheme too, where it fits


class TargetOptions(Section):
    """What every target is told. A runtime's subclass adds its own keys, which users set."""

    cache: Path | None = None  # for what is slow to make and can be made again; None keeps nothing
    dry_run: bool = False  # read no weights and make nothing: sizes may then be estimates
    fp8_cache: bool = False
    int8_biases: bool = False
    published_as: str | None = None  # NAME or OWNER/NAME

    @classmethod
    def own_defaults(cls) -> dict[str, Any]:
        fields, common = cls.model_fields, TargetOptions.model_fields
        return {key: field.default for key, field in fields.items() if key not in common}


def _brief(names: Sequence[str]) -> str:
    """Names that differ only in their numbers are given once, with a * for each number."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", name), []).append(name)
    return ", ".join(own[0] if len(own) == 1 else pattern for pattern, own in alike.items())


class Target(ABC):
    """Making one refuses the options and the models that the runtime could not load."""

    name: ClassVar[str]
    file: ClassVar[str] = "model"  # the export's name in the output folder
    suffix: ClassVar[str] = ""  # of the one file that can hold the whole export
    options_type: ClassVar[type[TargetOptions]] = TargetOptions
    reader: ClassVar[type[Stored]]
    hub_tag: ClassVar[str | None] = None  # the hub's name for its format, if not `name`
    snippet: str  # how to load the export: a language, then a line break and the code
    install: ClassVar[str] = ""  # a sentence on how to get the runtime, if we can time it
    stays_packed: ClassVar[bool] = True  # whether the runtime holds the weights as they are stored
    stores_int8_biases: ClassVar[bool] = False  # as codes; others store the rounded values
    takes_fp8_cache: ClassVar[bool] = False
    default_bits: ClassVar[float] = DEFAULT_BITS  # the budget, if the user gives none
    presets: ClassVar[Sequence[Preset]] = ()  # whose speed a file of their size keeps
    # A `Hardware.ns_per_weight`, for those with no profile: see docs/devices.md.
    usual_ns: ClassVar[dict[str, float]] = {}
    # The schemes whose fastest kernels need a second copy of the weights, which a limit on memory
    # rules out. Each then takes the time of the scheme that it maps to.
    repacked: ClassVar[dict[str, str]] = {}
    batches: Sequence[int] = (512,)  # the tokens of a prompt that may run at once, from the most

    def __init__(self, source: Model, options: TargetOptions | None = None) -> None:
        self.source, self.options = source, options or self.options_type()
        self.notes: list[Note] = []  # what the export changes or leaves out, for log and report
        self.carried: set[str] = set()  # those of the source's `unloaded` that the export keeps
        self.cache_scales: list[str] = []  # the tensors that an FP8 attention cache adds
        self.cache_value_bytes = 2  # of one key or value in the runtime's attention cache
        if self.options.fp8_cache and not self.takes_fp8_cache:
            raise UserError(
                "quantize.kv_cache=fp8 needs target=transformers or vllm. Leave it out."
            )
        if self.options.int8_biases and not self.stores_int8_biases:
            self.notes.append(
                caveat("Biases are rounded to int8 but stored as floats, as this format requires.")
            )
        if left := source.left_alone:
            self.notes.append(
                caveat(f"Not layers of a known kind, so left as they are: {_brief(left)}.")
            )
        self.prepare()
        # Old checkpoints hold a range of positions, which their model now makes itself.
        unloaded = [name for name in source.unloaded if not name.endswith("position_ids")]
        if dropped := [name for name in unloaded if name not in self.carried]:
            self.notes.append(
                caveat(
                    f"{type(source.module).__name__} does not load these tensors, so the export "
                    f"lacks them: {_brief(dropped)}."
                )
            )

    @abstractmethod
    def prepare(self) -> None:
        """Refuse a model that this runtime cannot serve, and note what the export will change."""

    def try_out(self, original: Outputs) -> None:
        """Before any work, have the runtime settle what `prepare` could not.

        `original` runs the source. A model that the runtime computes otherwise is refused.
        """
        return None

    def _require_task(self, *kinds: type[Task]) -> None:
        """For a stock runtime, which also needs the files beside the weights. No kinds: any."""
        task, remedy = self.source.task, "Use target=native, which takes any model"
        if kinds and not isinstance(task, kinds):
            encoders = "" if task.writes_text else ", or target=onnx"
            raise UserError(
                f"This is a model for {task.name}, and target={self.name} takes those for "
                f"{', '.join(kind.name for kind in kinds)}. {remedy}{encoders}."
            )
        if self.source.checkpoint is None:
            raise UserError(f"target={self.name} needs the model's config and tokenizer. {remedy}.")

    @property
    def files(self) -> list[str]:
        """`file`, and globs for any that are written beside it or in its place."""
        return [self.file]

    def identity(self) -> Any:
        """What decides the file's bytes besides the model and the plan, for the store's keys."""
        return self.options.model_dump(exclude={"cache", "published_as"})

    @abstractmethod
    def defaults(self) -> list[Scheme]:
        """The candidates when the user lists none. A layer may also stay as it is."""

    def _inherited(self) -> list[Scheme]:
        """The type that the source's experts came in, which holds them without any loss."""
        checkpoint = self.source.checkpoint
        return [MXFP4] if checkpoint and checkpoint.mxfp4 else []

    def on_request(self) -> list[Scheme]:
        """Further candidates, for widths that the user asks for by name."""
        return []

    @abstractmethod
    def allows(self, layer: Layer, scheme: Scheme) -> bool: ...

    def input_span(self, scheme: Scheme) -> int | None:
        """How many inputs share a scale, if the runtime rounds them to int8 of its own accord."""
        return None

    def advice(self, scheme: Scheme) -> str:
        """For a user who asks for a scheme that no layer may have. Sentences end in a space."""
        return ""

    def caveats(self, schemes: Schemes) -> list[Note]:
        """Notes that hold only for some plans."""
        return []

    def units(self) -> list[tuple[Layer, ...]]:
        """The layers, in sets that must share a scheme."""
        return [(layer,) for layer in self.source.layers]

    def untouched(self) -> dict[str, Scheme]:
        """How the tensors that are not layers are stored."""
        return dict(self.source.untouched)

    def learnable(self) -> list[str]:
        """The norms and biases to which training may give any value of their type."""
        source = self.source
        parameters = dict(source.module.named_parameters())
        vectors = [k for k in source.untouched if k in parameters and len(source.shape(k)) == 1]
        rounds_biases = self.options.int8_biases
        return [k for k in vectors if not (rounds_biases and is_bias(source.shape(k), k))]

    @abstractmethod
    def fixed_bytes(self) -> int:
        """What the file holds whatever the plan: at most this, and very nearly."""

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """The exact bytes of the layer's tensors."""
        return scheme.size_bytes(layer.rows, layer.cols)

    @abstractmethod
    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """The layer's index entries and alignment: at most this."""

    def cost(self, layer: Layer, scheme: Scheme) -> int:
        """At most what the layer adds to the file, and very nearly."""
        return self.tensor_bytes(layer, scheme) + self.overhead_bytes(layer, scheme)

    def file_bytes(self, schemes: Schemes) -> int:
        """The exact size of the file. Override it where the bounds above are not exact."""
        return self.fixed_bytes() + sum(self.cost(x, schemes[x.name]) for x in self.source.layers)

    def memory(self, schemes: Schemes) -> MemoryModel:
        """What the runtime holds with this plan's file. By default, the weights and the cache."""
        source, value_bytes = self.source, self.cache_value_bytes
        weights = self.file_bytes(schemes) if self.stays_packed else source.size_bytes
        return lambda serving: Footprints(
            Footprint(weights, cache_bytes(source, serving.context, value_bytes))
        )

    def narrow_caches(self) -> dict[str, CacheRounding]:
        """The types in which the runtime can keep this model's attention cache, from the finest."""
        return {}

    def offloads(self) -> list[Offload]:
        """How the runtime can share the model between a card and the host, from the fastest."""
        return []

    def longest_context(self) -> int | None:
        """In tokens. A scaled RoPE may reach past the positions that the config states."""
        if not (self.source.task.continues_text and hasattr(self.source.config, "get_text_config")):
            return None
        config = self.source.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        scaled = (rope.get("factor") or 0) * (rope.get("original_max_position_embeddings") or 0)
        positions = getattr(config, "max_position_embeddings", None) or 0
        return max(positions, int(scaled)) if positions > 0 else None

    def launch_options(self, serving: Serving) -> list[object]:
        """What the command in `snippet` needs, to hold what `memory` says."""
        return []

    def launch(self, serving: Serving) -> str:
        """`snippet`, for a runtime that is started in this way."""
        return " ".join(map(str, [self.snippet, *self.launch_options(serving)]))

    def write(
        self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors | None = None
    ) -> None:
        """`tensors` gives those that are not layers; by default the source does."""
        given = tensors or self.source.tensor
        if self.options.int8_biases and not self.stores_int8_biases:
            self._write(path, schemes, encoder, lambda name: rounded_bias(name, given(name)))
        else:
            self._write(path, schemes, encoder, given)
        if path.is_dir():
            remove_local_names(path)

    @abstractmethod
    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None: ...

    def read(self, path: Path) -> Stored:
        return self.reader(path)

    def load(self, path: Path) -> nn.Module | None:
        """The export in the stock runtime, in float32, if that runtime is torch's."""
        return None

    def speed(self, path: Path, batch: Any, runs: int) -> Speed | None:
        """Of the export in its runtime, on this machine. None where that runtime is absent."""
        return None

    @property
    def repository(self) -> str | None:
        """On the hub, if the user has named its owner too."""
        name = self.options.published_as
        return name if name and "/" in name else None

    @property
    def chosen_name(self) -> str | None:
        """What the model is called, if not as its source is."""
        if name := self.options.published_as:
            return name.rpartition("/")[2]
        return tuned_name(self.source.checkpoint) if self.source.checkpoint else None

    @property
    def stem(self) -> str:
        """How the names of a release's files begin."""
        name = self.chosen_name or Path(self.source.name).name.removesuffix(".gguf")
        return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"

    def release_globs(self) -> list[str]:
        """For all that `release_files` and `launch_files` may name."""
        return [f"{self.stem}-*bpw/*.*"]

    def release_files(self, folder: Path, size: str, own_tower: bool) -> dict[str, Path]:
        """The export in the folder, by its names in a release. A runtime is given the first.

        `size` ends in "bpw". Sizes share a vision tower, unless each has its `own_tower`.
        """
        return {f"{self.stem}-{size}": folder / self.file}

    def globs_of(self, name: str) -> list[str]:
        """For the files of the size whose first file, or folder, has this name in a release."""
        return [f"{name}/*"]

    def launch_files(
        self, bits: Mapping[tuple[str, ...], float], servings: Mapping[tuple[str, ...], Serving]
    ) -> dict[str, str]:
        """Texts that start a runtime on each size. Both maps are by the names of its files."""
        return {}

    def import_snippet(self, name: str, alone: bool) -> str | None:
        """As `snippet`, for the runtime that reads `launch_files`. A size may be `alone`."""
        return None

    def export(self, folder: Path) -> Path:
        """What a runtime is given, of an export that was written into the folder."""
        path = folder / self.file
        return path if path.is_dir() else self.weight_files(path)[0]

    def weight_files(self, path: Path) -> list[Path]:
        """The files that count towards a budget."""
        return [path] if path.is_file() else sorted(path.glob("*.safetensors"))

    def _untouched_slots(self) -> dict[str, Slot]:
        """What a safetensors file holds besides the layers."""
        source = self.source
        slots = {name: (kept.name, source.shape(name)) for name, kept in source.untouched.items()}
        for name, tensor in source.counters.items():
            if tensor.dtype not in TYPE_NAMES:
                raise UserError(f"{name} is {tensor.dtype}, which cannot be stored. Convert it.")
            slots[name] = (TYPE_NAMES[tensor.dtype], tuple(tensor.shape))
        return slots
