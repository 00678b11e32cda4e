"""Before any work: would mlx-lm compute what transformers does with this model?"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from pipeline.models.model import Model
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.targets.mlx.config import own_keys, period, rope_of
from pipeline.targets.mlx.families import FAMILIES, FOLLOWED, INERT, Family

REMEDY = "Use target=native, or try target=llamacpp."
_LONG_WINDOW = 1024  # tokens. A model whose ignored window is this long is of use within it
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Their outputs differ by less than rounding to 8 bits does.
_SAME_FUNCTION = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu")
_SAME_FUNCTION["swish"] = "silu"
# In these, mlx-lm always builds a shared expert, and does not normalize a lone expert's weight.
_GROUPED = """afmoe deepseek_v2 deepseek_v3 deepseek_v32 dots1 exaone_moe glm4_moe glm4_moe_lite
glm_moe_dsa mistral4 nemotron_h solar_open"""


def check_model(model: Model) -> list[Note]:
    """Refuses it, or gives notes on where long texts will differ."""
    name, config = model.config.model_type, model.config.get_text_config()
    if name not in FAMILIES:
        raise UserError(f"mlx-lm 0.32 has no {name} model that agrees with transformers'. {REMEDY}")
    family, given = FAMILIES[name], _settings(config) | {"tie_word_embeddings": model.head.lookup}
    defaults = _settings(type(config)())
    ignored = [key for key in given if key not in FOLLOWED and not INERT.search(key)]
    ignored += [key for key in family.fixed if key in given and key != "sliding_window"]
    assumed = {key: defaults.get(key) for key in ignored} | _assumed(name, config)
    given["model_type"] = config.model_type
    for key, value in assumed.items():
        if _meaning(given.get(key)) != _meaning(value):
            _refuse(name, key, given.get(key), value)
    return [*_check_rope(name, family, config), *_check_window(name, family, config)]


def _settings(config: Any) -> dict[str, Any]:
    values, rope = config.to_dict(), rope_of(config)
    settings = {key: values.get(key) for key in own_keys(config)}
    share = rope.get("partial_rotary_factor", 1.0)
    flat = {"rope_theta": rope.get("rope_theta"), "partial_rotary_factor": share}
    return settings | flat


def _meaning(value: Any) -> Any:
    return _SAME_FUNCTION.get(value, value) if isinstance(value, str) else value or None


def _refuse(name: str, key: str, given: Any, assumed: Any) -> NoReturn:
    if key == "tie_word_embeddings":
        clash = "no place for this model's own lm_head" if assumed else "no tied embeddings"
        raise UserError(f"mlx-lm's {name} model has {clash}. {REMEDY}")
    raise UserError(
        f"This model has {key}={given}, and mlx-lm runs {name} only with {assumed}. {REMEDY}"
    )


def _assumed(name: str, config: Any) -> dict[str, Any]:
    """What mlx-lm takes for granted, where that is not the default of transformers' class."""
    assumed: dict[str, Any] = {}
    if config.model_type in _GROUPED.split():
        counts = {"num_experts_per_tok": 2, "n_shared_experts": 1, "num_shared_experts": 1}
        keys = counts.keys() & own_keys(config)
        assumed = {key: max(counts[key], getattr(config, key) or 0) for key in keys}
    match name:
        case "afmoe" | "cohere2" | "gemma3" | "gemma3_text" | "gpt_oss":
            assumed["layer_types"] = _periodic(config.layer_types, _SLIDING)
        case "qwen3_next" | "qwen3_5" | "qwen3_5_moe":
            assumed["layer_types"] = _periodic(config.layer_types, "linear_attention")
        case "exaone4" | "exaone_moe" | "olmo3" if config.sliding_window:
            assumed["layer_types"] = _mixed(config.layer_types, _SLIDING)
        case "lfm2" | "lfm2_moe":
            assumed["layer_types"] = _mixed(config.layer_types, "conv")
        case "deepseek_v32" | "glm_moe_dsa" | "glm4_moe_lite":
            dense, count = getattr(config, "first_k_dense_replace", 1), config.num_hidden_layers
            assumed["mlp_layer_types"] = (["dense"] * dense + ["sparse"] * count)[:count]
            if name == "glm_moe_dsa":
                assumed["indexer_types"] = ["full"] * count
        case "gemma4" | "gemma4_text" | "gemma4_unified":
            if config.use_bidirectional_attention == "all":
                assumed["use_bidirectional_attention"] = None
        case "glm":
            assumed["partial_rotary_factor"] = 1.0
        case "gpt2" | "gptj" if config.n_inner:
            assumed["n_inner"] = 4 * config.hidden_size
        case "gpt_neox":
            assumed["intermediate_size"] = 4 * config.hidden_size
        case "internlm3" | "mixtral" if config.head_dim:
            assumed["head_dim"] = config.hidden_size // config.num_attention_heads
        case "kimi_k25":
            assumed["tie_word_embeddings"] = False
        case "laguna" if config.gating != "per-head":
            assumed["gating"] = True
        case "llava" | "mistral3" if config.model_type not in ("mistral", "ministral3"):
            assumed["model_type"] = "llama"
        case "mamba2":
            assumed["n_groups"] = 1
        case "minicpm3":
            width = config.hidden_size // config.num_attention_heads
            assumed |= {"tie_word_embeddings": False, "v_head_dim": width}
        case "phimoe":
            assumed |= {"attention_bias": True, "lm_head_bias": True}
        case "recurrent_gemma":
            assumed |= {"lru_width": config.hidden_size, "num_key_value_heads": 1}
    return assumed


