"""What a model's folder holds, and how those files come from the Hugging Face hub."""

import glob
from pathlib import Path

from pipeline.console import log
from pipeline.errors import UserError, gist
from pipeline.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
# Of each kind, the first that exists is read.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.*", "merges.txt", "*piece*.model")
_TOKENIZER = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", *_VOCABULARIES)
_CHAT_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
# Everything besides weights and config.json that defines the model for its users.
_COMPANIONS = (
    "generation_config.json",
    *_TOKENIZER,
    *_CHAT_TEMPLATES,
    "*processor_config.json",  # of the processor, and of its parts for pictures and video
    "LICENSE*",
    # sentence-transformers' settings, and its modules after the encoder
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("[1-9]_*/config.json", "[1-9]_*/model.safetensors"),
)


def companions(folder: Path, patterns: tuple[str, ...] = _COMPANIONS) -> dict[Path, Path]:
    """Each under its name within the folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder): path for path in paths if path.is_file()}


def adapted_companions(base: Path, adapter: Path) -> dict[Path, Path]:
    """The adapter's own files, and the base's where it has none."""
    files = companions(base)
    if companions(adapter, _VOCABULARIES):
        # transformers would let these of the base overrule the adapter's tokenizer.
        overruling = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
        for name in companions(base, (*overruling, *_CHAT_TEMPLATES)):
            del files[name]
    return files | companions(adapter)


def weight_files(folder: Path) -> tuple[Path, ...]:
    """One file, or the shards that an index names, which may be missing. Empty with neither."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return (folder / name,)
        if (path := folder / f"{name}.index.json").is_file():
            index = read_json(path)
            if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
                raise UserError(f"{path} has no weight_map. Download the model again.")
            shards = sorted(set(map(str, index["weight_map"].values())))
            return tuple(folder / shard for shard in shards)
    return ()


def adapter_file(folder: Path) -> Path | None:
    return next((folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def locate(name: str, revision: str | None, role: str = "model.path=") -> tuple[Path, str | None]:
    """The folder or file, and its commit if it is the hub's. `role` leads a refusal."""
    if Path(name).exists():
        return Path(name).resolve(), None
    try:
        return _download(name, revision)
    except UserError:
        raise
    except Exception as error:  # the hub client and its HTTP library raise many unrelated types
        raise UserError(
            f"{role}{name} is neither a folder nor a model that the Hugging Face hub serves "
            f"({gist(error)}). Check the name and network; for a gated model run `hf auth login`."
        ) from None


def _download(name: str, revision: str | None) -> tuple[Path, str]:
    """A repository may hold its weights in several forms, and only one is fetched."""
    from huggingface_hub.errors import IncompleteSnapshotError

    if name.endswith(".gguf") and name.count("/") > 1:
        owner, repository, file = name.split("/", 2)
        folder = _fetch(f"{owner}/{repository}", revision, [glob.escape(file)])
        if not (folder / file).is_file():
            raise UserError(f"{owner}/{repository} has no file {file}. Check its name.")
        return folder / file, folder.name

    wanted = ["config.json", ADAPTER_CONFIG, *_COMPANIONS]
    try:
        folder = _fetch(name, revision, [*wanted, "README.md"])
    except IncompleteSnapshotError:  # offline, and the cache may lack only the model card
        folder = _fetch(name, revision, wanted)
        log.warning(f"{name}'s README.md is not cached, so a GGUF will name no licence.")
    commit = folder.name
    for file in _WEIGHTS:
        _fetch(name, commit, [file, f"{file}.index.json"])
        if shards := weight_files(folder):
            _fetch(name, commit, [glob.escape(str(path.relative_to(folder))) for path in shards])
            break
    for file in _ADAPTER_WEIGHTS:
        if (folder / ADAPTER_CONFIG).exists() and not adapter_file(folder):
            _fetch(name, commit, [file])
    return folder.resolve(), commit


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    if any(try_to_load_from_cache(name, file, revision=revision) for file in patterns[:2]):
        disable_progress_bars()
    else:
        enable_progress_bars()
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
