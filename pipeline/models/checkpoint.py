"""A Hugging Face checkpoint on disk: found, and checked before any work starts."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.console import log
from pipeline.errors import UserError, gist
from pipeline.files import read_json

if TYPE_CHECKING:  # a run that is already up to date never imports torch
    from torch import Tensor

_INDEX = "model.safetensors.index.json"
# Everything besides weights and config.json that defines the model for its users.
_COMPANIONS = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "spiece.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "LICENSE*",
)


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: "BF16", "F16", "F32"...


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the hub's commit
    shards: tuple[Path, ...]
    tensors: dict[str, StoredTensor]
    gguf: Path | None = None  # the file, if the model is a float GGUF

    @property
    def plain(self) -> bool:
        """Whether `folder` holds the model as float safetensors, which any tool can read."""
        return bool(self.shards) and all(shard.suffix == ".safetensors" for shard in self.shards)

    @property
    def size_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards)

    @property
    def settings(self) -> dict[str, Any]:
        """config.json, as an export of the model starts from it."""
        return read_json(self.folder / "config.json")

    def load(self, keys: Sequence[str]) -> dict[str, "Tensor"]:
        """Each shard is opened once, since its index takes longer to read than an expert."""
        from pipeline.tensorfiles import load_tensors

        tensors: dict[str, Tensor] = {}
        for file in {self.tensors[key].file for key in keys}:
            tensors |= load_tensors(file, *(key for key in keys if self.tensors[key].file == file))
        return tensors

    @property
    def companions(self) -> list[Path]:
        found = {path for pattern in _COMPANIONS for path in self.folder.glob(pattern)}
        return sorted(path for path in found if path.is_file())

    def copy_companions(self, folder: Path) -> None:
        for companion in self.companions:
            destination = folder / companion.relative_to(self.folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(companion, destination)


def find_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    folder, commit = Path(name), None
    if folder.is_file():
        raise UserError(f"model.path={name} is a file. Give the folder that holds config.json.")
    if not folder.is_dir():
        folder = _download(name, revision)
        commit = folder.name
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{name} holds an adapter, which cannot be applied here. Merge it with peft's "
            "`merge_and_unload()` and save the result in a new folder; or, for a base model that "
            "lies beside it, move adapter_config.json away."
        )
    if not (folder / "config.json").is_file():
        raise UserError(f"{name} has no config.json. Give a Hugging Face model's folder or name.")
    shards = _shards(name, folder)
    return Checkpoint(name, folder.resolve(), commit, shards, _headers(shards))


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import IncompleteSnapshotError
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    wanted = ["config.json", "adapter_config.json", "model*.safetensors", _INDEX, *_COMPANIONS]
    try:
        if try_to_load_from_cache(name, "config.json", revision=revision):
            disable_progress_bars()
        else:
            enable_progress_bars()
        download = partial(snapshot_download, name, revision=revision)
        try:
            return Path(download(allow_patterns=[*wanted, "README.md"]))
        except IncompleteSnapshotError:  # offline, and the cache may lack only the model card
            folder = Path(download(allow_patterns=wanted, local_files_only=True))
            log.warning(f"{name}'s README.md is not cached, so a GGUF will name no licence.")
            return folder
    except Exception as error:  # the hub client and its HTTP library raise many unrelated types
        raise UserError(
            f"model.path={name} is neither a folder nor a model that the Hugging Face hub serves "
            f"({gist(error)}). Check the name and network; for a gated model run `hf auth login`."
        ) from None


def _shards(name: str, folder: Path) -> tuple[Path, ...]:
    if (folder / "model.safetensors").is_file():
        return (folder / "model.safetensors",)
    if not (folder / _INDEX).is_file():
        raise UserError(
            f"{name} has neither model.safetensors nor {_INDEX}. Pickled weights (.bin, .pt) are "
            "never loaded: save the model again with `save_pretrained`."
        )
    index = read_json(folder / _INDEX)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise UserError(f"{folder / _INDEX} has no weight_map. Download the model again.")
    shards = tuple(folder / str(file) for file in sorted(set(index["weight_map"].values())))
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{name} lacks {', '.join(missing)}. Download or copy the model again.")
    return shards


def _headers(shards: tuple[Path, ...]) -> dict[str, StoredTensor]:
    tensors = {}
    for shard in shards:
        try:
            with safe_open(shard, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(key)
                    tensors[key] = StoredTensor(shard, tuple(view.get_shape()), view.get_dtype())
        except SafetensorError as error:
            raise UserError(f"{shard} is damaged ({error}). Download or copy it again.") from None
    return tensors


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    remedy = "Save the model's tokenizer into its folder."
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(
            f"Cannot load the tokenizer of {checkpoint.name} ({gist(error)}). {remedy}"
        ) from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # built from no files at all
        raise UserError(f"{checkpoint.name} has no tokenizer files. {remedy}")
    return tokenizer


def load_image_processor(checkpoint: Checkpoint) -> Any:
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(
            checkpoint.folder, backend="pil", trust_remote_code=False
        )
    except Exception as error:
        raise UserError(
            f"Cannot load the image processor of {checkpoint.name} ({gist(error)}). Save its "
            "preprocessor_config.json into its folder."
        ) from None
