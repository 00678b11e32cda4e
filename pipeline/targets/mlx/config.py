"""An MLX folder's config.json."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from pipeline.formats.affine import AffineScheme
from pipeline.models.model import Model

# transformers passes over these, and mlx-lm would compute something else or look for code.
_ONLY_FOR_MLX = ("model_file", "quantize_activations", "rope_traditional")
# Of the families with a RoPE for each type of layer, those for which mlx-lm reads flat keys.
_FLAT_ROPE = ("gemma3_text", "olmo3")


def quantization(modules: Mapping[str, AffineScheme]) -> dict[str, Any]:
    """The commonest scheme, and each module that differs."""
    usual = next(iter(dict(Counter(modules.values()).most_common(1))), AffineScheme(4, 64))

    def described(scheme: AffineScheme) -> dict[str, int]:
        return {"group_size": scheme.group, "bits": scheme.bits}

    others = {name: described(scheme) for name, scheme in modules.items() if scheme != usual}
    return described(usual) | {"mode": "affine"} | others


def settings_for_mlx(model: Model) -> dict[str, Any]:
    """The source's config.json, with all that transformers derives or takes by default spelled out.

    mlx-lm would refuse the folder or, worse, take a default of its own, such as a base for RoPE.
    """
    assert model.checkpoint
    config, settings = model.config.get_text_config(), model.checkpoint.settings
    text = settings.get("text_config", settings)
    resolved = json.loads(config.to_json_string(use_diff=False))
    names = {key: key for key in own_keys(config)} | config.attribute_map
    for key, name in names.items():
        if name in resolved and text.get(key) is None:
            text[key] = resolved[name]
    text |= _rope_keys(config) | _published_keys(model)
    for section in (settings, text):
        section |= {"tie_word_embeddings": model.head.lookup, "vocab_size": model.embedding.rows}
        for key in _ONLY_FOR_MLX:
            section.pop(key, None)
    return settings | {"architectures": [type(model.module).__name__]}


def own_keys(config: Any) -> list[str]:
    """Those that its class adds to what every config has."""
    common = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [field.name for field in dataclasses.fields(config) if field.name not in common]


def rope_of(config: Any, layer_type: str = "full_attention") -> dict[str, Any]:
    """Without nulls, which transformers reads as absent. Empty for a model without RoPE."""
    ropes = getattr(config, "rope_parameters", None) or {}
    given = ropes if "rope_theta" in ropes else ropes.get(layer_type) or {}
    rope = {key: value for key, value in given.items() if value is not None}
    if rope.get("rope_type") in ("yarn", "longrope"):
        stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
        rope.setdefault("factor", stretch)
    return rope


def period(layer_types: Sequence[str]) -> int:
    """mlx-lm gives full attention to every so many layers."""
    return [*layer_types, "full_attention"].index("full_attention") + 1


def _rope_keys(config: Any) -> dict[str, Any]:
    if not (rope := rope_of(config)):
        return {}
    kind = rope["rope_type"]
    keys = {name: x for name, x in rope.items() if name in ("rope_theta", "partial_rotary_factor")}
    keys["rope_scaling"] = None if kind == "default" else rope | {"type": kind}
    if "rope_theta" in config.rope_parameters:  # one for all layers
        return keys | {"rope_parameters": rope}
    if config.model_type in _FLAT_ROPE:
        return keys
    return {"rope_parameters": config.rope_parameters | {"full_attention": rope}}


def _published_keys(model: Model) -> dict[str, Any]:
    """mlx-lm reads the keys of published configs, some of which transformers 5 no longer has."""
    config = model.config.get_text_config()
    rope, layer_types = rope_of(config), getattr(config, "layer_types", None) or []
    match config.model_type:
        case "apertus":
            return {"mlp_bias": False, "post_norm": False, "qk_norm": True}
        case "afmoe":
            return {"global_attn_every_n_layers": period(layer_types)}
        case "cohere2":
            return {"sliding_window_pattern": period(layer_types)}
        case "exaone4":
            pattern = "".join("G" if kind == "full_attention" else "L" for kind in layer_types)
            windowed = config.sliding_window is not None
            return {"sliding_window_pattern": pattern if windowed else None} | _head_dim(model)
        case "exaone_moe":
            sparse = [kind == "sparse" for kind in config.mlp_layer_types]
            return {"is_moe_layer": sparse} | _head_dim(model)
        case "gemma3_text":
            local = rope_of(config, "sliding_attention")["rope_theta"]
            return {"rope_local_base_freq": local, "sliding_window_pattern": period(layer_types)}
        case "gemma4_text":
            return _global_heads(model)
        case "gemma4_unified_text":
            return _global_heads(model) | {"hidden_size_per_layer_input": 0}
        case "glm_moe_dsa":
            return {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
        case "gpt2":
            return {"n_ctx": config.n_positions}
        case "gpt_neox":
            share = rope["partial_rotary_factor"]
            return {"rotary_emb_base": rope["rope_theta"], "rotary_pct": share}
        case "granitemoehybrid":
            kinds = ["attention" if kind == "full_attention" else "mamba" for kind in layer_types]
            positions = "rope" if config.position_embedding_type == "rope" else "nope"
            keys = {"layer_types": kinds, "position_embedding_type": positions}
            dense = {"intermediate_size": config.shared_intermediate_size}
            return keys if config.num_local_experts else keys | dense
        case "lfm2":
            attending = [at for at, kind in enumerate(layer_types) if kind == "full_attention"]
            return {"block_dim": config.hidden_size, "full_attn_idxs": attending}
        case "llama":  # mlx-lm would give it a sliding window
            return {"layer_types": None}
        case "longcat_flash":
            scaled = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
            return scaled | {"attention_method": "MLA", "zero_expert_type": "identity"}
        case "mamba2":
            return {"intermediate_size": config.expand * config.hidden_size}
        case "minimax_m2":
            width = int(config.head_dim * rope.get("partial_rotary_factor", 1))
            return {"rotary_dim": width, "shared_intermediate_size": 0}
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            return {"full_attention_interval": period(layer_types)}
        case "qwen3_vl_moe_text":
            return {"norm_topk_prob": True} | _head_dim(model)
        case "solar_open":
            share = rope.get("partial_rotary_factor", 1.0)
            dense = {"first_k_dense_replace": 0, "intermediate_size": config.moe_intermediate_size}
            return dense | {"partial_rotary_factor": share}
        case "glm4_moe" | "mellum" | "qwen3_moe":
            return _head_dim(model)
    return {}


def _head_dim(model: Model) -> dict[str, int]:
    return {"head_dim": model.heads[2]}


def _global_heads(model: Model) -> dict[str, int]:
    """Gemma 4's layers of full attention have heads of their own width and number."""
    config = model.config.get_text_config()
    full = f".{config.layer_types.index('full_attention')}.self_attn."
    rows = {
        x.name.rpartition(".")[2]: x.rows for x in model.layers if full in x.name and not x.vision
    }
    width = rows["q_proj"] // config.num_attention_heads
    return {"global_head_dim": width, "num_global_key_value_heads": rows["k_proj"] // width}
