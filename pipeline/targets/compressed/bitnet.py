"""BitNet b1.58 checkpoints, in transformers' packed format. They are read and never written."""

import torch

from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.lowbit import TernaryScheme
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.support.errors import UserError
from pipeline.targets.compressed.reader import CompressedFolder

_SCHEME = TernaryScheme("tensor", dense=False)
_INPUTS = InputQuantizer(InputFormat("int8", static=False), peak_code=127)


class BitnetFolder(CompressedFolder):
    def scheme(self, module: str) -> TernaryScheme:
        return _SCHEME

    def encoded(self, layer: Layer) -> Encoded:
        settings = self.settings
        is_packed = settings.get("quantization_mode", "offline") == "offline"
        if not is_packed or settings.get("use_rms_norm"):
            raise UserError(
                f"{self.path} is not packed, or has a norm inside each layer (quantization_mode="
                "online or use_rms_norm). Load it with transformers."
            )
        weight = self.tensor(layer.parameter)
        if weight.dtype != torch.uint8:
            return self.unquantized(layer)
        # Bits 2i and 2i + 1 hold the i-th quarter of the rows, each value plus one.
        codes = torch.cat([weight >> shift & 3 for shift in (0, 2, 4, 6)])[: layer.rows]
        scale = self.tensor(f"{layer.parameter}_scale").float().reshape(1, 1).expand(layer.rows, 1)
        # The two classes of layer store the scale the opposite way round.
        reciprocal = settings.get("linear_class", "bitlinear") == "bitlinear"
        return Encoded(_SCHEME, codes, {"scale": 1 / scale if reciprocal else scale}, _INPUTS)
