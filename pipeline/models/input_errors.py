"""Static scales for quantized activations, and the KL that quantizing them should add."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.observers import Observer
from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.schemes import Scheme, bracket
from pipeline.models.curvature import Curvature
from pipeline.models.layers import Layer
from pipeline.models.subject import Subject

Found = dict[str, dict[str, dict[str, Any]]]  # layer -> format -> "scale" and "kl"


def formats_of(schemes: Iterable[Scheme]) -> list[InputFormat]:
    return sorted({s.activations for s in schemes if s.activations}, key=lambda form: form.name)


def quantizer(found: Found, layer: Layer, scheme: Scheme) -> InputQuantizer | None:
    form = scheme.activations
    return InputQuantizer(form, found[layer.name][form.name]["scale"]) if form else None


class InputErrors:
    """An error δ in an input adds about ½ |g|² Σ_j δ_j² Σ_r rows[r] W[r, j]²."""

    def __init__(self, formats: Iterable[InputFormat], method: str) -> None:
        self.formats = list(formats)
        self.needs_ranges = any(form.static for form in self.formats)
        self._observers: dict[str, dict[InputFormat, Observer]] = defaultdict(
            lambda: {form: Observer(method, form.dtype) for form in self.formats if form.static}
        )
        self._sums: dict[tuple[str, InputFormat], Any] = defaultdict(float)

    def observe(self, layer: Layer, x: Tensor) -> None:
        for observer in self._observers[layer.name].values():
            observer.observe(x, f"The input of {layer.name}")

    def add(
        self,
        layer: Layer,
        x: Tensor,
        sizes: Tensor,
        columns: Callable[[Tensor], Tensor] = lambda x: x.flatten(0, -2),
        axes: int = 1,
    ) -> None:
        """`sizes` is |g|² for each row of `columns(x)`."""
        for form in self.formats:
            error = InputQuantizer(form, self._scale(layer, form)).apply(x.float(), axes) - x
            self._sums[layer.name, form] += (sizes.to(x.device) @ columns(error.square_())).cpu()

    def results(self, source: Subject, curvature: Curvature, count: float) -> Found:
        """`count` is the number of predictions that the errors were summed over."""
        return {
            layer.name: self._result(
                layer, curvature.rows(layer) @ source.weight(layer).square() / (2 * count)
            )
            for layer in source.layers
            if layer.owns_input
        }

    def _result(self, layer: Layer, costs: Tensor) -> dict[str, Any]:
        return {
            form.name: {
                "scale": self._scale(layer, form),
                "kl": float((self._sums[layer.name, form] * costs).sum()),
            }
            for form in self.formats
        }

    def _scale(self, layer: Layer, form: InputFormat) -> float | None:
        if not form.static:
            return None
        scale = self._observers[layer.name][form].scale or 1.0  # a layer that never ran
        return float(bracket(torch.tensor(scale), torch.bfloat16)[1])
