"""A small random model of every family that transformers has for writing text.

Each is its family's default config with smaller sizes, in shapes that GPU servers take.
"""

import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

# With pictures, where a model type has both classes.
CLASSES = {
    family: name
    for names in (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    for family, name in names.items()
}
CLASSES |= {f"llava+{tower}": CLASSES["llava"] for tower in ("pixtral", "siglip_vision_model")}
CLASSES["granitemoehybrid+dense"] = CLASSES["granitemoehybrid"]
_MOST_WEIGHTS = 50_000_000
_VOCABULARY = 384
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers depth decoder_layers encoder_layers"
_KEYS_BY_SIZE = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "hidden_size n_embd d_model embed_dim out_hidden_size projection_dim word_embed_proj_dim "
    "text_hidden_size output_dim vision_output_dim projector_input_dim projector_output_dim "
    "lru_width embedding_size attention_hidden_size mamba_d_ssm adapter_in_dim",
    128: "intermediate_size ffn_dim n_inner ffn_hidden_size moe_intermediate_size q_lora_rank "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp mlp_dim "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size dense_intermediate_size "
    "decoder_ffn_dim encoder_ffn_dim projector_hidden_size prefix_dense_intermediate_size dff "
    "o_lora_rank expert_intermediate_size share_expert_dim "
    "projection_intermediate_size alignment_intermediate_size shared_experts_intermediate_size",
    32: "hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads o_groups "
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads " + _DEPTHS,
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers",
    0: "num_kv_shared_layers",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_BIASED = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_MAMBA = {"mamba_d_head": 64, "mamba_d_state": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 512, "indexer_compress_ratio": 4}
# By model type, also of a part: what its defaults leave open, what follows from its sizes, and
# keys of its published configs that vLLM reads and transformers does not.
_SETTINGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_layer_freq": 1}
    | {"scoring_func": "softmax"},
    "deepseek_v3": _BIASED,
    "deepseek_v32": _BIASED | {"first_k_dense_replace": 2},
    "glm_moe_dsa": _BIASED | {"first_k_dense_replace": 2},
    "axk1": _BIASED,
    "axk2": _BIASED,
    "youtu": _BIASED,
    "mistral4": _BIASED,
    "sarvam_mla": _BIASED,
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm4_moe_lite": _BIASED | {"first_k_dense_replace": 1},
    "hy_v3": {"first_k_dense_replace": 1, "route_norm": True, "expert_hidden_dim": 128}
    | {"qk_norm": True},
    "longcat_flash": {"zero_expert_num": 8, "zero_expert_type": "identity"}
    | {"mla_scale_q_lora": True, "mla_scale_kv_lora": True},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "mimo_v2_flash": {"layernorm_epsilon": 1e-5, "sliding_window_size": 128, "swa_head_dim": 192}
    | {"swa_num_key_value_heads": 4, "swa_v_head_dim": 128}
    | {"num_attention_heads": 4, "swa_num_attention_heads": 4}
    | {"hybrid_layer_pattern": [0, 1, 0], "moe_layer_freq": [0, 1, 1]},
    "falcon": {"num_kv_heads": 1, "ffn_hidden_size": 1024},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True, True]},
    "llama4_text": {"intermediate_size": 384},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "muse_glimmer": {"out_hidden_size": 1024},
    **{f"{name}_vision_model": {"vision_use_head": False} for name in ("siglip", "siglip2")},
    "qwen2_vl_vision": {"in_chans": 3},
    **{f"qwen3_{name}_vision": {"deepstack_visual_indexes": []} for name in ("5", "5_moe")},
    **{f"qwen3_{name}_vision": {"deepstack_visual_indexes": [0]} for name in ("vl", "vl_moe")},
    "diffusion_gemma_text": _ROUTED | {"num_experts": 8, "top_k_experts": 2},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dory": {"layer_types": ["sliding_attention", "mlp"] * 3, "num_hidden_layers": 6}
    | {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots1": _ROUTED | {"n_routed_experts": 8, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 32, "mamba_d_state": 16},
    "gemma3n_text": {"intermediate_size": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    | {"num_hidden_layers": 2, "full_attn_idxs": None, "conv_dim": 256, "block_dim": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "conv_dim": 256},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"ple_embed_dim": 256, "output_gate_type": "sigmoid"},
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "zamba2": {"n_mamba_heads": 8},
    **{
        f"qwen3_{name}": {"full_attention_interval": 3} for name in ("5_text", "5_moe_text", "next")
    },
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "emu3": {"vocabulary_map": {"<image>": 3}},
}
# Those that the default config leaves out.
_PARTS = {
    name: {f"{part}_config": f"{name}_{part}" for part in ("vision", "audio")}
    for name in ("gemma4", "gemma4_unified")
}


def _shrunk(config):
    """The settings that differ from this config's, as its class takes them."""
    own = config.to_dict()
    settings = {key: _SIZES[key] for key in own.keys() & _SIZES if type(own[key]) is int}
    for key, value in own.items():
        if key.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            settings[key] = 3 + len(settings) if "image" in key or "video" in key else 2
    if isinstance(own.get("vision_feature_layer"), int):
        settings["vision_feature_layer"] = -1  # vLLM does not build the tower's blocks past it
    # One block of each kind.
    depth = next((own[key] for key in _DEPTHS.split() if key in own), None)
    lists = {k: v for k, v in own.items() if isinstance(v, list) and len(v) == depth and depth > 3}
    if lists:
        kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
        places = sorted({0, 1, *map(kinds.index, kinds)})[:4]
        settings |= {key: [values[at] for at in places] for key, values in lists.items()}
        settings |= dict.fromkeys(own.keys() & _DEPTHS.split(), len(places))
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            settings[key] = _shrunk(part)
            if part.model_type:
                settings[key]["model_type"] = part.model_type
    return _merged(settings, _SETTINGS.get(config.model_type, {}))


def _merged(settings, changes):
    parts = {
        k: settings[k] | v for k, v in changes.items() if k.endswith("_config") and k in settings
    }
    return settings | changes | parts


def config_of(family, tied):
    wrapper, _, tower = family.removesuffix("+dense").partition("+")
    kind = transformers.CONFIG_MAPPING[wrapper]
    parts = {"vision_config": transformers.CONFIG_MAPPING[tower]()} if tower else {}
    parts |= {
        key: transformers.CONFIG_MAPPING[own]() for key, own in _PARTS.get(family, {}).items()
    }
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0} if "+dense" in family else {}
    config = kind(**_shrunk(kind(**parts)) | dense)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = tied
    return config


def save(folder, family, tied):
    kind, config = getattr(transformers, CLASSES[family]), config_of(family, tied)
    with torch.device("meta"):
        weights = kind(config).num_parameters()
    assert weights < _MOST_WEIGHTS, f"{weights} weights"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind(config).bfloat16().save_pretrained(folder)
    if getattr(getattr(config, "vision_config", None), "model_type", "").startswith(
        ("clip", "siglip")
    ):
        # Published checkpoints name these towers thus, and vLLM reads no other name.
        file, tower = folder / "model.safetensors", re.compile(r"vision_tower\.(?!vision_model)")
        named = {tower.sub("vision_tower.vision_model.", k): v for k, v in load_file(file).items()}
        save_file(named, file, {"format": "pt"})
    return folder
