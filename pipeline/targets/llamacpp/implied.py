"""Settings that a family's code in transformers fixes, and that the converter reads from a config.

Published configs have them. One that transformers has saved, as after a fine-tune, may not.
"""

from typing import Any

_SIGMOID_ROUTERS = ["afmoe", "deepseek_v3", "deepseek_v32", "dots1", "glm4_moe_lite", "solar_open"]
_SIGMOID_ROUTERS += ["exaone_moe", "minimax_m2", "sarvam_mla"]


def implied_settings(whole: Any) -> dict[str, Any]:
    config = whole.get_text_config()
    family, settings = config.model_type, dict[str, Any]()
    rotated = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1.0)
    if family in _SIGMOID_ROUTERS:
        settings["scoring_func"] = "sigmoid"
    match family:
        case "afmoe":
            settings["route_norm"] = True
        case "cohere2" | "gpt_neox":
            settings["rotary_pct"] = rotated
        case "dbrx":
            base = {"rope_theta": config.rope_parameters["rope_theta"]}
            settings["attn_config"] = config.attn_config.to_dict() | base
        case "eurobert":
            settings["classifier_pooling"] = "mean"  # only a classifier's, which has no place
        case "falcon" if config.multi_query and not config.new_decoder_architecture:
            settings["num_kv_heads"] = 1
        case "falcon_h1" if not hasattr(config, "head_dim"):
            settings["head_dim"] = config.hidden_size // config.num_attention_heads
        case "glm":
            settings["rope_ratio"] = config.rope_parameters["rope_theta"] / 1e4
            settings["layernorm_epsilon"] = config.rms_norm_eps
        case "glm4_moe_lite" | "exaone_moe":
            settings["first_k_dense_replace"] = config.mlp_layer_types.count("dense")
        case "gpt2":
            settings["n_ctx"] = config.n_positions
        case "minimax_m2":
            settings["rotary_dim"] = round(rotated * config.head_dim)
        case "modernbert":
            settings["layer_norm_eps"] = config.norm_eps
        case "nemotron_h":
            settings["rms_norm_eps"] = config.layer_norm_epsilon
        case "solar_open":
            settings["first_k_dense_replace"] = 0
            settings["rope_parameters"] = config.rope_parameters | {
                "partial_rotary_factor": rotated
            }
    return settings
