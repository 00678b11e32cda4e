"""Each (layer, scheme) is rounded once and kept, for every trial, budget and export."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkernels.packing import unpack_words
from pipeline import memory
from pipeline.algorithms.solver import Options
from pipeline.allocate.plan import Assignment
from pipeline.files import digest
from pipeline.formats.integer import to_words
from pipeline.formats.schemes import Encoded, FloatScheme, Scheme
from pipeline.models.curvature import Curvature
from pipeline.models.input_errors import Found, quantizer
from pipeline.models.layers import Layer
from pipeline.models.subject import Subject, Weights
from pipeline.stages import cluster, inputs, smoothing
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, load_tensors, save_tensors

VERSION = 2


def options(run: Run) -> Options:
    return Options(**run.config.quantize.model_dump(include=set(vars(Options()))))


def key(run: Run) -> str:
    return digest(VERSION, inputs.key(run), vars(options(run)))


class Rounder:
    def __init__(self, run: Run) -> None:
        self._run, self.options = run, options(run)
        self._folder = run.store.path("rounded", key(run))

    @cached_property
    def _smoothed(self) -> tuple[Subject, Curvature, list[str]]:
        return smoothing.smoothed(self._run)

    @property
    def source(self) -> Subject:
        return self._smoothed[0]

    @property
    def curvature(self) -> Curvature:
        return self._smoothed[1]

    @property
    def notes(self) -> list[str]:
        return self._smoothed[2]

    @cached_property
    def input_errors(self) -> Found:
        return inputs.measured(self._run, self.source, self.curvature)

    def encoded(self, layer: Layer, scheme: Scheme) -> Encoded:
        if isinstance(scheme, FloatScheme):
            stored = layer.matrix(self.source.tensor(layer.parameter))
            same = stored.dtype == scheme.dtype
            return Encoded(
                scheme, stored if same else scheme.nearest(self.source.weight(layer), {}), {}
            )
        path = self._path(layer, scheme)
        if path.exists():
            found = load_encoded(path, layer, scheme)
        else:
            found = self.solve(layer, scheme, self.source.weight(layer), path)
        return self.with_inputs(found, layer, scheme)

    def solve(self, layer: Layer, scheme: Scheme, weight: Tensor, path: Path) -> Encoded:
        solver = self.curvature.solver(layer, self.options)
        found = solver.solve(weight, scheme)
        save_encoded(path, found, solver.fallback)
        del solver
        memory.tidy()
        return found

    def spread(self, schemes: Assignment) -> None:
        """Have a cluster, if there is one, round the layers that the store lacks."""
        pairs = [(layer, schemes[layer.name]) for layer in self._run.source.layers]
        lacking = [
            p for p in pairs if not isinstance(p[1], FloatScheme) and not self._path(*p).exists()
        ]
        cluster.spread(self._run, _round, lacking, "rounding")

    def with_inputs(self, encoded: Encoded, layer: Layer, scheme: Scheme) -> Encoded:
        if not scheme.activations:
            return encoded
        return replace(encoded, inputs=quantizer(self.input_errors, layer, scheme))

    def fallback(self, layer: Layer, scheme: Scheme) -> str:
        """What went otherwise than asked when the layer was rounded; empty if nothing did."""
        return "" if isinstance(scheme, FloatScheme) else load_fallback(self._path(layer, scheme))

    def weights(self, schemes: Assignment) -> Weights:
        return lambda layer: self.encoded(layer, schemes[layer.name]).decode()

    def network(self, schemes: Assignment, weights: Weights | None = None) -> Any:
        """The plan, simulated in float32."""
        active = [layer for layer in self.source.layers if schemes[layer.name].activations]
        found: Any = {x.name: quantizer(self.input_errors, x, schemes[x.name]) for x in active}
        return self.source.network(weights or self.weights(schemes), inputs=found)

    def _path(self, layer: Layer, scheme: Scheme) -> Path:
        return self._folder / f"{layer.name}@{scheme.weights.name}.safetensors"


def _round(run: Run, pair: tuple[Layer, Scheme]) -> None:
    Rounder(run).encoded(*pair)


def save_encoded(path: Path, encoded: Encoded, fallback: str) -> None:
    words = to_words(encoded.codes, encoded.scheme.bits)
    note = torch.tensor(list(fallback.encode()), dtype=torch.uint8)
    save_tensors(path, {"words": words, "fallback": note, **encoded.qparams})


def load_encoded(path: Path, layer: Layer, scheme: Scheme) -> Encoded:
    fields = load_tensors(path)
    del fields["fallback"]
    codes = unpack_words(fields.pop("words").numpy(), scheme.bits, layer.cols)
    return Encoded(scheme.weights, torch.from_numpy(codes), fields)


def load_fallback(path: Path) -> str:
    return bytes(load_tensor(path, "fallback").tolist()).decode()