def _periodic(layer_types: Sequence[str], other: str) -> list[str]:
    """Full attention in every so many layers, and at least once."""
    step = max(2, min(period(layer_types), len(layer_types)))
    return [other if (at + 1) % step else _FULL for at in range(len(layer_types))]


def _mixed(layer_types: Sequence[str], other: str) -> list[str]:
    """Any order of both kinds."""
    return list(layer_types) if len(set(layer_types)) > 1 else _periodic(layer_types, other)


def _check_rope(name: str, family: Family, config: Any) -> list[Note]:
    if not (rope := rope_of(config)):
        return []
    kind = "alpha" if "alpha" in rope else rope["rope_type"]  # Hunyuan's own, saved as dynamic
    if kind not in family.ropes.split():
        _refuse(name, "rope_type", kind, " or ".join(family.ropes.split()))
    assumed = _assumed_of_rope(rope, config)
    for key in assumed.keys() & rope.keys():
        if not np.allclose(rope[key], assumed[key], rtol=1e-3):
            _refuse(name, f"a RoPE with {key}", rope[key], assumed[key])
    if "rope_theta" not in config.rope_parameters and (local := rope_of(config, _SLIDING)):
        if local["rope_type"] != "default":
            _refuse(name, "a sliding window with rope_type", local["rope_type"], "default")
        if name == "olmo3" and local["rope_theta"] != rope["rope_theta"]:
            _refuse(
                name, "a sliding window with rope_theta", local["rope_theta"], rope["rope_theta"]
            )
    if kind != "yarn" or rope.get("truncate", True):
        return []
    if name != "gpt_oss":  # of which no model has another setting
        _refuse(name, "a RoPE with truncate", False, True)
    return [caveat("mlx-lm rounds the ends of YaRN's ramp, so long texts will differ a little.")]


def _assumed_of_rope(rope: dict[str, Any], config: Any) -> dict[str, Any]:
    if rope["rope_type"] == "longrope":  # mlx-lm has one set of factors for texts of any length
        trained = rope["original_max_position_embeddings"]
        stretch = config.max_position_embeddings / trained
        gain = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(trained))
        return {"short_factor": rope["long_factor"], "factor": stretch, "attention_factor": gain}
    if rope["rope_type"] != "yarn":
        return {}
    slope = 0.1 * math.log(max(rope["factor"], 1))
    gain = (1 + slope * rope.get("mscale", 1)) / (1 + slope * rope.get("mscale_all_dim", 0))
    # transformers passes over either of these two without the other.
    is_paired = rope.get("mscale") and rope.get("mscale_all_dim")
    return {"attention_factor": gain} | ({} if is_paired else {"mscale": 1, "mscale_all_dim": 0})


def _check_window(name: str, family: Family, config: Any) -> list[Note]:
    if "sliding_window" not in family.fixed or "sliding_window" not in own_keys(config):
        return []
    window, layer_types = config.sliding_window, getattr(config, "layer_types", None) or [_SLIDING]
    if not window or _SLIDING not in layer_types or window >= config.max_position_embeddings:
        return []
    if window < _LONG_WINDOW:
        _refuse(name, "sliding_window", window, "none")
    return [
        caveat(
            f"mlx-lm runs this model without its sliding window, so the figures hold for texts of "
            f"up to {window:,} tokens."
        )
    ]
