"""What is done for one plan alone, past the rounding that all plans share."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms import devices
from pipeline.algorithms.blocks import BlockProblem
from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.refiners import REFINERS
from pipeline.console import log
from pipeline.engine import Cache
from pipeline.engine.distillation import distil
from pipeline.engine.hessians import curvatures
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounded, Rounder, entry, entry_name
from pipeline.engine.simulation import encodings, simulated
from pipeline.engine.sweep import Sweep
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Block, Layer
from pipeline.models.model import by_parameter
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.models.tasks import values_of


def refine_blocks(
    rounder: Rounder, rounded: Rounded, refiners: Sequence[str], cache: Cache
) -> tuple[Rounded, list[str]]:
    """The original and the quantized model are swept side by side. Returns notes too."""
    model, calibration = rounder.model, rounder.calibration
    refined = replace(rounded, entries=ChainMap(cache, rounded.entries))  # type: ignore[arg-type]
    batches = calibration.batches[: calibration.options.gradient_batches]
    original, quantized = (Sweep(Network(model, w), batches, "refining") for w in (model, refined))
    layers = {
        block: [x for x in block.layers if not rounded.plan[x.name].is_float]
        for block in model.blocks
        if block.name not in cache and calibration.statistics[block.layers[-1].name]["calls"]
    }
    wanted = [layer for own in layers.values() for layer in own]
    for layer in wanted:  # what a run left that was killed inside the block
        cache.pop(entry_name(layer, rounded.plan[layer.name]), None)
    measured = curvatures(model, calibration, wanted, "refining, Hessians")
    known: dict[str, Curvature] = {}
    for block, _ in zip(quantized, original, strict=False):
        if block not in layers:  # an interrupted run has refined it
            continue
        while any(layer.name not in known for layer in layers[block]):
            layer, known[layer.name] = next(measured)
        by_name = {layer.name: layer for layer in layers[block]}
        problem = BlockProblem(
            run=partial(_run, quantized, block, refined),
            expected=_tokens(original.run()),
            weight=lambda name, by_name=by_name: model.weight(by_name[name]),  # type: ignore[misc]
            curvatures={name: known.pop(name) for name in by_name},
            last_layer=block.layers[-1].name,
            options=rounder.options,
            device=devices.for_rounding(model.device),
        )
        improved: dict[str, Encoded] = {}
        for refiner in refiners:
            current = {
                name: improved.get(name) or rounded.encoded(x) for name, x in by_name.items()
            }
            improved |= REFINERS[refiner](problem, current)
            for name, parameter in _parameters(quantized, block, refined, improved).items():
                quantized.network.put(name, parameter, by_parameter(block.layers)[name])
        for name, encoded in improved.items():
            layer = by_name[name]
            cache[entry_name(layer, encoded.scheme)] = entry(encoded, rounded.fallback(layer))
        cache[block.name] = {"improved": torch.tensor(len(improved))}
        quantized.run()
    count = sum(
        block.name in cache and bool(cache[block.name]["improved"]) for block in model.blocks
    )
    note = f"The {' and '.join(refiners)} helped {count} of {len(model.blocks)} blocks."
    return refined, [note] if count < len(model.blocks) or not count else []


def _run(
    sweep: Sweep,
    block: Block,
    weights: Rounded,
    changed: Mapping[str, Encoded],
    watched: str | None,
) -> tuple[Tensor, Tensor]:
    inputs: list[Tensor] = []

    def visit(product: Product) -> None:
        if product.layer.name == watched:
            inputs.append(product.columns().flatten(0, 1).cpu())

    with sweep.network.replaced(_parameters(sweep, block, weights, changed)):
        return _tokens(sweep.run(visit)), torch.cat(inputs) if inputs else torch.zeros(0)


def _parameters(
    sweep: Sweep, block: Block, weights: Rounded, changed: Mapping[str, Encoded]
) -> dict[str, Tensor]:
    def encoded(layer: Layer) -> Encoded:
        return changed.get(layer.name) or weights.encoded(layer)

    return {
        name: weights.model.parameter(layers, encoded).to(sweep.network.device)
        for name, layers in by_parameter(block.layers).items()
        if any(layer.name in changed for layer in layers)
    }


def _tokens(outputs: Sequence[Any]) -> Tensor:
    return torch.cat([values_of(output).flatten(0, -2).float().cpu() for output in outputs])


def train(
    rounder: Rounder, rounded: Rounded, held_out: Sequence[Any], steps: int, rate: float
) -> tuple[Rounded, list[str]]:
    """Distil from the original under the plan, and keep the result only if it is better."""
    model, calibration = rounder.model, rounder.calibration
    student = simulated(model, {x.name: rounded.encoded(x) for x in model.layers}).to(model.device)
    distil(
        student, calibration.batches, steps, rate, weights_only=True, seed=calibration.options.seed
    )
    learnt = encodings(student)
    entries = {
        entry_name(layer, learnt[layer.name].scheme): entry(
            learnt[layer.name], rounded.fallback(layer)
        )
        for layer in model.layers
    }
    trained, reference = replace(rounded, entries=entries), Reference.measure(model, held_out)
    before, after = (
        reference.compare(w, "quantize, checking").kl.mean() for w in (rounded, trained)
    )
    log.info(f"quantize: training took KL on the search split from {before:.4g} to {after:.4g}")
    if after < before:
        return trained, []
    return rounded, [
        f"Training raised KL to {after:.4g}, so it is left out. Lower quantize.train_rate."
    ]
