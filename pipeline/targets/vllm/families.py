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
    sglang_tied: bool | None = None  # as `tied`, where SGLang alone asks it

    def suits_sglang(self, tied: bool) -> bool:
        return self.sglang is not None and self.sglang_tied in (None, tied)


FAMILIES = {
    "afmoe": Demands(fixed="attention_bias", tied=False),
    "apertus": Demands(sglang=""),
    "apertus1p5_text": Demands(sglang=""),
    "arcee": Demands(sglang="", sglang_tied=False),
    "axk1": Demands(),
    "axk2": Demands(),
    "beam": Demands(fixed="attention_bias", tied=False),
    "bert-generation": Demands(),
    "biogpt": Demands(floats="head"),
    "bitnet": Demands(sglang=""),
    "blip-2": Demands(floats="head tower"),
    "bloom": Demands(floats="self_attention.query_key_value", fixed="slow_but_exact", tied=True),
    "chameleon": Demands(sglang=""),
    "codegen": Demands(sglang="", sglang_tied=True),
    "cohere": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cohere2": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cohere2_moe": Demands(fixed="hidden_act attention_bias", tied=True, sglang=""),
    "cohere2_vision": Demands(fixed="attention_bias", tied=True),
    "ctrl": Demands(sglang="", sglang_tied=True),
    "cwm": Demands(sglang=""),
    "dbrx": Demands(tied=False),
    "deepseek_v2": Demands(fixed="attention_bias mlp_bias", tied=False, sglang=""),
    "deepseek_v3": Demands(fixed="rope_interleave attention_bias", tied=False, sglang=""),
    "deepseek_v32": Demands(
        floats="self_attn.indexer.wk", fixed="attention_bias", tied=False, sglang=""
    ),
    "doge": Demands(),
    "dots1": Demands(),
    "electra": Demands(floats="head"),
    "ernie4_5": Demands(sglang=""),
    "ernie4_5_moe": Demands(fixed="moe_norm_min", sglang=""),
    "exaone": Demands(),
    "exaone4": Demands(sglang=""),
    "exaone4_5": Demands(sglang=""),
    "exaone_moe": Demands(floats="head", sglang=""),
    "falcon": Demands(),
    "falcon_h1": Demands(
        floats="head mamba.in_proj mamba.out_proj self_attn.o_proj self_attn.q_proj",
        fixed="mamba_norm_before_gate projectors_bias attention_bias mlp_bias",
    ),
    "flex_olmo": Demands(),
    "gemma": Demands(sglang="", sglang_tied=True),
    "gemma2": Demands(fixed="use_bidirectional_attention", tied=True, sglang=""),
    "gemma3": Demands(
        fixed="attn_logit_softcapping use_bidirectional_attention", sglang="", sglang_tied=True
    ),
    "gemma3_text": Demands(
        fixed="attn_logit_softcapping use_bidirectional_attention", sglang="", sglang_tied=True
    ),
    "gemma3n_text": Demands(floats="altup.modality_router", tied=True, sglang=""),
    "gemma4": Demands(sglang="tower"),
    "gemma4_text": Demands(sglang=""),
    "gemma4_unified": Demands(),
    "gemma4_unified_text": Demands(),
    "glm": Demands(),
    "glm4": Demands(sglang=""),
    "glm4_moe": Demands(tied=False, sglang="", fuses_shared=True),
    "glm4_moe_lite": Demands(fixed="rope_interleave", tied=False, sglang="", fuses_shared=True),
    "glm4v": Demands(floats="tower", sglang=""),
    "glm4v_moe": Demands(floats="tower", tied=False),
    "glm_moe_dsa": Demands(
        floats="self_attn.indexer.wk", fixed="attention_bias", tied=False, sglang=""
    ),
    "glm_ocr": Demands(floats="tower"),
    "gpt_bigcode": Demands(sglang="", sglang_tied=True),
    "gpt_neox": Demands(sglang=""),
    "gptj": Demands(sglang="", sglang_tied=False),
    "granite": Demands(sglang=""),
    "granite_swa": Demands(sglang=""),
    "granitemoe": Demands(fixed="hidden_act attention_bias", sglang=""),
    "granitemoe_swa": Demands(fixed="attention_bias", sglang=""),
    "granitemoehybrid+dense": Demands(floats="mamba.in_proj mamba.out_proj"),
    "granitemoeshared": Demands(fixed="attention_bias", sglang=""),
    "helium": Demands(sglang=""),
    "hunyuan_v1_dense": Demands(),
    "hunyuan_v1_moe": Demands(),
    "hy_v3": Demands(fixed="attention_bias mlp_bias enable_moe_fp32_combine"),
    "hyperclovax": Demands(sglang=""),
    "idefics3": Demands(sglang=""),
    "internlm3": Demands(sglang=""),
    "internvl": Demands(floats="tower", sglang=""),
    "iquestcoder": Demands(sglang=""),
    "jais2": Demands(sglang=""),
    "kolibri1": Demands(),
    "lfm2": Demands(sglang=""),
    "lfm2_moe": Demands(sglang=""),
    "lfm3": Demands(fixed="attention_bias", sglang=""),
    "lfm3_vl": Demands(floats="tower", fixed="attention_bias"),
    "llama": Demands(sglang=""),
    "llava": Demands(sglang="tower"),
    "llava+pixtral": Demands(sglang="tower"),
    "llava+siglip_vision_model": Demands(),
    "llava_next": Demands(sglang=""),
    "llava_next_video": Demands(sglang=""),
    "llava_onevision": Demands(sglang=""),
    "longcat_flash": Demands(
        floats="self_attn.0.q_a_proj self_attn.1.q_a_proj", fixed="attention_bias", tied=False
    ),
    "mamba2": Demands(floats="head", fixed="residual_in_fp32"),
    "mellum": Demands(sglang="", sglang_tied=False),
    "mimo_v2_flash": Demands(fixed="rms_norm_eps routed_scaling_factor", tied=False),
    "minicpm3": Demands(
        floats="self_attn.q_a_proj", fixed="attention_bias mlp_bias", sglang="self_attn.kv_b_proj"
    ),
    "minicpm_ocr": Demands(floats="tower"),
    "minicpmv4_6": Demands(floats="tower", sglang=""),
    "minicpmv4_7": Demands(floats="tower", sglang=""),
    "minimax_m2": Demands(fixed="hidden_act", tied=False, sglang=""),
    "minimax_m3_vl_text": Demands(),
    "ministral": Demands(sglang=""),
    "ministral3": Demands(sglang=""),
    "mistral": Demands(sglang=""),
    "mistral3": Demands(sglang="tower"),
    "mistral4": Demands(),
    "mixtral": Demands(fixed="hidden_act", sglang="", sglang_tied=False),
    "modernbert-decoder": Demands(tied=True),
    "moshi": Demands(tied=False),
    "muse_glimmer": Demands(floats="tower", fixed="attention_bias", tied=False, sglang=""),
    "nanochat": Demands(sglang=""),
    "nemotron": Demands(sglang=""),
    "nemotron_h": Demands(tied=False),
    "olmo": Demands(),
    "olmo2": Demands(sglang=""),
    "olmo3": Demands(sglang=""),
    "olmoe": Demands(sglang="", sglang_tied=False),
    "opt": Demands(floats="head"),
    "paddleocr_vl": Demands(floats="tower"),
    "paligemma": Demands(sglang=""),
    "persimmon": Demands(),
    "phi": Demands(),
    "phi3": Demands(sglang=""),
    "phi4_multimodal": Demands(),
    "phimoe": Demands(),
    "qwen2": Demands(sglang=""),
    "qwen2_5_vl": Demands(fixed="use_sliding_window", sglang=""),
    "qwen2_moe": Demands(sglang="", sglang_tied=False),
    "qwen2_vl": Demands(fixed="use_sliding_window", sglang=""),
    "qwen3": Demands(sglang=""),
    "qwen3_5": Demands(sglang="tower"),
    "qwen3_5_moe": Demands(sglang="tower"),
    "qwen3_5_moe_text": Demands(sglang=""),
    "qwen3_5_text": Demands(sglang=""),
    "qwen3_moe": Demands(sglang="", sglang_tied=False),
    "qwen3_next": Demands(floats="head", tied=False, sglang="", fuses_shared=True),
    "qwen3_vl": Demands(sglang="tower"),
    "qwen3_vl_moe": Demands(sglang="tower"),
    "qwen4_exp": Demands(
        floats="attn_hyper_connection.input_mix_weight_down "
        "attn_hyper_connection.input_mix_weight_up "
        "mlp_hyper_connection.input_mix_weight_down "
        "mlp_hyper_connection.input_mix_weight_up",
        tied=False,
    ),
    "qwen4_exp_text": Demands(
        floats="attn_hyper_connection.input_mix_weight_down "
        "attn_hyper_connection.input_mix_weight_up "
        "mlp_hyper_connection.input_mix_weight_down "
        "mlp_hyper_connection.input_mix_weight_up",
        tied=False,
    ),
    "sarvam_mla": Demands(fixed="rope_interleave attention_bias", tied=False, sglang=""),
    "seed_oss": Demands(sglang=""),
    "smollm3": Demands(sglang=""),
    "smolvlm": Demands(sglang=""),
    "solar_open": Demands(),
    "stablelm": Demands(),
    "starcoder2": Demands(sglang=""),
    "vaultgemma": Demands(sglang=""),
    "youtu": Demands(sglang=""),
}

# The model types whose head for further tokens vLLM loads once it is packed.
DRAFTING = (
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)
