"""End to end and with the codes fixed, learn scales, offsets and norms on KL from the original.

No matrix's gradient is kept: each product's is folded into that of its scales as the backward pass
reaches it. So a streamed model needs one block's weights, and a few numbers for each scale.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.linalg import row_squares
from pipeline.algorithms.scales import Scales, learning_rate
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounded
from pipeline.engine.sweep import backward
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.support.console import progress
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache

# Adam's step at rate 1, as a share of a value and of the relative error that rounding has left.
# Millions of scales step in concert, so it is far smaller than one scale alone could bear.
_SCALE_STEP, _NORM_STEP = 0.001, 0.002
_STEPS_BETWEEN_SAVES = 16
_STATE = "@tuning"  # the cache's entry


@dataclass(frozen=True)
class Tuned:
    """The `rounded` weights with other scales, and other values for some small tensors."""

    rounded: Rounded
    scales: Mapping[str, Scales]  # by layer
    vectors: Mapping[str, nn.Parameter]

    def encoded(self, layer: Layer) -> Encoded:
        encoded = self.rounded.encoded(layer)
        return self.scales[layer.name].applied_to(encoded) if layer.name in self.scales else encoded

    def tensor(self, name: str) -> Tensor:
        original = self.rounded.tensor(name)
        return self.vectors[name].detach().to(original.dtype) if name in self.vectors else original


def tune(
    rounded: Rounded,
    placement: Placement,
    vectors: Sequence[str],
    batches: Sequence[Any],
    steps: int,
    rate: float,
    cache: TensorCache,
) -> Tuned:
    """`vectors` name the norms and biases that may change. A step takes one batch."""
    tuned, groups = _start(rounded, placement, vectors, rate)
    if not groups:
        return tuned
    optimizer, peaks = torch.optim.Adam(groups, eps=1e-16), [group["lr"] for group in groups]
    done = _restore(optimizer, cache[_STATE]) if _STATE in cache else 0
    if done == steps:
        return tuned
    reference = Reference.measure(rounded.model, placement, batches[:steps])
    for step in progress(range(done, steps), "training, end to end"):
        _add_gradients(tuned, reference, step % len(reference.batches))
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * learning_rate(step, steps)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % _STEPS_BETWEEN_SAVES == 0 or step + 1 == steps:
            cache[_STATE] = _state(optimizer, step + 1)
    return tuned


def _start(
    rounded: Rounded, placement: Placement, names: Sequence[str], rate: float
) -> tuple[Tuned, list[dict[str, Any]]]:
    """Also returns the optimizer's groups."""
    model, scales, errors, groups = rounded.model, {}, [], []
    for layer in model.layers:
        if (encoded := rounded.encoded(layer)).scheme.is_float:
            continue
        weight = model.weight(layer, placement)
        noise = row_squares(encoded.decode(placement).sub_(weight)).sum()
        signal = row_squares(weight).sum()
        errors.append(float(noise / signal.clamp(min=1e-30)) ** 0.5)
        if gains := list((own := Scales(encoded)).parameters()):
            scales[layer.name] = own
            groups.append({"params": gains, "lr": rate * _SCALE_STEP * errors[-1]})
    vectors = {}
    for name in names if errors else ():
        vectors[name] = nn.Parameter(rounded.tensor(name).to(torch.float32, copy=True))
        size = float(vectors[name].detach().abs().median()) * float(torch.tensor(errors).median())
        groups.append({"params": [vectors[name]], "lr": rate * _NORM_STEP * size})
    return Tuned(rounded, scales, vectors), groups


def _add_gradients(tuned: Tuned, reference: Reference, batch: int) -> None:
    placement = reference.network.placement
    network = Network(tuned.rounded.model, placement, tuned, placement.precision)
    leaves = {name: network.tensor(name).requires_grad_() for name in tuned.vectors}

    @lru_cache(1)  # a head is visited once for each span of predictions
    def codes(layer: Layer) -> Tensor:
        return tuned.rounded.encoded(layer).codes

    def visit(product: Product) -> None:
        if scales := tuned.scales.get(product.layer.name):
            for rows, gradient in product.weight_gradients():
                scales.add_gradient(codes(product.layer), rows, gradient)

    direction = partial(reference.gradient, reference.predictions[batch])
    backward(network, reference.batches[batch], batch, visit, direction)
    for name, leaf in leaves.items():
        tuned.vectors[name].grad = None if leaf.grad is None else leaf.grad.cpu()


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state(optimizer: torch.optim.Optimizer, done: int) -> dict[str, Tensor]:
    state = {"done": torch.tensor(done)}
    for number, parameter in enumerate(_parameters(optimizer)):
        own = optimizer.state[parameter] | {"value": parameter.detach()}
        state |= {f"{number}.{name}": tensor for name, tensor in own.items()}
    return state


def _restore(optimizer: torch.optim.Optimizer, state: Mapping[str, Tensor]) -> int:
    """Returns how many steps were done."""
    parameters = _parameters(optimizer)
    for key in state.keys() - {"done"}:
        number, name = key.split(".")
        if name == "value":
            parameters[int(number)].data.copy_(state[key])
        else:
            optimizer.state[parameters[int(number)]][name] = state[key].clone()
    return int(state["done"])
