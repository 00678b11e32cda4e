"""Let Optuna choose the solver's settings, on a plan's first few blocks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.algorithms.solver import SolverOptions
from pipeline.allocate.journals import Journal
from pipeline.allocate.plan import Assignment
from pipeline.allocate.settings import best_settings
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement, refine_blocks
from pipeline.engine.rounder import Rounder
from pipeline.models.divergence import Divergence

_BLOCKS = 3


def choose_settings(
    rounder: Rounder,
    plan: Assignment,
    refinement: Refinement,
    held_out: Sequence[Any],
    trials: int,
    journal: Journal,
) -> SolverOptions:
    """The given ones, unless a trial is clearly better on the `held_out` batches."""
    # A Hessian depends on the mix, so a trial's would serve no other.
    model, calibration = rounder.model, replace(rounder.calibration, hessians=None)
    blocks = [b for b in model.blocks if not all(plan[x.name].is_float for x in b.layers)]
    layers = [layer for block in blocks[:_BLOCKS] or [model.outside] for layer in block.layers]
    few = {x.name: x.original for x in model.layers} | {x.name: plan[x.name] for x in layers}
    reference = Reference.measure(model, rounder.placement, held_out)

    def applied(point: dict[str, float]) -> SolverOptions:
        return replace(rounder.options, damping=point["damping"], mix=point["mix"])

    def measure(point: dict[str, float]) -> Divergence:
        trial = replace(rounder, calibration=calibration, options=applied(point), cache={})
        weights = trial.weights(few)
        if refinement.refiners:
            weights = refine_blocks(trial, weights, refinement, {})[0]
        return reference.compare(weights, "search, measuring settings")

    given = {"damping": rounder.options.damping, "mix": rounder.options.mix}
    return applied(best_settings(given, measure, trials, calibration.spec.seed, journal))
