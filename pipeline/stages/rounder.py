"""Each (layer, scheme) is rounded once and kept, for every trial, budget and export."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from bitkernels.packing import pack_words, unpack_words
from pipeline.allocate.plan import Assignment
from pipeline.files import digest
from pipeline.models.layers import Layer
from pipeline.models.source import Weights
from pipeline.quant.rounding import Feedback, encode, gptq_feedback, plain_feedback
from pipeline.quant.schemes import Encoded, FloatScheme, Scheme
from pipeline.stages import curvature
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, load_tensors, save_tensors

VERSION = 1


def key(run: Run) -> str:
    return digest(VERSION, curvature.key(run), run.config.quantize.model_dump())


class Rounder:
    def __init__(self, run: Run) -> None:
        self._run, self._options = run, run.config.quantize
        self._folder = run.store.path("rounded", key(run))

    @cached_property
    def curvature(self) -> curvature.Curvature:
        return curvature.Curvature(self._run)

    def feedback(self, layer: Layer) -> Feedback:
        hessian = self.curvature.hessian(layer)
        if self._options.rounding == "nearest":
            return plain_feedback(hessian)
        return gptq_feedback(hessian, self._options.damping)

    def round(self, weight: Tensor, scheme: Scheme, feedback: Feedback) -> Encoded:
        return encode(weight, scheme, feedback, search=self._options.range == "search")

    def encoded(self, layer: Layer, scheme: Scheme) -> Encoded:
        weight = self._run.source.weight
        if isinstance(scheme, FloatScheme):
            return Encoded(scheme, scheme.cast(weight(layer)), {})
        path = self._path(layer, scheme)
        if not path.exists():
            feedback = self.feedback(layer)
            fresh = self.round(weight(layer), scheme, feedback)
            words = torch.from_numpy(pack_words(fresh.codes.numpy(), scheme.bits))
            note = torch.tensor(list((feedback.fallback or "").encode()), dtype=torch.uint8)
            save_tensors(path, {"words": words, "fallback": note, **fresh.fields})
            return fresh
        fields = load_tensors(path)
        del fields["fallback"]
        codes = unpack_words(fields.pop("words").numpy(), scheme.bits, layer.cols)
        return Encoded(scheme, torch.from_numpy(codes), fields)

    def fallback(self, layer: Layer, scheme: Scheme) -> str:
        """What went otherwise than asked when the layer was rounded; empty if nothing did."""
        if isinstance(scheme, FloatScheme):
            return ""
        return bytes(load_tensor(self._path(layer, scheme), "fallback").tolist()).decode()

    def weights(self, schemes: Assignment) -> Weights:
        return lambda layer: self.encoded(layer, schemes[layer.name]).decode()

    def _path(self, layer: Layer, scheme: Scheme) -> Path:
        return self._folder / f"{layer.name}@{scheme.name}.safetensors"
