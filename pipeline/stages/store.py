"""The content-addressed store: each result is built once, whoever asks and however often.

A run lists what it touches in a lease, which it holds by a file lock. Pruning spares whatever a
live lease lists, and both take turns under one guard, so nothing vanishes under a run.
"""

import gc
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from pipeline.engine.cache import VERSIONS, Cache
from pipeline.support.console import log
from pipeline.support.files import digest, file_digest, remove, size_bytes, write_text

if TYPE_CHECKING:  # `bitbudget store` starts without torch
    from pipeline.support.tensorfiles import TensorCache

# What can be made again, the kinds of earlier releases included. Studies are never pruned.
CACHES = {*VERSIONS, "curvature", "reference", "smoothing", "inputs", "trained"} - {"studies"}
# The store may be a folder that the user also works in, so only what has our names is ours.
_RESULT = re.compile(r"[0-9a-f]{20}(\.partial)?")  # a key is a `digest`
_LEASE_LOCKS = "[0-9a-f]" * 32 + ".lock"
_TRASH = ".bitbudget-trash"


@dataclass(frozen=True)
class StoredResult:
    path: Path
    size_bytes: int
    idle_seconds: float
    in_use: bool


def create(root: Path) -> None:
    """A store keeps itself out of git, unless it is a folder that the user also works in."""
    is_new = {path.name for path in root.glob("*")} <= {"hydra", "mlflow.lock"}
    if (is_new or root.name == ".bitbudget") and not (root / ".gitignore").exists():
        write_text(root / ".gitignore", "*\n")


class Store(Cache):
    lasts = True

    def __init__(self, root: Path, studies_url: str | None = None) -> None:
        super().__init__(root)
        self.studies_url, self._leased = studies_url, set[str]()
        self._lease = root / "leases" / uuid.uuid4().hex
        self._holder: FileLock | None = None  # released with this object, or with the process

    def place(self, kind: str, options: Any, *inputs: Path | str) -> Path:
        """It is safe from pruning while this store is open."""
        place = super().place(kind, options, *inputs)
        if kind in CACHES and _name(place) not in self._leased:
            with self._guard():
                if self._holder is None:
                    self._holder = FileLock(self._lease.with_suffix(".lock"), thread_local=False)
                    self._holder.acquire()
                with self._lease.open("a") as lease:
                    lease.write(f"{_name(place)}\n")
                if place.exists():
                    os.utime(place)
            self._leased.add(_name(place))
        return place

    def build(
        self, kind: str, options: Any, inputs: Sequence[Path | str], builder: Callable[[Path], None]
    ) -> Path:
        """The builder's folder outlives a kill, so it can carry on from what it finds."""
        done = self.place(kind, options, *inputs)
        if done.is_dir():
            return done
        done.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(done.with_suffix(".lock"))
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info(f"{kind}: waiting for another run that is making the same result")
            lock.acquire()
        try:
            if not done.is_dir():
                partial = done.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                builder(partial)
                if os.name == "nt":  # which renames no folder while garbage maps a file in it
                    gc.collect()
                partial.rename(done)
                self.made.add(done)
        finally:
            lock.release()
        return done

    def tensors(self, place: Path) -> "TensorCache":
        from pipeline.support.tensorfiles import TensorFolder

        return TensorFolder(place)

    def trim(self, kind: str, keep_bytes: int) -> None:
        self.prune(keep_bytes=keep_bytes, kinds=[kind])

    def content_digest(self, file: Path) -> str:
        """A file's SHA-256, read again only when the file has changed."""
        status = file.stat()
        stamp = digest(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        memo = self.root / "digests" / stamp
        if not memo.is_file() or memo.stat().st_size != 64:
            write_text(memo, file_digest(file))
        return memo.read_text()

    def entries(self, kinds: Collection[str] = CACHES) -> list[StoredResult]:
        """The longest unused first."""
        with self._guard():
            used = set(self._in_use())
        entries = []
        for place in (place for kind in kinds for place in self.root.glob(f"{kind}/*/")):
            if not _RESULT.fullmatch(place.name) or place.is_symlink():
                continue
            try:
                idle = time.time() - place.stat().st_mtime
            except FileNotFoundError:  # a run has just finished it
                continue
            entries.append(StoredResult(place, size_bytes(place), idle, _name(place) in used))
        return sorted(entries, key=lambda entry: -entry.idle_seconds)

    def prune(
        self, idle_seconds: float = 0, keep_bytes: int = 0, kinds: Collection[str] = CACHES
    ) -> list[StoredResult]:
        """Delete what was unused for that long, until `kinds` are within `keep_bytes`."""
        entries, removed = self.entries(kinds), []
        total, trash = sum(entry.size_bytes for entry in entries), self.root / _TRASH
        with FileLock(self.root / "prune.lock"):
            remove(trash)  # what a killed prune left
            for entry in entries:
                if (keep_bytes and total <= keep_bytes) or entry.idle_seconds < idle_seconds:
                    break
                with self._guard():
                    if _name(entry.path) in self._in_use() or not entry.path.exists():
                        continue
                    entry.path.rename(trash)  # gone at once, however long deleting takes
                    entry.path.with_suffix(".lock").unlink(missing_ok=True)
                remove(trash)
                total -= entry.size_bytes
                removed.append(entry)
        return removed

    def _guard(self) -> FileLock:
        self._lease.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.root / "leases.lock")

    def _in_use(self) -> Iterator[str]:
        """Call it under the guard. It clears away the leases of runs that have ended."""
        for lock in sorted(self._lease.parent.glob(_LEASE_LOCKS)):
            lease = lock.with_suffix("")
            try:
                FileLock(lock, timeout=0).acquire().lock.release()
            except Timeout:
                yield from lease.read_text().split()
            else:
                lease.unlink(missing_ok=True)
                lock.unlink(missing_ok=True)


def _name(place: Path) -> str:
    return f"{place.parent.name}/{place.stem}"
