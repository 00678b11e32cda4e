"""Step 4: round each layer as the plan says, refine the result, and hand it to the target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.algorithms.biases import rounded_bias
from pipeline.allocate.plan import Assignment, Plan
from pipeline.engine import Cache
from pipeline.engine.activations import cache_scales
from pipeline.engine.refine import refine_blocks, train
from pipeline.engine.rounder import Rounder
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.model import Weights
from pipeline.targets.base import Target

RECORDED_PLAN = "bitbudget_plan.json"


@dataclass(frozen=True)
class Refinement:
    refiners: tuple[str, ...] = ()
    train_steps: int = 0
    train_rate: float = 1.0


@dataclass(frozen=True)
class Export:
    """A compressed model that is ready to be written. As `Weights`, it gives what the file will."""

    target: Target
    plan: Plan
    weights: Weights
    notes: list[str] = field(default_factory=list)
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
    cache: Cache,
) -> Export:
    """`held_out` are the batches on which training must prove itself."""
    model, rounded = rounder.model, rounder.weights(schemes)
    notes = [*rounder.calibration.notes, *target.caveats(schemes)]
    notes += [f"{x.name} {fallback}." for x in model.layers if (fallback := rounded.fallback(x))]
    if refinement.refiners:
        rounded, said = refine_blocks(rounder, rounded, refinement.refiners, cache)
        notes += said
    if steps := refinement.train_steps:
        rounded, said = train(rounder, rounded, held_out, steps, refinement.train_rate)
        notes += said
    scales = cache_scales(model, rounder.calibration.batches, target.cache_scales)
    return Export(target, plan_for(target, schemes), rounded, notes, scales)
