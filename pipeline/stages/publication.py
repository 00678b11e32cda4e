"""What a run leaves in its output folder, on top of the manifest.

A run replaces a model only with one of the same name that is known to be within its limits.
"""

import glob
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from pipeline.support import files, manifest
from pipeline.support.console import log

# Subfolders for a result that is past a limit, or was not measured, if a model has its name.
FAILED, UNCHECKED = "failed", "unchecked"
REPORTS = "reports"  # of several sizes, a folder for each
COMPARISON = "comparison.html"  # of a multirun, beside the numbered folders of its jobs
METRICS, REPORT, CARD = "metrics.json", "report.html", "README.md"
_MEASUREMENTS = {METRICS, REPORT}
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")

Contents = Mapping[str, Path | str]  # by name: a file, a folder or a text


def inputs_to_keep(folder: Path, inputs: Iterable[str | Path | None]) -> list[Path]:
    """A run never touches what it reads: its model, a saved table, or a plan, edited or not."""
    kept = [Path(path).resolve() for path in inputs if path]
    return [path for path in kept if not folder.resolve().is_relative_to(path)]


def check(
    folder: Path, patterns: Collection[str], aside: str | None, kept: Collection[Path]
) -> None:
    """Before any work, refuse if a file that a run would write or remove is the user's.

    `aside` is the subfolder that the result may have to go to.
    """
    wholes = set(map(_whole, patterns))
    # A model's files work only together, so an edited one also stops the others' removal.
    ours = [glob.escape(name) for name in manifest.record(folder, "run") if _whole(name) in wholes]
    elsewhere = [f"{aside}/{pattern}" for pattern in patterns if aside and ours]
    manifest.check(folder, "run", [*patterns, *ours, *elsewhere], kept)


def publish(
    folder: Path, contents: Contents, kept: Collection[Path] = (), aside: str | None = None
) -> Path:
    """Returns where the contents went: to the subfolder `aside`, if they would replace a model."""
    with manifest.staging(folder) as scratch:
        _stage(scratch, contents)
        ours = [name for name in manifest.record(folder, "run") if (folder / name).exists()]
        changed = set(map(_whole, manifest.changes(scratch)))
        replaced = {whole for whole in changed & set(map(_whole, ours)) if _is_model(whole)}
        place = folder
        if aside and replaced:
            place, changed = folder / aside, {aside}
            (scratch / aside).mkdir()
            for name in {name.partition("/")[0] for name in contents}:
                (scratch / name).rename(scratch / aside / name)
        elif replaced:
            changed |= _MEASUREMENTS if replaced == {"model"} else {*_MEASUREMENTS, CARD}
        elif "frontier" in contents:  # it may have lost points
            changed.add("frontier")
        if folder.name.isdigit() and changed & _MEASUREMENTS:
            _remove_comparison(folder.parent)
        staged = manifest.staged(scratch)
        staying = [name for name in ours if name not in staged and _whole(name) not in changed]
        manifest.install(scratch, "run", [*kept, *(folder / name for name in staying)])
    earlier = set(map(_whole, staying)) - set(map(_whole, staged))
    if models := sorted(filter(_is_model, earlier)):
        log.info(f"An earlier run's {', '.join(models)} stays in {folder}")
    return place


def _stage(scratch: Path, contents: Contents) -> None:
    for name, content in contents.items():
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            files.write_text(scratch / name, content)
        elif content.is_dir():
            shutil.copytree(content, scratch / name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(content, scratch / name)


def _whole(name: str) -> str:
    """What a file is part of. The files of one whole are replaced together, or not at all."""
    first, *rest = name.split("/")
    if first == REPORTS and rest:
        return f"{REPORTS}/{rest[0]}/"
    if first in ("mmproj.gguf", "model-card.md"):
        return "model.gguf"
    return re.sub(r"^Modelfile\.(.*)", r"\1.gguf", _PART.sub("", first))


def _is_model(whole: str) -> bool:
    return whole == "model" or whole.endswith((".gguf", "bpw"))


def _remove_comparison(folder: Path) -> None:
    """One of the jobs that it compares is about to change."""
    if manifest.record(folder, COMPARISON):
        with manifest.staging(folder) as nothing:
            if manifest.install(nothing, COMPARISON):
                log.info(f"Removed an earlier sweep's {COMPARISON} from {folder}")
