"""A Hugging Face model in llama.cpp's terms: hyperparameters, tensor names and row order."""

import math
from typing import Any

import gguf
import numpy as np

from pipeline.models.model import Model
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import row_order
from pipeline.targets.llamacpp.metadata import read_metadata

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gpt2": gguf.MODEL_ARCH.GPT2,
}
# Settings that llama.cpp's graphs fix, with the values that they can stand for.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


class Architecture:
    def __init__(self, source: Model) -> None:
        self.source, self.config = source, source.config
        kind = self.config.model_type
        self.name = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[kind]]
        self._names = gguf.get_tensor_name_map(ARCHITECTURES[kind], source.depth)
        self.rope: dict[str, Any] = getattr(self.config, "rope_parameters", None) or {}
        self._scaling = self.rope.get("rope_type", "default")
        self.notes: list[Note] = []
        self._refuse_what_would_be_lost()
        self.context = self.config.max_position_embeddings
        window = getattr(self.config, "sliding_window", None)
        # Mistral applies the window in every layer, Qwen in those that hold it, others never.
        layers_slide = any(
            getattr(part, "sliding_window", None) for part in source.module.modules()
        )
        if window and window < self.context and (kind == "mistral" or layers_slide):
            self.context = window
            self.notes.append(window_note(kind, window))
        self.extra_tensors = self._extra_tensors()
        parameters = sum(parameter.numel() for parameter in source.module.parameters())
        assert source.checkpoint
        self.metadata, notes = read_metadata(source.checkpoint, parameters, self.context)
        self.notes += notes

    def tensor_name(self, parameter: str) -> str:
        name = self._names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise UserError(f"GGUF has no place for {parameter}. Use target=transformers.")
        return name

    def row_order(self, parameter: str) -> np.ndarray | None:
        rows = self.source.shape(parameter)[0]
        return row_order(self.name, parameter, rows, self.source.heads[2])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        heads, shared, width = self.source.heads
        self.metadata.set_gguf_meta_model(writer)
        if not getattr(config, "is_causal", True):
            writer.add_causal_attention(False)
        writer.add_block_count(self.source.depth)
        writer.add_context_length(self.context)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(heads)
        if self.name == "gpt2":
            writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
            writer.add_layer_norm_eps(config.layer_norm_epsilon)
            return
        writer.add_vocab_size(self.source.embedding.rows)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(shared)
        writer.add_key_length(width)
        writer.add_value_length(width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(width)
        writer.add_rope_freq_base(self.rope["rope_theta"])
        if self._scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._scaling))
            writer.add_rope_scaling_factor(self._factor())
        if self._scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.rope["original_max_position_embeddings"])

    def _factor(self) -> float:
        """A null in YaRN stands for the ratio of the two contexts."""
        if (factor := self.rope["factor"]) is None:
            original = self.rope["original_max_position_embeddings"]
            factor = self.config.max_position_embeddings / original
        return float(factor)

    def _extra_tensors(self) -> dict[str, np.ndarray]:
        """Llama 3's scaling is stored as the divisor of each frequency."""
        if self._scaling != "llama3":
            return {}
        width = self.source.heads[2]
        plain = float(self.rope["rope_theta"]) ** -(np.arange(0, width, 2) / width)
        scaled = self.source.module.base_model.rotary_emb.inv_freq.numpy()
        return {"rope_freqs.weight": (plain / scaled).astype(np.float32)}

    def _refuse_what_would_be_lost(self) -> None:
        config, rope = self.config, self.rope
        for layer in self.source.layers:
            if layer.bare or (layer.aliases and not layer.lookup):
                raise UserError(
                    f"{layer.parameter} is not the weight of one module, as llama.cpp's graph "
                    "needs. Use target=native."
                )
        settings, (heads, _, width) = config.to_dict(), self.source.heads
        for key, valid in _FIXED.items():
            _require(key, settings.get(key, valid[0]), *valid)
        if self.name == "llama":
            _require("rope_type", self._scaling, "default", "linear", "yarn", "llama3")
        else:
            _require("rope_type", self._scaling, "default", "linear", "yarn")
        _require("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, 1)
        if self.name == "qwen2":
            _require("head_dim", width, config.hidden_size // heads)
        if self.name == "qwen3":
            _require("attention_bias", config.attention_bias, False)
        if self._scaling == "yarn":
            _require("beta_fast", rope.get("beta_fast") or 32, 32)
            _require("beta_slow", rope.get("beta_slow") or 1, 1)
            _require("truncate", rope.get("truncate", True), True)  # a null is false
            # The module has made one number of attention_factor, mscale and mscale_all_dim.
            scale = self.source.module.base_model.rotary_emb.attention_scaling
            usual = 1 + 0.1 * math.log(max(self._factor(), 1))
            _require("attention_factor", round(scale, 4), round(usual, 4))


def window_note(family: str, window: int) -> Note:
    return caveat(
        f"llama.cpp lacks the sliding window of this {family} model, so the file's context length "
        f"is the window's {window} tokens, within which the two agree."
    )


def _require(key: str, value: Any, *valid: Any) -> None:
    if value not in valid:
        raise UserError(
            f"The model has {key}={value}, and target=llamacpp writes only "
            f"{' or '.join(map(str, valid))}. Use target=transformers."
        )
