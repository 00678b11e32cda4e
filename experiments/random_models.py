"""Checkpoints of random weights, written a tensor at a time so that they may be of any size."""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, LlamaConfig

from pipeline.support.tensorfiles import file_head, file_size, stream_tensors


def llama(blocks: int, width: int, inner: int, heads: int, shared: int, vocabulary: int) -> Any:
    return LlamaConfig(
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=shared,
        vocab_size=vocabulary,
    )


def stored_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The model fuses its experts, and a checkpoint holds each one's three matrices apart."""
    shapes = {}
    for name, parameter in model.named_parameters():
        owner, _, fused = name.rpartition(".")
        if not owner.endswith("experts"):
            shapes[name] = tuple(parameter.shape)
            continue
        experts, rows, cols = parameter.shape
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert in range(experts):
            for part in parts:
                shapes[f"{owner}.{expert}.{part}.weight"] = (rows // len(parts), cols)
    return shapes


def save_model(folder: Path, config: Any, filled: bool = True) -> None:
    """Unless `filled`, the weights are a hole in the file."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    slots = {name: ("BF16", shape) for name, shape in stored_shapes(model).items()}
    if filled:
        values = ((k, torch.randn(s) * 0.02 + (len(s) == 1)) for k, (_, s) in slots.items())
        stream_tensors(folder / "model.safetensors", slots, ((k, v.bfloat16()) for k, v in values))
    else:
        with (folder / "model.safetensors").open("wb") as file:
            file.write(file_head(slots, None)[0])
            file.truncate(file_size(slots))
