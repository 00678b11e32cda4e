"""What an error in each layer costs, from the factors that the passes measured."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pipeline.algorithms import devices
from pipeline.algorithms.clusters import OWN_SHARE, cluster_hessian
from pipeline.algorithms.rounding import typical
from pipeline.algorithms.solver import Options, Solver
from pipeline.models.layers import Layer

# The Fisher's side is the right objective, but a few tokens carry most of its weight, so rounding
# mixes it with the plain Hessian.
_WEIGHTED_SHARE = 0.5

Scaling = tuple[Tensor | None, Tensor | None]  # factors on a matrix's rows and on its columns


@dataclass(frozen=True)
class Curvature:
    read: Callable[[Layer, str], Tensor | None]  # a layer's factor, if it has that one
    scalings: Mapping[str, Scaling] = field(default_factory=dict)  # applied since measuring

    def plain(self, layer: Layer) -> Tensor:
        """The mean of x xᵀ."""
        return self._square(layer, "plain", 1)

    def rows(self, layer: Layer) -> Tensor:
        """The diagonal of the Fisher's output side."""
        rows, factors = self._factor(layer, "rows"), self._scaling(layer, 0)
        return rows if factors is None else rows / factors.square()

    def inputs(self, layer: Layer) -> Tensor:
        """The Fisher's input side. A tied table has two, as head and as embedding."""
        parts = ["inputs"] * bool(layer.product) + ["lookups"] * layer.lookup
        return functools.reduce(torch.add, (self._square(layer, part, 1) for part in parts))

    def gradient_sizes(self, layer: Layer) -> Tensor:
        """|g|² for each token of the backward pass."""
        sizes = self.read(layer, "tokens")
        return self._factor(layer, "stakes").sum(1) if sizes is None else sizes

    def hessian(self, layer: Layer) -> Tensor:
        """What rounding minimizes."""
        inputs = self.inputs(layer)
        if not layer.product:
            return inputs
        weighted, plain = self._square(layer, "inputs", 1), self.plain(layer)
        return (
            (plain * _ratio(weighted, plain)).sub_(weighted).mul_(1 - _WEIGHTED_SHARE).add_(inputs)
        )

    def token_stakes(self, layer: Layer) -> Tensor:
        """Each token's weight in `hessian`."""
        even = _ratio(self.inputs(layer), self.plain(layer))
        return _WEIGHTED_SHARE * self.gradient_sizes(layer) + (1 - _WEIGHTED_SHARE) * even

    def solver(self, layer: Layer, options: Options) -> Solver:
        hessian = self.hessian(layer)
        outputs = clusters = None
        if layer.head and self.read(layer, "cluster") is not None:
            clusters = functools.partial(self._clusters, layer, hessian)
        elif self.read(layer, "outputs") is not None:
            outputs = self._square(layer, "outputs", 0)
        return Solver(hessian, options, outputs, clusters, devices.current.rounding)

    def _clusters(self, layer: Layer, hessian: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        cluster, contexts, stakes = (
            self._factor(layer, p) for p in ("cluster", "contexts", "stakes")
        )
        shared = (1 - OWN_SHARE) * hessian
        if layer.lookup:
            shared += OWN_SHARE * self._factor(layer, "lookups")
        size = OWN_SHARE * float(stakes.sum()) / len(stakes)
        for number in cluster.unique():
            own = cluster_hessian(contexts, stakes[:, number])
            yield (cluster == number).nonzero()[:, 0], shared + size * own

    def _factor(self, layer: Layer, part: str) -> Tensor:
        factor = self.read(layer, part)
        assert factor is not None, (layer.name, part)
        return factor

    def _scaling(self, layer: Layer, side: int) -> Tensor | None:
        return self.scalings.get(layer.name, (None, None))[side]

    def _square(self, layer: Layer, part: str, side: int) -> Tensor:
        matrix, factors = self._factor(layer, part), self._scaling(layer, side)
        return matrix if factors is None else matrix / factors / factors[:, None]


def _ratio(weighted: Tensor, plain: Tensor) -> float:
    return typical(weighted.diagonal()) / typical(plain.diagonal())
