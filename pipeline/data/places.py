"""Where the data is: a file, the files of a folder, or a data set on the Hugging Face hub."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from pipeline.support import manifest
from pipeline.support.errors import UserError
from pipeline.support.files import digest

IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
ARRAYS = {".npy", ".safetensors"}
TABLES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".feather", ".ipc"}
# owner/name:configuration:split@revision
HUB_NAME = re.compile(r"([\w-][\w.-]*/[\w-][\w.-]*)(?::([\w.-]*)(?::([\w.-]+))?)?(?:@([\w./-]+))?")
# What is hidden, or describes a data set and is none of it.
_NOT_DATA = re.compile(r"\.|__|cache-.*\.|(dataset_(infos?|dict)|state)\.json$|(?i:thumbs\.db$)")
_STORED = re.compile(r"mlflow|mlruns|[^/]+/[0-9a-f]{20}")  # from the root of a store


def suffix(file: Path) -> str:
    """In lower case, and under any .gz."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def locate(path: str) -> Path | None:
    """The local file or folder, or None for the name of a data set on the hub."""
    if Path(path).exists():
        return Path(path)
    match = HUB_NAME.fullmatch(path)
    if not match or suffix(Path(match[1])) in {".txt", *TABLES, *ARRAYS}:
        raise UserError(f"The data {path} does not exist. Check the path.")
    return None


def data_files(place: Path, exclude: Collection[Path] = ()) -> list[Path]:
    """A folder's files in order of name. Of a data set that is saved in splits, those of train.

    The subfolders in `exclude`, models, stores and the files that we wrote are not data.
    """
    if not place.is_dir():
        return [place]
    if (place / "dataset_dict.json").exists() and (place / "train").is_dir():
        place = place / "train"
    excluded, files, ours = {folder.resolve() for folder in exclude}, [], set[Path]()
    for parent, folders, names in os.walk(place):
        ours |= manifest.written(Path(parent))
        paths = [Path(parent, name) for name in (*folders, *names) if not _NOT_DATA.match(name)]
        paths = [path for path in paths if path not in ours]
        files += [path for path in paths if path.is_file() and path.suffix != ".gguf"]
        folders[:] = [
            path.name
            for path in paths
            if path.is_dir() and path.resolve() not in excluded and not _is_store_or_model(path)
        ]
    if _is_store(place):
        files = [file for file in files if not _STORED.match(file.relative_to(place).as_posix())]
    if not files:
        raise UserError(f"The folder {place} holds no data. Check the path.")
    return sorted(files)


def _is_store(folder: Path) -> bool:
    return any(folder.glob(f"digests/{'[0-9a-f]' * 20}"))


def _is_store_or_model(folder: Path) -> bool:
    is_model = (folder / "config.json").exists() and any(folder.glob("*.safetensors"))
    return is_model or _is_store(folder)


def data_digest(
    path: str,
    digest_file: Callable[[Path], str],
    exclude: Collection[Path],
    pictures: Collection[Path] = (),
) -> str:
    """Names the data in a run's provenance: local data by its bytes, and a hub's by its name.

    `pictures` are the files that the rows which were read name.
    """
    if pictures:
        return digest(data_digest(path, digest_file, exclude), list(map(digest_file, pictures)))
    place = locate(path)
    if place is None:
        return digest(path)
    if place.is_file():
        return digest_file(place)
    files = data_files(place, exclude)
    return digest({file.relative_to(place).as_posix(): digest_file(file) for file in files})
