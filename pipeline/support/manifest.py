"""Write into a user's folder, touching only files that we wrote and nobody has changed since.

A manifest in the folder holds their digests by group. A group is a set of files that belong
together, such as a run's output: installing it removes those of its old files that have no
successor. Names are relative POSIX paths.
"""

import contextlib
import filecmp
import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from filelock import FileLock

from pipeline.support import files
from pipeline.support.console import log
from pipeline.support.errors import UserError, parsing

FORMAT, VERSION = "bitbudget-manifest", 1
FILE, _LOCK, _SCRATCH = (f".bitbudget-manifest.{ending}" for ending in ("json", "lock", "tmp"))
# These vouch for the other files, so they are absent while the others are being replaced.
_INSTALLED_LAST = ("config.json", "report.html", "metrics.json")
# Nothing depends on these, so a user's own can stay.
_CARDS = ("README.md", "model-card.md", "Modelfile", ".gitignore")

Record = dict[str, list[str]]  # by name, the SHA-256; during an install, the old and the new one


def record(folder: Path, group: str) -> Record:
    """What we wrote there, whether or not it has been changed since."""
    return _read(folder).get(group, {})


def written(folder: Path) -> set[Path]:
    """The files of all groups. They may have been changed since."""
    return {folder / name for group in _read(folder).values() for name in group}


def check(folder: Path, group: str, patterns: Iterable[str], kept: Collection[Path] = ()) -> None:
    """Refuse if a file that matches a glob is the user's. `kept` is as for `install`."""
    names = set()
    for pattern in patterns:
        check_folder((folder / pattern).parent)
        names |= {_name(path, folder) for path in folder.glob(pattern)}
    names = {name for name in names if not _is_kept(folder / name, kept) and not _is_card(name)}
    # Another run may be installing. Where none ever has, a refusal leaves no lock file behind.
    with FileLock(folder / _LOCK) if (folder / _LOCK).exists() else contextlib.nullcontext():
        _refuse(folder, _users_files(folder, names, record(folder, group)))


def check_folder(folder: Path) -> None:
    """Refuse if a file stands where the folder, or one above it, would be."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise UserError(f"{existing} is a file, so {folder} cannot be a folder. Choose another.")


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder to fill and then `install`. Writers to one `folder` take turns."""
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / _SCRATCH
    with FileLock(folder / _LOCK):
        files.remove(scratch)  # what a killed writer left
        scratch.mkdir()
        try:
            yield scratch
        finally:
            files.remove(scratch)


def install(scratch: Path, group: str, kept: Collection[Path] = ()) -> list[str]:
    """Make the staged files the group's, and return the names of the stale ones that went.

    The files and folders in `kept` are neither replaced nor removed.
    """
    folder = scratch.parent
    old, given = record(folder, group), staged(scratch)
    names = {name for name in {*old, *given} if not _is_kept(folder / name, kept)}
    users = _users_files(folder, names, old)
    differing = {name for name in users & given if not _same(scratch / name, folder / name)}
    _refuse(folder, {name for name in differing if not _is_card(name)})
    for name in sorted(differing | (users - given)):
        log.warning(f"{folder / name} is yours or was edited, so it stays. It may be out of date.")
    names -= users
    new = {name: [files.file_digest(scratch / name)] for name in names & given}
    stale = sorted(name for name in names - given if (folder / name).exists())
    last = [name for base in _INSTALLED_LAST for name in new if PurePosixPath(name).name == base]
    for name in new:
        check_folder((folder / name).parent)

    # Until the second write, a kill leaves old and new files, and all are known to be ours.
    _write(folder, group, old | {name: old.get(name, []) + new[name] for name in new})
    for name in (*reversed(last), *stale):
        (folder / name).unlink(missing_ok=True)
    for name in (*sorted(new.keys() - last), *last):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (scratch / name).replace(folder / name)
        except OSError:  # a subfolder is a link to another disk
            with files.atomic(folder / name) as copy:
                shutil.copyfile(scratch / name, copy)
    for name in stale:
        for parent in PurePosixPath(name).parents[:-1]:
            with contextlib.suppress(OSError):  # it is not empty
                (folder / parent).rmdir()
    _write(folder, group, {name: old[name] for name in old.keys() - names} | new)
    return stale


def write_text(path: Path, text: str) -> None:
    """One file, in a group of its own."""
    with staging(path.parent) as scratch:
        (scratch / path.name).write_text(text, "utf-8")
        install(scratch, path.name)


def staged(scratch: Path) -> set[str]:
    return {_name(path, scratch) for path in scratch.rglob("*") if path.is_file()}


def changes(scratch: Path) -> set[str]:
    """The staged files that the folder does not hold already."""
    return {name for name in staged(scratch) if not _same(scratch / name, scratch.parent / name)}


def _same(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def _users_files(folder: Path, names: Iterable[str], ours: Record) -> set[str]:
    def is_users(path: Path, digests: list[str]) -> bool:
        if path.is_symlink() or path.is_dir():
            return True
        return path.exists() and (not digests or files.file_digest(path) not in digests)

    return {name for name in names if is_users(folder / name, ours.get(name, []))}


def _refuse(folder: Path, names: Collection[str]) -> None:
    if names:
        raise UserError(
            f"{folder} holds files that were not written by bitbudget, or were changed since: "
            f"{', '.join(sorted(names))}. Move them away, or write to another place."
        )


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _is_card(name: str) -> bool:
    return PurePosixPath(name).name in _CARDS


def _is_kept(path: Path, kept: Collection[Path]) -> bool:
    return any(path.resolve().is_relative_to(place.resolve()) for place in kept)


def _read(folder: Path) -> dict[str, Record]:
    path = folder / FILE
    if not path.exists():
        return {}
    with parsing(path, "Delete it. Files that are then not known to be ours will be refused."):
        stored = json.loads(path.read_bytes())
        files.check_format(stored, FORMAT, VERSION, path)
        for names in stored["groups"].values():
            for name, digests in names.items():
                if Path(name).anchor or ".." in Path(name).parts or not isinstance(digests, list):
                    raise ValueError(f"bad entry {name}")
        return stored["groups"]


def _write(folder: Path, group: str, names: Record) -> None:
    groups = _read(folder) | {group: dict(sorted(names.items()))}
    files.write_json(folder / FILE, {"format": FORMAT, "version": VERSION, "groups": groups})
