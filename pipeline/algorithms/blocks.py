"""Refiner: improves one block's codes, given the block's inputs and the original's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.solver import SolverOptions
from pipeline.formats.schemes import Encoded


@dataclass(frozen=True)
class BlockProblem:
    """One block, on the inputs that the quantized blocks before it give. Layers go by name.

    All tensors are on the device that holds the block.
    """

    # From other roundings for some layers, and perhaps a layer to watch. For each batch in turn:
    # the block's outputs [tokens, width], and that layer's inputs [tokens, cols].
    run: Callable[[Mapping[str, Encoded], str | None], Iterator[tuple[Tensor, Tensor]]]
    expected: Sequence[Tensor]  # by batch: what the original's block gives on its own inputs
    weight: Callable[[str], Tensor]  # the original's
    curvatures: Mapping[str, Curvature]
    last_layer: str
    options: SolverOptions


# From the block's quantized layers, those that it has improved, each in the scheme that it had.
Refiner = Callable[[BlockProblem, Mapping[str, Encoded]], dict[str, Encoded]]
