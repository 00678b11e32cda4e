"""The forward pass's statistics: each layer's input Hessian, range and moments."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.linalg import gram
from pipeline.errors import UserError
from pipeline.models.layers import Layer


@dataclass
class InputSums:
    """Running sums over the activations of one layer, or of several that share an input."""

    owner: str  # the first of those layers
    outer: Tensor  # float32 [width, width]: the sum of x xᵀ
    tokens: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: float = 0.0

    def add(self, x: Tensor) -> None:
        x = x.detach().flatten(0, -2).float()
        if not len(x):
            return
        low, high = map(float, x.aminmax())
        outer = gram(x)
        if not (math.isfinite(low) and math.isfinite(high) and outer.diagonal().isfinite().all()):
            raise UserError(
                f"The input of {self.owner} holds inf or NaN. The weights before it are damaged: "
                "check that the original model generates text."
            )
        self.outer = self.outer.to(x.device).add_(outer)
        self.tokens += len(x)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.total += float(x.sum(0).double().sum())

    def summary(self) -> dict[str, Any]:
        count = max(self.tokens, 1) * len(self.outer)
        mean, square = self.total / count, float(self.outer.diagonal().double().sum()) / count
        return {
            "hessian": self.owner,
            "tokens": self.tokens,
            "min": self.low if self.tokens else 0.0,
            "max": self.high if self.tokens else 0.0,
            "mean": mean,
            "std": math.sqrt(max(square - mean**2, 0)),
        }


@dataclass
class Recorder:
    """Collects `InputSums` by layer name. Layers that are handed the same tensor share theirs."""

    sums: dict[str, InputSums] = field(default_factory=dict)
    _last: tuple[Tensor, InputSums] | None = None

    def add(self, layer: Layer, x: Tensor) -> None:
        shared = self._last[1] if self._last and self._last[0] is x else None
        if layer.name not in self.sums:
            self.sums[layer.name] = shared or _empty(layer)
        sums = self.sums[layer.name]
        if sums is not shared:
            sums.add(x)
        self._last = (x, sums)

    @contextlib.contextmanager
    def watching(self, model: Any, layers: Sequence[Layer]) -> Iterator[None]:
        def hook(layer: Layer, module: Any, args: tuple[Tensor, ...]) -> None:
            self.add(layer, args[0])

        with contextlib.ExitStack() as hooks:
            for layer in layers:
                module = model.get_submodule(layer.name)
                hooks.enter_context(module.register_forward_pre_hook(partial(hook, layer)))
            yield
        for layer in layers:
            self.sums.setdefault(layer.name, _empty(layer))  # a layer that never ran

    def hessians(self) -> dict[str, Tensor]:
        """The mean of x xᵀ, once for each distinct input."""
        return {sums.owner: sums.outer.cpu() / max(sums.tokens, 1) for sums in self.sums.values()}

    def summaries(self) -> dict[str, dict[str, Any]]:
        return {name: sums.summary() for name, sums in self.sums.items()}


def _empty(layer: Layer) -> InputSums:
    return InputSums(layer.name, torch.zeros(layer.cols, layer.cols))
