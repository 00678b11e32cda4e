"""The families and settings with which mlx-lm 0.32 computes what transformers does.

tests/test_mlx_families.py holds this to the runtime: it builds each family that both libraries
have, and varies each key of its config.
"""

import re
from typing import NamedTuple

_SCALED = "default linear dynamic llama3 yarn longrope"
_LATENT = "default linear dynamic llama3 yarn"
_TIE, _BIAS, _WINDOW = "tie_word_embeddings", "attention_bias", "sliding_window"


class Family(NamedTuple):
    ropes: str = "default"  # the types of RoPE that mlx-lm follows
    fixed: tuple[str, ...] = ()  # keys of `FOLLOWED` that it does not follow in this family


FAMILIES = {
    "afmoe": Family(_SCALED, (_BIAS,)),
    "apertus": Family(_SCALED, (_BIAS,)),
    "cohere": Family(fixed=(_TIE,)),
    "cohere2": Family(fixed=(_TIE,)),
    "deepseek_v2": Family("yarn", (_TIE, "mlp_bias")),
    "deepseek_v3": Family(_LATENT, (_TIE,)),
    "deepseek_v32": Family(_LATENT, (_TIE, _BIAS, "index_topk")),
    "dots1": Family(_SCALED, (_BIAS, _WINDOW)),
    "ernie4_5": Family(),
    "exaone4": Family(_SCALED),
    "exaone_moe": Family(_SCALED),
    "falcon_mamba": Family(fixed=("layer_norm_epsilon",)),
    "gemma": Family(fixed=(_TIE, _BIAS, "use_bidirectional_attention")),
    "gemma2": Family(fixed=(_TIE, _BIAS, _WINDOW, "use_bidirectional_attention")),
    "gemma3": Family(_SCALED, (_BIAS, "use_bidirectional_attention")),
    "gemma3_text": Family(
        _SCALED, (_BIAS, "use_bidirectional_attention", "final_logit_softcapping")
    ),
    "gemma4": Family("default proportional", (_TIE, _BIAS)),
    "gemma4_text": Family("default proportional", (_BIAS,)),
    "gemma4_unified": Family("default proportional", (_TIE, _BIAS)),
    "glm": Family(),
    "glm4": Family(fixed=(_TIE,)),
    "glm4_moe": Family(fixed=(_TIE,)),
    "glm4_moe_lite": Family(_LATENT, (_TIE, "rms_norm_eps")),
    "glm_moe_dsa": Family(_LATENT, (_TIE, _BIAS)),
    "gpt2": Family(fixed=(_TIE,)),
    "gpt_bigcode": Family(),
    "gpt_neox": Family(fixed=(_TIE, _BIAS)),
    "gpt_oss": Family("default linear llama3 yarn", (_TIE, _BIAS)),
    "gptj": Family(fixed=(_TIE,)),
    "granite": Family(_SCALED),
    "granitemoe": Family(_SCALED),
    "granitemoehybrid": Family(_SCALED),
    "helium": Family(fixed=(_TIE,)),
    "hunyuan_v1_dense": Family("default alpha"),
    "internlm3": Family("default linear dynamic"),
    "iquestcoder": Family(_SCALED),
    "kimi_k25": Family(_LATENT),
    "laguna": Family(_SCALED, (_BIAS,)),
    "lfm2": Family(fixed=(_TIE,)),
    "lfm2_moe": Family(fixed=(_TIE,)),
    "llama": Family(_SCALED),
    "llava": Family(_SCALED, (_WINDOW,)),
    "longcat_flash": Family(_LATENT, (_TIE,)),
    "mamba": Family(fixed=("layer_norm_epsilon",)),
    "mamba2": Family(fixed=("layer_norm_epsilon",)),
    "mellum": Family("default dynamic llama3 yarn longrope", (_BIAS,)),
    "minicpm3": Family("longrope", ("mlp_bias",)),
    "minimax_m2": Family(),
    "ministral3": Family("yarn", (_WINDOW,)),
    "mistral": Family(_SCALED, (_WINDOW,)),
    "mistral3": Family(_SCALED, (_WINDOW,)),
    "mistral4": Family("yarn", (_TIE,)),
    "mixtral": Family(fixed=(_WINDOW,)),
    "muse_glimmer": Family(fixed=(_BIAS,)),
    "nemotron": Family("default linear"),
    "nemotron_h": Family(fixed=(_BIAS, "mamba_proj_bias", "use_bias")),
    "olmo2": Family(_SCALED),
    "olmo3": Family(_SCALED),
    "olmoe": Family(_SCALED),
    "phi": Family(fixed=(_TIE, "qk_layernorm")),
    "phi3": Family("default longrope", (_WINDOW,)),
    "phimoe": Family(fixed=(_TIE, _WINDOW, "num_experts_per_tok")),
    "qwen2": Family(_SCALED, (_WINDOW,)),
    "qwen2_5_vl": Family(_SCALED, (_WINDOW,)),
    "qwen2_moe": Family(
        fixed=(_TIE, _WINDOW, "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob")
    ),
    "qwen2_vl": Family(_SCALED, (_WINDOW,)),
    "qwen3": Family(_SCALED, (_BIAS, _WINDOW)),
    "qwen3_5": Family(_SCALED),
    "qwen3_5_moe": Family(_SCALED),
    "qwen3_moe": Family(fixed=(_BIAS, _WINDOW)),
    "qwen3_next": Family(_SCALED),
    "qwen3_vl": Family(_SCALED, (_BIAS,)),
    "qwen3_vl_moe": Family(fixed=(_BIAS,)),
    "recurrent_gemma": Family(fixed=(_BIAS, "rms_norm_eps", "rope_theta", "partial_rotary_factor")),
    "seed_oss": Family(_SCALED),
    "smollm3": Family(_SCALED),
    "solar_open": Family(fixed=(_TIE, _BIAS)),
    "stablelm": Family(fixed=(_TIE,)),
    "starcoder2": Family(fixed=(_WINDOW, "use_bias")),
}

