"""Where the data is: a file, the files of a folder, or a data set on the Hugging Face hub."""

import re
from pathlib import Path

from pipeline.errors import UserError, gist

IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w-][\w.-]*)(?::([\w.-]+))?")  # owner/name:configuration
_HUB_FILES = (".parquet", ".jsonl", ".json", ".csv", ".tsv", ".txt")
# What describes a data set, and is none of it.
_METADATA = {
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "thumbs.db",
}


def suffix(file: Path) -> str:
    """In lower case, and under any .gz."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def locate(path: str) -> Path:
    if Path(path).exists():
        return Path(path)
    match = _HUB_NAME.fullmatch(path)
    if not match or suffix(Path(match[1])) in (*_HUB_FILES, ".npy", ".safetensors"):
        raise UserError(f"The data {path} does not exist. Check the path.")
    return _download(path, match[1], match[2] or "")


def _download(path: str, name: str, configuration: str) -> Path:
    """Only the first file of the training split: that is far more than calibration reads."""
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        files = [Path(file) for file in sorted(list_repo_files(name, repo_type="dataset"))]
        files = [f for f in files if suffix(f) in _HUB_FILES and f.name not in _METADATA]
        files = [f for f in files if not configuration or configuration in f.parts]
        if files := [file for file in files if "train" in str(file)] or files:
            return Path(hf_hub_download(name, files[0].as_posix(), repo_type="dataset"))
        reason = "it has no such Parquet, JSON, CSV or text file"
    except Exception as error:  # the hub client and its HTTP library raise many unrelated types
        reason = gist(error)
    raise UserError(
        f"The data {path} does not exist here, and the Hugging Face hub does not serve it "
        f"({reason}). Check the path or name; for a gated data set run `hf auth login`."
    )


def data_files(place: Path) -> list[Path]:
    """A folder's files in order of name. Of a data set that is saved in splits, those of train."""
    if not place.is_dir():
        return [place]
    if (place / "dataset_dict.json").exists() and (place / "train").is_dir():
        place = place / "train"
    files = [
        file
        for file in sorted(place.rglob("*"))
        if file.is_file()
        and file.name.lower() not in _METADATA
        and not file.name.startswith("cache-")
        and not any(part.startswith((".", "__")) for part in file.relative_to(place).parts)
    ]
    if not files:
        raise UserError(f"The folder {place} holds no data. Check the path.")
    return files
