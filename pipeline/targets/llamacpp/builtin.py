"""The file of a Llama, Mistral, Qwen2, Qwen3 or GPT-2 model, described with no converter."""

import json
import tempfile
from pathlib import Path

import gguf
import torch

from pipeline.models.model import Model
from pipeline.targets.gguf_container import CONFIG_KEY, Container, Records
from pipeline.targets.llamacpp.architecture import Architecture
from pipeline.targets.llamacpp.pieces import named_piece
from pipeline.targets.llamacpp.vocabulary import Vocabulary
from pipeline.targets.llamacpp.writer import Blueprint, Entry


def builtin_blueprint(
    model: Model, architecture: Architecture, vocabulary: Vocabulary
) -> Blueprint:
    entries = [
        Entry(name, array.shape, "F32", given=torch.from_numpy(array).clone)
        for name, array in architecture.extra_tensors.items()
    ]

    def add(name: str, shape: tuple[int, ...], width: int, kind: str | None) -> None:
        tensor, order = architecture.tensor_name(name), architecture.row_order(name)
        piece = named_piece(name, tensor, shape, width, order)
        entries.append(Entry(tensor, shape, kind, [piece]))

    for name, kept in model.untouched.items():
        # llama.cpp needs norms and biases in fp32. It reads a table of positions in any type.
        shape = model.shape(name)
        add(name, shape, 1, "F32" if len(shape) == 1 else kept.name if kept.bits == 16 else "F16")
    for layer in model.layers:
        add(layer.parameter, (layer.rows, layer.cols), layer.cols, None)
    return Blueprint(model, _records(model, architecture, vocabulary), entries)


def config_text(model: Model) -> str:
    assert model.checkpoint
    settings = {k: v for k, v in model.checkpoint.settings.items() if k != "_name_or_path"}
    return json.dumps(settings, separators=(",", ":"))


def _records(model: Model, architecture: Architecture, vocabulary: Vocabulary) -> Records:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "metadata.gguf"
        writer = gguf.GGUFWriter(path, architecture.name)
        writer.add_name(Path(model.name).name)
        writer.add_quantized_by("bitbudget")
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_file_type(0)  # until the plan is known
        writer.add_string(CONFIG_KEY, config_text(model))
        architecture.describe(writer)
        vocabulary.describe(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return Container(path).records()
