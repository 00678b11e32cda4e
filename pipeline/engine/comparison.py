"""Measure anyone's file of a model against the original, from that file alone."""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline.algorithms.linalg import using_threads
from pipeline.engine.breakdown import breakdown, breakdown_key
from pipeline.engine.evaluate import evaluate
from pipeline.engine.file_data import FileData
from pipeline.engine.job import Subject, check_breakdown, model_key, template_options
from pipeline.engine.proof import kept_proof, prove, prove_in_transformers
from pipeline.engine.reference import Reference
from pipeline.engine.splits import batches_digest
from pipeline.engine.steps import SUMMARY
from pipeline.engine.verify import verified
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.errors import UserError, parsing
from pipeline.support.files import read_json, write_json
from pipeline.targets.compressed.reader import CompressedFolder
from pipeline.targets.foreign import check_settings, lacks, open_beside, weight_files
from pipeline.targets.llamacpp.converter import template_files
from pipeline.targets.registry import format_of
from pipeline.targets.stored import Stored

Original = Callable[[], Reference]  # measures the original once, if that is needed at all


def score_files(subject: Subject, data: FileData, places: Sequence[Path]) -> list[dict[str, Any]]:
    """On the report split."""
    check_breakdown(subject)
    for place in places:
        open_beside(subject.model, place, template_options(subject))  # a refusal comes first
    cache, placement = subject.cache, subject.placement
    with using_threads(placement.threads):
        model = verified(subject.model, placement, data.examples())
        own_text = cache.tensors(cache.place("splits", {}, model_key(model)))
        batches = data.report(model, placement, own_text)
        original = functools.cache(lambda: Reference.measure(model, placement, batches))
        return [score_file(subject, model, batches, original, place) for place in places]


def score_file(
    subject: Subject, model: Model, batches: Sequence[Any], original: Original, place: Path
) -> dict[str, Any]:
    """Its metrics, `notes` and `proved_by`. The `model` is the subject's, verified."""
    cache, files = subject.cache, weight_files(place)
    options = template_options(subject)
    opened = functools.cache(lambda: open_beside(model, place, options))

    def build(folder: Path) -> None:
        log.info(f"measuring {place.name}")
        weights = opened()
        try:
            metrics, measured = evaluate(original(), weights, sum(f.stat().st_size for f in files))
        except UserError:
            if isinstance(weights, Stored) and weights.lacking:
                raise lacks(place, weights.lacking[0]) from None
            raise
        if model.task.continues_text:
            metrics["breakdown"] = breakdown(subject, model, batches, measured, opened)
        write_json(folder / SUMMARY, metrics | {"notes": getattr(weights, "notes", [])})

    def attempt() -> str | None:
        if not isinstance(weights := opened(), Stored):  # it was measured in the runtime itself
            return f"onnxruntime {importlib.metadata.version('onnxruntime')}"
        prover = prove_in_transformers if type(weights) is CompressedFolder else prove
        if not (runtime := prover(model, subject.placement, weights, batches)):
            check_settings(model, weights, options)
        return runtime

    read = [*files, *place.glob("config.json")]
    if format_of(place) == "gguf":  # another tool's is read through a template
        read += template_files(options.converter, options.template)
    sources = [model_key(model), batches_digest(batches), *map(cache.content_digest, read)]
    with parsing(place, f"Check that it is a whole file of {model.name}."):
        scores = read_json(cache.build("scores", breakdown_key(subject), sources, build) / SUMMARY)
        return scores | {"proved_by": kept_proof(cache, sources, attempt)}
