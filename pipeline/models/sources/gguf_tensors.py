"""Where a GGUF holds each of a module's parameters, and how to undo llama.cpp's layouts."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor

# By the end of a parameter's name, those that the gguf package does not name as converters do.
_IN_BLOCK = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
# A file may stack the rows of these modules in one tensor.
_STACKS = {
    "attn_qkv": ("q_proj", "k_proj", "v_proj"),
    "attn_qkv_gate": ("in_proj_qkv", "in_proj_z"),
    "ssm_beta_alpha": ("in_proj_b", "in_proj_a"),
}
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class Place:
    name: str  # llama.cpp's for the parameter alone
    keys: tuple[str, ...]  # one tensor, or the experts' gate and up
    rows: slice | None = None  # if the tensor holds other parameters too


def find_places(architecture: str, module: Any, stored: Collection[str]) -> dict[str, Place]:
    """By name, the parameters and buffers that the file holds."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    state, prefix = module.state_dict(), f"{module.base_model_prefix}."
    blocks = [int(match[1]) for key in stored if (match := re.search(r"blk\.(\d+)", key))]
    names = gguf.get_tensor_name_map(kind, max(blocks, default=0) + 1)

    def key_of(name: str) -> str:
        for end, key in _IN_BLOCK.items():
            if match := re.search(rf"(\d+)\.(\w+\.)?{re.escape(end)}$", name):
                return f"blk.{match[1]}.{key}"
        spellings = (name, name.removeprefix(prefix), prefix + name)
        found = (names.get_name(x, try_suffixes=(".weight", ".bias")) for x in spellings)
        return next(filter(None, found), "")

    def place_of(name: str) -> Place:
        if match := re.fullmatch(r"(.+)\.norms\.(\d+)\.weight", name):  # one norm for each head
            key, head = key_of(f"{match[1]}.weight"), int(match[2])
            return Place(key, (key,), slice(head, head + 1))
        if (key := key_of(name)) in stored:
            return Place(key, (key,))
        if "gate_up_exps" in key:
            return Place(key, (key.replace("gate_up", "gate"), key.replace("gate_up", "up")))
        for stack, members in _STACKS.items():
            if (member := name.split(".")[-2]) in members:
                before = (name.replace(member, x) for x in members[: members.index(member)])
                start = sum(len(state[other]) for other in before if other in state)
                stacked = re.sub(r"\w+(?=\.\w+$)", stack, key)
                return Place(key, (stacked,), slice(start, start + len(state[name])))
        return Place(key, (key,))

    places = {name: place_of(name) for name in state}
    return {name: p for name, p in places.items() if all(key in stored for key in p.keys)}


def restored(architecture: str, config: Any, place: Place, stored: Mapping[str, Tensor]) -> Tensor:
    """A parameter as transformers lays it out, but for axes of length 1."""
    key, parts = place.name, [stored[key] for key in place.keys]
    if architecture == "gpt-oss" and "_exps" in key:
        # transformers has [expert, input, output], with gate and up taking turns.
        tensor = torch.stack(parts, 2).flatten(1, 2)
        return tensor.transpose(1, -1)
    tensor = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    tensor = tensor[place.rows] if place.rows else tensor
    if architecture == "llama" and re.search(r"attn_[qk]\.", key):
        # llama.cpp rotates a head's neighbouring rows, and transformers its two halves.
        return _swapped(tensor, -1, config.head_dim // 2, 2)
    if architecture in ("bloom", "falcon") and "attn_qkv" in key:
        return _by_key_head(tensor, config)
    if architecture == "gpt2" and key.startswith("blk.") and tensor.dim() == 2:
        return tensor.T
    if architecture in _NORMS_PLUS_ONE and key.endswith("norm.weight") and "ssm_" not in key:
        return tensor - 1
    if key.endswith(".ssm_a"):
        tensor = tensor.neg().log()
    if architecture in ("qwen35", "qwen35moe"):
        return _grouped_value_heads(key.split(".")[2:3], tensor, config)
    return tensor


def _swapped(tensor: Tensor, outer: int, first: int, second: int, inner: int = 1) -> Tensor:
    """Rows that are indexed [outer, first, second, inner], with the middle two exchanged."""
    return tensor.unflatten(0, (outer, first, second, inner)).transpose(1, 2).flatten(0, 3)


def _by_key_head(tensor: Tensor, config: Any) -> Tensor:
    """From all queries, keys and values, to each key head's queries, key and value in turn."""
    width = config.hidden_size
    shared, head = (len(tensor) - width) // 2, width // config.num_attention_heads
    parts = tensor.split([width, shared, shared])
    return torch.cat([part.unflatten(0, (shared // head, -1)) for part in parts], 1).flatten(0, 1)


def _grouped_value_heads(kind: list[str], tensor: Tensor, config: Any) -> Tensor:
    """llama.cpp deals the value heads to the key heads in turn, and transformers in runs."""
    keys, width = config.linear_num_key_heads, config.linear_value_head_dim
    each = config.linear_num_value_heads // keys
    match kind:
        case ["ssm_a" | "ssm_dt" | "ssm_alpha" | "ssm_beta"]:
            return _swapped(tensor, 1, each, keys)
        case ["attn_gate"]:
            return _swapped(tensor, 1, each, keys, width)
        case ["ssm_out"]:
            return _swapped(tensor.T, 1, each, keys, width).T
        case ["attn_qkv" | "ssm_conv1d"]:
            start = 2 * keys * config.linear_key_head_dim
            return torch.cat([tensor[:start], _swapped(tensor[start:], 1, each, keys, width)])
    return tensor
