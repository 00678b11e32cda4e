"""Cache: where the chain leaves each step's result, under a key of all that decides it.

A step that is handed a part of the cache leaves its finished pieces there, and does not make again
what it finds. This cache is for one call. The command's `Store` is one that lasts.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.support.files import digest, file_digest

if TYPE_CHECKING:  # `bitbudget store` starts without torch
    from pipeline.support.tensorfiles import TensorCache

# Each kind of result, and the version of the code that makes it: raise it when the result changes.
VERSIONS = {
    "targets": 1,
    "splits": 5,
    "smoothing": 1,
    "calibrate": 4,
    "hessians": 6,
    "sensitivity": 8,
    "rounded": 8,
    "originals": 1,
    "trials": 6,
    "search": 13,
    "studies": 7,
    "corrected": 6,
    "learnt": 2,
    "quantize": 13,
    "proofs": 1,
    "scores": 10,
    "evaluate": 12,
}


class Cache:
    """Tensors are held in memory. What has to be a file, such as the export, goes under `root`."""

    lasts = False  # beyond the call that it serves
    studies_url: str | None = None  # of a database, in place of journals

    def __init__(self, root: Path) -> None:
        self.root = root
        self.made: set[Path] = set()  # by this process
        self._tensors: dict[Path, TensorCache] = defaultdict(dict)

    @staticmethod
    def key(kind: str, options: Any, *inputs: Path | str) -> str:
        """From the code's version, its options, and the keys or folders of what it is given."""
        return digest(kind, VERSIONS[kind], options, [Path(given).name for given in inputs])

    def place(self, kind: str, options: Any, *inputs: Path | str) -> Path:
        """Where that result is or will be. The folder's name is its key."""
        return self.root / kind / self.key(kind, options, *inputs)

    def build(
        self, kind: str, options: Any, inputs: Sequence[Path | str], builder: Callable[[Path], None]
    ) -> Path:
        """The finished folder, made by `builder` if there is none."""
        if not (folder := self.place(kind, options, *inputs)).is_dir():
            folder.mkdir(parents=True)
            builder(folder)
            self.made.add(folder)
        return folder

    def tensors(self, place: Path) -> "TensorCache":
        return self._tensors[place]

    def trim(self, kind: str, keep_bytes: int) -> None:
        """Drop other runs' results of this kind, until all are within `keep_bytes`."""

    def content_digest(self, file: Path) -> str:
        return file_digest(file)
