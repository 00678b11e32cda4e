"""Work on small matrices side by side, since their steps are too short to share out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pipeline.algorithms.linalg import one_thread_each
from pipeline.models.layers import Layer
from pipeline.support.console import progress
from pipeline.support.placement import CPU, Placement

Item = TypeVar("Item")
Result = TypeVar("Result")
_SMALL_LAYER = 1 << 23  # weights


def in_threads(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """In order, with one core for each item."""
    pool = ThreadPoolExecutor(threads)
    with one_thread_each(), contextlib.ExitStack() as clean_up:
        clean_up.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(work, items)


def for_each_parameter(
    work: Callable[[list[Layer]], Result],
    parameters: Sequence[list[Layer]],
    placement: Placement,
    what: str,
) -> Iterator[Result]:
    """Each is given as its layers. A GPU, or a large layer, takes them in turn."""
    inside = [layer for own in parameters for layer in own if layer.block is not None]
    results: Iterator[Result] = map(work, parameters)
    is_small = all(layer.parameters <= _SMALL_LAYER for layer in inside)
    if placement.device == CPU and placement.threads > 1 and is_small:
        results = in_threads(work, parameters, placement.threads)
    for result, _ in zip(results, progress(parameters, what), strict=True):
        yield result
