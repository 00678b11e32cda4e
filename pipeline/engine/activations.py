"""For quantized activations: static scales, and the KL that rounding an input should add."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from pipeline.algorithms.observers import Observer
from pipeline.engine.sweep import watch
from pipeline.formats.inputs import FP4_MAX, InputFormat, InputQuantizer
from pipeline.formats.schemes import Scheme, bracket
from pipeline.models.batches import roles_of, token_ids
from pipeline.models.generation import next_logits, whole_network
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.support.console import progress
from pipeline.support.kinds import Role
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache

InputScales = dict[str, dict[str, float]]  # by layer, and then by a static format's name
_CACHE_BATCHES = 4


class GradientSizes:
    """A layer's |g|² at each place, as the backward pass left it."""

    def __init__(self, factors: Mapping[str, Tensor]) -> None:
        calls = factors["calls"].tolist()
        parts = factors["sizes"].split([length for _, _, length in calls]) if calls else ()
        self._by_call = {(c[0], c[1]): part for c, part in zip(calls, parts, strict=True)}

    def of(self, product: Product, places: int) -> Tensor:
        sizes = self._by_call.get(product.call, torch.zeros(places))
        # Other arithmetic can tip a router's choice, and an expert then gets other tokens.
        return sizes if len(sizes) == places else sizes.mean().expand(places)


def formats_of(schemes: Iterable[Scheme]) -> tuple[InputFormat, ...]:
    formats = {scheme.activations for scheme in schemes if scheme.activations}
    return tuple(sorted(formats, key=lambda form: form.name))


def quantizer(scales: InputScales, layer: Layer, form: InputFormat | None) -> InputQuantizer | None:
    if form is None:
        return None
    return InputQuantizer(form, scales[layer.name][form.name] if form.static else None)


def static_scales(
    model: Model,
    placement: Placement,
    batches: Sequence[Any],
    formats: Sequence[InputFormat],
    method: str,
) -> InputScales:
    if not (static := [form for form in formats if form.static]):
        return {}
    layers = [layer for layer in model.layers if layer.owns_input]
    observers = {x.name: {form: _observer(form, method) for form in static} for x in layers}

    def observe(product: Product) -> None:
        x, batch = product.input, batches[product.call[0]]
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if (roles := roles_of(batch)) is not None:
            mask = roles >= Role.CONTEXT
        if mask is not None and mask.shape == x.shape[:-1]:
            x = x[mask.bool().to(x.device)]
        for observer in observers.get(product.layer.name, {}).values():
            observer.observe(x, f"The input of {product.layer.name}")

    watch(Network(model, placement), batches, "calibrate, activations", observe)
    return {
        name: {form.name: _input_scale(form, o.scale or 1.0) for form, o in by_format.items()}
        for name, by_format in observers.items()
    }


def _observer(form: InputFormat, method: str) -> Observer:
    """NVFP4's scale only brings its groups' FP8 scales into range, so it must clip nothing."""
    return Observer("maxabs", "fp8") if form.dtype == "nvfp4" else Observer(method, form.dtype)


def _input_scale(form: InputFormat, observed: float) -> float:
    if form.dtype == "nvfp4":  # it is stored as a divisor, which is exact for a power of two
        return 2.0 ** math.ceil(math.log2(observed / FP4_MAX))
    return float(_stored(observed))


def input_errors(
    model: Model,
    placement: Placement,
    batches: Sequence[Any],
    fisher: TensorCache,
    formats: Sequence[InputFormat],
    scales: InputScales,
) -> dict[tuple[str, InputFormat], float]:
    """An error δ in an input adds about ½ |g|² Σ_j δ_j² Σ_r rows[r] W[r, j]² of KL."""
    layers = [layer for layer in model.layers if layer.owns_input] if formats else []
    sizes = {layer.name: GradientSizes(fisher[layer.name]) for layer in layers}
    squares: dict[tuple[str, InputFormat], Any] = defaultdict(float)  # [cols]

    def add(product: Product) -> None:
        layer, x = product.layer, product.input.float()
        for form in formats if layer.name in sizes else ():
            rounding = quantizer(scales, layer, form)
            assert rounding is not None
            error = rounding.apply(x, 3 if product.convolution else 1) - x
            by_place = product.columns(error.square_()).mean(1).cpu()
            squares[layer.name, form] += sizes[layer.name].of(product, len(by_place)) @ by_place

    if layers:
        watch(Network(model, placement), batches, "sensitivity, activations", add)
    errors: dict[tuple[str, InputFormat], float] = {}
    for layer in layers:
        costs = fisher[layer.name]["rows"] @ model.weight(layer).square() / 2
        errors |= {(layer.name, f): float((squares[layer.name, f] * costs).sum()) for f in formats}
    return errors


def cache_scales(
    model: Model, placement: Placement, batches: Sequence[Any], names: Sequence[str]
) -> dict[str, Tensor]:
    """For an FP8 attention cache. Its keys are seen after their rotation."""
    if not names:
        return {}
    network, observers = (
        whole_network(model, placement),
        {name: Observer("maxabs", "fp8") for name in names},
    )
    for batch in progress(batches[:_CACHE_BATCHES], "quantize, attention cache"):
        next_logits(network, token_ids(batch), cache := DynamicCache())
        sides = [side for layer in cache.layers for side in (layer.keys, layer.values)]
        for name, side in zip(names, sides, strict=True):
            observers[name].observe(side, name)
    # Twice the peak that was seen: room costs a floating-point code no precision.
    return {name: _stored(2 * (o.scale or 1.0))[None] for name, o in observers.items()}


def _stored(scale: float) -> Tensor:
    return bracket(torch.tensor(scale), torch.bfloat16)[1]
