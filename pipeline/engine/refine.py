"""Refine a plan's roundings block by block, with the original running beside them."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.blocks import BlockProblem
from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.refiners import REFINERS
from pipeline.engine.estimates import refined_tokens
from pipeline.engine.hessians import curvatures
from pipeline.engine.rounder import Rounded, Rounder, entry, entry_name
from pipeline.engine.splits import count_tokens
from pipeline.engine.sweep import Sweep
from pipeline.formats.schemes import Encoded
from pipeline.models.batches import values_of
from pipeline.models.layers import Block, Layer, assembled
from pipeline.models.model import by_parameter
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.support.notes import Note
from pipeline.support.tensorfiles import TensorCache


@dataclass(frozen=True)
class Refinement:
    correction: bool = False

    @property
    def refiners(self) -> list[str]:
        return [name for name in REFINERS if getattr(self, name)]


def refine_blocks(
    rounder: Rounder, rounded: Rounded, refinement: Refinement, cache: TensorCache
) -> tuple[Rounded, list[Note]]:
    """Returns notes too."""
    model, placement, calibration = rounder.model, rounder.placement, rounder.calibration
    refined = replace(rounded, entries=ChainMap(cache, rounded.entries))  # type: ignore[arg-type]
    given = calibration.batches[: calibration.spec.gradient_batches]
    most = refined_tokens(model)
    batches = given[: max(1, sum(total <= most for total in accumulate(map(count_tokens, given))))]
    original, quantized = (
        Sweep(Network(model, placement, weights, placement.precision), batches, "refining")
        for weights in (model, refined)
    )
    layers = {
        block: own
        for block in model.blocks
        if (own := [x for x in block.layers if not rounded.plan[x.name].is_float])
        and block.name not in cache  # as after an interrupted run
        and any(calibration.statistics[layer.name]["calls"] for layer in own)
    }
    wanted = [layer for own in layers.values() for layer in own]
    for layer in wanted:  # what a run left that was killed inside the block
        cache.pop(entry_name(layer, rounded.plan[layer.name]), None)
    measured = curvatures(
        model,
        placement,
        calibration,
        wanted,
        "refining, Hessians",
        rounder.options.mix,
        len(batches),
    )
    known: dict[str, Curvature] = {}
    for block, _ in zip(quantized, original, strict=False):
        if not layers:
            break
        if not (by_name := {layer.name: layer for layer in layers.pop(block, ())}):
            continue
        while by_name.keys() - known.keys():
            layer, known[layer.name] = next(measured)
        tried: list[Mapping[str, Encoded]] = []
        problem = BlockProblem(
            run=partial(_run, quantized, block, tried),
            expected=[_tokens(output) for output in original.run()],
            weight=partial(_weight, original.network, by_name),
            curvatures={name: known.pop(name) for name in by_name},
            last_layer=block.layers[-1].name,
            options=rounder.options,
        )
        current = {
            name: rounded.encoded(x).map(quantized.network.moved) for name, x in by_name.items()
        }
        improved: dict[str, Encoded] = {}
        for refiner in refinement.refiners:
            improved |= REFINERS[refiner](problem, current | improved)
            for name, value in _parameters(quantized, block, _decoded(improved)).items():
                quantized.network.put(name, value, by_parameter(block.layers)[name])
        for name, encoded in improved.items():
            layer = by_name[name]
            packed = encoded.scheme.pack(encoded)
            cache[entry_name(layer, encoded.scheme)] = entry(packed, rounded.fallback(layer))
        cache[block.name] = {"improved": torch.tensor(len(improved))}
        if not (tried and _is_same(tried[-1], improved)):
            quantized.forget_outputs()
        del problem  # with its outputs, before the next block's are made
    count = sum(
        block.name in cache and bool(cache[block.name]["improved"]) for block in model.blocks
    )
    names, notes = " and ".join(refinement.refiners), []
    if len(batches) < len(given):
        notes.append(Note(f"The {names} held {len(batches)} of {len(given)} batches.", "info"))
    if count < len(model.blocks) or not count:
        notes.append(Note(f"The {names} helped {count} of {len(model.blocks)} blocks.", "info"))
    return refined, notes


def _weight(network: Network, layers: Mapping[str, Layer], name: str) -> Tensor:
    return network.moved(network.model.weight(layers[name]))


def _run(
    sweep: Sweep,
    block: Block,
    tried: list[Mapping[str, Encoded]],
    changed: Mapping[str, Encoded],
    watched: str | None,
) -> Iterator[tuple[Tensor, Tensor]]:
    tried.append(changed)
    inputs: list[Tensor] = []

    def visit(product: Product) -> None:
        if product.layer.name == watched:
            inputs.append(product.columns().flatten(0, 1).clone())

    with sweep.network.replaced(_parameters(sweep, block, _decoded(changed))):
        for output in sweep.run_each(visit):
            yield _tokens(output), torch.cat(inputs) if inputs else torch.zeros(0)
            inputs.clear()


def _is_same(first: Mapping[str, Encoded], second: Mapping[str, Encoded]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def _parameters(sweep: Sweep, block: Block, changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the loaded block in which a layer has changed."""

    def parameter(name: str, layers: Sequence[Layer]) -> Tensor:
        now = sweep.network.tensor(name)
        parts = [changed[x.name] if x.name in changed else x.matrix(now) for x in layers]
        return assembled(layers, parts, now.shape)

    return {
        name: parameter(name, layers)
        for name, layers in by_parameter(block.layers).items()
        if any(layer.name in changed for layer in layers)
    }


def _decoded(encodings: Mapping[str, Encoded]) -> dict[str, Tensor]:
    return {name: encoded.decode() for name, encoded in encodings.items()}


def _tokens(output: Any) -> Tensor:
    return values_of(output).flatten(0, -2).float()
