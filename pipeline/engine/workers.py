"""Solve small layers side by side, each on one core. A large one gets all cores to itself.

Much of the solver's time on a small matrix goes into steps that are too short to share out.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.devices import CPU
from pipeline.algorithms.linalg import one_thread_each
from pipeline.models.layers import Layer
from pipeline.models.model import Model

T = TypeVar("T")
Work = Callable[[Layer, Tensor, Curvature], T]  # the tensor is the layer's weight

# Values of weights and Hessians: the most in a small layer, and in all that wait for a core.
_SMALL_VALUES, _WAITING_VALUES = 1 << 23, 1 << 25


def side_by_side(
    work: Work[T], model: Model, layers: Iterable[tuple[Layer, Curvature]]
) -> Iterator[tuple[Layer, T]]:
    """Each layer's result, in the order of the layers."""
    waiting: list[tuple[Layer, Tensor, Curvature]] = []
    has_cores = model.device == CPU and torch.get_num_threads() > 1
    for layer, curvature in layers:
        if has_cores and _values(layer) <= _SMALL_VALUES:
            waiting.append((layer, model.weight(layer), curvature))
            if sum(_values(job[0]) for job in waiting) >= _WAITING_VALUES:
                yield from _drained(work, waiting)
        else:
            yield from _drained(work, waiting)
            yield layer, work(layer, model.weight(layer), curvature)
        del curvature  # before the next layer's is made
    yield from _drained(work, waiting)


def _values(layer: Layer) -> int:
    return layer.parameters + 2 * layer.cols**2


def _drained(
    work: Work[T], waiting: list[tuple[Layer, Tensor, Curvature]]
) -> Iterator[tuple[Layer, T]]:
    if not waiting:
        return
    pool = ThreadPoolExecutor(torch.get_num_threads())
    with one_thread_each(), contextlib.ExitStack() as clean_up:
        clean_up.callback(pool.shutdown, cancel_futures=True)
        started = [(job[0], pool.submit(work, *job)) for job in waiting]
        waiting.clear()
        for layer, future in started:
            yield layer, future.result()
