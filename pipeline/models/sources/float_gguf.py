"""A float GGUF as a checkpoint of the model that llama.cpp runs, read a tensor at a time."""

import contextlib
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.gguf.reader import (
    GgufHeader,
    load_gguf_state_dict,
    read_gguf_metadata,
)

from pipeline.models.checkpoint import Checkpoint, temporary_folder
from pipeline.models.sources.computed import with_parameters
from pipeline.models.sources.gguf_config import ARCHITECTURES, Header, read_settings
from pipeline.models.sources.gguf_keys import Keys, NotUnderstood
from pipeline.models.sources.gguf_rope import FREQS, LONG, SHORT
from pipeline.models.sources.gguf_splits import RULES
from pipeline.models.sources.gguf_tensors import Place, find_places, restored
from pipeline.models.sources.gguf_tokenizer import PREFIX, read_tokenizer
from pipeline.support.errors import UserError, gist, out_of_memory
from pipeline.support.files import read_json, write_json
from pipeline.support.notes import Note, caveat

_FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}  # by ggml's numbers
# Beside an architecture's own keys and the tokenizer's, llama.cpp computes with these.
_OTHER_PREFIXES = ("prism.", "adapter.")
_UNSAVED = ("attn_implementation", "tie_word_embeddings")  # a config does not save them as given
_FORCED_RULES = {"qwen2": "qwen2", "qwen35moe": "qwen35"}  # by architecture, in AutoTokenizer


class GgufSource:
    """`described` has the config from which to build the module that `as_floats` needs."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.gguf
        self._name, self._file = checkpoint.name, checkpoint.gguf
        metadata, self._header = self._read_header()
        self._architecture = self._header.architecture
        self._empty = {
            info.name: torch.empty(info.shape, dtype=_FLOAT_TYPES[info.ggml_type], device="meta")
            for info in self._header.tensors
        }
        self.described = replace(checkpoint, folder=temporary_folder(self))
        with self._refusing():
            self._notes = self._write_companions(metadata)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # config validation and tokenizers raise types of their own
            if out_of_memory(error) or isinstance(error, OSError):
                raise
            reason = str(error) if isinstance(error, NotUnderstood) else gist(error)
            raise UserError(
                f"Cannot read {self._name} as llama.cpp does ({reason}). Give the Hugging Face "
                "model that it was made from."
            ) from None

    def _read_header(self) -> tuple[dict[str, Any], Any]:
        damaged = UserError(f"{self._name} is damaged or cut short. Download or copy it again.")
        quantized = UserError(
            f"{self._name} is already quantized. Start from a BF16, F16 or F32 GGUF, or from the "
            "original model."
        )
        try:
            lists = (f"{PREFIX}tokens", f"{PREFIX}merges")
            metadata, _ = read_gguf_metadata(str(self._file), lists)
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

    def _write_companions(self, metadata: dict[str, Any]) -> list[Note]:
        """The config, the tokenizer and the settings for generation. Returns notes."""
        architecture, folder = self._architecture, self.described.folder
        if architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise NotUnderstood(f"its architecture is {architecture}, and not one of {known}")
        for prefix in _OTHER_PREFIXES:
            Keys(metadata, prefix).refuse_unread()
        tokenizer = read_tokenizer(metadata)
        tokenizer.save_pretrained(folder)
        divisors = {x: self._load([x])[x] for x in (FREQS, SHORT, LONG) if x in self._empty}
        keys = Keys(metadata, f"{architecture}.")
        header = Header(architecture, keys, self._empty, divisors, len(tokenizer))
        settings, notes = read_settings(header)
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            settings[key] = getattr(tokenizer, key)
        config = transformers.AutoConfig.for_model(**settings, dtype=self._header.dtype)
        config.save_pretrained(folder)
        unsaved = {key: settings[key] for key in _UNSAVED if key in settings}
        write_json(folder / "config.json", read_json(folder / "config.json") | unsaved)
        rule = RULES.get(metadata.get(f"{PREFIX}pre", ""))
        if architecture in _FORCED_RULES and rule != RULES[_FORCED_RULES[architecture]]:
            notes.append(
                caveat(
                    f"AutoTokenizer splits text by Qwen's rule for any {config.model_type} model, "
                    "and this GGUF has another. Load an exported tokenizer with "
                    "TokenizersBackend."
                )
            )
        generation = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
        generation.pop("_from_model_config", None)
        # A chat model's turn may end with another token than its text does.
        ends = (metadata.get(f"{PREFIX}{end}_token_id") for end in ("eos", "eot", "eom"))
        if stops := list(dict.fromkeys(end for end in ends if end is not None)):
            generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        if suppressed := metadata.get(f"{PREFIX}suppress_tokens"):
            generation["suppress_tokens"] = suppressed
        write_json(folder / "generation_config.json", generation)
        return [
            caveat("The config and the tokenizer are rebuilt from the GGUF as llama.cpp reads it."),
            *notes,
        ]

    def as_floats(self, module: Any) -> Checkpoint:
        config, architecture = module.config, self._architecture
        with self._refusing():
            places = find_places(architecture, module, self._empty)
            empty = self._parameters(module, places)
            notes = self._notes + self._check_unread(places, config)

        def read(name: str) -> Tensor:
            stored = self._load(places[name].keys)
            return restored(architecture, config, places[name], stored).reshape(empty[name].shape)

        settings = self.described.settings | {"architectures": [type(module).__name__]}
        write_json(self.described.folder / "config.json", settings)
        groups = ({name: tensor} for name, tensor in empty.items())
        return with_parameters(replace(self.described, notes=tuple(notes)), module, groups, read)

    def _load(self, keys: Sequence[str]) -> dict[str, Tensor]:
        mapped = load_gguf_state_dict(self._header)  # anew, so that read pages do not stay resident
        return {key: mapped[key][...] for key in keys}

    def _parameters(self, module: Any, places: dict[str, Place]) -> dict[str, Tensor]:
        """Each on the meta device, and a tied one under its first name alone."""
        state, empty = module.state_dict(keep_vars=True), {}
        origins: dict[int, list[Place]] = {}
        for name, place in places.items():
            wanted = state[name]
            if place in origins.setdefault(id(wanted), []):
                continue
            origins[id(wanted)].append(place)
            tensor = restored(self._architecture, module.config, place, self._empty)
            if tensor.squeeze().shape != wanted.squeeze().shape:
                raise NotUnderstood(f"the shape of {place.keys[0]} does not fit its metadata")
            empty[name] = tensor.reshape(wanted.shape)
        for name, tensor in state.items():
            if isinstance(tensor, nn.Parameter) and id(tensor) not in origins:
                raise NotUnderstood(f"it has no tensor for {name}")
        return empty

    def _check_unread(self, places: dict[str, Place], config: Any) -> list[Note]:
        """A tensor that makes no parameter is refused, unless llama.cpp too runs without it."""
        read = {FREQS, SHORT, LONG, *(key for place in places.values() for key in place.keys)}
        depth, notes = config.num_hidden_layers, []
        borrowing = depth - getattr(config, "num_kv_shared_layers", 0)
        for key in (key for key in self._empty if key not in read):
            block = int(match[1]) if (match := re.match(r"blk\.(\d+)\.", key)) else -1
            if block >= depth and self._architecture.startswith("qwen35"):
                notes = [caveat("The GGUF's extra prediction layers reach only a GGUF export.")]
            elif not (borrowing <= block < depth and re.search(r"attn_(k|v|k_norm)\.", key)):
                raise NotUnderstood(f"{self._architecture} has no place for {key}")
        return notes
