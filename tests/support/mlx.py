"""A tiny random model of any family that both mlx-lm and transformers have."""

import copy
import dataclasses
import pkgutil
import re

import torch
import transformers

from pipeline.targets.mlx.config import own_keys

IDS = torch.arange(3, 75, 3)[None]
# A config takes those of these that its class has. No size follows from the others.
_SMALL = {
    96: "vocab_size vocab_size_per_layer_input intermediate_size_mlp dense_intermediate_size",
    64: """hidden_size n_embd d_model lru_width embed_dim out_hidden_size projector_hidden_size
        max_position_embeddings original_max_position_embeddings n_positions max_seq_len""",
    128: "mamba_d_ssm",
    160: "intermediate_size n_inner ffn_hidden_size",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size head_dim
        moe_shared_expert_intermediate_size expert_ffn_hidden_size moe_hidden_size kv_lora_rank
        q_lora_rank time_step_rank mamba_dt_rank hidden_size_per_layer_input laurel_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim mamba_d_head
        mamba_head_dim v_head_dim share_expert_dim projection_hidden_size projection_dim
        vision_output_dim projector_input_dim projector_output_dim image_size""",
    16: "qk_nope_head_dim state_size mamba_d_state ssm_state_size patch_size",
    8: """qk_rope_head_dim rotary_dim sliding_window attention_window_size attention_chunk_size
        chunk_size mamba_chunk_size""",
    4: """num_attention_heads n_head n_heads num_heads mamba_n_heads mamba_num_heads index_n_heads
        linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts""",
    2: """num_hidden_layers n_layer n_layers num_layers num_key_value_heads linear_num_key_heads
        num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts n_group n_groups depth
        zero_expert_num global_attn_every_n_layers sliding_window_pattern attn_layer_period
        no_rope_layer_interval layer_group_size""",
    1: """topk_group first_k_dense_replace num_dense_layers max_window_layers attn_layer_offset
        n_shared_experts moe_layer_end_index eos_token_id""",
    0: "pad_token_id bos_token_id num_kv_shared_layers",
}
_SIZES = {key: size for size, keys in _SMALL.items() for key in keys.split()}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_CONVOLVED = {"layer_types": ["conv", "full_attention"]}
_NO_WINDOW = {"sliding_window": 4096}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_EVEN = {"head_dim": 16}
_PER_LAYER = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
_PER_LAYER |= {"layer_types": 2 * _SLIDING["layer_types"]}


def longrope(pairs):
    factors = [1.0 + pair for pair in range(pairs)]
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16}
    return rope | {"short_factor": factors, "long_factor": factors}


def _sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500, "mrope_section": sizes}}


# By the model type of the text's config.
_OWN = {
    **dict.fromkeys(["cohere2", "gemma3_text", "olmo3", "mellum", "muse_glimmer_text"], _SLIDING),
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid"], _LINEAR),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite"], _LATENT),
    **dict.fromkeys(["glm_moe_dsa", "longcat_flash"], _LATENT),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], _PER_LAYER | {"global_head_dim": 64}),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], _sections(2, 3, 3)),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], _sections(6, 5, 5)),
    "bailing_hybrid": _LATENT,
    "gemma3n_text": _PER_LAYER | {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    **dict.fromkeys(["gemma2", "phi3", "starcoder2", "mistral", "ministral3", "dots1"], _NO_WINDOW),
    "gpt2": {"n_inner": None},
    "gptj": {"n_inner": None},
    "glm": {"partial_rotary_factor": 1.0},
    "gpt_neox": {"intermediate_size": 256},
    "internlm3": _EVEN,
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1},
    "llama4_text": {"num_experts_per_tok": 1, "num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "mixtral": _EVEN | _NO_WINDOW,
    "phimoe": _NO_WINDOW | {"attention_bias": True, "lm_head_bias": True},
    "deepseek_v2": _LATENT | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "minicpm3": _LATENT
    | {"v_head_dim": 16, "tie_word_embeddings": False, "rope_parameters": longrope(4)},
    "mistral4": {"num_key_value_heads": 4},
    "mamba2": {"n_groups": 1},
    "falcon_h1": _EVEN,
    "dbrx": {"attn_config": {"rope_theta": 500.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "granitemoehybrid": _LINEAR,
    "helium": _EVEN,
    "kimi_linear": _LATENT | _LINEAR,
    "laguna": _SLIDING,
    "lfm2": _CONVOLVED | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _CONVOLVED,
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "recurrent_gemma": {"num_hidden_layers": 3, "num_key_value_heads": 1} | _EVEN,
}


def shared_families():
    from mlx_lm import models, utils

    theirs = {module.name for module in pkgutil.iter_modules(models.__path__)}
    known = (theirs | set(utils.MODEL_REMAPPING)) & set(transformers.CONFIG_MAPPING.keys())
    return [family for family in sorted(known) if _model_class(family)]


def _model_class(family):
    config = transformers.CONFIG_MAPPING[family]
    with_pictures = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config, None)
    return with_pictures or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config, None)


def _small(config):
    names = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map)
    settings = {key: size for key, size in _SIZES.items() if key in names}
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            settings[name] = {"model_type": part.model_type} | _small(part)
    return settings | _OWN.get(config.model_type, {})


def tiny_model(family, **changes):
    """`changes` are to the text's config. Norms and biases are not trivial."""
    kind = transformers.CONFIG_MAPPING[family]
    settings = copy.deepcopy(_small(kind()))
    settings.get("text_config", settings).update(copy.deepcopy(changes))
    if family == "kimi_k25":
        settings["tie_word_embeddings"] = False
    if "tie_word_embeddings" in changes:
        settings["tie_word_embeddings"] = changes["tie_word_embeddings"]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = _model_class(family)(kind(**settings))
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.squeeze().dim() > 1:
                tensor.normal_(0, 0.12)
            elif tensor.is_floating_point():
                tensor += 0.2 * torch.randn_like(tensor)
            if "e_score_correction_bias" in name:  # mlx-lm gives unchosen groups a score of 0
                tensor.abs_()
    return model.eval().requires_grad_(False)


def logits_in_mlx(folder, ids=IDS):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return torch.tensor(model(mx.array(ids.tolist())).tolist())


def error(logits, expected):
    """Relative, of the whole row."""
    return float((logits - expected).norm() / expected.norm())


# These are small already, or act only in training.
_UNVARIED = re.compile(
    "drop|token_id|initializer|use_cache|summary_|aux_loss|output_router|pretraining_tp"
    "|vocab_size$|^hidden_size$|num_hidden_layers|^n_(embd|layer)$"
)
_ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": YARN | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": YARN,
}


