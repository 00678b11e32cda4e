"""The names under which a compressed-tensors folder stores a model's tensors.

vLLM reads the names of the original checkpoint, and transformers renames those as it loads them. So
an export keeps the original's names, and transformers' own rules lead back to the model's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from pipeline.models.layers import Layer
from pipeline.models.model import Model


@dataclass(frozen=True)
class Part:
    """Rows of a layer that the file stores as the weight of one module."""

    module: str
    rows: slice


class Names:
    def __init__(self, module: Any, keys: Iterable[str]) -> None:
        """`keys` name the tensors of the original checkpoint, or those of an export."""
        rules = get_model_conversion_mapping(module)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._state = set(module.state_dict())
        self._stored: dict[str, str] = {}  # by the model's name for a tensor or a set of experts
        self._projections: dict[str, list[str]] = {}  # by the parameter that stacks them
        self._rebuilt: set[str] = set()
        for key in sorted(keys, key=dot_natural_key):
            key = key.removesuffix("_packed")
            if name := self.converted(key):
                self._rebuilt.add(name)
            elif (name := self.renamed(key)) in self._state:
                self._stored[name] = key
            if ".experts." in key:
                experts = key.partition(".experts.")[0] + ".experts"
                self._stored[self.renamed(f"{experts}.0").removesuffix(".0")] = experts

    def renamed(self, key: str) -> str:
        """The model's name for a stored tensor."""
        name = rename_source_key(key, self._renamings, [])[0]
        return key if name not in self._state and key in self._state else name

    def converted(self, key: str) -> str | None:
        """The parameter for which transformers would stack, split or transpose this tensor."""
        name, pattern = rename_source_key(key, self._renamings, self._converters)
        return name if pattern and name in self._state else None

    def tensor(self, name: str) -> str:
        """The stored name of a tensor, or of the module that holds a block's experts."""
        return self._stored.get(name, name)

    def module(self, name: str) -> str:
        """The stored name of a module. Its scales must be renamed as its weight is."""
        stored = self.tensor(f"{name}.weight").removesuffix(".weight")
        return stored if self.renamed(f"{stored}.weight_scale") == f"{name}.weight_scale" else name

    def is_rebuilt(self, name: str) -> bool:
        """Whether the keys hold this parameter in another layout than the model's."""
        return name in self._rebuilt

    def parts(self, layer: Layer) -> list[Part]:
        """One, unless the layer is an expert whose gate and up projections are stored apart."""
        if layer.expert is None:
            return [Part(self.module(layer.name), slice(0, layer.rows))]
        experts, _, own_name = layer.parameter.rpartition(".")
        projections = self.stacked_from(layer.parameter)
        if not projections:  # vLLM's names
            projections = ["gate_proj", "up_proj"] if own_name == "gate_up_proj" else [own_name]
        expert, rows = f"{self.tensor(experts)}.{layer.expert}", layer.rows // len(projections)
        return [
            Part(f"{expert}.{projection}", slice(place * rows, (place + 1) * rows))
            for place, projection in enumerate(projections)
        ]

    def stacked_from(self, parameter: str) -> list[str]:
        """The modules of each expert from which transformers builds the parameter, if it can."""
        if parameter not in self._projections:
            first = f"{self.tensor(parameter.rpartition('.')[0])}.0"
            self._projections[parameter] = []
            for converter in filter(_stacks_rows, self._converters):
                sources = [pattern.split(".")[-2] for pattern in converter.source_patterns]
                if all(self.converted(f"{first}.{own}.weight") == parameter for own in sources):
                    self._projections[parameter] = sources
        return self._projections[parameter]


def _stacks_rows(converter: Any) -> bool:
    """Whether it only stacks experts, and perhaps sets one projection's rows after another's."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def prediction_heads(model: Model) -> list[str]:
    """Of the tensors that transformers does not load, those of whole modules outside its blocks.

    That takes `mtp.*` and an extra numbered layer, and leaves old masks and rotary tables.
    """
    if not (model.checkpoint and model.unloaded):
        return []
    names = Names(model.module, model.checkpoint.tensors)
    modules = {name for name, _ in model.module.named_modules()}
    blocks = tuple(f"{block.name}." for block in model.blocks)
    roots = {}  # the outermost part of each name that the model lacks
    for key in model.unloaded:
        if not (name := names.renamed(key)).startswith(blocks):
            prefixes = accumulate(name.split("."), lambda prefix, part: f"{prefix}.{part}")
            roots[key] = next((prefix for prefix in prefixes if prefix not in modules), name)
    learned = {root for key, root in roots.items() if key.endswith(".weight")}
    return [key for key, root in roots.items() if root in learned]
