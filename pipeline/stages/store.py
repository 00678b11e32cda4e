"""The content-addressed store: each result is built once, whoever asks and however often."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.console import log
from pipeline.files import digest, file_digest, write_text


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, kind: str, key: str) -> Path:
        return self.root / kind / key

    def build(self, kind: str, key: str, builder: Callable[[Path], None]) -> Path:
        """The finished folder for `key`, made by `builder` if there is none.

        The builder works in a folder that outlives a kill, so it can carry on from what it finds.
        """
        done = self.path(kind, key)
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
                partial.rename(done)
        finally:
            lock.release()
        return done

    def content_digest(self, file: Path) -> str:
        """A file's SHA-256, read again only when the file has changed."""
        status = file.stat()
        stamp = digest(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        memo = self.path("digests", stamp)
        if not memo.is_file():
            write_text(memo, file_digest(file))
        return memo.read_text()
