"""How a runtime is started on an export, and the memory that it then holds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

from pipeline.models.layers import Layer
from pipeline.models.model import Model

FLOAT_CACHE = "float"  # the attention cache in the runtime's own floating-point type


class Offload(NamedTuple):
    """What a runtime with a card leaves on the host. Both count from the first block."""

    blocks: int = 0  # whole, with their caches
    experts: int = 0  # blocks whose experts are there

    def leaves(self, layer: Layer) -> bool:
        blocks = self.blocks if layer.expert is None else max(self)
        return layer.block is not None and not layer.vision and layer.block < blocks


@dataclass(frozen=True)
class Serving:
    """All that decides a runtime's memory, besides the file."""

    context: int  # tokens
    batch: int  # tokens of a prompt that run at once
    cache: str = FLOAT_CACHE
    offload: Offload | None = None  # None if there is one memory
    limit: int | None = None  # bytes of the device, if the runtime has to keep within them


@dataclass(frozen=True)
class Footprint:
    """Bytes in one memory."""

    weights: int
    cache: int = 0
    buffers: int = 0  # activations, masks and logits
    program: int = 0  # an allowance for what no allocation log lists: code, tokenizer and driver

    @property
    def total(self) -> int:
        return sum(astuple(self))


class Footprints(NamedTuple):
    device: Footprint
    host: Footprint | None = None  # if the device is a card with a memory of its own


MemoryModel = Callable[[Serving], Footprints]  # of one file


def padded(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def widest_outputs(model: Model) -> int:
    """The most values that the products of one block give for one token."""
    config = model.config.get_text_config()
    keys = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk")
    chosen = _first(getattr(config, key, None) for key in keys)
    widths: Counter[int] = Counter()
    for layer in model.layers:
        if layer.block is not None and not layer.vision and (layer.expert or 0) < chosen:
            widths[layer.block] += layer.rows
    return max(widths.values(), default=0)


def _first(counts: Iterable[object]) -> float:
    return next((count for count in counts if isinstance(count, int)), math.inf)