def variations(config):
    """Other settings for each key of a text's config, and for its RoPE."""
    for key in own_keys(config):
        if not _UNVARIED.search(key):
            yield from ({key: value} for value in _others(key, config.to_dict().get(key)))
    ropes = getattr(config, "rope_parameters", None) or {}
    for layer_type, rope in ({None: ropes} if "rope_theta" in ropes else ropes).items():
        kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "llama_4_scaling_beta")
        plain = {key: rope[key] for key in kept if key in rope} | {"rope_type": "default"}
        share = rope.get("partial_rotary_factor", 1)
        width = config.to_dict().get("head_dim") or config.hidden_size // config.num_attention_heads
        others = {kind: plain | own | {"rope_type": kind} for kind, own in _ROPES.items()}
        others |= {"default": plain, "longrope": plain | longrope(int(width * share) // 2)}
        others["rope_theta"] = rope | {"rope_theta": 50.0}
        others["partial_rotary_factor"] = rope | {
            "partial_rotary_factor": 1.0 if share < 1 else 0.5
        }
        for other in others.values():
            yield {"rope_parameters": ropes | {layer_type: other} if layer_type else other}


def _others(key, value):
    """Values that are far enough from this one to show in the logits."""
    match value:
        case int() if key == "topk_group":
            return [2]
        case bool():
            return [not value]
        case int():
            return [4] if value >= 256 else [2 * value, value // 2] if value else [1]
        case float():
            return [0.3 if abs(value) < 0.01 or value > 5 else 2 * value]
        case str() if "act" in key:
            return ["relu"]
        case list() | tuple() if key == "time_step_limit":
            return [[0.2, 0.3]]
        case list() | tuple():
            return [value[::-1], [value[-1]] * len(value)] if value else [[0]]
        case None:
            return [True, 32, 0.5]
    return []
