"""Recognise the files of the first release, which kept no manifest, by their marks and times."""

import contextlib
import glob
import json
import re
from pathlib import Path

from pipeline.files import file_digest

_CARD = rb"compressed with bitbudget\n.*licence applies\.\n\Z"
_RUN = {  # a glob, and a regular expression that the file's head matches
    "statistics.json": rb"bitbudget-statistics",
    "sensitivity.parquet": rb"bitbudget-sensitivity",
    "plan.json": rb"bitbudget-plan",
    "frontier/[0-9][0-9]*.json": rb"bitbudget-plan",
    "model.gguf": rb"bitbudget\.config",
    "model-card.md": _CARD,
    "model/README.md": _CARD,
    "report.html": rb"<title>bitbudget: .*</html>\Z",
    "metrics.json": rb"bitbudget-metrics",
}
# The files of a model folder. They carry no mark, and count only beside `bitbudget_plan.json`.
_SAVED = ("native.safetensors", "bitbudget_plan.json", "config.json", "generation_config.json")
_EXPORTED = (
    *_SAVED,
    *("model*.safetensors", "model.safetensors.index.json", "preprocessor_config.json", "LICENSE*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("spiece.model", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_HEAD_BYTES = 64_000_000
_SLACK_SECONDS = 2


def run_files(folder: Path) -> list[Path]:
    """The files that have a run's names and marks, whoever put them there or changed them."""
    return _marked(folder, _RUN) + _model_files(folder / "model", _EXPORTED)


def recognise(folder: Path, group: str) -> dict[str, list[str]]:
    """The manifest's record that the release would have kept, less the files changed since."""
    if group == "run":
        paths = run_files(folder)
        if not {folder / "sensitivity.parquet", folder / "metrics.json"}.intersection(paths):
            # No run got further here, so a plan or a model is one that the user brought.
            paths = [path for path in paths if path.name == "statistics.json"]
    elif group == "model":  # it saved results in the native format only
        paths = _model_files(folder, _SAVED) if (folder / _SAVED[0]).exists() else []
    else:
        paths = _marked(folder, {glob.escape(group): rb"bitbudget-native|<title>bitbudget sweep"})
    # The writing ended with the weights or the table, or with the report and the metrics together.
    times = {path: path.stat().st_mtime for path in paths}
    ends = [times[path] for path in paths if path.suffix in (".parquet", ".safetensors", ".gguf")]
    if closing := [times[path] for path in paths if path.name in ("report.html", "metrics.json")]:
        ends.append(min(closing))
    if ends:
        paths = [path for path in paths if times[path] <= max(ends) + _SLACK_SECONDS]
    digests = {}
    if folder / "metrics.json" in times:
        with contextlib.suppress(ValueError, KeyError):  # it was edited
            digests = json.loads((folder / "metrics.json").read_bytes())["sha256"]
    return {
        path.relative_to(folder).as_posix(): [digests.get(path.name) or file_digest(path)]
        for path in paths
    }


def _marked(folder: Path, marks: dict[str, bytes]) -> list[Path]:
    paths = []
    for pattern, mark in marks.items():
        for path in filter(Path.is_file, folder.glob(pattern)):
            with path.open("rb") as file:
                if re.search(mark, file.read(_HEAD_BYTES), re.DOTALL):
                    paths.append(path)
    return paths


def _model_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    if not (folder / "bitbudget_plan.json").is_file():
        return []
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
