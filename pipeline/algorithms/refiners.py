"""The refiners by name, in the order in which they are applied to a block."""

from pipeline.algorithms.blocks import Refiner
from pipeline.algorithms.correction import correct
from pipeline.algorithms.learning import learn

REFINERS: dict[str, Refiner] = {"learning": learn, "correction": correct}
