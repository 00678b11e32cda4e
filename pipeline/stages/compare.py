"""`bitbudget compare ORIGINAL FILE...`: anyone's files, measured on the same held-out rows."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline import manifest
from pipeline.config import Config
from pipeline.console import log
from pipeline.engine.evaluate import evaluate
from pipeline.engine.reference import Reference
from pipeline.engine.splits import batches_of, examples, split_rows
from pipeline.engine.verify import verify
from pipeline.errors import parsing
from pipeline.files import read_json, write_json
from pipeline.models.checkpoint import find_checkpoint
from pipeline.report import comparison
from pipeline.report.tracking import Tracker
from pipeline.stages.inputs import Source, model_key, open_source, target_options
from pipeline.targets.foreign import open_beside, weight_files
from pipeline.targets.gguf_converter import template_files
from pipeline.targets.publishing import public_name
from pipeline.targets.registry import find_export, format_of
from pipeline.tensorfiles import TensorFolder, tensors_digest

PAGE, _SCORES = "compare.html", "scores.json"


def run_compare(config: Config, paths: Sequence[str]) -> None:
    started, page = time.time(), Path(config.output) / PAGE
    places = {path: find_export(path) for path in paths}
    for place in places.values():
        weight_files(place)
    manifest.check(page.parent, PAGE, [PAGE])
    tracker = Tracker(Path(config.store), config.tracking.experiment)
    tracker.check()
    source = open_source(config, find_checkpoint(str(config.model.path), config.model.revision))
    log.info(source.splits.description)
    model = source.model
    for place in places.values():
        open_beside(model, place, target_options(source))  # so that a refusal comes first
    verify(model, examples(model, source.splits))
    written = TensorFolder(source.store.place("splits", {}, model_key(model)))
    rows, pictures = split_rows(
        model, source.splits, "report", source.data, source.precision, written
    )
    batches = pictures + batches_of(rows, source.data.report_samples)
    reference = functools.cache(lambda: Reference.measure(model, batches))
    scores = {path: score_file(source, batches, reference, place) for path, place in places.items()}
    for note in (*model.notes, *source.splits.notes, *_notes_of(scores)):
        log.warning(note)
    divergence = model.task.divergence_name
    original = model.size_bytes, model.parameters, divergence
    # The page may lie in a folder that gets published, so it names no path.
    named = dict(zip(_public_names(scores), scores.values(), strict=True))
    title, table = public_name(model.name), comparison.files_table(named, *original)
    notes = [note.replace(model.name, title) for note in (*model.notes, *source.splits.notes)]
    notes += _notes_of(named)
    manifest.write_text(page, comparison.render_files(title, table, named, divergence, notes))
    table = comparison.files_table(scores, *original)
    print(f"\n{table.to_string(index=False)}\n\nChart: {page}", flush=True)
    run_id = tracker.log_comparison(model.name, scores, config.model_dump(), page, started)
    print(f"MLflow run {run_id}. {tracker.how_to_open()}", flush=True)


def _notes_of(scores: Mapping[str, Any]) -> list[str]:
    return [f"{name}: {note}" for name, own in scores.items() for note in own["notes"]]


def _public_names(paths: Iterable[str]) -> list[str]:
    """Files of one name are told apart by their places in the command."""
    names = [Path(path).absolute().name for path in paths]
    return [f"{name} ({at})" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]


def score_file(
    source: Source, batches: Sequence[Any], reference: Callable[[], Reference], place: Path
) -> dict[str, Any]:
    """Its metrics, and `notes`. `reference` gives the original's predictions for the `batches`."""
    model, store, files = source.model, source.store, weight_files(place)

    def build(folder: Path) -> None:
        log.info(f"measuring {place.name}")
        with parsing(place, f"Check that it is a whole file of {model.name}."):
            weights = open_beside(model, place, target_options(source))
            size = sum(file.stat().st_size for file in files)
            metrics = evaluate(reference(), weights, size)[0]
        write_json(folder / _SCORES, metrics | {"notes": getattr(weights, "notes", [])})

    read, target = [*files, *place.glob("config.json")], source.config.target
    if format_of(place) == "gguf":  # another tool's is read through a template
        read += template_files(target.converter, target.template)
    contents = [store.content_digest(file) for file in read]
    sources = [model_key(model), tensors_digest(batches), *contents]
    return read_json(store.build("scores", model.task.name, sources, build) / _SCORES)
