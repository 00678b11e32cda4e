"""The fused decoding step, behind the usual `forward` of a Llama-like model."""

import functools
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from bitkernels.decoding import decode_step, new_counters
from bitkernels.tiles import BLOCK, Mode
from pipeline.models.generation import cache_argument
from pipeline.runtime.matrix import threads
from pipeline.runtime.modules import PackedEmbedding, PackedLinear

_FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_MATRICES = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_STORE = "_bitbudget_store"  # on a cache: its one buffer, and the views that its layers were given


def obstacle(model: Any) -> str | None:
    """Why the model cannot have the fused step."""
    if type(model).__name__ not in _FAMILY:
        return "it is not a Llama, Mistral or Qwen"
    rope = model.config.rope_parameters
    if model.config.hidden_act not in ("silu", "swish"):
        return f"its activation is {model.config.hidden_act}"
    if (
        rope.get("rope_type") in ("dynamic", "longrope")
        or rope.get("partial_rotary_factor", 1) != 1
    ):
        return "its RoPE is partial or changes with the length"
    modules = [model.lm_head, *(b.get_submodule(n) for b in model.model.layers for n in _MATRICES)]
    packed = all(isinstance(module, PackedLinear) for module in modules)
    if not packed or not isinstance(model.model.embed_tokens, PackedEmbedding):
        return "some of its layers are not packed"
    if any(module._forward_pre_hooks for module in modules):
        return "it has an activation format of its own"
    return None


class FusedForward:
    """One new token of one sequence takes the fused step. Any other call goes to the modules."""

    def __init__(self, model: Any) -> None:
        self._model, self._argument = model, cache_argument(model)
        self.__signature__ = inspect.signature(model.forward)  # `generate` reads it
        self._window = getattr(model.config, "sliding_window", None) or np.inf

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedForward":
        """The descriptors are made again, as they point into the first model's weights."""
        copy = object.__new__(FusedForward)
        vars(copy).update(vars(self), _model=memo[id(self._model)])
        vars(copy).pop("_constants", None)
        return copy

    @functools.cached_property
    def _constants(self) -> tuple[Any, ...]:
        model, blocks = self._model, self._model.model.layers

        def descriptor(module: PackedLinear) -> np.ndarray:
            return module.matrix.descriptor(Mode.INT8 if module.int8 else Mode.FLOAT)

        def gains(owners: list[Any], *names: str) -> np.ndarray:
            found = [
                getattr(getattr(x, name, None), "weight", torch.zeros(0))
                for x in owners
                for name in names
            ]
            return torch.stack(found).detach().float().numpy()

        own = gains(blocks, "input_layernorm", "post_attention_layernorm")
        head_norms = gains([block.self_attn for block in blocks], "q_norm", "k_norm")
        return (
            np.array([[descriptor(block.get_submodule(n)) for n in _MATRICES] for block in blocks]),
            descriptor(model.lm_head),
            np.concatenate([own, gains([model.model], "norm")]),
            head_norms.reshape(len(blocks), 2, head_norms.shape[1]),
            model.config.num_attention_heads,
            float(model.config.rms_norm_eps),
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rest = {
            name: value
            for name, value in kwargs.items()
            if value is not None and value is not False
        }
        ids = args[0] if args else rest.pop("input_ids", None)
        cache = rest.pop("cache", None) or rest.pop("past_key_values", None)
        mask, position = rest.pop("attention_mask", None), rest.pop("position_ids", None)
        if (
            len(args) <= 1
            and ids is not None
            and ids.shape == (1, 1)
            and ids.is_cpu
            and type(cache) is DynamicCache
            and rest.keys() <= {"use_cache", "logits_to_keep", "return_dict", "cache_position"}
            and kwargs.get("return_dict") is not False
            and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()))
            and 0 < (place := cache.get_seq_length()) < self._window - 1
            and (store := self._store(cache, place)) is not None
        ):
            logits = self._step(ids, store, place, place if position is None else int(position))
            self._show(cache, store, place + 1)
            return CausalLMOutputWithPast(logits=logits, **{self._argument: cache})
        return type(self._model).forward(self._model, *args, **kwargs)

    def _step(self, ids: Tensor, store: np.ndarray, place: int, position: int) -> Tensor:
        model, rotary = self._model, self._model.model.rotary_emb
        config, head = model.config, model.lm_head.matrix
        sides = (
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads * store.shape[4],
        )
        rows = np.zeros((9, -(-max(sides) // BLOCK) * BLOCK), np.float32)
        rows[7, : config.hidden_size] = model.model.embed_tokens.matrix.take(ids).numpy()
        angles = np.float32(position) * rotary.inv_freq.numpy()
        turns = np.array([np.cos(angles), np.sin(angles)]) * np.float32(rotary.attention_scaling)
        logits, counters = np.empty(len(head.bias), np.float32), new_counters(len(store))
        decode_step(*self._constants, rows, store, place, turns, logits, counters, threads())
        return torch.from_numpy(logits[None, None, : head.rows])

    def _store(self, cache: Any, length: int) -> np.ndarray | None:
        """The cache as one buffer with room for another token, copied there if it has changed."""
        store, views = vars(cache).get(_STORE, (None, ()))
        layers = cache.layers
        if (
            store is not None
            and length < store.shape[3]
            and all(x.keys is view for x, view in zip(layers, views, strict=True))
            and views[0].data_ptr() == store.ctypes.data  # not so in a copy of the cache
        ):
            return store
        kinds = (DynamicLayer, DynamicSlidingWindowLayer)
        if not all(
            type(x) in kinds and x.keys is not None and x.keys.dtype == torch.float32
            for x in layers
        ):
            return None
        rows, shared, _, width = layers[0].keys.shape
        if rows != 1 or len(layers) != len(self._model.model.layers):
            return None
        store = np.empty((len(layers), 2, shared, 2 * length + 64, width), np.float32)
        for sides, layer in zip(store, layers, strict=True):
            sides[0, :, :length], sides[1, :, :length] = (
                layer.keys.detach()[0],
                layer.values.detach()[0],
            )
        return store

    @staticmethod
    def _show(cache: Any, store: np.ndarray, length: int) -> None:
        views = torch.from_numpy(store[:, :, :, :length]).flatten(0, 1)[:, None].unbind()
        for index, layer in enumerate(cache.layers):
            layer.keys, layer.values = views[2 * index], views[2 * index + 1]
            if layer.is_sliding:
                layer.cumulative_length = length
        vars(cache)[_STORE] = (store, views[::2])
