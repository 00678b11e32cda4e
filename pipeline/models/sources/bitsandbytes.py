"""bitsandbytes' 4-bit and 8-bit weights, as in the bases of QLoRA adapters, decoded to floats."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.models.checkpoint import Checkpoint, StoredTensor
from pipeline.support.errors import parsing
from pipeline.support.tensorfiles import TYPE_NAMES


def decoded_bitsandbytes(checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
    tensors, parts = dict(checkpoint.tensors), dict[str, dict[str, str]]()
    states = {}  # of each 4-bit weight
    remedy = "Download or copy the model again."
    with parsing(checkpoint.name, remedy):
        for key in checkpoint.tensors:
            weight, is_state, _ = key.partition(".quant_state.bitsandbytes__")
            if is_state:  # JSON, as bytes
                state = states[weight] = json.loads(checkpoint.load([key])[key].numpy().tobytes())
                del tensors[key]
                roles = ["absmax", "quant_map"]
                roles += ["nested_absmax", "nested_quant_map"] if "nested_offset" in state else []
                parts[weight], shape = {role: f"{weight}.{role}" for role in roles}, state["shape"]
            elif key.endswith(".SCB"):
                weight = key.removesuffix("SCB") + "weight"
                tensors.pop(f"{weight}_format", None)
                parts[weight], shape = {"row_maxima": key}, tensors[weight].shape
            else:
                continue
            for part in parts[weight].values():
                del tensors[part]
            tensors[weight] = StoredTensor(tensors[weight].file, tuple(shape), TYPE_NAMES[dtype])

    def load(keys: Sequence[str]) -> dict[str, Tensor]:
        loaded = checkpoint.load(keys)
        for key in parts.keys() & keys:
            stored = checkpoint.load(list(parts[key].values()))
            own = {role: stored[part] for role, part in parts[key].items()}
            with parsing(f"{key} of {checkpoint.name}", remedy):
                if key in states:
                    loaded[key] = _decode_4bit(loaded[key], own, states[key]).to(dtype)
                else:
                    loaded[key] = (loaded[key] * own["row_maxima"][:, None] / 127).to(dtype)
        return loaded

    return replace(checkpoint, tensors=tensors, reader=load)


def _decode_4bit(packed: Tensor, parts: Mapping[str, Tensor], state: Mapping[str, Any]) -> Tensor:
    """Two codes a byte, the first in the high bits. The blocks' scales may be coded in turn."""
    scales = parts["absmax"]
    if "nested_offset" in state:
        levels, block = parts["nested_quant_map"], state["nested_blocksize"]
        scales = _decode(scales, levels, parts["nested_absmax"], block) + state["nested_offset"]
    pairs = packed.flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: math.prod(state["shape"])]
    return _decode(codes, parts["quant_map"], scales, state["blocksize"]).view(state["shape"])


def _decode(codes: Tensor, levels: Tensor, scales: Tensor, block: int) -> Tensor:
    return levels.float()[codes.int()].mul_(scales.repeat_interleave(block)[: len(codes)])
