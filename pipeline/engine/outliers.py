"""Smooth the outliers that make a runtime's own rounding of inputs costly, where that pays.

Only a channel whose weights are small is smoothed, and only until they are of the usual size, so
the weights get no harder to round. What each fold saves is measured, with the weights in float.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pipeline.allocate.plan import Assignment, names
from pipeline.engine.job import Job, model_key
from pipeline.engine.reference import Reference
from pipeline.engine.smoothing import CENTRE, Factors, rescaled, smoothing_factors
from pipeline.engine.splits import batches_digest
from pipeline.formats.inputs import Rounding
from pipeline.formats.schemes import Scheme
from pipeline.models.arithmetic import exact
from pipeline.models.batches import shows_pictures, token_ids
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.files import read_json, write_json
from pipeline.support.notes import Note, caveat, notes_from_json, notes_to_json
from pipeline.support.placement import Placement
from pipeline.targets.base import Target

_NOTES = "notes.json"
_TOKENS = 512  # about how many the folds are found and measured on
_OUTLIER = 4  # times the usual channel's size
_MOST_DOUBLINGS = 6
_LEAST_SAVING, _LEAST_SHARE = 5e-4, 0.2  # in nats, and of what the rounding costs
# How large a head's columns may grow, of the usual size. Only a tied one needs the second.
_HEAD_ROOMS = (1, 1 / 4)
_MOST_DRIFT = 0.01  # the KL that a fold may add in float, of what it saves


def smoothed_outliers(
    job: Job, model: Model, batch: Any, kept: Sequence[str]
) -> tuple[Factors, list[Note]]:
    """Layers that a `kept` pattern matches are spared."""
    cache, target, plan = job.cache, job.target, job.choices.smallest_plan()
    layers = {
        layer.name: scheme
        for layer in model.layers
        if not (scheme := plan[layer.name]).is_float
        and target.reader.input_rounding(layer, scheme)
        and not any(map(layer.matches, kept))
    }
    if not (layers and model.task.continues_text):
        return {}, []
    batches = [_first_rows(batch)]

    def build(folder: Path) -> None:
        factors, notes = _paying_factors(model, job.placement, batches, target, layers)
        cache.tensors(folder)["factors"] = factors
        write_json(folder / _NOTES, notes_to_json(notes))

    settings = [target.name, names(layers), target.learnable()]
    folder = cache.build("smoothing", settings, [model_key(model), batches_digest(batches)], build)
    return cache.tensors(folder)["factors"], notes_from_json(read_json(folder / _NOTES))


def _first_rows(batch: Any) -> Any:
    """A batch with pictures has one row already."""
    rows = max(1, _TOKENS // token_ids(batch).shape[-1])
    return batch if shows_pictures(batch) else tree_map_only(Tensor, lambda x: x[:rows], batch)


def _paying_factors(
    model: Model, placement: Placement, batches: Sequence[Any], target: Target, layers: Assignment
) -> tuple[Factors, list[Note]]:
    """`layers` may change, and their inputs are rounded as for these schemes."""

    def arithmetic(layer: Layer, scheme: Scheme) -> Rounding | None:
        smallest = layers.get(layer.name)
        return target.reader.input_rounding(layer, smallest) if smallest else None

    rounding = Reference.measure(model, placement, batches, arithmetic)
    floats = replace(rounding, arithmetic=exact)

    def kl(factors: Factors, reference: Reference = rounding) -> float:
        return float(reference.compare(rescaled(model, factors), "calibrate, outliers").kl.mean())

    def pays(before: float, after: float) -> bool:
        return before - after >= max(_LEAST_SAVING, _LEAST_SHARE * before)

    if (unsmoothed := kl({})) < _LEAST_SAVING:
        return {}, []
    vectors, factors, least, drift = target.learnable(), Factors(), unsmoothed, 0.0
    if model.tail and model.head.name in layers:
        scored = [(kl(fold), fold) for fold in _head_folds(rounding, vectors)]
        for after, fold in sorted(scored, key=lambda pair: pair[0]):
            if pays(least, after) and (own := kl(fold, floats)) <= _MOST_DRIFT * (least - after):
                factors, least, drift = fold, after, own
                break
    if least >= _LEAST_SAVING:
        inner, _ = smoothing_factors(model, placement, batches, list(layers), _tamed, vectors)
        if inner and pays(least, after := kl(factors | inner)):
            factors, least = factors | inner, after
    if not factors:
        return {}, []
    text = (
        "Outliers are smoothed into the weights. That takes what the runtime's rounding of inputs "
        f"adds to KL from {unsmoothed:.2g} to {least:.2g}."
    )
    if drift and model.head.lookup:
        text += f" The embedding is tied to the head, so smoothing itself adds {drift:.1g}."
    return factors, [caveat(text, "info")]


def _tamed(inputs: Tensor, weights: Tensor, room: float = 1) -> Tensor:
    """A factor for each channel, from its squares as an input and as a weight."""
    excess = (inputs / inputs.median().clamp(min=1e-30)).sqrt() / _OUTLIER
    shortfall = room * (weights.median() / weights.clamp(min=1e-30)).sqrt()
    doublings = torch.minimum(excess.log2().ceil(), shortfall.log2().floor())
    return 2.0 ** doublings.clamp(0, _MOST_DOUBLINGS)


def _head_folds(reference: Reference, vectors: Collection[str]) -> list[Factors]:
    """Into the last norm. What all of a head's rows share cancels in the softmax, so a column is
    scaled about its mean. GPT-2's outliers meet columns that are all but constant, and scaling
    those hardly changes the embedding that they are tied to.
    """
    model, placement = reference.network.model, reference.network.placement
    head, blocks = model.head, tuple(f"{block.name}." for block in model.blocks)
    norms = [
        name
        for name in vectors
        if name.endswith(".weight") and model.shape(name) == (head.cols,)
        if not name.startswith(blocks)
    ]
    if not norms or head.transposed:
        return []
    makers = {norms[-1], norms[-1].removesuffix("weight") + "bias"} & model.untouched.keys()
    if not makers <= set(vectors):
        return []
    inputs = torch.cat([batch.values for batch in reference.predictions]).square().mean(0)
    variances, means = (x.cpu() for x in torch.var_mean(model.weight(head, placement), 0))
    rooms = _HEAD_ROOMS if head.lookup else _HEAD_ROOMS[:1]
    return [
        {head.parameter: factor, head.parameter + CENTRE: means.where(factor > 1, 0)}
        | {name: factor.reciprocal() for name in makers}  # tensors of their own, to be saved
        for factor in (_tamed(inputs, variances, room) for room in rooms)
        if (factor > 1).any()
    ]
