"""What a run leaves in its output folder and what a saved model is, on top of the manifest."""

import glob
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from pipeline import files, manifest
from pipeline.console import log
from pipeline.errors import UserError

_FILES = {  # by stage, in order
    "sensitivity": ("sensitivity.parquet",),
    "search": ("plan.json", "frontier"),
    "quantize": ("model", "model.gguf", "mmproj.gguf"),
    "evaluate": ("model/README.md", "model-card.md", "report.html", "metrics.json"),
}
_SINGLE_FILES = (".safetensors", ".gguf")
_COMPARISON = "comparison.html"  # of a sweep, beside the numbered folders of its jobs


def inputs_to_keep(folder: Path, inputs: Iterable[str | Path | None], frontier: bool) -> list[Path]:
    """A run never touches what it reads: its model, a saved table, or a plan, edited or not.

    Exporting one point of a frontier keeps the others, unless the run measures a new `frontier`.
    """
    kept = [Path(path).resolve() for path in inputs if path]
    if not frontier and any(path.parent == (folder / "frontier").resolve() for path in kept):
        kept.append(folder / "frontier")
    return [path for path in kept if not folder.resolve().is_relative_to(path)]


def check(
    folder: Path, last: str, export: Sequence[str], frontier: bool, kept: Collection[Path]
) -> None:
    """Before any work, refuse if a run up to stage `last` would replace a file of the user's.

    `export` names the model's files or its folder, and `frontier` says whether one is measured.
    """
    if last == "calibrate":
        manifest.check(folder, "run", ["statistics.json"], kept)
        return
    ours = manifest.record(folder, "run")
    # A model's files work only together, so an edited one also stops the others' removal.
    patterns = [glob.escape(name) for name in ours if name.startswith("model/")]
    patterns.append("sensitivity.parquet")
    if last != "sensitivity":
        patterns.append("plan.json")
        if frontier:
            patterns.append("frontier/[0-9][0-9]*.json")
    if last in ("quantize", "evaluate"):
        if (model := export[0]).endswith(_SINGLE_FILES):
            patterns += export
        elif ours:
            patterns += [f"{model}/config.json", f"{model}/model*.safetensors", f"{model}/*.onnx"]
        else:
            patterns.append(f"{model}/[!.]*")
    elif any((folder / name).exists() for name in ours if name.endswith(_SINGLE_FILES)):
        log.warning(
            f"If the {last} stage now gives another result, the earlier model in {folder} will be "
            "removed. To keep it, choose another output."
        )
    if last == "evaluate":
        patterns += ["report.html", "metrics.json"]
    manifest.check(folder, "run", patterns, kept)


def publish(
    folder: Path, last: str, contents: Mapping[str, Path | str], kept: Collection[Path]
) -> None:
    """Make the folder describe this run. `contents` maps names to a file, a folder or a text."""
    with manifest.staging(folder) as scratch:
        for name, content in contents.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                files.write_text(scratch / name, content)
            elif content.is_dir():
                shutil.copytree(content, scratch / name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(content, scratch / name)
        if last == "calibrate":  # the other files neither repeat nor contradict the statistics
            kept = [*kept, *(folder / name for names in _FILES.values() for name in names)]
        elif manifest.is_installed(scratch, "run"):
            later = list(_FILES)[list(_FILES).index(last) + 1 :]  # their results still hold
            kept = [*kept, *(folder / name for stage in later for name in _FILES[stage])]
        elif folder.name.isdigit():
            _remove_comparison(folder.parent)
        removed = manifest.install(scratch, "run", kept)
    if stale := sorted({name.partition("/")[0] for name in removed}):
        log.info(f"Removed an earlier run's files from {folder}: {', '.join(stale)}")


def _remove_comparison(folder: Path) -> None:
    """One of the jobs that it compares is about to change."""
    if manifest.record(folder, _COMPARISON):
        with manifest.staging(folder) as nothing:
            if manifest.install(nothing, _COMPARISON):
                log.info(f"Removed an earlier sweep's {_COMPARISON} from {folder}")


def save_model(path: Path, write: Callable[[Path], object]) -> None:
    """`write` makes a folder or, if the name ends in .safetensors or .gguf, one file."""
    if path.suffix in _SINGLE_FILES:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Choose another path.")
        manifest.check(path.parent, path.name, [glob.escape(path.name)])
        with manifest.staging(path.parent) as scratch:
            write(scratch / path.name)
            manifest.install(scratch, path.name)
    else:
        manifest.check(path, "model", ["config.json"])  # the folder may hold another model
        with manifest.staging(path) as scratch:
            write(scratch)
            manifest.install(scratch, "model")
