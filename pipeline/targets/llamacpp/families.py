"""The families and settings with which llama.cpp b9222 computes what transformers does.

tests/test_gguf_enumeration.py holds this to the runtime.
"""

from typing import Any

_TIE, _SCALED = "tie_word_embeddings", "rope_type=linear rope_type=yarn"
_GRANITE = "attention_multiplier embedding_multiplier logits_scaling residual_multiplier"
_GROUPS = "n_group topk_group routed_scaling_factor"
# By model type, the departures from its config's defaults that llama.cpp is proved to follow.
# Sizes are free. See `accounting.departures` for the words.
PROVED = {
    "afmoe": f"{_TIE} {_SCALED} head_dim route_scale sliding_window",
    "apertus": f"{_SCALED} attention_bias",
    "arcee": f"{_TIE} {_SCALED} head_dim",
    "bert embedding": _TIE,
    "bloom": _TIE,
    "bloom embedding": _TIE,
    "cohere": "logit_scale",
    "cohere2": "logit_scale sliding_window",
    "dbrx": "attn_config ffn_config",
    "deepseek_v2": f"{_TIE} routed_scaling_factor rope_type=yarn+mscale",
    "deepseek_v3": f"{_TIE} {_GROUPS} norm_topk_prob rope_type=yarn+mscale",
    "distilbert embedding": _TIE,
    "dots1": f"{_SCALED} {_GROUPS} norm_topk_prob",
    "ernie4_5": f"{_TIE} {_SCALED} head_dim",
    "ernie4_5_moe": f"{_TIE} {_SCALED}",
    "eurobert embedding": f"{_TIE} classifier_pooling=cls",
    "exaone": f"{_TIE} {_SCALED} attention_bias head_dim mlp_bias rope_type=llama3",
    "exaone4": f"{_TIE} {_SCALED} rope_type=llama3",
    "exaone_moe": "norm_topk_prob rope_type=llama3 routed_scaling_factor sliding_window",
    "falcon": _TIE,
    "falcon_h1": "attention_in_multiplier attention_out_multiplier embedding_multiplier "
    "key_multiplier lm_head_multiplier mlp_multipliers "
    "ssm_in_multiplier ssm_multipliers ssm_out_multiplier",
    "falcon_mamba": _TIE,
    "gemma": "head_dim",
    "gemma2": "attn_logit_softcapping final_logit_softcapping head_dim sliding_window",
    "gemma3_text": f"{_TIE} final_logit_softcapping full_attention.rope_type=linear "
    "full_attention.rope_type=yarn head_dim sliding_window",
    "gemma4_text": f"{_TIE} attention_k_eq_v enable_moe_block final_logit_softcapping "
    "full_attention.partial_rotary_factor num_kv_shared_layers per_layer_config sliding_window "
    "use_double_wide_mlp",
    "glm": f"{_TIE} attention_bias partial_rotary_factor",
    "glm4": f"{_TIE} {_SCALED} attention_bias head_dim partial_rotary_factor",
    "glm4_moe": f"{_TIE} {_SCALED} {_GROUPS} attention_bias norm_topk_prob partial_rotary_factor "
    "use_qk_norm",
    "glm4_moe_lite": f"{_TIE} {_GROUPS} norm_topk_prob rope_type=yarn+mscale",
    "gpt2": _TIE,
    "gpt_bigcode": _TIE,
    "gpt_neox": "partial_rotary_factor use_parallel_residual",
    "gpt_oss": "head_dim rope_type=linear sliding_window",
    "granite": f"{_TIE} {_SCALED} {_GRANITE} attention_bias mlp_bias",
    "granitemoe": f"{_TIE} {_SCALED} {_GRANITE} attention_bias",
    "granitemoehybrid": f"{_TIE} {_SCALED} {_GRANITE} attention_bias layer_types "
    "position_embedding_type=nope",
    "granitemoeshared": f"{_TIE} {_SCALED} {_GRANITE} attention_bias",
    "hunyuan_v1_dense": f"{_TIE} {_SCALED} head_dim",
    "internlm3": f"{_TIE} {_SCALED} head_dim",
    "internlm3 embedding": f"{_TIE} {_SCALED} head_dim",
    "iquestcoder": f"{_TIE} {_SCALED} attention_bias head_dim mlp_bias",
    "iquestcoder embedding": f"{_TIE} {_SCALED} attention_bias head_dim mlp_bias",
    "jais2": f"{_TIE} {_SCALED}",
    "jamba": f"{_TIE} attn_layer_offset attn_layer_period",
    "lfm2": f"{_TIE} {_SCALED} layer_types",
    "lfm2 embedding": f"{_TIE} {_SCALED} layer_types",
    "lfm2_moe": f"{_SCALED} layer_types",
    "llama": f"{_TIE} {_SCALED} attention_bias head_dim mlp_bias rope_type=llama3",
    "llama embedding": f"{_TIE} {_SCALED} attention_bias head_dim mlp_bias",
    "llama4_text": f"{_TIE} {_SCALED} head_dim rope_type=llama3",
    "mamba": _TIE,
    "minicpm3": _TIE,
    "minimax_m2": f"{_SCALED} head_dim",
    "ministral3": f"{_TIE} head_dim",
    "mistral": f"{_TIE} {_SCALED} head_dim rope_type=llama3",
    "mixtral": f"{_TIE} {_SCALED} head_dim",
    "modernbert embedding": f"{_TIE} classifier_pooling=cls local_attention sliding_window",
    "modernbert reranker": f"{_TIE} local_attention sliding_window",
    "nemotron": "attention_bias mlp_bias partial_rotary_factor rope_type=linear",
    "nemotron_h": f"{_TIE} {_GROUPS} attention_bias head_dim layers_block_type norm_topk_prob",
    "olmo": f"{_TIE} {_SCALED} clip_qkv",
    "olmo2": _SCALED,
    "olmo3": "full_attention.rope_type=linear full_attention.rope_type=yarn sliding_window",
    "olmoe": _SCALED,
    "phi": "partial_rotary_factor",
    "phi3": f"{_TIE} partial_rotary_factor rope_type=longrope",
    "qwen2": f"{_TIE} {_SCALED}",
    "qwen2 embedding": f"{_TIE} {_SCALED}",
    "qwen2_moe": _SCALED,
    "qwen3": f"{_TIE} {_SCALED} head_dim",
    "qwen3 embedding": f"{_TIE} {_SCALED} head_dim",
    "qwen3_5_moe_text": f"{_TIE} {_SCALED} head_dim mrope_interleaved mrope_section "
    "partial_rotary_factor",
    "qwen3_5_text": f"{_TIE} {_SCALED} head_dim mrope_interleaved mrope_section "
    "partial_rotary_factor",
    "qwen3_5_text embedding": f"{_TIE} {_SCALED} head_dim mrope_interleaved mrope_section "
    "partial_rotary_factor",
    "qwen3_moe": f"{_TIE} {_SCALED}",
    "qwen3_next": f"{_TIE} {_SCALED} head_dim partial_rotary_factor",
    "roberta embedding": f"{_TIE} type_vocab_size",
    "roberta reranker": f"{_TIE} type_vocab_size",
    "sarvam_mla": f"{_TIE} {_GROUPS} norm_topk_prob rope_type=yarn+mscale",
    "seed_oss": f"{_TIE} {_SCALED} attention_bias head_dim",
    "smollm3": f"{_TIE} {_SCALED}",
    "solar_open": f"{_TIE} {_SCALED} {_GROUPS} attention_bias head_dim norm_topk_prob",
    "stablelm": "partial_rotary_factor use_parallel_residual use_qkv_bias",
    "starcoder2": f"{_TIE} {_SCALED}",
    "xlm-roberta embedding": f"{_TIE} type_vocab_size",
    "xlm-roberta reranker": f"{_TIE} type_vocab_size",
    "youtu": f"{_TIE} rope_type=yarn+mscale",
}
_QUERY_SCALAR = {"query_pre_attn_scalar": lambda given: given["head_dim"]}
_NO_GROUPS = {"num_key_value_heads": lambda given: given["num_attention_heads"]}
# Where llama.cpp takes something else for granted than a config's default. A function gives the
# value from the config's other settings.
ASSUMED: dict[str, dict[str, Any]] = {
    "afmoe": {"mup_enabled": True},
    "dots1": _NO_GROUPS,
    "ernie4_5_moe": {
        "intermediate_size": lambda given: (
            given["moe_intermediate_size"]
            * given["moe_num_shared_experts"]
            * given["num_key_value_heads"]
        )
    },
    "exaone4": {
        "sliding_window": None,
        "layer_types": lambda given: ["full_attention"] * given["num_hidden_layers"],
    },
    "falcon": {"ffn_hidden_size": lambda given: 4 * given["hidden_size"]},
    "gemma2": _QUERY_SCALAR,
    "gemma3_text": _QUERY_SCALAR,
    "jais2": _NO_GROUPS,
    "modernbert": {"classifier_pooling": "mean"},
    "olmoe": _NO_GROUPS,
    "phi": _NO_GROUPS | {"intermediate_size": lambda given: 4 * given["hidden_size"]},
    "qwen3_moe": {"norm_topk_prob": True},
}


def assumed_settings(family: str, given: dict[str, Any]) -> dict[str, Any]:
    settings = ASSUMED.get(family, {})
    return {key: value(given) if callable(value) else value for key, value in settings.items()}
