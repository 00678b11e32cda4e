"""Have a file's own runtime vouch for it, where that runtime is installed."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline.engine.cache import Cache
from pipeline.engine.evaluate import outputs
from pipeline.models.batches import token_ids
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.files import read_json, write_json
from pipeline.support.placement import Placement
from pipeline.targets.compressed.target import Transformers
from pipeline.targets.stored import Stored

TRANSFORMERS = f"transformers {transformers.__version__}"
_PROOF = "proof.json"
_TOKENS, _TOLERANCE = 64, 0.03


def kept_proof(
    cache: Cache, sources: Sequence[Path | str], attempt: Callable[[], str | None]
) -> str | None:
    """Only a success is kept, so a runtime that is installed later gets its turn."""
    if not (folder := cache.place("proofs", {}, *sources)).is_dir():
        if (runtime := attempt()) is None:
            return None
        cache.build("proofs", {}, sources, lambda made: write_json(made / _PROOF, runtime))
    return read_json(folder / _PROOF)


def prove(model: Model, placement: Placement, stored: Stored, batches: Sequence[Any]) -> str | None:
    return stored.prove(functools.partial(outputs, model, placement, stored), batches)


def prove_in_transformers(
    model: Model, placement: Placement, stored: Stored, batches: Sequence[Any]
) -> str | None:
    """Anyone's compressed-tensors folder. It may be meant for vLLM, so a failure is no mismatch."""
    if placement.streamed or not model.task.continues_text:
        return None
    try:
        stock = Transformers(model).load(stored.path)
    except UserError as error:
        log.info(f"{stored.path.name}: {error}")
        return None
    assert stock is not None
    batch = {"input_ids": token_ids(batches[0])[:1, :_TOKENS]}
    ours, theirs = (outputs(model, placement, each, batch) for each in (stored, stock))
    return TRANSFORMERS if torch.dist(ours, theirs) <= _TOLERANCE * ours.norm() else None
