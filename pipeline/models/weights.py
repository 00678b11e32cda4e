"""A model's tensors, read one at a time from the mapped shards of its checkpoint.

A checkpoint's names and layouts need not be the model's: it may hold each expert apart, say. The
rules that `from_pretrained` follows are applied here, to one parameter when it is asked for.
"""

import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from pipeline.models.checkpoint import Checkpoint
from pipeline.support.errors import UserError, gist
from pipeline.support.tensorfiles import TYPES


class ShardReader:
    def __init__(self, checkpoint: Checkpoint, module: Any) -> None:
        self._checkpoint, self._module = checkpoint, module
        state, prefix = module.state_dict(), module.base_model_prefix
        rules = get_model_conversion_mapping(module)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._renamings = renamings
        self._converters = {pattern: c for c in converters for pattern in c.source_patterns}
        # The stored tensors that make each parameter, with the pattern of their converter if any.
        self._sources: dict[str, list[tuple[str, str | None]]] = {}
        self.unused: list[str] = []
        for key in sorted(checkpoint.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                self._sources.setdefault(name, []).append((key, pattern))
            else:
                self._refuse_if_misplaced(key, name)
                self.unused.append(key)
        # A converter that splits a tensor makes several parameters, and is filed under the first.
        self._first: dict[str, str] = {}
        self.empty: dict[str, Tensor] = {}  # each one's shape and type, on the meta device
        for first in self._sources:
            for name, tensor in self._convert(first, self._empty).items():
                self._first[name], self.empty[name] = first, tensor
        # Fused experts are asked for once each, so the last conversion is kept.
        self._converted = functools.lru_cache(1)(lambda key: self._convert(key, checkpoint.load))

    def _refuse_if_misplaced(self, key: str, name: str) -> None:
        """Another head or an old mask may be left out, but no part of a layer that is used."""
        ignored = getattr(self._module, "_keys_to_ignore_on_load_unexpected", None) or ()
        if any(re.search(pattern, key) or re.search(pattern, name) for pattern in ignored):
            return
        parent, path, in_block = self._module, name.split("."), False
        if path[0] not in dict(parent.named_children()):  # saved with a head, or without one
            parent = parent.base_model
            path = name.removeprefix(f"{self._module.base_model_prefix}.").split(".")
        while len(path) > 1 and path[0] in dict(parent.named_children()):
            in_block |= isinstance(parent, nn.ModuleList)
            parent = parent.get_submodule(path.pop(0))
        in_layer = isinstance(getattr(parent, "weight", None), nn.Parameter)
        is_private = path[-1].startswith("_")  # a leftover of the code that trained it
        if (in_layer and not is_private) or (in_block and path[-1] == "weight"):
            raise UserError(
                f"{self._checkpoint.name} has {key}, for which its config.json gives "
                f"{type(self._module).__name__} no place. Use the config that belongs to these "
                "weights. If the tensor is not needed, load the model in transformers and save it "
                "again."
            )

    def read(self, name: str) -> Tensor:
        return self._converted(self._first[name])[name]

    def renamed(self, key: str, state: Mapping[str, Tensor]) -> str:
        """A stored or outdated name in the module's terms, short of any fusing or splitting."""
        if key in state:
            return key
        return rename_source_key(key, self._renamings, [], self._module.base_model_prefix, state)[0]

    def keys(self, name: str) -> list[str]:
        """The stored tensors that make this parameter."""
        return [key for key, _ in self._sources[self._first[name]]] if name in self.empty else []

    def is_converted(self, name: str) -> bool:
        return name in self.empty and self._sources[self._first[name]][0][1] is not None

    def made_with(self, name: str) -> list[str]:
        """This parameter, and any others that are split from the same stored tensor."""
        return [other for other, first in self._first.items() if first == self._first[name]]

    def untie_different_tables(self) -> None:
        """As transformers does, where a checkpoint stores two values for tensors that are tied."""
        first_names: dict[int, str] = {}
        for name, parameter in list(self._module.named_parameters(remove_duplicate=False)):
            if name not in self.empty:
                continue
            first = first_names.setdefault(id(parameter), name)
            if first != name and self._differ(first, name):
                owner, _, attribute = name.rpartition(".")
                untied = nn.Parameter(parameter.detach())
                setattr(self._module.get_submodule(owner), attribute, untied)

    def _differ(self, first: str, second: str) -> bool:
        """Nothing is read if the file itself says that the two are one."""
        stored = self._checkpoint.tensors
        origins = {stored[key].same_as or key for key in self.keys(first) + self.keys(second)}
        return len(origins) > 1 and not torch.equal(self.read(first), self.read(second))

    def _convert(
        self, first: str, load: Callable[[list[str]], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        tensors = load([key for key, _ in self._sources[first]])
        key, pattern = self._sources[first][0]
        if pattern is None:
            return {first: tensors[key]}
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._sources[first]:
            converter.add_tensor(first, key, pattern, tensors.pop(key))
        try:
            made = converter.convert(first, model=self._module, config=self._module.config)
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(
                f"The weights of {self._checkpoint.name} do not make up {first} ({gist(error)}). "
                "Download or copy the model again."
            ) from None
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def _empty(self, keys: list[str]) -> dict[str, Tensor]:
        tensors = {}
        for key in keys:
            stored = self._checkpoint.tensors[key]
            if stored.dtype not in TYPES or stored.dtype.startswith("F8"):
                raise UserError(
                    f"{key} is {stored.dtype}, and config.json does not say how it was quantized. "
                    "Start from bf16, fp16 or fp32 weights."
                )
            tensors[key] = torch.empty(stored.shape, dtype=TYPES[stored.dtype], device="meta")
        return tensors
