"""The original's predictions on held-out batches, and how far other weights move them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.engine.splits import batches_digest
from pipeline.engine.sweep import Sweep, backward
from pipeline.models.arithmetic import (
    Arithmetic,
    CacheRounding,
    RoundedCache,
    RuntimeNetwork,
    exact,
)
from pipeline.models.batches import moved
from pipeline.models.divergence import Divergence, joined
from pipeline.models.layers import Layer
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network, Opaque, spans
from pipeline.models.routing import recording_routes
from pipeline.models.taps import Product
from pipeline.models.tasks import Predictions, predict
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.placement import Placement, Precision
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.stored import Stored

_KEPT = ("values", "labels", "rows")  # of `Predictions`, besides a number


def network_of(
    model: Model,
    placement: Placement,
    weights: Weights | nn.Module,
    arithmetic: Arithmetic = exact,
    cache_rounding: CacheRounding | None = None,
) -> Network:
    """A file that holds a tied head a second time is run with that one."""
    if isinstance(weights, nn.Module):
        network = Network(model, placement, weights)
    else:
        network = RuntimeNetwork(model, placement, weights, arithmetic)
        is_tied = any(layer.lookup and layer.head for layer in model.layers)
        if is_tied and isinstance(weights, Stored) and (own := weights.own_head()) is not None:
            network.use_head(own)
    if cache_rounding:
        network.attention = RoundedCache(cache_rounding)
    return network


def _packed(predictions: Sequence[Predictions], routes: Sequence[Tensor]) -> dict[str, Tensor]:
    tensors = {"positions": torch.tensor([batch.positions for batch in predictions])}
    for number, batch in enumerate(predictions):
        tensors |= {f"{field}.{number}": getattr(batch, field).clone() for field in _KEPT}
    return tensors | {f"routes.{number}": own.clone() for number, own in enumerate(routes)}


def _unpacked(tensors: dict[str, Tensor]) -> tuple[list[Predictions], list[Tensor]]:
    predictions = [
        Predictions(**{field: tensors[f"{field}.{number}"] for field in _KEPT}, positions=positions)
        for number, positions in enumerate(tensors["positions"].tolist())
    ]
    count = sum(name.startswith("routes.") for name in tensors)
    return predictions, [tensors[f"routes.{number}"] for number in range(count)]


@dataclass(frozen=True)
class Reference:
    """Where the model has a tail, its head's inputs are kept, being far smaller than its logits."""

    network: Network
    batches: Sequence[Any]
    predictions: Sequence[Predictions]
    routes: Sequence[Tensor] = ()  # see `recording_routes`
    arithmetic: Arithmetic = exact  # of the target, for weights that are in no file yet
    cache_rounding: CacheRounding | None = None  # for all that is compared with the original

    @classmethod
    def measure(
        cls,
        model: Model,
        placement: Placement,
        batches: Sequence[Any],
        arithmetic: Arithmetic = exact,
        cache: TensorCache | None = None,
        precision: Precision = "fp32",
    ) -> "Reference":
        """The `cache` is this model's. It keeps no logits, which are too large."""
        network, routes = Network(model, placement, precision=precision), list[Tensor]()
        keeps, name = cache if model.tail else None, f"original-{batches_digest(batches)}"
        if keeps is not None and name in keeps:
            return cls(network, batches, *_unpacked(keeps[name]), arithmetic)
        with recording_routes(network.module, routes):
            predictions = Sweep(network, batches, "running the original").finish()
        if keeps is not None:
            keeps[name] = _packed(predictions, routes)
        return cls(network, batches, predictions, routes, arithmetic)

    @torch.no_grad()
    def logits(self, original: Predictions, span: slice) -> Tensor:
        with self.network.running():
            return self.network.logits(original.values[span])

    def gradient(self, original: Predictions, logits: Tensor, span: slice) -> Tensor:
        """Of the divergence, at some of another model's logits."""
        return self.network.model.task.gradient(self.logits(original, span), logits)

    @torch.no_grad()
    def compare(
        self, weights: Weights | nn.Module, what: str, routes: list[Tensor] | None = None
    ) -> Divergence:
        """`routes` is filled with the experts that these weights choose."""
        model = self.network.model
        if isinstance(weights, Opaque):
            whole = (predict(weights, model.task, moved(batch))[0] for batch in self.batches)
            return self._compared(whole, lambda logits: logits, what)
        arithmetic = weights.input_rounding if isinstance(weights, Stored) else self.arithmetic
        network = network_of(
            model, self.network.placement, weights, arithmetic, self.cache_rounding
        )
        with recording_routes(network.module, [] if routes is None else routes):
            predictions = Sweep(network, self.batches, what).finish()

        def head(values: Tensor) -> Tensor:
            with network.running():
                return network.logits(values)

        return self._compared(iter(predictions), head, what)

    @torch.no_grad()
    def noise(self, precision: Precision) -> float:
        """How far the original moves on the first batch, if it merely computes in that type."""
        model, placement, first = self.network.model, self.network.placement, self.batches[:1]
        rough = Reference.measure(model, placement, first, precision=precision)
        exact, changed = self.predictions[0], rough.predictions[0]
        kls = [
            model.task.divergence(self.logits(exact, span), rough.logits(changed, span))
            for span in spans(len(exact.values))
        ]
        return float(torch.cat(kls).mean())

    def _compared(
        self, predictions: Iterator[Predictions], head: Callable[[Tensor], Tensor], what: str
    ) -> Divergence:
        task, parts = self.network.model.task, []
        for original in progress(self.predictions, what):
            changed, figures = next(predictions), []
            for span in spans(len(original.values)):
                logits = head(changed.values[span])
                if (label := int(original.labels[span].max())) >= task.classes(logits):
                    raise UserError(
                        f"The data has label {label}, and the model has {logits.shape[1]} "
                        "classes. Number them from 0."
                    )
                expected = self.logits(original, span)
                given = (tensor.to(expected.device) for tensor in (logits, original.labels[span]))
                figures.append([field.cpu() for field in task.compare(expected, *given)])
            if figures:
                fields = map(torch.cat, zip(*figures, strict=True))
                parts.append(Divergence(*fields, label=original.labels, row=original.rows))  # type: ignore[misc]
        return joined(parts)

    def attribute(self, weights: Weights) -> dict[str, float]:
        """Split the measured KL of `weights` among the layers, with one backward pass.

        KL is close to quadratic in the errors Δ, so by Euler's theorem it is the sum over layers of
        ½ <gradient, Δ>. Unlike a prediction, these shares include how errors interact.
        """
        model = self.network.model
        network, shares = (
            Network(model, self.network.placement, weights),
            {layer.name: 0.0 for layer in model.layers},
        )

        @lru_cache(1)
        def error(layer: Layer) -> Tensor:
            rounded = layer.matrix(network.tensor(layer.parameter))  # its block is loaded by now
            return model.weight(layer, network.placement).to(network.device).neg_().add_(rounded)

        def visit(product: Product) -> None:
            assert product.gradient is not None
            moved = product.outputs(error(product.layer))
            shares[product.layer.name] += float((moved * product.gradient).sum())

        for number, batch in enumerate(progress(self.batches, "search, attributing")):
            direction = partial(self.gradient, self.predictions[number])
            backward(network, batch, number, visit, direction)
        count = sum(len(batch.values) for batch in self.predictions)
        return {name: share / (2 * count) for name, share in shares.items()}
