"""The config of the model that llama.cpp runs, from a GGUF's metadata and its tensors' names.

Each function follows llama.cpp's graph for one architecture. Where that graph fixes a setting or
has a default, the value here is llama.cpp's, even if the model that the file came from had another.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipeline.models.sources.gguf_keys import Keys, NotUnderstood
from pipeline.models.sources.gguf_rope import (
    FREQS,
    LONG,
    as_proportional,
    fraction,
    rope_parameters,
)
from pipeline.support.notes import Note, caveat

Settings = dict[str, Any]
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_GELU = "gelu_pytorch_tanh"
# Converters write these, and llama.cpp reads them only where a function below does. Beside each
# is the value at which that makes no difference.
_PASSED_OVER = {
    "attention.sliding_window": 0,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


@dataclass(frozen=True)
class Header:
    architecture: str
    keys: Keys
    tensors: Collection[str]
    divisors: Mapping[str, Tensor]  # the tensors that scale RoPE
    vocabulary: int


def read_settings(file: Header) -> tuple[Settings, list[Note]]:
    """The arguments of `AutoConfig.for_model`, and notes."""
    keys = file.keys
    settings = {"vocab_size": file.vocabulary}
    settings["tie_word_embeddings"] = "output.weight" not in file.tensors
    settings |= ARCHITECTURES[file.architecture](file)
    if file.divisors and file.architecture not in ("llama", "phi3", "gemma4"):
        raise NotUnderstood(f"{file.architecture} has no place for {next(iter(file.divisors))}")
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0)
    for key in ("expert_count", "expert_used_count", "nextn_predict_layers"):
        if key in keys.unread:
            keys.require(key, 0)
    keys.skip("vocab_size", "context_length", "feed_forward_length", _EPSILON, _RMS_EPSILON)
    notes = [
        caveat(
            f"llama.cpp ignores the GGUF's {key}={value}, and so does the model that is read here."
        )
        for key, neutral in _PASSED_OVER.items()
        if key in keys.unread and (value := keys.get(key)) != neutral
    ]
    keys.refuse_unread()
    return settings, notes


def _head_width(keys: Keys) -> int:
    usual = keys.need("embedding_length") // keys.number("attention.head_count")
    width = keys.get("attention.key_length", usual)
    if keys.get("attention.value_length", usual) != width:
        raise keys.refusal("attention.key_length")
    return int(width)


def _decoder(file: Header, model_type: str, partly_rotated: bool = False) -> Settings:
    """What the decoders with RoPE share."""
    keys = file.keys
    heads, width = keys.number("attention.head_count"), _head_width(keys)
    rope = rope_parameters(keys, file.divisors)
    rotated = keys.get("rope.dimension_count", width)
    if partly_rotated:
        rope["partial_rotary_factor"] = fraction(rotated, width)
    else:
        keys.require("rope.dimension_count", width)
    for name, divisors in file.divisors.items():
        if divisors.shape != (rotated // 2,):
            raise NotUnderstood(f"the shape of {name} does not fit its metadata")
    return {
        "model_type": model_type,
        "max_position_embeddings": keys.need("context_length"),
        "hidden_size": keys.need("embedding_length"),
        "num_hidden_layers": keys.need("block_count"),
        "intermediate_size": keys.by_block("feed_forward_length", 0)[0],
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_block("attention.head_count_kv", heads)),
        "head_dim": width,
        "rope_parameters": rope,
    }


def _rms_decoder(file: Header, model_type: str, partly_rotated: bool = False) -> Settings:
    settings = _decoder(file, model_type, partly_rotated)
    return settings | {"rms_norm_eps": file.keys.need(_RMS_EPSILON)}


def _biases(file: Header) -> Settings:
    return {
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
    }


def _experts(keys: Keys, count_as: str) -> Settings:
    used = keys.number("expert_used_count")
    return {count_as: keys.need("expert_count"), "num_experts_per_tok": used}


def _qwen_experts(keys: Keys, shared: bool) -> Settings:
    settings, dense = _experts(keys, "num_experts"), keys.number("feed_forward_length", 0)
    width = keys.number("expert_feed_forward_length", 0)
    settings["moe_intermediate_size"] = width or dense // settings["num_experts_per_tok"]
    shared_width = keys.get("expert_shared_feed_forward_length") or dense
    return settings | ({"shared_expert_intermediate_size": shared_width} if shared else {})


def _llama(file: Header) -> Settings:
    if (LONG in file.divisors) != (file.keys.get("rope.scaling.type") == "longrope"):
        raise file.keys.refusal("rope.scaling.type")
    if file.keys.get("expert_count"):
        return _rms_decoder(file, "mixtral") | _experts(file.keys, "num_local_experts")
    return _rms_decoder(file, "llama") | _biases(file)


def _qwen2moe(file: Header) -> Settings:
    experts = _qwen_experts(file.keys, shared=True)
    return _rms_decoder(file, "qwen2_moe") | experts | {"norm_topk_prob": False}


def _qwen3moe(file: Header) -> Settings:
    experts = _qwen_experts(file.keys, shared=False)
    return _rms_decoder(file, "qwen3_moe") | experts | {"norm_topk_prob": True}


def _qwen35(file: Header, model_type: str = "qwen3_5_text") -> Settings:
    keys, settings = file.keys, _rms_decoder(file, model_type, partly_rotated=True)
    depth = keys.need("block_count") - keys.get("nextn_predict_layers", 0)
    interval = keys.get("full_attention_interval", 4)
    linear = keys.get("attention.recurrent_layers", [(i + 1) % interval for i in range(depth)])
    # Frequencies go to three axes in turn. One that finds its axis full is not rotated.
    sections = keys.need("rope.dimension_sections")
    if any(i // 3 >= sections[i % 3] for i in range(sum(sections))):
        raise keys.refusal("rope.dimension_sections")
    settings["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    value_heads = keys.need("ssm.time_step_rank")
    return settings | {
        "num_hidden_layers": depth,
        "layer_types": ["linear_attention" if x else "full_attention" for x in linear[:depth]],
        "full_attention_interval": interval,
        "linear_conv_kernel_dim": keys.need("ssm.conv_kernel"),
        "linear_key_head_dim": keys.need("ssm.state_size"),
        "linear_num_key_heads": keys.need("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": keys.need("ssm.inner_size") // value_heads,
    }


def _qwen35moe(file: Header) -> Settings:
    return _qwen35(file, "qwen3_5_moe_text") | _qwen_experts(file.keys, shared=True)


def _layer_types(keys: Keys, period: int) -> list[str]:
    """The pattern lists the blocks that slide, or says that every nth does not. 0 is never."""
    slides = keys.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [slides == 0 or (i + 1) % slides for i in range(keys.need("block_count"))]
    return ["sliding_attention" if x else "full_attention" for x in slides]


def _query_scalar(settings: Settings, blocks_of_27b: int) -> int:
    """The file does not hold it. llama.cpp knows the one model that differs by its depth."""
    if settings["num_hidden_layers"] == blocks_of_27b:
        return int(settings["hidden_size"] // settings["num_attention_heads"])
    return int(settings["head_dim"])


def _gemma2(file: Header) -> Settings:
    keys, settings = file.keys, _rms_decoder(file, "gemma2")
    if "output.weight" in file.tensors:
        raise NotUnderstood("gemma2 has no place for output.weight")
    keys.require("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings | {
        "query_pre_attn_scalar": _query_scalar(settings, 46),
        "sliding_window": keys.get("attention.sliding_window", 4096),
        "layer_types": _layer_types(keys, 2),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0),
        "attn_implementation": "eager",  # the usual one leaves out the cap on attention
    }


def _two_ropes(keys: Keys, full: Settings) -> Settings:
    keys.require("rope.scaling.attn_factor", 1)
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
    return {"full_attention": full, "sliding_attention": sliding}


def _gemma3(file: Header) -> Settings:
    keys, settings = file.keys, _rms_decoder(file, "gemma3_text")
    window, kinds = keys.get("attention.sliding_window"), _layer_types(keys, 6)
    return settings | {
        "query_pre_attn_scalar": _query_scalar(settings, 62),
        "sliding_window": window or settings["max_position_embeddings"],
        "layer_types": kinds if window else ["full_attention"] * len(kinds),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "rope_parameters": _two_ropes(keys, settings["rope_parameters"]),
    }


def _gemma4(file: Header) -> Settings:
    keys, settings = file.keys, _rms_decoder(file, "gemma4_text")
    kinds, shared = _layer_types(keys, 1), keys.get("attention.shared_kv_layers", 0)
    own = kinds[: len(kinds) - shared]  # later blocks take the keys and values of its last two
    if kinds[-1] != "full_attention" or "sliding_attention" not in kinds:
        raise keys.refusal("attention.sliding_window_pattern")
    if shared and own[-2:] != ["sliding_attention", "full_attention"]:
        raise keys.refusal("attention.shared_kv_layers")
    if file.divisors.keys() != {FREQS}:
        raise NotUnderstood(f"gemma4 scales RoPE by {FREQS} alone")
    keys.require("rope.scaling.type", "none")
    keys.require("rope.scaling.factor", 1)
    full = {"rope_theta": settings["rope_parameters"]["rope_theta"]}
    width = keys.need("attention.key_length_swa")
    keys.require("attention.value_length_swa", width)
    keys.require("rope.dimension_count_swa", width)
    heads = dict(zip(kinds, keys.by_block("attention.head_count_kv"), strict=True))
    if keys.get("expert_count"):
        settings |= {
            "enable_moe_block": True,
            "num_experts": keys.need("expert_count"),
            "top_k_experts": keys.number("expert_used_count"),
        }
    first_full = f"blk.{kinds.index('full_attention')}"
    has_values = any(f"{first_full}.attn_{x}.weight" in file.tensors for x in ("v", "qkv"))
    return settings | {
        "layer_types": kinds,
        "sliding_window": keys.need("attention.sliding_window"),
        "head_dim": width,
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": heads["sliding_attention"],
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": len(set(keys.by_block("feed_forward_length"))) > 1,
        "moe_intermediate_size": keys.number("expert_feed_forward_length", 0) or None,
        "hidden_size_per_layer_input": keys.need("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": file.vocabulary,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
        "rope_parameters": _two_ropes(keys, full | as_proportional(file.divisors[FREQS])),
    }


def _gpt_oss(file: Header) -> Settings:
    keys, settings = file.keys, _rms_decoder(file, "gpt_oss")
    keys.require("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    settings |= _experts(keys, "num_local_experts")
    return settings | {
        "intermediate_size": keys.number("expert_feed_forward_length"),
        "sliding_window": keys.need("attention.sliding_window"),
        "layer_types": _layer_types(keys, 2),
    }


def _minimax_m2(file: Header) -> Settings:
    keys, settings = file.keys, _rms_decoder(file, "minimax_m2", partly_rotated=True)
    if keys.need("expert_gating_func") != 2:  # the sigmoid
        raise keys.refusal("expert_gating_func")
    keys.skip("expert_feed_forward_length")
    settings["rotary_dim"] = keys.get("rope.dimension_count", settings["head_dim"])
    return settings | _experts(keys, "num_local_experts")


def _phi3(file: Header) -> Settings:
    settings = _rms_decoder(file, "phi3", partly_rotated=True)
    if FREQS in file.divisors or settings["rope_parameters"]["rope_type"] == "yarn":
        raise NotUnderstood("phi3 scales RoPE by long and short factors alone")
    context = settings["max_position_embeddings"]
    original = file.keys.get("rope.scaling.original_context_length") or context
    return settings | {"original_max_position_embeddings": original}


def _lfm2(file: Header) -> Settings:
    keys = file.keys
    keys.require("attention.sliding_window", 0)
    heads = keys.by_block("attention.head_count_kv")
    return _decoder(file, "lfm2") | {
        "norm_eps": keys.need(_RMS_EPSILON),
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": keys.need("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _stablelm(file: Header) -> Settings:
    file.keys.skip("use_parallel_residual")
    return _decoder(file, "stablelm", partly_rotated=True) | {
        "layer_norm_eps": file.keys.need(_EPSILON),
        "use_qkv_bias": any(f"blk.0.attn_{x}.bias" in file.tensors for x in ("q", "qkv")),
        "qk_layernorm": "blk.0.attn_q_norm.weight" in file.tensors,
        "use_parallel_residual": "blk.0.ffn_norm.weight" not in file.tensors,
    }


def _starcoder2(file: Header) -> Settings:
    return _decoder(file, "starcoder2") | {"norm_epsilon": file.keys.need(_EPSILON)}


def _nemotron(file: Header) -> Settings:
    settings = _decoder(file, "nemotron", partly_rotated=True)
    return settings | _biases(file) | {"norm_eps": file.keys.need(_EPSILON)}


def _falcon(file: Header) -> Settings:
    settings = _decoder(file, "falcon")
    file.keys.skip("tensor_data_layout")
    del settings["head_dim"]  # its class computes it
    heads, two_norms = (
        settings.pop("num_key_value_heads"),
        "blk.0.attn_norm_2.weight" in file.tensors,
    )
    return settings | {
        "ffn_hidden_size": settings["intermediate_size"],
        "num_kv_heads": heads,
        "new_decoder_architecture": two_norms or heads > 1,
        "num_ln_in_parallel_attn": 2 if two_norms else 1,
        "layer_norm_epsilon": file.keys.need(_EPSILON),
        "activation": _GELU,
    }


def _without_rope(keys: Keys, model_type: str) -> Settings:
    heads = keys.number("attention.head_count")
    keys.require("attention.head_count_kv", heads)
    return {
        "model_type": model_type,
        "hidden_size": keys.need("embedding_length"),
        "n_layer": keys.need("block_count"),
        "n_head": heads,
        "layer_norm_epsilon": keys.need(_EPSILON),
    }


def _gpt2(file: Header) -> Settings:
    return _without_rope(file.keys, "gpt2") | {
        "n_positions": file.keys.need("context_length"),
        "n_inner": file.keys.number("feed_forward_length"),
    }


def _mamba(file: Header) -> Settings:
    keys = file.keys
    width, epsilon = keys.need("embedding_length"), keys.need(_RMS_EPSILON)
    keys.require("ssm.inner_size", 2 * width)
    keys.require("attention.head_count", 0)
    settings = {
        "model_type": "mamba",
        "hidden_size": width,
        "num_hidden_layers": keys.need("block_count"),
        "conv_kernel": keys.need("ssm.conv_kernel"),
        "state_size": keys.need("ssm.state_size"),
        "time_step_rank": keys.need("ssm.time_step_rank"),
        "layer_norm_epsilon": epsilon,
    }
    if keys.get("ssm.dt_b_c_rms"):
        settings |= {"model_type": "falcon_mamba", "mixer_rms_eps": epsilon}
    return settings


def _t5(file: Header) -> Settings:
    keys, depth = file.keys, file.keys.need("block_count")
    family = "UMT5" if "enc.blk.1.attn_rel_b.weight" in file.tensors else "T5"
    kind = "ForConditionalGeneration" if file.architecture == "t5" else "EncoderModel"
    gated = "enc.blk.0.ffn_gate.weight" in file.tensors
    if family == "UMT5" and file.architecture == "t5" and "output.weight" not in file.tensors:
        raise NotUnderstood("it lacks output.weight")
    return {
        "model_type": family.lower(),
        "architectures": [family + kind],
        "d_model": keys.need("embedding_length"),
        "d_ff": keys.number("feed_forward_length"),
        "d_kv": _head_width(keys),
        "num_heads": keys.number("attention.head_count"),
        "num_layers": depth,
        "num_decoder_layers": keys.get("decoder_block_count", depth),
        "relative_attention_num_buckets": keys.need("attention.relative_buckets_count"),
        "layer_norm_epsilon": keys.need(_RMS_EPSILON),
        "feed_forward_proj": "gated-gelu" if gated else "relu",
        "decoder_start_token_id": keys.get("decoder_start_token_id"),
        "tie_word_embeddings": False,  # to T5's class, this means that outputs are not scaled
    }


ARCHITECTURES: dict[str, Callable[[Header], Settings]] = {
    "bloom": lambda file: _without_rope(file.keys, "bloom"),
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "mamba": _mamba,
    "minimax-m2": _minimax_m2,
    "nemotron": _nemotron,
    "phi3": _phi3,
    "qwen2": lambda file: _rms_decoder(file, "qwen2"),
    "qwen2moe": _qwen2moe,
    "qwen3": lambda file: _rms_decoder(file, "qwen3"),
    "qwen35": _qwen35,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
    "t5": _t5,
    "t5encoder": _t5,
}
