"""Step 4: round each layer as the plan says, refine the result, and hand it to the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.algorithms.biases import rounded_bias
from pipeline.allocate.plan import Assignment, Plan
from pipeline.engine.activations import cache_scales
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement, refine_blocks
from pipeline.engine.rounder import Rounded, Rounder
from pipeline.engine.tuning import tune
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.model import Weights
from pipeline.support.console import log
from pipeline.support.notes import Note, caveat
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import Target

RECORDED_PLAN = "bitbudget_plan.json"


@dataclass(frozen=True)
class Export:
    """A compressed model that is ready to be written. As `Weights`, it gives what the file will."""

    target: Target
    plan: Plan
    weights: Weights
    notes: list[Note] = field(default_factory=list)
    added: Mapping[str, Tensor] = field(default_factory=dict)  # tensors that the source lacks

    def encoded(self, layer: Layer) -> Encoded:
        return self.weights.encoded(layer)

    def tensor(self, name: str) -> Tensor:
        tensor, scheme = self.weights.tensor(name), self.plan.untouched[name]
        if self.target.options.int8_biases:
            tensor = rounded_bias(name, tensor if scheme.is_float else tensor.float())
        return scheme.nearest(tensor.float(), {}) if scheme.is_float else tensor

    def write(self, path: Path) -> None:
        def tensor(name: str) -> Tensor:
            return self.added[name] if name in self.added else self.weights.tensor(name)

        self.target.write(path, self.plan.layers, self.encoded, tensor)
        if path.is_dir():  # in a single file, the tensors' types are the plan
            self.plan.save(path / RECORDED_PLAN)


def plan_for(target: Target, schemes: Assignment) -> Plan:
    model = target.source
    return Plan(model.name, model.weights_id, target.name, schemes, target.untouched())


def quantize(
    rounder: Rounder,
    schemes: Assignment,
    target: Target,
    refinement: Refinement,
    held_out: Sequence[Any],
    cache: TensorCache,
) -> Export:
    """`held_out` are the batches on which training must prove itself."""
    model, rounded = rounder.model, rounder.weights(schemes)
    notes = [*rounder.calibration.notes, *target.caveats(schemes)]
    notes += [
        caveat(f"{x.name} {fallback}.") for x in model.layers if (fallback := rounded.fallback(x))
    ]
    weights: Weights = rounded
    if refinement.refiners:
        weights, said = _refined(rounder, rounded, target, refinement, held_out, cache)
        notes += said
    scales = cache_scales(
        model, rounder.placement, rounder.calibration.batches, target.cache_scales
    )
    return Export(target, plan_for(target, schemes), weights, notes, scales)


def _refined(
    rounder: Rounder,
    rounded: Rounded,
    target: Target,
    refinement: Refinement,
    held_out: Sequence[Any],
    cache: TensorCache,
) -> tuple[Weights, list[Note]]:
    """Block by block and then end to end. What is learnt is kept only if the held-out KL falls."""
    by_block, notes = refine_blocks(rounder, rounded, refinement, cache)
    if not (steps := refinement.train_steps):
        return by_block, notes
    arithmetic, calibration = target.reader.input_rounding, rounder.calibration
    reference = Reference.measure(rounder.model, rounder.placement, held_out, arithmetic)

    def kl(weights: Weights) -> float:
        return float(reference.compare(weights, "quantize, checking").kl.mean())

    def falls(stage: str, before: float, after: float) -> bool:
        change = f"Learning {stage} took KL on the search split from {before:.4g} to {after:.4g}"
        log.info(f"quantize: {change}")
        if not after < before:
            notes.append(Note(f"{change}, so it is left out. Try a lower quantize.train_rate."))
        return after < before

    first, second = kl(rounded), kl(by_block)
    start, least = (by_block, second) if falls("by block", first, second) else (rounded, first)
    vectors, rate = target.learnable(), refinement.train_rate
    tuned = tune(start, rounder.placement, vectors, calibration.batches, steps, rate, cache)
    return tuned if falls("end to end", least, kl(tuned)) else start, notes
