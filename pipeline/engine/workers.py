"""Solve small layers side by side, each on one core. A large one gets all cores to itself.

Much of the solver's time on a small matrix goes into steps that are too short to share out.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch import Tensor

from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.linalg import one_thread_each
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.placement import CPU, Placement

T = TypeVar("T")
Work = Callable[[Layer, Tensor, Curvature], T]  # the tensor is the layer's weight

# Values of weights and Hessians: the most in a small layer, and in all that wait for a core.
_SMALL_VALUES, _WAITING_VALUES = 1 << 23, 1 << 25


def side_by_side(
    work: Work[T], model: Model, placement: Placement, layers: Iterable[tuple[Layer, Curvature]]
) -> Iterator[tuple[Layer, T]]:
    """Each layer's result, in the order of the layers."""
    waiting: list[tuple[Layer, Tensor, Curvature]] = []
    has_cores = placement.device == CPU and placement.threads > 1
    for layer, curvature in layers:
        if has_cores and _values(layer) <= _SMALL_VALUES:
            waiting.append((layer, model.weight(layer, placement), curvature))
            if sum(_values(job[0]) for job in waiting) >= _WAITING_VALUES:
                yield from _drained(work, waiting, placement.threads)
        else:
            yield from _drained(work, waiting, placement.threads)
            yield layer, work(layer, model.weight(layer, placement), curvature)
        del curvature  # before the next layer's is made
    yield from _drained(work, waiting, placement.threads)


def _values(layer: Layer) -> int:
    return layer.parameters + 2 * layer.cols**2


def _drained(
    work: Work[T], waiting: list[tuple[Layer, Tensor, Curvature]], threads: int
) -> Iterator[tuple[Layer, T]]:
    if not waiting:
        return
    pool = ThreadPoolExecutor(threads)
    with one_thread_each(), contextlib.ExitStack() as clean_up:
        clean_up.callback(pool.shutdown, cancel_futures=True)
        started = [(job[0], pool.submit(work, *job)) for job in waiting]
        waiting.clear()
        for layer, future in started:
            yield layer, future.result()
