"""What a language model's runtime keeps between tokens, from the config and shapes alone."""

import re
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


def cache_bytes(model: Model, context: int, value_bytes: int) -> int:
    """For one sequence of `context` tokens. A cached key or value takes `value_bytes`."""
    if not model.task.continues_text or not hasattr(model.config, "get_text_config"):
        return 0
    config, total = model.config.get_text_config(), 0
    kinds, _ = get_layer_types_and_kwargs(config)
    for index, (kind, layer_config) in enumerate(zip(kinds, config.per_layer_config, strict=False)):
        # A layer that reads another's keys and values is of neither class, and a hybrid is of both.
        cache = DYNAMIC_LAYER_TYPE_MAPPING.get(kind, DynamicLayer)
        if issubclass(cache, DynamicLayer):
            tokens = context
            if issubclass(cache, DynamicSlidingWindowLayer):
                window = "attention_chunk_size" if "chunked" in kind else "sliding_window"
                tokens = min(context, getattr(layer_config, window) or context)
            total += value_bytes * tokens * _token_values(model, index, layer_config)
        if issubclass(cache, LinearAttentionLayer):
            total += _STATE_VALUE_BYTES * _state_values(model, index)
    return total


def _token_values(model: Model, index: int, config: Any) -> int:
    """The keys and values of one token in one attention layer."""
    if latent := getattr(config, "kv_lora_rank", None):  # all heads expand one compressed vector
        return latent + config.qk_rope_head_dim
    if not (queries := getattr(config, "num_attention_heads", 0)):
        return 0
    width = getattr(config, "head_dim", None) or config.hidden_size // queries
    # Models that fuse the three projections have many ways to state their key-value heads.
    for layer in model.layers_in(index):
        if _FUSED_QKV.search(layer.name) and not layer.vision:
            return layer.rows - queries * width
    heads = getattr(config, "num_key_value_heads", None) or queries
    return heads * (width + (getattr(config, "v_head_dim", None) or width))


def _state_values(model: Model, index: int) -> int:
    """The last inputs of a layer's convolutions, and its recurrent state if it has one."""
    mixers = [
        module
        for module in model.module.get_decoder().modules()
        if getattr(module, "layer_idx", None) == index and _output_projection(module)
    ]
    if not mixers:
        return 0
    mixer = max(mixers, key=_convolution_values)  # a hybrid layer's attention has no convolution
    width = next((getattr(mixer, name) for name in _STATE_WIDTHS if hasattr(mixer, name)), 0)
    return _convolution_values(mixer) + _output_projection(mixer).in_features * width


def _output_projection(module: nn.Module) -> Any:
    return getattr(module, "out_proj", None) or getattr(module, "o_proj", None)


def _convolution_values(mixer: nn.Module) -> int:
    convolutions = [module for module in mixer.modules() if isinstance(module, nn.Conv1d)]
    return sum(module.in_channels * module.kernel_size[0] for module in convolutions)
