"""Account for a model's settings and tensors: each is proved to reach llama.cpp, or is in doubt."""

import inspect
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.models.model import Model, by_parameter
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp.families import PROVED, assumed_settings
from pipeline.targets.llamacpp.pieces import TOWERS
from pipeline.targets.llamacpp.template import Template

WINDOW = "sliding_window"
# Counts, widths and epsilons, which the tests set in every family.
_SIZES = re.compile(
    r"(?!sliding|attention_chunk|type_vocab).*_(size|dim|rank|heads|experts|eps|epsilon)|"
    r"num_hidden_layers|n_(layers?|head|embd|inner|positions|groups)|dim|d_model|"
    r"max_position_embeddings|max_seq_len|"
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts|first_k_dense_replace|num_dense_layers|"
    r"mamba_(d_\w+|n_groups)|conv_(kernel|L_cache)|\w+_size_(mlp|per_layer_input)|"
    r"original_max_position_embeddings|\w+_token_id|moe_layer_end_index|indexer_\w+"
)
# What serves training, generation or another task, or only chooses among equal computations.
_WITHOUT_EFFECT = re.compile(
    r"_.*|architectures|model_type|dtype|transformers_version|id2label|label2id|problem_type|"
    r"return_dict|output_(attentions|hidden_states|router_logits)|chunk_size_feed_forward|"
    r".*(drop|initializer|_loss_|jitter|summary_|_cache$|nextn|mtp_).*|pretraining_tp|"
    r"time_step_(min|max|floor|scale|init_scheme)|rescale_prenorm_residual|residual_in_fp32|"
    r"use_(mamba_kernels|mambapy|associative_scan)|num_logits_to_keep|\w+_in_fp32|"
    # A config turns these into `layer_types`, `sliding_window` or `rope_parameters`.
    r"use_sliding_window|max_window_layers|sliding_window_pattern|full_attn_idxs|rope_theta|"
    r"partial_rotary_factor"
)
_IN_METADATA = re.compile(r"act_fn\.alpha_[np]$")  # xIELU's, which are single numbers
_ROPE_DEFAULTS = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_ROPE_NUMBERS = re.compile(r"rope_theta|type|(\w+_freq_|long_|short_)?factor|\w*max_position_\w+")


def departures(config: Any, model_class: type) -> set[str]:
    """How a text config departs from its class's defaults, sizes aside.

    Each is a key, or `key=value` for a word. RoPE's keys may follow a kind of layer and a dot.
    `head_dim` says that the heads do not add up to the width, and `sliding_window` that a window
    is shorter than the context.
    """
    given = config.to_dict()
    declared = inspect.signature(type(config)).parameters.keys() | type(config)().to_dict().keys()
    sizes = {key: given[key] for key in given.keys() & declared if _SIZES.fullmatch(key)}
    assumed = assumed_settings(config.model_type, given)
    usual = type(config)(**sizes | assumed).to_dict()
    code = inspect.getsource(sys.modules[model_class.__module__])
    # A key that the class does not declare counts only if the model reads it.
    keys = {k for k in given if k in declared or f'config, "{k}"' in code or k == "is_causal"}
    keys -= {"rope_parameters", WINDOW}
    keys = {k for k in keys if not _SIZES.fullmatch(k) and not _WITHOUT_EFFECT.fullmatch(k)}
    found = {
        _named(key, given[key]) for key in keys | assumed.keys() if given[key] != usual.get(key)
    }
    found |= _rope_departures(given.get("rope_parameters"), usual.get("rope_parameters"))
    heads, width = given.get("num_attention_heads"), given.get("head_dim")
    if heads and width and "kv_lora_rank" not in given and heads * width != config.hidden_size:
        found.add("head_dim")
    return found | ({WINDOW} if _window(config) else set())


def _named(key: str, value: Any) -> str:
    return f"{key}={value}" if isinstance(value, str) else key


def _rope_departures(given: Mapping[str, Any] | None, usual: Mapping[str, Any] | None) -> set[str]:
    given, usual, found = _spelled_out(given), _spelled_out(usual), set()
    for key in given.keys() | usual.keys():
        if isinstance(value := given.get(key), Mapping):
            found |= {f"{key}.{name}" for name in _rope_departures(value, usual.get(key))}
        elif value != usual.get(key) and not _ROPE_NUMBERS.fullmatch(key):
            found.add(_named(key, value))
    return found


def _spelled_out(rope: Mapping[str, Any] | None) -> dict[str, Any]:
    settings = _ROPE_DEFAULTS | {k: value for k, value in (rope or {}).items() if value is not None}
    if "mscale" in settings and settings["mscale"] == settings.get("mscale_all_dim"):
        del settings["mscale"], settings["mscale_all_dim"]
        # DeepSeek's, which llama.cpp follows or not as a whole.
        settings["rope_type"] = f"{settings['rope_type']}+mscale"
    return settings


def _window(config: Any) -> int | None:
    """The sliding window, if a layer has one that is shorter than the context."""
    window, kinds = getattr(config, WINDOW, None), getattr(config, "layer_types", None)
    slides = hasattr(type(config), WINDOW) and (not kinds or "sliding_attention" in kinds)
    return window if window and slides and window < config.max_position_embeddings else None


def window_to_keep_within(model: Model, doubts: Sequence[str]) -> int | None:
    """Within its window, it does not matter which of a model's layers slide."""
    return (
        _window(model.config.get_text_config()) if {WINDOW, "layer_types"} & set(doubts) else None
    )


def family_of(model: Model) -> str:
    """As `PROVED` names it."""
    use = " reranker" if model.task.ranks else " embedding" if model.task.embeds else ""
    return model.config.get_text_config().model_type + use


def unproved_settings(model: Model) -> list[str]:
    if (family := family_of(model)) not in PROVED:
        return [f"the family {family}"]
    found = departures(model.config.get_text_config(), type(model.module))
    return sorted(found - set(PROVED[family].split()))


def unplaced_tensors(model: Model, template: Template) -> list[str]:
    """Those that were not traced, if the template's other tensors are too few to hold them."""
    placed = {piece.parameter for piece in template.pieces}
    layers, has_head = by_parameter(model.layers), "output.weight" in template.shapes
    for name in layers.keys() - placed:
        if layers[name][0].head and not layers[name][0].lookup and not has_head:
            raise UserError(
                f"llama.cpp has no place for this model's {name}, and would use the embedding as "
                "the head. Use target=native or target=transformers, which keep it."
            )
    certain = [piece for piece in template.pieces if piece.certain]
    spare = template.shapes.keys() - {piece.tensor for piece in certain}
    room = sum(math.prod(template.shapes[name]) for name in spare if not name.startswith("rope_"))
    waiting = [
        name
        for name, _ in model.module.named_parameters()
        if not (TOWERS.search(name) or _IN_METADATA.search(name))
        and not (model.task.embeds and "pooler." in name)  # which no pooling reads
    ]
    waiting = sorted(set(waiting) - {piece.parameter for piece in certain})
    if sum(math.prod(model.shape(name)) for name in waiting) <= room:
        return []
    return ([name for name in waiting if name not in placed] or waiting)[:3]
