"""A pass for quantized activations: static scales from the observers, and predicted errors."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from pipeline.algorithms.observers import Observer
from pipeline.console import progress
from pipeline.files import digest, read_json, write_json
from pipeline.formats.schemes import bracket
from pipeline.models import whole
from pipeline.models.curvature import Curvature
from pipeline.models.generation import cache_argument
from pipeline.models.input_errors import Found, InputErrors
from pipeline.models.layers import Layer
from pipeline.models.module import ModuleSource
from pipeline.models.source import Source
from pipeline.models.subject import Subject
from pipeline.stages import calibrate, smoothing
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor

VERSION = 1
_FILE = "inputs.json"
_CACHE_ROWS = 8


def key(run: Run) -> str:
    static = any(form.static for form in run.input_formats)
    observer = static and run.config.calibrate.observer
    return digest(VERSION, smoothing.key(run), [form.name for form in run.input_formats], observer)


def measured(run: Run, source: Subject, curvature: Curvature) -> Found:
    """`source` and `curvature` are the smoothed ones."""
    if not run.input_formats:
        return {}

    def build(folder: Path) -> None:
        errors = InputErrors(run.input_formats, run.config.calibrate.observer)
        if isinstance(source, ModuleSource):
            batches = calibrate.batches(run, "fit")
            passes = partial(progress, batches, "calibrate, activations")
            count = whole.measure_inputs(source, passes, errors, run.config.seed)
        else:
            assert isinstance(source, Source)
            count = _blockwise(run, source, curvature, errors)
        write_json(folder / _FILE, errors.results(source, curvature, count))

    return read_json(run.store.build("inputs", key(run), build) / _FILE)


@contextlib.contextmanager
def _watching(
    model: Any, layers: list[Layer], see: Callable[[Layer, Tensor], None]
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hook = partial(lambda layer, module, args: see(layer, args[0]), layer)
            hooks.enter_context(model.get_submodule(layer.name).register_forward_pre_hook(hook))
        yield


@torch.no_grad()
def _blockwise(run: Run, source: Source, curvature: Curvature, errors: InputErrors) -> int:
    """Ranges come from the whole fit split, and errors from the rows that have gradients."""
    ids, kept = (
        load_tensor(calibrate.execute(run) / calibrate.TOKENS, "fit"),
        run.config.data.gradient_samples,
    )
    network = source.network(precision=run.precision)
    states = network.enter(ids if errors.needs_ranges else ids[:kept])
    waiting: dict[str, Tensor] = {}  # |g|² of the tokens that a layer has yet to see

    def add(layer: Layer, x: Tensor) -> None:
        count = x.shape[:-1].numel()
        sizes, waiting[layer.name] = waiting[layer.name][:count], waiting[layer.name][count:]
        errors.add(layer, x, sizes)

    for block in progress(range(source.depth), "calibrate, activations"):
        layers, weighted = source.layers_in(block), states[:kept]
        if errors.needs_ranges:
            weighted = weighted.clone()
            with _watching(source.model, layers, errors.observe):
                network.advance(block, states)
        waiting |= {layer.name: curvature.gradient_sizes(layer) for layer in layers}
        with _watching(source.model, layers, add):
            network.advance(block, weighted)
    if source.head.owns_input:
        contexts = torch.cat([network.head_inputs(row) for row in states[:kept]])
        errors.observe(source.head, contexts)
        errors.add(source.head, contexts, curvature.gradient_sizes(source.head))
    return ids[:kept].numel()


@torch.no_grad()
def cache_scales(run: Run, source: Subject) -> dict[str, Tensor]:
    """For an FP8 attention cache. Its keys are seen after their rotation."""
    if not (names := run.target.cache_scales):
        return {}
    ids = load_tensor(calibrate.execute(run) / calibrate.TOKENS, "fit")[:_CACHE_ROWS]
    forward, observers = source.network().whole(), [Observer("maxabs", "fp8") for _ in names]
    for row in progress(ids, "calibrate, attention cache"):
        cache = DynamicCache()
        forward(
            row[None], logits_to_keep=1, use_cache=True, **{cache_argument(source.model): cache}
        )
        sides = [side for layer in cache.layers for side in (layer.keys, layer.values)]
        for name, observer, side in zip(names, observers, sides, strict=True):
            observer.observe(side, name)
    # Twice the peak that was seen: room costs a floating-point code no precision.
    scales = bracket(2 * torch.tensor([observer.scale for observer in observers]), torch.bfloat16)[
        1
    ]
    return {name: scale.clone() for name, scale in zip(names, scales[:, None], strict=True)}
