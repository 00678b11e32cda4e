"""Anyone's quantized file of a model, opened so that it can be measured beside the original."""

import glob
from pathlib import Path

from torch import nn

from pipeline.models.model import Model
from pipeline.support.errors import UserError, parsing
from pipeline.targets.gguf_container import Container, parts_of
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import TRACE_KEY
from pipeline.targets.llamacpp.reader import GgufFile
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.onnx.reader import GRAPH, OnnxSession
from pipeline.targets.registry import format_of, open_export
from pipeline.targets.stored import Stored


def weight_files(place: Path) -> list[Path]:
    """Those that make up its size: a GGUF's parts, a graph with its data, or a folder's shards."""
    kind = format_of(place)
    if kind == "gguf":
        return parts_of(place)
    if kind == "onnx":
        graph = place if place.is_file() else place / GRAPH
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
    if kind == "onnx":
        return OnnxSession(place if place.is_file() else place / GRAPH)
    with parsing(place, f"Check that it is a whole file of {model.name}."):
        if kind != "gguf":
            stored = open_export(place)
        elif Container(place).field(TRACE_KEY):
            stored = GgufFile(place, model.tensor)
        else:
            stored = GgufFile(place, model.tensor, LlamaCpp(model, options).trace)
        for layer in {layer.kind: layer for layer in model.layers}.values():
            if stored.encoded(layer).shape != (layer.rows, layer.cols):
                raise UserError(
                    f"{layer.name} has another shape in {place}. Give a file of {model.name}."
                )
    return stored
