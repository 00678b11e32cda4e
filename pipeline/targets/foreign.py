"""Anyone's quantized file of a model, opened so that it can be measured beside the original."""

import functools
import glob
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from pipeline.models.model import Model
from pipeline.support.errors import UserError, parsing
from pipeline.targets.gguf_container import Container, parts_of
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import TRACE_KEY
from pipeline.targets.llamacpp.reader import GgufFile
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.onnx.reader import OnnxSession, find_graph
from pipeline.targets.registry import format_of, open_export
from pipeline.targets.stored import Stored

# In config.json and in a GGUF, the keys that change what a model computes with the same tensors.
_SETTINGS = re.compile(
    r"rope|rotary|eps|window|scal|softcap|multiplier|_act$|activation_function|layer_types"
    r"|block_count|hidden_layers|n_layer$|head_count|_heads$|expert_used|experts_per_tok"
)


def weight_files(place: Path) -> list[Path]:
    """Those that make up its size: a GGUF's parts, a graph with its data, or a folder's shards."""
    kind = format_of(place)
    if kind == "gguf":
        return parts_of(place)
    if kind == "onnx" and (graph := find_graph(place)):
        return sorted(graph.parent.glob(f"{glob.escape(graph.name)}*"))
    if place.is_file() and kind:
        return [place]
    if not (shards := sorted(place.glob("*.safetensors"))):
        raise UserError(
            f"{place} is no model. Give a GGUF or ONNX file, or a folder in the format of "
            "compressed-tensors, MLX or bitbudget."
        )
    return shards


def open_beside(model: Model, place: Path, options: LlamaCppOptions) -> Stored | nn.Module:
    """Another tool's GGUF is laid out as the template that `options` lead to."""
    kind = format_of(place)
    if kind == "onnx" and (graph := find_graph(place)):
        return OnnxSession(graph)
    lacking: list[str] = []
    absent = functools.partial(_absent, model, place, lacking)
    with parsing(place, f"Check that it is a whole file of {model.name}."):
        if kind != "gguf":
            stored = open_export(place)
        elif Container(place).field(TRACE_KEY):
            stored = GgufFile(place, absent)
        else:
            stored = GgufFile(place, absent, LlamaCpp(model, options).trace)
        for layer in {layer.kind: layer for layer in model.layers}.values():
            if stored.encoded(layer).shape != (layer.rows, layer.cols):
                raise UserError(
                    f"{layer.name} has another shape in {place}. Give a file of {model.name}."
                )
    stored.lacking = lacking
    return stored


def _absent(model: Model, place: Path, lacking: list[str], name: str) -> Tensor:
    """Nothing comes from the original. The data may never reach a vision tower or a pooler, so
    NaN stands in for those, and spoils any result that needs them.
    """
    decoder = [block for block in model.blocks if not block.layers[0].vision]
    if name.startswith(tuple(f"{block.name}." for block in decoder)):
        raise lacks(place, name)
    lacking.append(name)
    return torch.tensor(torch.nan, dtype=model.tensor_type(name)).expand(model.shape(name))


def lacks(place: Path, name: str) -> UserError:
    return UserError(
        f"{place} lacks {name}, or holds it in a form that only llama.cpp reads, so it cannot be "
        "measured alone. Give a whole file of this model, or measure it with llama-perplexity."
    )


def check_settings(model: Model, stored: Stored, options: LlamaCppOptions) -> None:
    """A file is run with the original's settings, so its own must be the same."""
    theirs: dict[str, Any]
    ours: dict[str, Any]
    if isinstance(stored, GgufFile):
        file, ours = Container(stored.path), LlamaCpp(model, options).blueprints[0].records
        prefix, records = f"{file.architecture}.", file.records()
        theirs = {key: value for key, value in records.items() if key.startswith(prefix)}
        unscaled = {f"{prefix}rope.scaling.factor": None}
        theirs, ours = unscaled | theirs, unscaled | ours
    elif (stored.path / "config.json").is_file():
        configs = AutoConfig.from_pretrained(stored.path, trust_remote_code=False), model.config
        theirs, ours = (config.get_text_config().to_dict() for config in configs)
    else:
        return
    shared = [key for key in theirs if key in ours and _SETTINGS.search(key)]
    if differing := [key for key in shared if theirs[key] != ours[key]]:
        raise UserError(
            f"{stored.path} has another {', '.join(differing)} than {model.name}. Compare it with "
            "the model that it was made from."
        )
