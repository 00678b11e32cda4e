"""`target=llamacpp`: one GGUF file."""

import json
import math
import tempfile
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from pipeline.console import progress
from pipeline.errors import UserError, gist
from pipeline.files import read_json
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.registry import NAMED_SCHEMES, parse_scheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.pretrained import empty_model
from pipeline.targets.base import Encoder, Schemes, Target, Tensors
from pipeline.targets.gguf_architecture import Architecture
from pipeline.targets.gguf_file import STOP_KEYS, open_gguf, row_order
from pipeline.targets.gguf_vocabulary import Vocabulary
from pipeline.targets.stored import Stored
from pipeline.tensorfiles import TYPES

CONFIG_KEY = "bitbudget.config"  # config.json, from which `pipeline.load` builds the model
_F16, _F32 = FLOAT_SCHEMES[torch.float16], FLOAT_SCHEMES[torch.float32]
# IQ4_NL has Q4_0's size and less error, and the ternary types need a model trained for them.
_DEFAULTS = [name for name in GGML_SCHEMES if name not in ("Q4_0", "TQ1_0", "TQ2_0")]
_PRESETS = {"F32": "ALL_F32", **{name: f"MOSTLY_{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")}}


class GgufFile(Stored):
    """A file of one of the architectures that this target writes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        file = open_gguf(path)
        self._fields, self._tensors = file.fields, {t.name: t for t in file.tensors}
        self._kind = self._field("general.architecture")

    def schemes(self) -> dict[str, str]:
        return {name: t.tensor_type.name for name, t in self._tensors.items() if len(t.shape) > 1}

    def encoded(self, layer: Layer) -> Encoded:
        rows, stored_as = self._rows(layer.parameter)
        if stored_as.name not in NAMED_SCHEMES:
            raise UserError(
                f"{layer.name} in {self.path} is {stored_as.name}, which only llama.cpp runs."
            )
        blob = torch.from_numpy(rows).view(torch.uint8).flatten()
        return NAMED_SCHEMES[stored_as.name].unpack(blob, layer.rows, layer.cols)

    def tensor(self, name: str) -> Tensor:
        return torch.from_numpy(gguf.dequantize(*self._rows(name)))

    def skeleton(self, model: nn.Module | None) -> Any:
        if model is not None:
            return model
        scales_rope = any("rope.scaling" in key for key in self._fields)
        try:
            if text := self._field(CONFIG_KEY):
                config = AutoConfig.for_model(**json.loads(text))
            elif scales_rope or "rope_freqs.weight" in self._tensors:
                raise ValueError("it scales RoPE")
            else:  # another tool's file
                config = AutoConfig.from_pretrained(self.path.parent, gguf_file=self.path.name)
        except Exception as error:  # config validation raises types of its own
            raise UserError(
                f"Cannot tell which transformers model {self.path} is ({gist(error)}). Build it "
                "yourself, and pass it as `model=`."
            ) from None
        config.tie_word_embeddings = "output.weight" not in self._tensors
        vars(config).pop("quantization_config", None)
        built = empty_model(config, None, self.path)
        stops = [self._field(f"tokenizer.ggml.{kind}_token_id") for kind in STOP_KEYS]
        built.generation_config.eos_token_id = [i for i in stops if i is not None] or None
        return built

    def _field(self, key: str) -> Any:
        return self._fields[key].contents() if key in self._fields else None

    @cached_property
    def _names(self) -> gguf.TensorNameMap:
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if self._kind not in known:
            raise UserError(
                f"{self.path} has the unknown architecture {self._kind!r}. Run it in llama.cpp."
            )
        return gguf.get_tensor_name_map(known[self._kind], self._field(f"{self._kind}.block_count"))

    def _rows(self, parameter: str) -> tuple[np.ndarray, gguf.GGMLQuantizationType]:
        """A copy of the tensor's rows in transformers' order, and its type."""
        name = self._names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name not in self._tensors:
            raise UserError(f"{self.path} lacks {parameter}. Give a whole export of this model.")
        stored, kind = self._tensors[name], self._kind
        head_width = self._field(f"{kind}.attention.key_length") or (
            self._field(f"{kind}.embedding_length") // self._field(f"{kind}.attention.head_count")
        )
        order = row_order(kind, parameter, len(stored.data), head_width)
        rows = stored.data if order is None else stored.data[order.argsort()]
        return np.array(rows), stored.tensor_type


class LlamaCpp(Target):
    name = "llamacpp"
    file = "model.gguf"
    reader = GgufFile
    snippet = "sh\nllama-cli -m model.gguf"

    def prepare(self) -> None:
        source = self.source
        self._require_plain_language_model()
        try:
            self.architecture, self.vocabulary = Architecture(source), Vocabulary(source)
        except UserError as error:
            if any(layer.transposed for layer in source.layers):  # compressed-tensors has no Conv1D
                raise UserError(str(error).replace("=transformers", "=native")) from None
            raise
        self.notes += self.architecture.notes + self.vocabulary.notes
        for name, scheme in self.untouched().items():
            if scheme.bits < source.untouched[name].bits:
                self.notes.append(f"{name} is rounded to {scheme.name}, and not searched.")

    def defaults(self) -> list[Scheme]:
        halved = [_F16] if self.source.head.original.bits > 16 else []
        return [*map(parse_scheme, _DEFAULTS), *halved]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        return scheme.name in NAMED_SCHEMES and scheme.fits(layer.cols)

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

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        writer = self._begin(path, schemes)
        try:
            for array in self.architecture.extra_tensors.values():
                writer.write_tensor_data(array)
            for name, scheme in self.untouched().items():
                tensor = tensors(name).to(TYPES[scheme.name])
                if not tensor.isfinite().all():
                    raise UserError(f"{name} is not finite in {scheme.name}. Use another target.")
                writer.write_tensor_data(self._reordered(name, tensor).view(torch.uint8).numpy())
            for layer in progress(self.source.layers, "quantize"):
                # Each row is packed alone, so its scales move with it.
                rows = schemes[layer.name].pack(encoder(layer)).view(layer.rows, -1)
                writer.write_tensor_data(self._reordered(layer.parameter, rows).numpy())
        finally:
            writer.close()

    def _reordered(self, name: str, rows: Tensor) -> Tensor:
        order = self.architecture.row_order(name)
        return rows.contiguous() if order is None else rows[order]

    def _begin(self, path: Path, schemes: Schemes) -> gguf.GGUFWriter:
        """Write everything before the tensors' data, which must follow in the order listed."""
        assert self.source.checkpoint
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
        entries += [(x.parameter, (x.rows, x.cols), schemes[x.name]) for x in self.source.layers]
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

    def _file_type(self, schemes: Schemes) -> int:
        """The preset that front ends will display: that of the commonest type."""
        counts: Counter[str] = Counter()
        for layer in self.source.layers:
            counts[schemes[layer.name].name] += layer.parameters
        name = counts.most_common(1)[0][0]
        return gguf.LlamaFileType[_PRESETS.get(name, f"MOSTLY_{name}")]
