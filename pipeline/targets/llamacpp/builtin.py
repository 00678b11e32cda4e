"""The template of a Llama, Mistral, Qwen2, Qwen3 or GPT-2 model, made with no converter."""

import tempfile
from pathlib import Path

import gguf
import torch

from pipeline.models.model import Model
from pipeline.targets.gguf_container import CONFIG_KEY, Container, Records
from pipeline.targets.llamacpp.architecture import Architecture
from pipeline.targets.llamacpp.pieces import named_piece
from pipeline.targets.llamacpp.template import Template, config_text
from pipeline.targets.llamacpp.vocabulary import Vocabulary


def builtin_template(model: Model, architecture: Architecture, vocabulary: Vocabulary) -> Template:
    """It reads no weights."""
    extra = {name: torch.from_numpy(array) for name, array in architecture.extra_tensors.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in extra.items()}
    types, pieces = dict.fromkeys(extra, "F32"), []

    def add(name: str, shape: tuple[int, ...], width: int, kind: str) -> None:
        tensor = architecture.tensor_name(name)
        shapes[tensor], types[tensor] = shape, kind
        pieces.append(named_piece(name, tensor, shape, width, architecture.row_order(name)))

    for name, kept in model.untouched.items():
        # llama.cpp needs norms and biases in fp32. It reads a table of positions in any type.
        shape = model.shape(name)
        add(name, shape, 1, "F32" if len(shape) == 1 else kept.name if kept.bits == 16 else "F16")
    for layer in model.layers:
        add(layer.parameter, (layer.rows, layer.cols), layer.cols, "F16")
    records = _records(model, architecture, vocabulary)
    return Template(architecture.name, records, shapes, types, extra.__getitem__, pieces)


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
