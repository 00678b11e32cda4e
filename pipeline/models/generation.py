"""Continue many rows at once, by sampling or greedily."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from pipeline.console import progress
from pipeline.models.fisher import draw
from pipeline.models.network import Network


class _Preallocated(DynamicLayer):
    """A cache that grows inside a fixed buffer.

    The stock dynamic one copies itself at each step, and the static one attends to its padding.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]  # [rows, heads, tokens, head width]
        if not self._buffers:
            self.lazy_initialization(keys, values)
            self._buffers = [
                values.new_empty(*new.shape[:2], self._capacity, new.shape[3])
                for new in (keys, values)
            ]
        self._buffers[0][:, :, start:stop], self._buffers[1][:, :, start:stop] = keys, values
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values


def cache_argument(model: Any) -> str:
    """transformers is renaming it, a model at a time."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@torch.no_grad()
def continue_rows(
    network: Network, prompts: Tensor, length: int, generator: torch.Generator | None, what: str
) -> Tensor:
    """Extend `prompts` [rows, n] to `length`: at temperature 1, or greedily with no generator."""
    forward = network.whole()
    cache = DynamicCache(config=network.model.config)
    cache.layers = [
        _Preallocated(length) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    options = {cache_argument(network.model): cache, "use_cache": True}
    pieces = [prompts]
    for _ in progress(range(length - prompts.shape[1]), what):
        output = forward(pieces[-1], logits_to_keep=1, **options)
        logits = output.logits[:, -1].float().cpu()
        chosen = logits.argmax(-1) if generator is None else draw(logits.softmax(-1), generator)
        pieces.append(chosen[:, None])
    return torch.cat(pieces, 1)
