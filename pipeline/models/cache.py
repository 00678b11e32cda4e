"""What a language model's runtime keeps between tokens, from the config and shapes alone."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    get_layer_types_and_kwargs,
)

from pipeline.models.model import Model

_STATE_VALUE_BYTES = 4  # runtimes keep recurrent and convolution states in float32
_FUSED_QKV = re.compile(r"qkv|query_key_value|c_attn", re.IGNORECASE)
# What transformers' mixers call the length of the state behind each of their output channels.
_STATE_WIDTHS = ("ssm_state_size", "head_k_dim", "head_dim")


@dataclass(frozen=True)
class BlockCache:
    """What one block keeps, in values. Runtimes differ over its window and its latent."""

    block: int
    heads: int = 0  # of keys and of values
    key_width: int = 0
    value_width: int = 0
    latent: int = 0  # for one token, if all heads can be expanded from one compressed vector
    window: int | None = None  # the tokens that its attention looks back
    convolution: int = 0  # the last inputs, the current one among them
    channels: int = 0  # of those inputs
    state: int = 0  # recurrent

    @property
    def expanded(self) -> int:
        """The keys and values of one token."""
        return self.heads * (self.key_width + self.value_width)

    @property
    def state_bytes(self) -> int:
        return _STATE_VALUE_BYTES * (self.convolution + self.state)

    @property
    def past_state_bytes(self) -> int:
        """Without the convolution's current input, which need not be kept."""
        return self.state_bytes - _STATE_VALUE_BYTES * self.channels


def cache_bytes(model: Model, context: int, value_bytes: int) -> int:
    """In transformers, for one sequence. A cached key or value takes `value_bytes`."""
    return sum(
        value_bytes * min(context, own.window or context) * (own.latent or own.expanded)
        + own.state_bytes
        for own in block_caches(model)
    )


def block_caches(model: Model) -> list[BlockCache]:
    if not model.task.continues_text or not hasattr(model.config, "get_text_config"):
        return []
    config, caches = model.config.get_text_config(), []
    kinds, _ = get_layer_types_and_kwargs(config)
    for index, (kind, layer_config) in enumerate(zip(kinds, config.per_layer_config, strict=False)):
        # A layer that reads another's keys and values is of neither class, and a hybrid is of both.
        cache, sizes = DYNAMIC_LAYER_TYPE_MAPPING.get(kind, DynamicLayer), dict[str, int]()
        if issubclass(cache, DynamicLayer):
            sizes |= _attention(model, index, layer_config)
        if issubclass(cache, DynamicSlidingWindowLayer):
            window = "attention_chunk_size" if "chunked" in kind else "sliding_window"
            sizes["window"] = getattr(layer_config, window)
        if issubclass(cache, LinearAttentionLayer):
            sizes |= _states(model, index)
        caches.append(BlockCache(index, **sizes))
    return caches


def _attention(model: Model, index: int, config: Any) -> dict[str, int]:
    if not (queries := getattr(config, "num_attention_heads", 0)):
        return {}
    if rank := getattr(config, "kv_lora_rank", None):
        rope = config.qk_rope_head_dim
        widths = {"key_width": config.qk_nope_head_dim + rope, "value_width": config.v_head_dim}
        return {"heads": queries, "latent": rank + rope, **widths}
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    heads = getattr(config, "num_key_value_heads", None) or queries
    value_width = getattr(config, "v_head_dim", None) or width
    # Models that fuse the three projections have many ways to state their key-value heads.
    for layer in model.layers_in(index):
        if _FUSED_QKV.search(layer.name) and not layer.vision:
            heads = (layer.rows - queries * width) // (width + value_width)
    return {"heads": heads, "key_width": width, "value_width": value_width}


def _states(model: Model, index: int) -> dict[str, int]:
    mixers = [
        module
        for module in model.module.get_decoder().modules()
        if getattr(module, "layer_idx", None) == index and _output_projection(module)
    ]
    if not mixers:
        return {}
    # A hybrid layer's attention has no convolution.
    mixer = max(mixers, key=lambda module: len(_convolutions(module)))
    width = next((getattr(mixer, name) for name in _STATE_WIDTHS if hasattr(mixer, name)), 0)
    return {
        "convolution": sum(x.in_channels * x.kernel_size[0] for x in _convolutions(mixer)),
        "channels": sum(x.in_channels for x in _convolutions(mixer)),
        "state": _output_projection(mixer).in_features * width,
    }


def _output_projection(module: nn.Module) -> Any:
    return getattr(module, "out_proj", None) or getattr(module, "o_proj", None)


def _convolutions(mixer: nn.Module) -> list[nn.Conv1d]:
    return [module for module in mixer.modules() if isinstance(module, nn.Conv1d)]
