"""BitNet b1.58 checkpoints, in transformers' packed format."""

from pathlib import Path

import torch
from torch import nn

from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.lowbit import TernaryScheme
from pipeline.formats.schemes import Encoded
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer
from pipeline.targets.readers.compressed import plain, tensor_reader
from pipeline.targets.readers.stored import Stored, stock_model

_SCHEME = TernaryScheme("tensor", dense=False)
_INPUTS = InputQuantizer(InputFormat("int8", static=False), peak_code=127)


def describe(place: Path) -> dict[str, str]:
    return {
        name.removesuffix(".weight"): _SCHEME.name if stored.dtype == "U8" else stored.dtype
        for name, stored in find_checkpoint(str(place)).tensors.items()
        if len(stored.shape) == 2
    }


def read(place: Path, model: nn.Module | None) -> Stored:
    settings = read_json(place / "config.json")["quantization_config"]
    if settings.get("quantization_mode", "offline") != "offline" or settings.get("use_rms_norm"):
        raise UserError(
            f"{place} is not packed, or has a norm inside each layer (quantization_mode=online or "
            "use_rms_norm). Load it with transformers."
        )
    tensor = tensor_reader(find_checkpoint(str(place)))
    # The two classes of layer store the scale the opposite way round.
    reciprocal = settings.get("linear_class", "bitlinear") == "bitlinear"

    def encoded(layer: Layer) -> Encoded:
        weight = tensor(layer.parameter)
        if weight.dtype != torch.uint8:
            return plain(weight, layer)
        # Bits 2i and 2i + 1 hold the i-th quarter of the rows, each value plus one.
        codes = torch.cat([weight >> shift & 3 for shift in (0, 2, 4, 6)])[: layer.rows]
        scale = tensor(f"{layer.parameter}_scale").float().reshape(1, 1).expand(layer.rows, 1)
        return Encoded(_SCHEME, codes, {"scale": 1 / scale if reciprocal else scale}, _INPUTS)

    return Stored(stock_model(place) if model is None else model, encoded, tensor)
