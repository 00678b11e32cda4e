"""A model's tensors, read one at a time from the mapped shards of its checkpoint.

A checkpoint's names and layouts need not be the model's: it may hold each expert apart, say. The
rules that `from_pretrained` follows are applied here, to one parameter when it is asked for.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from pipeline.errors import UserError, gist
from pipeline.models.checkpoint import Checkpoint
from pipeline.tensorfiles import TYPES


class ShardReader:
    def __init__(self, checkpoint: Checkpoint, module: Any) -> None:
        self._checkpoint, self._module = checkpoint, module
        state, prefix = module.state_dict(), module.base_model_prefix
        rules = get_model_conversion_mapping(module)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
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
                self.unused.append(key)
        # A converter that splits a tensor makes several parameters, and is filed under the first.
        self._first: dict[str, str] = {}
        self.empty: dict[str, Tensor] = {}  # each one's shape and type, on the meta device
        for first in self._sources:
            for name, tensor in self._convert(first, self._empty).items():
                self._first[name], self.empty[name] = first, tensor
        # Fused experts are asked for once each, so the last conversion is kept.
        self._converted = functools.lru_cache(1)(lambda key: self._convert(key, checkpoint.load))

    def read(self, name: str) -> Tensor:
        return self._converted(self._first[name])[name]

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
                raise UserError(f"{key} is {stored.dtype}. Start from bf16, fp16 or fp32 weights.")
            tensors[key] = torch.empty(stored.shape, dtype=TYPES[stored.dtype], device="meta")
        return tensors
