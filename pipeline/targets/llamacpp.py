"""`target=llamacpp`: one GGUF file."""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from pipeline import memory
from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.formats.ggml import GGML_SCHEMES, BlockScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, FloatScheme, Scheme
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.source import Source
from pipeline.models.subject import Tensors, Weights
from pipeline.targets.base import Encoder, Target
from pipeline.targets.gguf_architecture import Architecture
from pipeline.targets.gguf_file import CONFIG_KEY, open_gguf
from pipeline.targets.gguf_vocabulary import Vocabulary

_F16, _F32 = FLOAT_SCHEMES[torch.float16], FLOAT_SCHEMES[torch.float32]
# IQ4_NL has Q4_0's size and less error, and the ternary types need a model trained for them.
_DEFAULTS = [name for name in GGML_SCHEMES if name not in ("Q4_0", "TQ1_0", "TQ2_0")]
_MOSTLY = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


class LlamaCpp(Target):
    name = "llamacpp"
    file = "model.gguf"
    stays_packed = True
    source: Source

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.architecture = Architecture(source)
        self.vocabulary = Vocabulary(source)
        self.notes += self.architecture.notes + self.vocabulary.notes
        for name, scheme in self.untouched().items():
            if scheme.bits < source.untouched[name].bits:
                self.notes.append(f"{name} is rounded to {scheme.name}, and not searched.")

    def defaults(self) -> list[Scheme]:
        halved = [_F16] if self.source.head.original.bits > 16 else []
        return [*map(parse_scheme, _DEFAULTS), *halved]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        return isinstance(scheme, BlockScheme | FloatScheme) and scheme.fits(layer.cols)

    def untouched(self) -> dict[str, Scheme]:
        """llama.cpp needs norms and biases in fp32. It reads a table of positions in any type."""
        return {
            name: _F32 if len(self.source.shape(name)) == 1 else kept if kept.bits == 16 else _F16
            for name, kept in self.source.untouched.items()
        }

    def fixed_bytes(self) -> int:
        return self._fixed_bytes

    @cached_property
    def _fixed_bytes(self) -> int:
        """Exact: the header's size does not depend on the types, so write one and measure it."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / self.file
            self._begin(path, {layer.name: layer.original for layer in self.source.layers}).close()
            sizes = [path.stat().st_size]
        sizes += [tensor.nbytes for tensor in self.architecture.extra_tensors.values()]
        for name, scheme in self.untouched().items():
            sizes.append(scheme.size_bytes(1, math.prod(self.source.shape(name))))
        return sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return -self.tensor_bytes(layer, scheme) % gguf.GGUF_DEFAULT_ALIGNMENT

    def write(
        self,
        path: Path,
        schemes: Mapping[str, Scheme],
        encoder: Encoder,
        tensors: Tensors | None = None,
    ) -> None:
        writer = self._begin(path, schemes)
        try:
            for array in self.architecture.extra_tensors.values():
                writer.write_tensor_data(array)
            for name, scheme in self.untouched().items():
                assert isinstance(scheme, FloatScheme)
                tensor = (tensors or self.source.tensor)(name).to(scheme.dtype)
                if not tensor.isfinite().all():
                    raise UserError(f"{name} is not finite in {scheme.name}. Use another target.")
                writer.write_tensor_data(_bytes(tensor[self._row_order(name)]))
            for layer in progress(self.source.layers, "quantize"):
                # Each row is packed alone, so its scales move with it.
                writer.write_tensor_data(_rows(encoder(layer))[self._row_order(_weight(layer))])
        finally:
            writer.close()

    def read(self, path: Path) -> tuple[Network, Weights]:
        """Decoded by the `gguf` package, a block at a time."""
        stored = {tensor.name: tensor for tensor in open_gguf(path).tensors}

        def tensor(name: str) -> Tensor:
            entry = stored[self.architecture.tensor_name(name)]
            values = memory.empty(*map(int, entry.shape[::-1]))
            places = np.arange(len(values))[self._row_order(name)]
            for rows in memory.chunks(values.shape):
                values.numpy()[places[rows]] = gguf.dequantize(entry.data[rows], entry.tensor_type)
            return values

        def weights(layer: Layer) -> Tensor:
            return tensor(_weight(layer))

        return self.source.network(weights, tensors=tensor), weights

    def _row_order(self, name: str) -> np.ndarray | slice:
        order = self.architecture.row_order(name)
        return slice(None) if order is None else order

    def _begin(self, path: Path, schemes: Mapping[str, Scheme]) -> gguf.GGUFWriter:
        """Write everything before the tensors' data, which must follow in the order listed."""
        writer = gguf.GGUFWriter(path, self.architecture.name)
        writer.add_name(Path(self.source.checkpoint.name).name)
        writer.add_quantized_by("bitbudget")
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_file_type(self._file_type(schemes))
        settings = read_json(self.source.checkpoint.folder / "config.json")
        settings.pop("_name_or_path", None)
        writer.add_string(CONFIG_KEY, json.dumps(settings, separators=(",", ":")))
        self.architecture.describe(writer)
        self.vocabulary.describe(writer)
        for name, array in self.architecture.extra_tensors.items():
            writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
        entries = [(name, self.source.shape(name), s) for name, s in self.untouched().items()]
        entries += [(_weight(x), (x.rows, x.cols), schemes[x.name]) for x in self.source.layers]
        for name, shape, scheme in entries:
            writer.add_tensor_info(
                self.architecture.tensor_name(name),
                shape,
                np.dtype(np.float32),  # says that the shape counts values and not bytes
                scheme.size_bytes(1, math.prod(shape)),
                gguf.GGMLQuantizationType[scheme.name],
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer

    def _file_type(self, schemes: Mapping[str, Scheme]) -> int:
        """The preset that front ends will display: that of the commonest type."""
        counts: Counter[str] = Counter()
        for layer in self.source.layers:
            counts[schemes[layer.name].name] += layer.parameters
        name = counts.most_common(1)[0][0]
        return gguf.LlamaFileType[
            "ALL_F32" if name == "F32" else f"MOSTLY_{_MOSTLY.get(name, name)}"
        ]


def _weight(layer: Layer) -> str:
    return f"{layer.name}.weight"


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().view(torch.uint8).numpy()


def _rows(encoded: Encoded) -> np.ndarray:
    return encoded.scheme.pack(encoded).view(len(encoded.codes), -1).numpy()
