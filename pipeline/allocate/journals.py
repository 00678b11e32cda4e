"""Where a study's trials are kept: a journal file in the store, or PostgreSQL."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend

from pipeline.support.errors import UserError, gist


class Journal:
    """`path` names the study and its locks, also when the trials go to the database at `url`."""

    def __init__(self, path: Path, url: str | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._url = path, url
        self._guard: Any = FileLock(f"{path}.lock")  # unlike Optuna's own, it dies with its process

    def storage(self) -> BaseStorage:
        if self._url:
            return database(self._url, self.path.parent.parent)
        return JournalStorage(JournalFileBackend(str(self.path), lock_obj=self._guard))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        with self._guard:
            # A kill during a write leaves half a line, which the next write would make unreadable.
            if self.path.exists() and not (lines := self.path.read_bytes()).endswith(b"\n"):
                with self.path.open("r+b") as file:
                    file.truncate(lines.rfind(b"\n") + 1)
            yield


@functools.cache
def database(url: str, store: Path) -> BaseStorage:
    from sqlalchemy.exc import SQLAlchemyError

    if importlib.util.find_spec("psycopg") is None:
        raise UserError("cluster.studies needs psycopg: pip install 'bitbudget[ray]'")
    options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10}}
    try:
        with FileLock(store / "studies.lock"):  # first runs race to make the tables
            return RDBStorage(url.replace("://", "+psycopg://", 1), options)
    except SQLAlchemyError as error:
        raise UserError(f"Cannot use {url} ({gist(error)}). Check cluster.studies.") from None
