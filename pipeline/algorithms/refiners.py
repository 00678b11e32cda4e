"""The refiners by name, in the order in which they are applied to a block."""

from pipeline.algorithms.blocks import Refiner
from pipeline.algorithms.correction import correct

REFINERS: dict[str, Refiner] = {"correction": correct}
