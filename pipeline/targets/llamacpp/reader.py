"""A GGUF export, read as the transformers model that it stands for."""

import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoConfig

from pipeline.formats.registry import NAMED_SCHEMES
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.pretrained import empty_model
from pipeline.models.sources.gguf_config import ARCHITECTURES, Header, read_settings
from pipeline.models.sources.gguf_keys import Keys, NotUnderstood
from pipeline.models.sources.gguf_rope import FREQS, LONG, SHORT
from pipeline.support.errors import UserError, gist
from pipeline.support.notes import caveat
from pipeline.targets.gguf_container import (
    CONFIG_KEY,
    FLOAT_TYPES,
    STOP_KEYS,
    Container,
    block_of,
    parts_of,
    projector_of,
    row_order,
)
from pipeline.targets.llamacpp.arithmetic import input_rounding
from pipeline.targets.llamacpp.memory import cache_options
from pipeline.targets.llamacpp.pieces import (
    TOWERS,
    TRACE_KEY,
    TRANSFORMS,
    Piece,
    as_rows,
    named_piece,
    parse_trace,
)
from pipeline.targets.llamacpp.proof import prove
from pipeline.targets.llamacpp.server import serving
from pipeline.targets.serving import FLOAT_CACHE
from pipeline.targets.stored import Outputs, Responder, Stored

_HEAD = "output.weight"
# The architectures whose tensors lie in another tool's file as their names say.
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "nemotron")
_READ_BY_NAME = (
    "llama",
    "qwen2",
    "qwen3",
    "gpt2",
    "phi3",
    "stablelm",
    "starcoder2",
    *_NORMS_PLUS_ONE,
)
Found = Sequence[tuple[Container, Piece]]


