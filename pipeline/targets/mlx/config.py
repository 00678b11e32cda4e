"""An MLX folder's config.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.formats.affine import AffineScheme
from pipeline.models.model import Model


def quantization(modules: Mapping[str, AffineScheme]) -> dict[str, Any]:
    """The commonest scheme, and each module that differs."""
    usual = next(iter(dict(Counter(modules.values()).most_common(1))), AffineScheme(4, 64))

    def described(scheme: AffineScheme) -> dict[str, int]:
        return {"group_size": scheme.group, "bits": scheme.bits}

    others = {name: described(scheme) for name, scheme in modules.items() if scheme != usual}
    return described(usual) | {"mode": "affine"} | others


def older_keys(model: Model) -> dict[str, Any]:
    """mlx-lm reads the keys of published configs, some of which transformers 5 no longer saves.

    It would refuse the folder or, worse, take a default such as another base for RoPE.
    """
    config = model.config.get_text_config()
    family, rope = config.model_type, getattr(config, "rope_parameters", None) or {}
    if family == "gemma3_text":
        kinds, keys = config.layer_types, _rope_keys(rope["full_attention"])
        period = kinds.index("full_attention") + 1 if "full_attention" in kinds else len(kinds)
        local = rope["sliding_attention"]["rope_theta"]
        return keys | {"rope_local_base_freq": local, "sliding_window_pattern": period}
    if family == "gemma4_text":
        full = f".{config.layer_types.index('full_attention')}.self_attn."
        rows = {
            x.name.rpartition(".")[2]: x.rows
            for x in model.layers
            if full in x.name and not x.vision
        }
        width = rows["q_proj"] // config.num_attention_heads
        return {"global_head_dim": width, "num_global_key_value_heads": rows["k_proj"] // width}
    keys = _rope_keys(rope) if "rope_theta" in rope else {}
    if family == "gpt_neox":
        keys |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    elif family == "gpt2":
        keys["n_ctx"] = config.n_positions
    elif family == "lfm2":
        keys["block_dim"] = config.hidden_size
    elif family in ("qwen3_moe", "mellum"):
        keys |= {"num_experts": config.num_experts, "head_dim": model.heads[2]}
    elif family in ("glm4_moe", "exaone4"):
        keys["head_dim"] = model.heads[2]
    return keys


def _rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    keys = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    kind = rope.get("rope_type", "default")
    return keys | {"rope_scaling": None if kind == "default" else {"type": kind} | rope}