# Keys for training, for choosing a kernel, or for parts that transformers does not run.
INERT = re.compile(
    r"drop|_token_id$|^summary_|initializer|use_cache|aux_loss|output_router|jitter|_in_fp32$|mtp"
    r"|nextn|pretraining_tp|^time_step_(floor|init|max|min|scale)|use_(mamba|associative)|w_init"
    r"|rescale_prenorm|logits_to_keep|cache_dtype|^(mamba_)?chunk_size|_overlap|reorder_and|is_decoder"
)
# Any key that is neither inert nor here must have the default of its class.
_FOLLOWED = """
attention_bias attention_k_eq_v attention_multiplier attention_out_bias attention_window_size
attn_logit_softcapping block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of
block_types conv_L_cache conv_bias conv_kernel decoder_sparse_step dim_model_base
embedding_multiplier enable_moe_block expand expert_ffn_hidden_size ffn_hidden_size
final_logit_softcapping first_k_dense_replace full_attn_idxs gating global_attn_every_n_layers
head_dim hidden_size hidden_size_per_layer_input index_head_dim index_n_heads index_topk
indexer_types intermediate_size kv_lora_rank layer_norm_eps layer_norm_epsilon layer_rope_theta
layer_types layers_block_type linear_conv_kernel_dim linear_key_head_dim linear_num_key_heads
linear_num_value_heads linear_value_head_dim lm_head_bias logit_scale logits_scaling logits_soft_cap
lru_width mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state mamba_expand mamba_head_dim
mamba_n_heads mamba_num_heads mamba_proj_bias max_position_embeddings max_window_layers
mixer_rms_eps mlp_bias mlp_layer_types mlp_only_layers moe_intermediate_size moe_latent_size
moe_routed_scaling_factor moe_router_logit_softcapping moe_shared_expert_intermediate_size moe_topk
mup_enabled n_embd n_group n_groups n_head n_inner n_layer n_positions n_routed_experts
n_shared_experts no_rope_layer_interval no_rope_layers norm_eps norm_epsilon norm_topk_prob
num_attention_heads num_attention_heads_per_layer num_dense_layers num_experts num_experts_per_tok
num_heads num_hidden_layers num_key_value_heads num_kv_shared_layers num_layers num_local_experts
num_shared_experts original_max_position_embeddings output_multiplier partial_rotary_factor
position_embedding_type post_norm_eps q_lora_rank qk_head_dim qk_layernorm qk_nope_head_dim
qk_rope_head_dim qk_scale_factor query_pre_attn_scalar residual_multiplier rms_norm_eps
rope_parameters rope_theta rotary_dim route_scale routed_scaling_factor scale_depth scale_emb
shared_expert_intermediate_size shared_intermediate_size sliding_window sliding_window_pattern
ssm_state_size state_size tie_word_embeddings time_step_limit time_step_rank top_k_experts
topk_group use_bias use_bidirectional_attention use_conv_bias use_double_wide_mlp use_expert_bias
use_parallel_residual use_qk_norm use_qkv_bias use_sliding_window v_head_dim vocab_size
vocab_size_per_layer_input zero_expert_num
"""
FOLLOWED = frozenset(_FOLLOWED.split())
