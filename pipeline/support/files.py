"""Atomic writes, digests and versioned JSON."""

import contextlib
import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pipeline.support.errors import UserError

MAX_JSON_BYTES = 64_000_000


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size_bytes(folder: Path) -> int:
    """Files may come and go meanwhile."""
    total = 0
    for file in folder.glob("**/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file, which becomes `path` only if the body succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8")


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def check_replaceable(path: Path, name: str, read: Callable[[], object]) -> None:
    """At a path of the user's, we replace only a file of the format `name`, which `read` takes."""
    if path.is_dir() or (path.exists() and path.stat().st_size):  # tempfile makes empty files
        try:
            read()
        except UserError:
            raise UserError(
                f"{path} exists, and is not a {name} file that this release can read. Move it "
                "away, or choose another path."
            ) from None


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Write JSON that names its format, to a path of the user's."""
    name, version = state["format"], state["version"]
    check_replaceable(path, name, lambda: check_format(read_json(path), name, version, path))
    write_json(path, state)


def read_json(path: Path) -> Any:
    """Read JSON in UTF-8, -16 or -32, with or without a byte order mark."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is past the limit of 64 MB for JSON. Check that it is the file.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON ({error}). Mend it or, in a store, delete its folder."
        ) from None


def check_format(header: Any, name: str, version: int, path: Path) -> None:
    """Refuse a file of another kind, or one that a later release wrote."""
    if not isinstance(header, dict) or header.get("format") != name:
        raise UserError(f"{path} is not a {name} file. Use one that an earlier run wrote.")
    if header.get("version") not in range(1, version + 1):
        raise UserError(
            f"{path} has format version {header.get('version')}, and this release reads up to "
            f"{version}. Upgrade bitbudget."
        )


def digest(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
