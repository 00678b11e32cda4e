"""GGUF files of the architectures that `target=llamacpp` writes."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from pipeline.errors import UserError, gist
from pipeline.formats.ggml import BlockScheme
from pipeline.formats.registry import NAMED_SCHEMES
from pipeline.formats.schemes import Encoded, FloatScheme
from pipeline.models.layers import Layer
from pipeline.targets.gguf_file import CONFIG_KEY, open_gguf, row_order
from pipeline.targets.readers.stored import Stored


def describe(place: Path) -> dict[str, str]:
    return {t.name: t.tensor_type.name for t in open_gguf(place).tensors if len(t.shape) > 1}


def read(place: Path, model: nn.Module | None) -> Stored:
    file = open_gguf(place)
    stored, kind = {t.name: t for t in file.tensors}, _field(file, "general.architecture")
    built: Any = _model(file, place) if model is None else model
    config = built.config
    architecture = next((k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == kind), None)
    if architecture is None:
        raise UserError(f"{place} has the unknown architecture {kind!r}. Run it in llama.cpp.")
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def entry(parameter: str) -> tuple[np.ndarray, Any]:
        """The tensor's rows in transformers' order, and its type."""
        found = stored.get(names.get_name(parameter, try_suffixes=(".weight", ".bias")) or "")
        if found is None:
            raise UserError(f"{place} lacks {parameter}. Give a whole export of this model.")
        order = row_order(kind, parameter, len(found.data), width)
        return np.array(
            found.data if order is None else found.data[order.argsort()]
        ), found.tensor_type

    def tensor(name: str) -> Tensor:
        return torch.from_numpy(gguf.dequantize(*entry(name)))

    def encoded(layer: Layer) -> Encoded:
        raw, stored_as = entry(layer.parameter)
        scheme = NAMED_SCHEMES.get(stored_as.name)
        if isinstance(scheme, BlockScheme):
            return scheme.unpack(torch.from_numpy(raw).flatten(), layer.rows, layer.cols)
        if isinstance(scheme, FloatScheme):
            return Encoded(scheme, torch.from_numpy(raw).view(scheme.dtype), {})
        raise UserError(f"{layer.name} in {place} is {stored_as.name}, which only llama.cpp runs.")

    return Stored(built, encoded, tensor)


def _field(file: gguf.GGUFReader, key: str) -> Any:
    return file.fields[key].contents() if key in file.fields else None


def _model(file: gguf.GGUFReader, place: Path) -> Any:
    from transformers import AutoConfig

    from pipeline.models.pretrained import empty_model

    try:
        if text := _field(file, CONFIG_KEY):
            config = AutoConfig.for_model(**json.loads(text))
        elif any("rope_freqs" in t.name for t in file.tensors) or any(
            "rope.scaling" in k for k in file.fields
        ):
            raise ValueError("it scales RoPE")
        else:  # another tool's file
            config = AutoConfig.from_pretrained(place.parent, gguf_file=place.name)
    except Exception as error:  # config validation raises types of its own
        raise UserError(
            f"Cannot tell which transformers model {place} is ({gist(error)}). Build it yourself, "
            "and pass it as `model=`."
        ) from None
    config.tie_word_embeddings = not any(tensor.name == "output.weight" for tensor in file.tensors)
    vars(config).pop("quantization_config", None)
    model = empty_model(config, None, place)
    stops = [_field(file, f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    model.generation_config.eos_token_id = [token for token in stops if token is not None] or None
    return model