class GgufFile(Stored):
    """Each of the model's tensors is gathered from its pieces. A file records those that were
    traced, and any others follow from the tensors' names.

    `untraced` gives the tensors that the file lacks, or holds in a form that only llama.cpp reads.
    """

    input_rounding = staticmethod(input_rounding)

    def __init__(
        self, path: Path, untraced: Callable[[str], Tensor] | None = None, trace: str | None = None
    ) -> None:
        """`trace` is that of the model's template, for a file that another tool made from it."""
        super().__init__(path)
        self._untraced, self._file = untraced, Container(path)
        self._files = [self._file]
        self._traced: dict[str, list[tuple[Container, Piece]]] = defaultdict(list)
        self._facts = self._add_trace(self._file, trace or self._file.field(TRACE_KEY))
        if self._facts.get("projector") and trace:
            self.notes.append(
                caveat("The vision tower is in another file, so only text can be measured.")
            )
        elif self._facts.get("projector"):
            self._files.append(tower := Container(_projector_beside(path)))
            self._add_trace(tower, tower.field(TRACE_KEY))

    def _add_trace(self, file: Container, text: str | None) -> dict[str, Any]:
        if not text:
            return {}
        pieces, facts = parse_trace(text, file.path)
        for piece in pieces:
            if piece.tensor not in file.types:
                raise UserError(
                    f"{file.path} lacks {piece.tensor}. If it is a file of this model, give the "
                    "float GGUF that it was made from as target.template."
                )
            self._traced[piece.parameter].append((file, piece))
        return facts

    def prove(self, ours: Outputs, batches: Sequence[Any]) -> str | None:
        """On a text of its own, since llama.cpp's programs take no token ids."""
        return prove(self.path, self._facts.get("class"), ours)

    def serve(
        self, context: int, cache: str, tokenizer: Any
    ) -> AbstractContextManager[Responder | None]:
        options = () if cache == FLOAT_CACHE else cache_options(cache)
        return serving(parts_of(self.path)[0], context, tokenizer, *options)

    def schemes(self) -> dict[str, str]:
        return {k: v for f in self._files for k, v in f.types.items() if len(f.shapes[k]) > 1}

    def encoded(self, layer: Layer) -> Encoded:
        found = self._find(layer.parameter)
        if not found or not _holds_rows_of(found[0][1], layer):
            return self.unquantized(layer)
        if (kind := found[0][0].types[found[0][1].tensor]) not in NAMED_SCHEMES:
            raise UserError(f"{layer.name} in {self.path} is {kind}, which only llama.cpp runs.")
        blocks = _gather(found, (layer.expert or 0) * layer.rows, layer.rows)
        return NAMED_SCHEMES[kind].unpack(
            blocks.view(torch.uint8).flatten(), layer.rows, layer.cols
        )

    def tensor(self, name: str) -> Tensor:
        if not (found := self._find(name)):
            if self._untraced is None:
                raise UserError(
                    f"{self.path} holds {name} in no form that can be read back. Run the file in "
                    "llama.cpp, or pass the original model as `model=`."
                )
            return self._untraced(name)
        file, piece = found[0]
        blocks = _gather(found, 0, math.prod(piece.shape) // piece.width)
        if (kind := file.types[piece.tensor]) not in FLOAT_TYPES:
            rows = blocks.flatten(1).numpy()
            blocks = torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))
        return TRANSFORMS[piece.transform][1](blocks.float()).view(piece.shape)

    def own_head(self) -> Encoded | None:
        if (kind := self._file.types.get(_HEAD)) is None:
            return None
        data = self._file.data(_HEAD).view(torch.uint8)
        return NAMED_SCHEMES[kind].unpack(data, *self._file.shapes[_HEAD])

    def skeleton(self, model: nn.Module | None) -> Any:
        built = self._empty_model() if model is None else model
        state = {k: t for k, t in built.state_dict().items() if isinstance(t, Tensor)}

        def own(name: str) -> Tensor:
            if state[name].is_meta:
                return GgufFile(self.path).tensor(name)  # which refuses
            self.notes.append(
                caveat(f"{name} cannot be read from the file, so it is the model's own.")
            )
            return state[name]

        self._untraced = self._untraced or own
        return built

    def _empty_model(self) -> Any:
        file = self._file
        try:
            text = file.field(CONFIG_KEY)
            config = _parse_config(text) if text else self._config_in_llama_cpp()
        except Exception as error:  # config validation raises types of its own
            raise UserError(
                f"Cannot tell which transformers model {self.path} is ({gist(error)}). Build it "
                "yourself, and pass it as `model=`."
            ) from None
        tied = self._facts.get("tied", _HEAD not in file.types)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
        vars(config).pop("quantization_config", None)
        built = empty_model(config, self._facts.get("class"), self.path)
        stops = [file.field(f"tokenizer.ggml.{kind}_token_id") for kind in STOP_KEYS]
        built.generation_config.eos_token_id = [i for i in stops if i is not None] or None
        return built

    def _config_in_llama_cpp(self) -> Any:
        """For another tool's file."""
        from transformers.integrations.gguf.reader import read_gguf_metadata  # slow to import

        file, kind = self._file, self._file.architecture
        if not (kind in _READ_BY_NAME or (self._facts and kind in ARCHITECTURES)):
            raise NotUnderstood(f"only {', '.join(_READ_BY_NAME)} are known by their keys")
        keys = Keys(read_gguf_metadata(str(parts_of(self.path)[0]), ())[0], f"{kind}.")
        divisors = {name: file.data(name) for name in (FREQS, SHORT, LONG) if name in file.types}
        tokens = file.shapes["token_embd.weight"][0]
        settings, notes = read_settings(Header(kind, keys, file.types, divisors, tokens))
        self.notes += notes
        return AutoConfig.for_model(**settings)

    def _find(self, parameter: str) -> Found:
        if self._facts:
            if parameter not in self._traced and self._lacks(parameter):
                raise self._lacking(parameter)
            return [] if parameter in self._facts["partial"] else self._traced.get(parameter, [])
        file, kind = self._file, self._file.architecture
        name = self._names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        if name not in file.types:
            raise self._lacking(parameter)
        head_width = file.field(f"{kind}.attention.key_length") or (
            file.field(f"{kind}.embedding_length") // file.field(f"{kind}.attention.head_count")
        )
        shape = file.shapes[name]
        order = row_order(kind, parameter, shape[0], head_width)
        piece = named_piece(parameter, name, shape, math.prod(shape[1:]), order)
        adds_one = kind in _NORMS_PLUS_ONE and name.endswith("norm.weight")
        return [(file, replace(piece, transform="plus one") if adds_one else piece)]

    def _lacks(self, parameter: str) -> bool:
        """Whether it is of a block or a head that the file has not, in any form."""
        file = self._file
        if parameter.endswith("lm_head.weight"):
            return _HEAD not in file.types
        block = re.search(r"\.(\d+)\.", parameter)
        blocks = file.field(f"{file.architecture}.block_count")
        return bool(block and int(block[1]) >= blocks and not TOWERS.search(parameter))

    def _lacking(self, parameter: str) -> UserError:
        return UserError(f"{self.path} lacks {parameter}. Give a whole export of this model.")

    @cached_property
    def _names(self) -> gguf.TensorNameMap:
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if (kind := self._file.architecture) not in known:
            raise UserError(
                f"{self.path} has the unknown architecture {kind!r}. Run it in llama.cpp."
            )
        return gguf.get_tensor_name_map(known[kind], self._file.field(f"{kind}.block_count"))


def _holds_rows_of(piece: Piece, layer: Layer) -> bool:
    is_stack = layer.expert is not None
    return piece.width == layer.cols and (is_stack or math.prod(piece.shape) == layer.parameters)


def _projector_beside(path: Path) -> Path:
    """Its own, or the one that a family of sizes shares."""
    beside = list(path.parent.glob("mmproj*.gguf"))
    if projector_of(path) not in beside and len(beside) != 1:
        raise UserError(f"{path} needs {projector_of(path).name} beside it. Copy both.")
    return beside[0] if len(beside) == 1 else projector_of(path)


def _parse_config(text: str) -> Any:
    """transformers has its own spelling of infinity, which it reads only from a file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, "utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _gather(found: Found, start: int, count: int) -> Tensor:
    """Rows of a parameter, [count, blocks, a block's bytes or a float]. Absent ones are zeros."""
    gathered = None
    for file, piece in found:
        span, _ = block_of(file.types[piece.tensor])
        data, shape = file.data(piece.tensor), file.shapes[piece.tensor]
        if piece.transposed:
            data = as_rows(data, shape, piece.width, transposed=True)
        data = data.reshape(math.prod(shape) // piece.width, piece.width // span, -1)
        rows = piece.rows.values() - start
        wanted = (rows >= 0) & (rows < count)
        blocks = data[piece.places.values()[wanted]]
        if piece.columns:
            blocks = blocks[:, (piece.columns.values()[::span] // span).argsort()]
        if gathered is None:
            gathered = data.new_zeros(count, *data.shape[1:])
        gathered[rows[wanted]] = blocks.to(gathered.dtype)
    assert gathered is not None
    return gathered
