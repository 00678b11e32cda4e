"""Step 4: round each layer as the plan says, refine the result, and hand it to the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from pipeline.algorithms.biases import rounded_bias
from pipeline.allocate.plan import Assignment, Plan
from pipeline.engine.activations import cache_scales
from pipeline.engine.learning import Curve, Learning, learn, windows_of
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement, refine_blocks
from pipeline.engine.rounder import Rounded, Rounder
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.model import Weights
from pipeline.support.console import log
from pipeline.support.notes import Note, caveat
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import Target

RECORDED_PLAN = "bitbudget_plan.json"
_NOISE = 0.1  # of the KL that is to be lowered: the most that the arithmetic may add


@dataclass(frozen=True)
class Export:
    """A compressed model that is ready to be written. As `Weights`, it gives what the file will."""

    target: Target
    plan: Plan
    weights: Weights
    notes: list[Note] = field(default_factory=list)
    added: Mapping[str, Tensor] = field(default_factory=dict)  # tensors that the source lacks
    curve: Curve = field(default_factory=list)  # of learning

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


def quantize(rounder: Rounder, schemes: Assignment, target: Target) -> Export:
    model, rounded = rounder.model, rounder.weights(schemes)
    notes = [*rounder.calibration.notes, *target.caveats(schemes)]
    notes += [
        caveat(f"{x.name} {fallback}.") for x in model.layers if (fallback := rounded.fallback(x))
    ]
    scales = cache_scales(
        model, rounder.placement, rounder.calibration.batches, target.cache_scales
    )
    return Export(target, plan_for(target, schemes), rounded, notes, scales)


def refined(
    export: Export,
    rounder: Rounder,
    refinement: Refinement,
    held_out: Reference,
    cache: TensorCache,
) -> Export:
    """A block that comes closer to the original's output can still take the model further away."""
    assert isinstance(export.weights, Rounded)
    weights, notes = refine_blocks(rounder, export.weights, refinement, cache)
    export = replace(export, notes=[*export.notes, *notes])
    what = f"The {' and '.join(refinement.refiners)}"
    return _if_closer(export, _kl(held_out, export.weights), weights, held_out, what)


def trained(export: Export, learning: Learning, held_out: Reference, cache: TensorCache) -> Export:
    rounded, placement, notes = export.weights, held_out.network.placement, [*export.notes]
    assert isinstance(rounded, Rounded)
    before = _kl(held_out, rounded)
    if placement.precision != "fp32" and held_out.noise(placement.precision) > _NOISE * before:
        placement = replace(placement, precision="fp32")
        notes.append(
            Note("Learning ran in fp32, since bf16 alone moves this model too far.", "info")
        )
    learnt = learn(rounded, placement, export.target.learnable(), learning, cache)
    if (windows := len(windows_of(rounded, learning.room_bytes))) > 1:
        notes.append(Note(f"For lack of memory, the layers learnt in {windows} turns.", "info"))
    export = replace(export, notes=notes, curve=learnt.curve)
    return _if_closer(
        export, before, learnt, held_out, "Learning", " Try a lower quantize.train_rate."
    )


def _if_closer(
    export: Export,
    before: float,
    weights: Weights,
    held_out: Reference,
    what: str,
    remedy: str = "",
) -> Export:
    """With the new weights, only if the held-out KL falls."""
    after = _kl(held_out, weights)
    change = f"{what} took KL on the search split from {before:.4g} to {after:.4g}"
    log.info(f"quantize: {change}")
    if after < before:
        return replace(export, weights=weights)
    return replace(export, notes=[*export.notes, Note(f"{change}, so it is left out.{remedy}")])


def _kl(held_out: Reference, weights: Weights) -> float:
    return float(held_out.compare(weights, "quantize, checking").kl.mean())
