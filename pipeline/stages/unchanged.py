"""A rerun in which nothing has changed says so at once, without importing torch or MLflow."""

import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pipeline.data.places import data_files
from pipeline.models.checkpoint import Checkpoint
from pipeline.stages.config import Config
from pipeline.support import manifest
from pipeline.support.errors import UserError
from pipeline.support.files import digest, read_json, write_json
from pipeline.support.notes import notes_to_json
from pipeline.targets.llamacpp.converter import template_files

_PACKAGE = Path(__file__).resolve().parent.parent


def _stamps(places: Iterable[Path]) -> str:
    files = [file for place in places for file in (sorted(place.rglob("*")) or [place])]
    statuses = [(file, file.stat()) for file in files if file.is_file()]
    return digest([(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in statuses])


def _runtimes() -> list[Any]:
    """Which of those that can prove a file are installed."""
    programs = map(shutil.which, ("llama-perplexity", "llama-debug"))
    return [*programs, *(bool(importlib.util.find_spec(name)) for name in ("mlx", "mlx_lm"))]


class Memo:
    """What a finished run printed, under a stamp of all that it read."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        data, store = config.data, Path(config.store)
        given = (
            data.path,
            data.report_path,
            config.sensitivity.table,
            config.search.plan,
            config.evaluate.prompts,
            config.evaluate.task_folder,
            config.objective.like,
        )
        places = [Path(path) for path in given if path]
        self._usable = all(place.exists() for place in places)  # a hub's data set can change
        model = [checkpoint.folder / "config.json", *checkpoint.shards, *checkpoint.companions]
        tracking = os.environ.get("MLFLOW_TRACKING_URI")
        versions = [importlib.metadata.version(name) for name in ("torch", "transformers", "numba")]
        for owner in filter(None, (checkpoint, checkpoint.adapter)):
            model += owner.folder.glob("README.md")
        if config.target.name == "llamacpp" or config.objective.like:
            template = config.target.given.get("template") or checkpoint.gguf
            model += template_files(config.target.given.get("converter"), template)
        never_data = (store, Path(config.output), *checkpoint.places)
        files = [f for place in places if place.exists() for f in data_files(place, never_data)]
        code = sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.j2")])
        inputs = _stamps([*files, *model, *code])
        key = digest(config.model_dump(), inputs, versions, _runtimes(), tracking)
        self._path = store / "finished" / f"{key}.json"
        self._folder = Path(config.output)
        self._logged = None if tracking else store / "mlflow.db"

    def recall(self) -> dict[str, Any] | None:
        if not self._usable or (self._logged and not self._logged.exists()):
            return None
        try:
            saved = read_json(self._path)
        except UserError:  # absent or damaged
            return None
        pictures = map(Path, saved["pictures"])
        return saved if saved["stamps"] == self._output_stamps(pictures) else None

    def _output_stamps(self, pictures: Iterable[Path]) -> str:
        ours = [self._folder / name for name in manifest.record(self._folder, "run")]
        return _stamps([*ours, *pictures])

    def keep(
        self, printed: str, metrics: list[dict[str, Any]], pictures: Sequence[Path] = ()
    ) -> None:
        """`pictures` are the files that the rows name, which only reading the data can tell."""
        files = {"pictures": [*map(str, pictures)], "stamps": self._output_stamps(pictures)}
        notes = notes_to_json(note for own in metrics for note in own["notes"])
        write_json(self._path, files | {"printed": printed, "metrics": metrics, "notes": notes})
