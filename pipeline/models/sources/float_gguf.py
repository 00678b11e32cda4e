"""A float GGUF as a checkpoint, by transformers' own tables and a tensor at a time."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as older_loader
from transformers.integrations.gguf.reader import (
    GgufHeader,
    load_gguf_state_dict,
    read_gguf_metadata,
)
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported

from pipeline.errors import UserError, gist, out_of_memory
from pipeline.files import read_json, write_json
from pipeline.models.checkpoint import Checkpoint, StoredTensor, temporary_folder
from pipeline.models.model import state_of
from pipeline.models.sources.computed import with_parameters
from pipeline.models.weights import ShardReader
from pipeline.tensorfiles import TYPES

_FLOAT_TYPES = {0: "F32", 1: "F16", 30: "BF16"}  # by ggml's numbers
_REMEDY = "Give the Hugging Face model that it was made from."
# Each parameter on the meta device, a way to read it, and the file's tensors that make none.
Parameters = tuple[dict[str, Tensor], Callable[[str], Tensor], list[str]]


class GgufSource:
    """`described` has the config from which to build the module that `as_floats` needs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.gguf
        self._name, self._file = checkpoint.name, checkpoint.gguf
        self._metadata, self._header = self._read_header()
        self._stored = {
            tensor.name: StoredTensor(self._file, tensor.shape, _FLOAT_TYPES[tensor.ggml_type])
            for tensor in self._header.tensors
        }
        self.described = replace(checkpoint, folder=temporary_folder(self))
        try:
            self._write_companions()
        except Exception as error:  # config validation and tokenizers raise types of their own
            if out_of_memory(error):
                raise
            raise self._refusal(gist(error)) from None

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"transformers cannot read {self._name} ({reason}). {_REMEDY}")

    def _read_header(self) -> tuple[dict[str, Any], Any]:
        damaged = UserError(f"{self._name} is damaged or cut short. Download or copy it again.")
        quantized = UserError(
            f"{self._name} is already quantized. Start from a BF16, F16 or F32 GGUF, or from the "
            "original model."
        )
        try:
            metadata, _ = read_gguf_metadata(str(self._file))
        except (ValueError, struct.error, OverflowError):
            raise damaged from None
        if "split.count" in metadata and metadata["split.count"] > 1:
            raise UserError(
                f"{self._name} is one of several parts. Join them with `llama-gguf-split --merge`."
            )
        try:
            header = GgufHeader.from_file(str(self._file))
        except ValueError:  # blocks of a type that transformers does not know
            raise quantized from None
        if header.dtype is None:
            raise quantized
        end = max((tensor.offset + tensor.nbytes for tensor in header.tensors), default=0)
        if header.data_start + end > self._file.stat().st_size:
            raise damaged
        return metadata, header

    def _write_companions(self) -> None:
        # transformers is shown the file alone, or it would take a tokenizer that lies beside it.
        folder = self.described.folder
        link = folder / "model.gguf"
        link.symlink_to(self._file)
        self._read_settings, _ = transformers.PreTrainedConfig.get_config_dict(
            folder, gguf_file=link.name
        )
        tokenizer = transformers.TokenizersBackend.from_pretrained(folder, gguf_file=link.name)
        link.unlink()
        tokenizer.save_pretrained(folder)
        config = transformers.AutoConfig.for_model(**self._read_settings)
        config.dtype = self._header.dtype
        config.save_pretrained(folder)
        _drop_invented_tokens(folder / "tokenizer.json", config.get_text_config().vocab_size)
        # A chat model's turn may end with another token than its text does.
        ends = (
            self._metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")
        )
        generation = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
        if len(stops := list(dict.fromkeys(end for end in ends if end is not None))) > 1:
            generation["eos_token_id"] = stops
        generation.pop("_from_model_config", None)
        write_json(folder / "generation_config.json", generation)

    def as_floats(self, module: Any) -> Checkpoint:
        if is_gguf_arch_supported(self._header.architecture):
            empty, read, unread = self._by_conversions(module)
        else:
            empty, read, unread = self._by_processor(module)
        for name, tensor in state_of(module).items():
            if isinstance(tensor, torch.nn.Parameter) and name not in empty:
                raise self._refusal(f"it finds no {name}")
        notes = self._notes(unread, module.config.get_text_config())
        settings = self.described.settings | {"architectures": [type(module).__name__]}
        write_json(self.described.folder / "config.json", settings)
        groups = ({name: tensor} for name, tensor in empty.items())
        return with_parameters(replace(self.described, notes=notes), module, groups, read)

    def _load(self, keys: Sequence[str]) -> dict[str, Tensor]:
        mapped = load_gguf_state_dict(self._header)  # anew, so that read pages do not stay resident
        return {key: mapped[key][...] for key in keys}

    def _by_conversions(self, module: Any) -> Parameters:
        """transformers reads its newer architectures by the same kind of rules as safetensors."""
        rules = get_gguf_conversion_mapping(self._header.architecture, module.config)
        file = replace(self.described, tensors=self._stored, reader=self._load)
        shards = ShardReader(file, module, rules)
        return shards.empty, shards.read, shards.unused

    def _by_processor(self, module: Any) -> Parameters:
        """For the others it has a map of names, and a processor that undoes llama.cpp's layouts."""
        kind = older_loader.TENSOR_PROCESSORS.get(self._header.architecture)
        processor = (kind or older_loader.TensorProcessor)(self._read_settings)
        try:
            names = older_loader.get_gguf_hf_weights_map(module, processor)
        except NotImplementedError as error:
            raise self._refusal(gist(error)) from None
        sources: dict[str, list[str]] = {}
        unread, state = [], module.state_dict()
        for key in self._stored:
            if name := names.get(key) or names.get(key.removesuffix(".weight")):
                sources.setdefault(name, []).append(key)
            else:
                unread.append(key)
        empty = {}
        for name, keys in sources.items():
            if sum(math.prod(self._stored[key].shape) for key in keys) != state[name].numel():
                raise self._refusal(f"the config that it makes does not fit {keys[0]}")
            dtype = TYPES[self._stored[keys[0]].dtype]
            empty[name] = torch.empty(state[name].shape, dtype=dtype, device="meta")

        def read(name: str) -> Tensor:
            made: dict[str, Tensor] = {}  # a processor puts fused experts here itself
            for key, tensor in self._load(sources[name]).items():
                result = processor.process(
                    weights=tensor.float().numpy(),
                    name=key,
                    tensor_key_mapping=names,
                    parsed_parameters={"tensors": made},
                )
                if result.name:
                    made[name] = torch.from_numpy(result.weights)
            if name not in made or made[name].shape != empty[name].shape:
                raise self._refusal(f"it makes no {name} of the right shape")
            return made[name].to(empty[name].dtype)

        return empty, read, unread

    def _notes(self, unread: list[str], config: Any) -> tuple[str, ...]:
        """A tensor that transformers would drop is refused, unless the model runs without it."""
        rope = [key for key in unread if key.startswith("rope_")]
        in_blocks = [key for key in unread if key.startswith("blk.")]
        heads = [key for key in in_blocks if int(key.split(".")[1]) >= config.num_hidden_layers]
        if others := [key for key in unread if key not in (*rope, *heads)]:
            raise self._refusal(f"it has no place for {others[0]}")
        scaling = f"{self._header.architecture}.rope.scaling.type"
        read_as = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if self._metadata.get(scaling, "none") not in ("none", read_as):
            rope.append(scaling)
        notes = ["transformers rebuilt the config and the tokenizer from the GGUF's metadata."]
        if rope:
            notes.append(
                f"transformers does not read the GGUF's rope scaling ({', '.join(rope)}), so the "
                "model is measured without it, and an export may differ from the source, most of "
                "all on long texts. Prefer the Hugging Face model that it was made from."
            )
        if heads:
            notes.append("transformers does not read the GGUF's extra prediction layers.")
        return tuple(notes)


def _drop_invented_tokens(path: Path, rows: int) -> None:
    """transformers adds its own defaults, such as <|endoftext|>, past the embedding's last row."""
    tokenizer = read_json(path)
    added = [token for token in tokenizer["added_tokens"] if token["id"] < rows]
    write_json(path, tokenizer | {"added_tokens": added})
