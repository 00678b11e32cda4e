"""The families whose exports vLLM 0.35 loads, and what it and SGLang 1.0 ask of each.

tests/test_vllm_families.py derives each entry from the two servers' own source.
"""

from typing import NamedTuple


class Demands(NamedTuple):
    floats: str = ""  # the kinds of layer that vLLM cannot load packed, or "head" or "tower"
    fixed: str = ""  # config keys that transformers' model reads and vLLM's does not
    tied: bool | None = None  # whether the head must be the embedding, if only one way loads
    sglang: str | None = None  # the further kinds that SGLang cannot load packed. None: unproved
    fuses_shared: bool = False  # SGLang loads the shared expert as one more of the routed ones


FAMILIES = {
    "afmoe": Demands(fixed="attention_bias", tied=False),
    "apertus": Demands(sglang=""),
    "arcee": Demands(sglang=""),
    "bloom": Demands(
        floats="self_attention.query_key_value",
        fixed="output_hidden_states return_dict problem_type slow_but_exact",
        tied=True,
    ),
    "cohere": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cohere2": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cohere2_moe": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cwm": Demands(sglang=""),
    "deepseek_v2": Demands(fixed="attention_bias mlp_bias", tied=False),
    "deepseek_v3": Demands(fixed="rope_interleave attention_bias", tied=False),
    "ernie4_5": Demands(sglang=""),
    "ernie4_5_moe": Demands(fixed="moe_norm_min", sglang=""),
    "exaone": Demands(),
    "exaone4": Demands(),
    "exaone_moe": Demands(floats="head"),
    "falcon_h1": Demands(
        floats="head mamba.in_proj mamba.out_proj self_attn.o_proj self_attn.q_proj",
        fixed="mamba_norm_before_gate projectors_bias attention_bias mlp_bias",
    ),
    "flex_olmo": Demands(),
    "gemma": Demands(),
    "gemma2": Demands(fixed="use_bidirectional_attention", tied=True),
    "gemma3": Demands(fixed="attn_logit_softcapping use_bidirectional_attention"),
    "gemma3_text": Demands(fixed="attn_logit_softcapping use_bidirectional_attention"),
    "gemma3n_text": Demands(floats="altup.modality_router", tied=True, sglang=""),
    "gemma4_text": Demands(sglang=""),
    "glm": Demands(),
    "glm4": Demands(sglang=""),
    "glm4_moe": Demands(tied=False, sglang="", fuses_shared=True),
    "glm4_moe_lite": Demands(fixed="rope_interleave", tied=False, sglang="", fuses_shared=True),
    "gpt_bigcode": Demands(),
    "gpt_neox": Demands(sglang=""),
    "gptj": Demands(sglang=""),
    "granite": Demands(sglang=""),
    "granite_swa": Demands(sglang=""),
    "granitemoe": Demands(fixed="hidden_act attention_bias", sglang=""),
    "granitemoe_swa": Demands(fixed="attention_bias", sglang=""),
    "granitemoeshared": Demands(fixed="attention_bias", sglang=""),
    "hunyuan_v1_dense": Demands(),
    "hyperclovax": Demands(sglang=""),
    "internlm3": Demands(sglang=""),
    "iquestcoder": Demands(sglang=""),
    "jais2": Demands(sglang=""),
    "lfm2": Demands(sglang=""),
    "lfm2_moe": Demands(sglang=""),
    "lfm3": Demands(fixed="attention_bias"),
    "llama": Demands(sglang=""),
    "llava+pixtral": Demands(floats="tower"),
    "longcat_flash": Demands(
        floats="self_attn.0.q_a_proj self_attn.1.q_a_proj", fixed="attention_bias", tied=False
    ),
    "mamba2": Demands(floats="head", fixed="residual_in_fp32"),
    "mimo_v2_flash": Demands(fixed="rms_norm_eps routed_scaling_factor", tied=False),
    "minicpm3": Demands(
        floats="self_attn.q_a_proj", fixed="attention_bias mlp_bias", sglang="self_attn.kv_b_proj"
    ),
    "ministral3": Demands(sglang=""),
    "mistral": Demands(sglang=""),
    "mixtral": Demands(fixed="hidden_act"),
    "modernbert-decoder": Demands(tied=True),
    "olmo2": Demands(sglang=""),
    "olmo3": Demands(sglang=""),
    "phi3": Demands(sglang=""),
    "phimoe": Demands(),
    "qwen2": Demands(sglang=""),
    "qwen2_5_vl": Demands(fixed="use_sliding_window", sglang=""),
    "qwen2_vl": Demands(fixed="use_sliding_window"),
    "qwen3": Demands(sglang=""),
    "qwen3_5": Demands(),
    "qwen3_5_moe": Demands(),
    "qwen3_5_moe_text": Demands(sglang=""),
    "qwen3_5_text": Demands(sglang=""),
    "qwen3_moe": Demands(sglang=""),
    "qwen3_next": Demands(floats="head", tied=False, sglang="", fuses_shared=True),
    "qwen3_vl": Demands(),
}
