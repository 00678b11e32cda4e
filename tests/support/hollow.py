"""Models of a family's published size, in sparse files: they take neither disk nor time."""

import json
import struct
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from pipeline.targets.llamacpp.converted import _pre_tokenizer
from pipeline.targets.llamacpp.converter import Converter
from pipeline.targets.llamacpp.families import assumed_settings
from pipeline.targets.llamacpp.implied import implied_settings
from support import gguf_enumeration as tiny
from support.llamacpp import converter

LAUNCHER = Path(__file__).with_name("scripts") / "hollow_launcher.py"


def save(folder, family, model_class):
    """With its config's defaults, which are those of a published model."""
    kind = transformers.CONFIG_MAPPING[family]
    tokens = {key: tiny.SIZES[key] for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config = kind(**tokens, **assumed_settings(family, kind().to_dict()), dtype="bfloat16")
    config.architectures = [model_class.__name__]
    with torch.device("meta"):
        model = model_class(config)
    config.save_pretrained(folder)
    tensors, header, end = model.state_dict(), {}, 0
    for tied in model.all_tied_weights_keys:
        del tensors[tied]
    for key, tensor in revert_weight_conversion(model, tensors).items():
        start, end = end, end + 2 * tensor.numel()
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    tiny.save_companions(folder, family)
    return folder


def convert(model, path):
    """Within `quick_conversions(converter(), LAUNCHER)`."""
    settings = {"pre_tokenizer": _pre_tokenizer(model), "implied": implied_settings(model.config)}
    folder = model.checkpoint.folder
    Converter(Path(converter())).convert(model, folder, path, False, has_heads=False, **settings)
    return path
