"""What a model's folder holds, and how those files come from the Hugging Face hub."""

import atexit
import glob
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.models.hollow import copy_header
from pipeline.support.console import log
from pipeline.support.errors import UserError, gist
from pipeline.support.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# A repository with or without its owner, or a GGUF in one. Anything else can only be a path.
_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"{_WORD}(?<!\.gguf)|{_WORD}/{_WORD}(/(?!.*\.\./)[^/].*\.gguf)?")
# Of each kind, the first that exists is read.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# These are published, so a pattern must not match a log or a backup that lies beside them.
_VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *_VOCABULARIES),
    "tokenizer.model.v[0-9]",  # Mistral's
    "tokenizer.[0-9].*[0-9].json",  # for transformers from that release on
)
_CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
# Everything besides weights and config.json that defines the model for its users.
_COMPANIONS = (
    "generation_config.json",
    *_TOKENIZER,
    *_CHAT_TEMPLATES,
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "LICENSE*",
    # sentence-transformers' settings, and its modules after the encoder
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[1-9]_*/config.json", "[1-9]_*/model.safetensors", "[1-9]_*/pytorch_model.bin"),
)


def companions(folder: Path, patterns: tuple[str, ...] = _COMPANIONS) -> dict[Path, Path]:
    """Each under its name within the folder. A pickle counts only where it is the only form."""
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    spare = {path.with_name("pytorch_model.bin") for path in paths if path.suffix == ".safetensors"}
    return {path.relative_to(folder): path for path in paths if path not in spare}


def adapted_companions(base: Path, adapter: Path) -> dict[Path, Path]:
    """The adapter's own files, and the base's where it has none."""
    files = companions(base)
    if companions(adapter, _VOCABULARIES):
        # transformers would let these of the base overrule the adapter's tokenizer.
        overruling = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
        for name in companions(base, (*overruling, *_CHAT_TEMPLATES)):
            del files[name]
    return files | companions(adapter)


def copy_files(files: dict[Path, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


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


def locate(
    name: str, revision: str | None, role: str = "model.path=", headers_only: bool = False
) -> tuple[Path, str | None]:
    """The folder or file, and its commit if it is the hub's. `role` leads a refusal."""
    path = Path(name).expanduser()
    if path.exists():
        return path.resolve(), None
    missing = f"{role}{name}: there is no such {'file' if path.suffix == '.gguf' else 'folder'}"
    if not _HUB_NAME.fullmatch(name):
        raise UserError(f"{missing}. Check the path.")
    try:
        return _download(name, revision, headers_only)
    except UserError:
        raise
    except Exception as error:  # the hub client and its HTTP library raise many unrelated types
        if "/" in name and Path(path.parts[0]).is_dir():
            raise UserError(
                f"{missing}, and the hub serves no model of that name. Check the path."
            ) from None
        raise UserError(
            f"{role}{name} is neither a folder nor a model that the Hugging Face hub serves "
            f"({gist(error)}). Check the name and network; for a gated model run `hf auth login`."
        ) from None


def _download(name: str, revision: str | None, headers_only: bool) -> tuple[Path, str]:
    from huggingface_hub.errors import IncompleteSnapshotError

    if name.count("/") > 1:
        owner, repository, file = name.split("/", 2)
        return _download_gguf(f"{owner}/{repository}", file, revision, headers_only)

    wanted = ["config.json", ADAPTER_CONFIG, MODELOPT_CONFIG, *_COMPANIONS]
    try:
        folder = _fetch(name, revision, [*wanted, "README.md"])
    except IncompleteSnapshotError:  # offline, and the cache may lack only the model card
        folder = _fetch(name, revision, wanted)
        log.warning(f"{name}'s README.md is not cached, so a GGUF will name no licence.")
    commit, shards = folder.name, weight_files(folder)
    is_cached = all(map(Path.is_file, shards)) if shards else bool(adapter_file(folder))
    if is_cached or not headers_only:
        _get_weights(folder, lambda files: _fetch(name, commit, list(map(glob.escape, files))))
        return folder.resolve(), commit

    hollow = _scratch_folder()
    copy_files(companions(folder, (*wanted, "README.md")), hollow)

    def get_headers(files: Sequence[str]) -> None:
        for file in files:
            if file.endswith(".json"):
                copy_files(companions(_fetch(name, commit, [file]), (file,)), hollow)
            else:
                copy_header(name, commit, file, hollow)

    _get_weights(hollow, get_headers)
    return hollow, commit


def _get_weights(folder: Path, get: Callable[[Sequence[str]], object]) -> None:
    """A repository may hold its weights in several forms, and only one is got."""
    for file in _WEIGHTS:
        get([file, f"{file}.index.json"])
        if shards := weight_files(folder):
            if absent := [path for path in shards if not path.is_file()]:
                get([path.relative_to(folder).as_posix() for path in absent])
            break
    for file in _ADAPTER_WEIGHTS:
        if (folder / ADAPTER_CONFIG).exists() and not adapter_file(folder):
            get([file])


def _download_gguf(
    repository: str, file: str, revision: str | None, headers_only: bool
) -> tuple[Path, str]:
    folder = _fetch(repository, revision, [] if headers_only else [glob.escape(file)])
    commit = folder.name
    if headers_only and not (folder / file).is_file():
        folder = _scratch_folder()
        copy_header(repository, commit, file, folder)
    if not (folder / file).is_file():
        raise UserError(f"{repository} has no file {file}. Check its name.")
    return folder / file, commit


def _scratch_folder() -> Path:
    """Hollow files stay out of the hub's cache, where they would pass for whole ones."""
    folder = Path(tempfile.mkdtemp(prefix="bitbudget-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    cached = (try_to_load_from_cache(name, file, revision=revision) for file in patterns[:2])
    if not patterns or any(cached):
        disable_progress_bars()
    else:
        enable_progress_bars()
    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
