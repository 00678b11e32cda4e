"""`bitbudget compare ORIGINAL FILE...`: anyone's files, measured on the same held-out rows."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.engine.comparison import score_files
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.divergence import broken_warning
from pipeline.report import comparison
from pipeline.report.figures import broken_down
from pipeline.report.proofs import proof_sentence
from pipeline.report.tracking import Tracker
from pipeline.stages.config import Config
from pipeline.stages.inputs import file_data, open_subject
from pipeline.support import manifest
from pipeline.support.console import log
from pipeline.support.notes import Note, log_notes
from pipeline.targets.foreign import weight_files
from pipeline.targets.publishing import public_name
from pipeline.targets.registry import find_export

PAGE, _SCORES = "compare.html", "scores.json"


def run_compare(config: Config, paths: Sequence[str]) -> None:
    started, page = time.time(), Path(config.output) / PAGE
    places = {path: find_export(path) for path in paths}
    for place in places.values():
        weight_files(place)
    manifest.check(page.parent, PAGE, [PAGE])
    tracker = Tracker(Path(config.store), config.tracking.experiment)
    tracker.check()
    subject = open_subject(config, find_checkpoint(str(config.model.path), config.model.revision))
    model, data = subject.model, file_data(subject)
    log.info(data.splits.description)
    scores = dict(zip(places, score_files(subject, data, list(places.values())), strict=True))
    notes = [*model.notes, *map(Note, data.splits.notes)]
    broken = broken_warning(first := next(iter(scores.values())))
    if count := first.get("assistant_tokens"):
        notes.append(Note(f"The figures are those of the assistant's {count:,} tokens.", "info"))
    log_notes([*notes, *_notes_of(scores)])
    proofs = [proof_sentence(scores[path]["proved_by"], place) for path, place in places.items()]
    divergence = model.task.divergence_name
    original = model.size_bytes, model.parameters, divergence
    # The page may lie in a folder that gets published, so it names no path.
    named = dict(zip(_public_names(scores), scores.values(), strict=True))
    title, table = public_name(model.name), comparison.files_table(named, *original)
    notes += [*_notes_of(named), *map(Note, _each(named, proofs))]
    html = comparison.render_files(title, table, named, divergence, notes, broken)
    manifest.write_text(page, html)
    table = comparison.files_table(scores, *original)
    tables = [own.to_string(index=False) for own in (table, broken_down(scores)) if not own.empty]
    parts = [broken, *tables, "\n".join(_each(scores, proofs))]
    print("\n" + "\n\n".join([*filter(None, parts), f"Chart: {page}"]), flush=True)
    run_id = tracker.log_comparison(model.name, scores, config.model_dump(), page, started)
    print(f"MLflow run {run_id}. {tracker.how_to_open()}", flush=True)


def _each(names: Iterable[str], sentences: Iterable[str]) -> list[str]:
    return [f"{name}: {sentence}" for name, sentence in zip(names, sentences, strict=True)]


def _notes_of(scores: Mapping[str, Any]) -> list[Note]:
    return [Note(f"{name}: {note}") for name, own in scores.items() for note in own["notes"]]


def _public_names(paths: Iterable[str]) -> list[str]:
    """Files of one name are told apart by their places in the command."""
    names = [Path(path).absolute().name for path in paths]
    return [f"{name} ({at})" if names.count(name) > 1 else name for at, name in enumerate(names, 1)]
