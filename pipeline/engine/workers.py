"""Hand a sweep's layers to the solver in the portions that suit the device.

A GPU takes all that have one width at once, as far as its memory goes. On the CPU much of the time
for a small matrix goes into steps that are too short to share out. So small layers are solved side
by side, each on one core, and a large one gets all cores to itself.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from pipeline.algorithms.solver import MOST_VALUES
from pipeline.engine.hessians import Input
from pipeline.engine.pool import in_threads
from pipeline.models.layers import Layer
from pipeline.support.placement import CPU, Placement

T = TypeVar("T")
# For inputs of one width, and the bytes within which it may solve several layers as one batch.
Work = Callable[[list[Input], int], T]

# Values of weights and Hessians: the most in a small input, and in all that wait for a core.
_SMALL_VALUES, _WAITING_VALUES = 1 << 23, 1 << 25


def worked(
    work: Work[T], placement: Placement, measured: Iterable[tuple[list[Input], int]]
) -> Iterator[T]:
    if placement.device == CPU:
        inputs = (one for some, _ in measured for one in some)
        return _side_by_side(work, inputs, placement.threads)
    return (result for some in measured for result in _in_batches(work, *some))


def hessian_bytes(cols: int) -> int:
    """That the solver takes for one: a copy in the batch, and two while it is factorized."""
    return 12 * cols**2


def layer_bytes(layer: Layer, has_outputs: bool) -> int:
    """That it takes for one layer: its weights, codes and errors, and the rows at work."""
    row_feedback = 4 * layer.parameters + 16 * layer.rows**2 if has_outputs else 0
    return 8 * layer.parameters + 20 * min(layer.parameters, MOST_VALUES) + row_feedback


def _in_batches(work: Work[T], inputs: list[Input], room: int) -> Iterator[T]:
    """Half of the room is for the Hessians, and half for the layers."""
    for cols in dict.fromkeys(len(one.hessian) for one in inputs):
        alike = [one for one in inputs if len(one.hessian) == cols]
        count = max(1, room // 2 // hessian_bytes(cols))
        for start in range(0, len(alike), count):
            yield work(alike[start : start + count], room // 2)


def _side_by_side(work: Work[T], inputs: Iterable[Input], threads: int) -> Iterator[T]:
    """No batches are made, so a layer's bytes cannot depend on what else is rounded."""
    waiting: list[Input] = []
    for one in inputs:
        if threads > 1 and _values(one) <= _SMALL_VALUES:
            waiting.append(one)
            if sum(map(_values, waiting)) >= _WAITING_VALUES:
                yield from _drained(work, waiting, threads)
        else:
            yield from _drained(work, waiting, threads)
            yield work([one], 0)
        del one  # before the next is made
    yield from _drained(work, waiting, threads)


def _values(one: Input) -> int:
    return sum(layer.parameters for layer in one.weights) + one.hessian.numel()


def _drained(work: Work[T], waiting: list[Input], threads: int) -> Iterator[T]:
    inputs = waiting.copy()
    waiting.clear()
    return in_threads(lambda one: work([one], 0), inputs, threads)
