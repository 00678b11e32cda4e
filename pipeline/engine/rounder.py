"""Each (layer, scheme) is rounded once and kept, for every trial, budget and export."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.solver import SolverOptions
from pipeline.allocate.plan import Assignment
from pipeline.engine.activations import InputScales, quantizer
from pipeline.engine.calibrate import Calibration
from pipeline.engine.hessians import curvatures
from pipeline.engine.workers import side_by_side
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache


@dataclass(frozen=True)
class Rounder:
    model: Model  # as it was calibrated: see `Calibration.applied_to`
    placement: Placement
    calibration: Calibration
    options: SolverOptions
    cache: TensorCache

    def round(self, *plans: Assignment) -> None:
        """Round all that these plans need and the cache lacks, in one sweep."""
        model, placement, options = self.model, self.placement, self.options

        def solve(layer: Layer, weight: Tensor, curvature: Curvature) -> TensorCache:
            schemes = self._lacking(layer, plans)  # another process may have got here first
            solver = curvature.solver(options, placement.device)
            solved = solver.solve_all(weight, schemes)
            return {entry_name(layer, x.scheme): entry(x, solver.fallback) for x in solved}

        layers = [layer for layer in model.layers if self._lacking(layer, plans)]
        measured = curvatures(model, placement, self.calibration, layers, "rounding", options.mix)
        for _, entries in side_by_side(solve, model, placement, measured):
            self.cache.update(entries)

    def weights(self, plan: Assignment) -> "Rounded":
        self.round(plan)
        return Rounded(self.model, plan, self.cache, self.calibration.input_scales)

    def _lacking(self, layer: Layer, plans: tuple[Assignment, ...]) -> list[Scheme]:
        schemes = dict.fromkeys(plan[layer.name].weights for plan in plans if layer.name in plan)
        return [s for s in schemes if not s.is_float and entry_name(layer, s) not in self.cache]


@dataclass(frozen=True)
class Rounded:
    """The model's weights under one plan."""

    model: Model
    plan: Assignment
    entries: Mapping[str, dict[str, Tensor]]
    input_scales: InputScales

    def encoded(self, layer: Layer) -> Encoded:
        scheme = self.plan[layer.name]
        if scheme == layer.original:
            return self.model.encoded(layer)
        if scheme.is_float:
            return Encoded(scheme, scheme.nearest(self.model.weight(layer), {}), {})
        packed = self.entries[entry_name(layer, scheme)]["packed"]
        encoded = scheme.weights.unpack(packed, layer.rows, layer.cols)
        return replace(encoded, inputs=quantizer(self.input_scales, layer, scheme.activations))

    def tensor(self, name: str) -> Tensor:
        return self.model.tensor(name)

    def fallback(self, layer: Layer) -> str:
        """What went otherwise than asked when the layer was rounded; empty if nothing did."""
        if (scheme := self.plan[layer.name]).is_float:
            return ""
        return bytes(self.entries[entry_name(layer, scheme)]["fallback"].tolist()).decode()


def entry_name(layer: Layer, scheme: Scheme) -> str:
    return f"{layer.name}@{scheme.weights.name}"


def entry(encoded: Encoded, fallback: str) -> dict[str, Tensor]:
    text = torch.tensor(list(fallback.encode()), dtype=torch.uint8)
    return {"packed": encoded.scheme.pack(encoded), "fallback": text}
