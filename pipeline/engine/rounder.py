"""Each (layer, scheme) is rounded once and kept, for every trial, budget and export."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pipeline.algorithms.curvature import output_covariance
from pipeline.algorithms.solver import Solver, SolverOptions
from pipeline.allocate.plan import Assignment
from pipeline.engine.activations import InputScales, quantizer
from pipeline.engine.calibrate import Calibration
from pipeline.engine.hessians import Input, inputs_of
from pipeline.engine.workers import hessian_bytes, layer_bytes, worked
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache

Plans = Sequence[Assignment]
Entries = Iterator[tuple[str, dict[str, Tensor]]]


@dataclass(frozen=True)
class Rounder:
    model: Model  # as it was calibrated: see `Calibration.applied_to`
    placement: Placement
    calibration: Calibration
    options: SolverOptions
    cache: TensorCache

    def round(self, *plans: Assignment, share: slice = slice(None)) -> None:
        """Round all that these plans need and the cache lacks, in one sweep on each device.

        A `share` is of the blocks, after which come the layers outside them.
        """
        blocks = [block.layers for block in (*self.model.blocks, self.model.outside)][share]
        devices = (self.placement.device, *self.placement.other_devices)

        def on_device(number: int) -> None:
            own = [x for layers in blocks[number :: len(devices)] for x in layers]
            self._round([x for x in own if self._lacking(x, plans)], plans, devices[number])

        with ThreadPoolExecutor(len(devices)) as pool:
            others = [pool.submit(copy_context().run, on_device, n) for n in range(1, len(devices))]
            on_device(0)
            for other in others:
                other.result()

    def _round(self, layers: list[Layer], plans: Plans, device: torch.device) -> None:
        placement, mix = replace(self.placement, device=device), self.options.mix
        measured = inputs_of(self.model, placement, self.calibration, layers, "rounding", mix)
        for entries in worked(partial(self._solve, plans), placement, measured):
            self.cache.update(entries)

    def _solve(self, plans: Plans, inputs: list[Input], room: int) -> TensorCache:
        """Layers of one shape and scheme are a batch, as many as fit the room."""
        solver = Solver(_stacked([one.hessian for one in inputs]), self.options)
        entries: TensorCache = {}
        alike: dict[tuple[int, Scheme, bool], list[tuple[Layer, int]]] = {}
        for number, one in enumerate(inputs):
            for layer in one.weights:
                schemes = self._lacking(layer, plans)  # another process may have got here first
                if one.clusters:
                    apart = list(filter(self.options.treats_rows_apart, schemes))
                    entries.update(self._solve_head(one, apart, room))
                    schemes = [scheme for scheme in schemes if scheme not in apart]
                has_outputs = "correlations" in self.calibration.fisher[layer.name]
                for scheme in schemes:
                    alike.setdefault((layer.rows, scheme, has_outputs), []).append((layer, number))
        for (_, scheme, has_outputs), members in alike.items():
            count = max(1, room // layer_bytes(members[0][0], has_outputs))
            for start in range(0, len(members), count):
                entries.update(
                    self._solve_batch(solver, inputs, members[start : start + count], scheme)
                )
        return entries

    def _solve_batch(
        self, solver: Solver, inputs: list[Input], members: list[tuple[Layer, int]], scheme: Scheme
    ) -> Entries:
        """Each member is a layer and the number of its input."""
        device, fisher = solver.hessians.device, self.calibration.fisher
        fallbacks = solver.feedback(scheme).fallbacks  # while the weights take no room yet
        weights = _stacked([inputs[number].weights[layer] for layer, number in members])
        outputs = [output_covariance(fisher[layer.name], device) for layer, _ in members]
        encoded = solver.solve(
            weights.to(device, non_blocking=True).float(),
            scheme,
            _stacked(known) if (known := [x for x in outputs if x is not None]) else None,
            [number for _, number in members],
        )
        packed = scheme.pack_layers(encoded, len(members)).cpu()
        for (layer, number), own in zip(members, packed, strict=True):
            yield entry_name(layer, scheme), entry(own, fallbacks[number])

    def _solve_head(self, head: Input, schemes: list[Scheme], room: int) -> Entries:
        if not (schemes and head.clusters):
            return
        ((layer, weight),) = head.weights.items()
        solved = head.clusters.solve(
            weight, schemes, self.options, max(1, room // hessian_bytes(layer.cols))
        )
        for encoded, fallback in solved:
            yield entry_name(layer, encoded.scheme), entry(encoded.scheme.pack(encoded), fallback)

    def weights(self, plan: Assignment) -> "Rounded":
        self.round(plan)
        return Rounded(self.model, plan, self.cache, self.calibration.input_scales)

    def _lacking(self, layer: Layer, plans: Plans) -> list[Scheme]:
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


def entry(packed: Tensor, fallback: str) -> dict[str, Tensor]:
    text = torch.tensor(list(fallback.encode()), dtype=torch.uint8)
    return {"packed": packed.cpu(), "fallback": text}


def _stacked(tensors: list[Tensor]) -> Tensor:
    """A lone one is not copied."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
