"""A model's files on disk: found, and checked before any work starts.

Finding them needs no torch. `models/sources` then makes whatever is not float safetensors look so.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pipeline.models import folders
from pipeline.support.console import shell_command
from pipeline.support.errors import UserError, gist
from pipeline.support.files import read_json
from pipeline.support.notes import Note, caveat

if TYPE_CHECKING:  # a run that is already up to date never imports torch
    from torch import Tensor

TORCHVISION = "If it is there, install torchvision, which older releases of transformers need."


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: "BF16", "F16", "F32"...
    same_as: str | None = None  # an earlier key for the same bytes, as in a pickle of tied tensors


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path  # with config.json and the companions. A GGUF is its own until it is opened.
    revision: str | None  # the hub's commit
    shards: tuple[Path, ...]  # every file that decides the weights
    tensors: dict[str, StoredTensor]  # until the model is opened, only those in safetensors
    gguf: Path | None = None  # the file, if the model is a float GGUF
    adapter: "Checkpoint | None" = None  # its own files. The opened model has it merged.
    base: str | None = None  # the hub's name for the adapter's base, unless that is local
    places: tuple[Path, ...] = ()  # the user's own folders or file, which no run may replace
    reader: Callable[[Sequence[str]], dict[str, "Tensor"]] | None = None  # if not safetensors'
    notes: tuple[Note, ...] = ()
    mxfp4: bool = False  # whether its experts were decoded from that type

    @property
    def plain(self) -> bool:
        """Whether `folder` holds the opened model as float safetensors, which any tool can read."""
        return bool(self.shards) and self.reader is None

    @property
    def size_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards if shard.suffix != ".json")

    @property
    def settings(self) -> dict[str, Any]:
        """config.json, as an export of the model starts from it."""
        settings = read_json(self.folder / "config.json")
        for section in (settings, settings.get("text_config") or {}):
            section.pop("quantization_config", None)
        return settings

    def load(self, keys: Sequence[str]) -> dict[str, "Tensor"]:
        """Each shard is opened once, since its index takes longer to read than an expert."""
        from pipeline.support.tensorfiles import load_tensors

        if self.reader:
            return self.reader(keys)
        tensors: dict[str, Tensor] = {}
        for file in {self.tensors[key].file for key in keys}:
            tensors |= load_tensors(file, *(key for key in keys if self.tensors[key].file == file))
        return tensors

    @property
    def companions(self) -> list[Path]:
        return sorted(self._companions().values())

    def copy_companions(self, folder: Path) -> None:
        folders.copy_files(self._companions(), folder)

    def _companions(self) -> dict[Path, Path]:
        if self.adapter:
            return folders.adapted_companions(self.folder, self.adapter.folder)
        return folders.companions(self.folder)


def temporary_folder(owner: object) -> Path:
    """For a config and companions that no folder holds as they are. It lasts as long as `owner`."""
    folder = Path(tempfile.mkdtemp(prefix="bitbudget-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


def find_checkpoint(
    name: str, revision: str | None = None, *, headers_only: bool = False
) -> Checkpoint:
    """With `headers_only`, no weights are fetched from the hub, and those left out read as 0."""
    place, commit = folders.locate(name, revision, headers_only=headers_only)
    if place.is_file():
        return _find_gguf(name, place, commit)
    if (place / folders.ADAPTER_CONFIG).exists():
        return _find_adapter(name, place, commit, headers_only)
    return _find_weights(name, place, commit)


def _find_gguf(name: str, file: Path, commit: str | None) -> Checkpoint:
    with file.open("rb") as opened:
        if opened.read(4) != b"GGUF":  # the hub's cache holds files without their suffixes
            raise UserError(
                f"model.path={name} is a file, and no GGUF. Give the folder that holds config.json."
            )
    return Checkpoint(name, file, commit, (file,), {}, gguf=file, places=(file,))


def _find_weights(name: str, folder: Path, commit: str | None) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise UserError(
            f"{name} has no config.json. Give a Hugging Face model's folder or name, or one GGUF "
            f"file, as in {name}/model-bf16.gguf."
        )
    shards = folders.weight_files(folder)
    if not shards:
        raise UserError(
            f"{name} has no model.safetensors, no pytorch_model.bin and no index of their shards. "
            "Save the model again with `save_pretrained`."
        )
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{name} lacks {', '.join(missing)}. Download or copy the model again.")
    return Checkpoint(name, folder, commit, shards, _headers(shards), places=(folder,))


def _find_adapter(name: str, folder: Path, commit: str | None, headers_only: bool) -> Checkpoint:
    """The base model, with the adapter that is to be merged into it."""
    weights = folders.adapter_file(folder)
    if weights is None:
        _refuse_mlx_adapter(name, folder)
        raise UserError(
            f"{name} has {folders.ADAPTER_CONFIG}, but no adapter_model.safetensors or .bin. Save "
            "the adapter again or, if it is merged already, move that file away."
        )
    adapter = Checkpoint(name, folder, commit, (weights,), _headers((weights,)))
    configs = [folder / folders.ADAPTER_CONFIG, *folder.glob("config.json")]
    if folders.weight_files(folder):
        base, base_name = _find_weights(name, folder, commit), None
        origin = "the weights that lie beside it"
    else:
        base = _find_base(adapter, headers_only)
        base_name = base.name if base.revision else None
        origin = f"{base_name} at {base.revision}" if base_name else "its local base"
    return replace(
        base,
        name=name,
        revision=commit,
        shards=(*base.shards, weights, *configs),
        adapter=adapter,
        base=base_name,
        places=(base.folder, folder),
        notes=(
            caveat(f"The adapter is merged into {origin}, and the result counts as the original."),
        ),
    )


def _refuse_mlx_adapter(name: str, folder: Path) -> None:
    options = read_json(folder / folders.ADAPTER_CONFIG)
    if isinstance(options, dict) and "lora_parameters" in options:
        words = ["mlx_lm.fuse", "--model", str(options.get("model", "BASE"))]
        words += ["--adapter-path", str(folder), "--save-path", "fused", "--dequantize"]
        raise UserError(
            f"{name} is an adapter of mlx-lm, and only peft's can be merged. Merge it with "
            f"`{shell_command(words)}`, and set model.path=./fused."
        )


def _find_base(adapter: Checkpoint, headers_only: bool) -> Checkpoint:
    path = adapter.folder / folders.ADAPTER_CONFIG
    options = read_json(path)
    remedy = f"Set base_model_name_or_path in {path} to the base model's folder or hub name."
    name = options.get("base_model_name_or_path") if isinstance(options, dict) else None
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter {adapter.name} names no base model. {remedy}")
    if not Path(name).exists() and (adapter.folder / name).is_dir():
        name = str(adapter.folder / name)
    try:
        folder, commit = folders.locate(name, options.get("revision"), "Its base ", headers_only)
        if (folder / folders.ADAPTER_CONFIG).exists():
            raise UserError(f"Its base {name} holds an adapter too. Merge that one with peft.")
        return _find_weights(name, folder, commit)
    except UserError as error:
        raise UserError(f"Cannot apply the adapter {adapter.name}. {error} {remedy}") from None


def _headers(shards: tuple[Path, ...]) -> dict[str, StoredTensor]:
    tensors = {}
    for shard in shards:
        if shard.suffix == ".bin":  # only torch can list what it holds
            continue
        try:
            with safe_open(shard, "numpy") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(key)
                    tensors[key] = StoredTensor(shard, tuple(view.get_shape()), view.get_dtype())
        except SafetensorError as error:
            raise UserError(f"{shard} is damaged ({error}). Download or copy it again.") from None
    return tensors


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    # For some families AutoTokenizer would put its own splitting rule in place of a GGUF's.
    kind = TokenizersBackend if checkpoint.gguf else AutoTokenizer
    remedy = "Save the model's tokenizer into its folder."
    try:
        tokenizer = kind.from_pretrained(checkpoint.folder, trust_remote_code=False)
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
            f"preprocessor_config.json into its folder. {TORCHVISION}"
        ) from None
