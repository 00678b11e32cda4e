"""Each layer's Hessians, which are summed in a sweep and live only while their block is current."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from pipeline.algorithms.clusters import cluster_rows
from pipeline.algorithms.curvature import Curvature, pool_experts, shrunk
from pipeline.algorithms.linalg import gram, matmul
from pipeline.engine.activations import GradientSizes
from pipeline.engine.calibrate import Calibration
from pipeline.engine.sweep import Sweep
from pipeline.models.layers import Block, Layer
from pipeline.models.model import Model, by_parameter
from pipeline.models.network import Network, spans
from pipeline.models.taps import Product
from pipeline.models.tasks import Predictions
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.placement import Placement

_HEAD_CLUSTERS = 96
_CLUSTER_ROWS = 128  # the fewest that a cluster should have


def head_clusters(rows: int) -> int:
    return min(_HEAD_CLUSTERS, 1 + rows // _CLUSTER_ROWS)


def curvatures(
    model: Model,
    placement: Placement,
    calibration: Calibration,
    layers: Sequence[Layer],
    what: str,
    mix: float = Curvature.mix,
) -> Iterator[tuple[Layer, Curvature]]:
    """For each of `layers`. One sweep measures all that the calibration has not cached."""
    cache = calibration.hessians
    missing = [
        layer
        for layer in layers
        if layer.product
        and (layer.expert is not None or calibration.statistics[layer.name]["calls"])
        and (cache is None or layer.name not in cache)
    ]
    for layer, hessians in _measured(model, placement, calibration, missing, what):
        if cache is not None:
            cache[layer.name] = hessians
        yield layer, _curvature(calibration, layer, hessians, mix)
    measured = set(missing)
    for layer in progress([layer for layer in layers if layer not in measured], what):
        hessians = {}
        if cache is not None and layer.name in cache:
            hessians = cache[layer.name]
        elif layer.product:  # it never ran
            hessians = dict.fromkeys(("plain", "weighted"), torch.zeros(layer.cols, layer.cols))
        yield layer, _curvature(calibration, layer, hessians, mix)
        placement.tidy()


def _curvature(
    calibration: Calibration, layer: Layer, hessians: dict[str, Tensor], mix: float
) -> Curvature:
    factors = calibration.fisher[layer.name] | hessians
    del factors["calls"]
    factors.pop("coherence", None)
    if "lookups" in factors:
        tokens = calibration.statistics[layer.name]["tokens"]
        factors["lookups"] = shrunk(factors["lookups"].clone(), tokens)
    return Curvature(**factors, mix=mix)


def _measured(
    model: Model, placement: Placement, calibration: Calibration, layers: Sequence[Layer], what: str
) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
    if not (wanted := set(layers)):
        return
    network = Network(model, placement, precision=placement.precision)
    parameters = {layer.parameter for layer in layers}  # an expert needs its fellows' sums

    def sums_for(block: Block) -> _Sums:
        own = [layer for layer in block.layers if layer.parameter in parameters]
        return _Sums(own, calibration, placement)

    outside = sums_for(model.outside)
    sweep = Sweep(network, calibration.batches, what, outside.add)
    for block in sweep:
        if not wanted:
            return
        sums = sums_for(block)
        sweep.run(sums.add)
        yield from sums.hessians(wanted)
        wanted -= set(sums.layers)
        del sums
    predictions = sweep.finish()[: calibration.spec.gradient_batches]
    for layer, hessians in outside.hessians(wanted):
        if layer.head and model.tail:
            hessians |= _clusters(network, layer, predictions, calibration.spec.seed)
        yield layer, hessians


class _Sums:
    """Of x xᵀ over all batches, and of |g|² x xᵀ over those that the backward pass saw."""

    def __init__(self, layers: list[Layer], calibration: Calibration, placement: Placement) -> None:
        self.layers, self._gradient_batches = layers, calibration.spec.gradient_batches
        sums = placement.zeros([(2, x.cols, x.cols) for x in layers], placement.device)
        self._sums = {layer.name: pair for layer, pair in zip(layers, sums, strict=True)}
        self._sizes = {x.name: GradientSizes(calibration.fisher[x.name]) for x in layers}
        self._coherence = {x.name: calibration.fisher[x.name].get("coherence") for x in layers}
        self._tokens = dict.fromkeys(self._sums, 0)
        self._last: tuple[Tensor, Tensor, Tensor] | None = None  # an input, its live places, x xᵀ

    def add(self, product: Product) -> None:
        name = product.layer.name
        if name not in self._sums or product.lookup:
            return
        x, (plain, weighted) = product.columns(), self._sums[name]
        live = torch.ones(len(x), dtype=torch.bool)
        if product.call[0] < self._gradient_batches:
            sizes = self._sizes[name].of(product, len(x)) / x.shape[1]
            scaled = x * sizes.sqrt().to(x.device)[:, None, None]
            shared = float(self._coherence[name] or 0) if product.examples else 0.0
            weighted.add_(gram(scaled.flatten(0, 1)), alpha=1 - shared)
            if shared:
                wholes = scaled.unflatten(0, (product.examples, -1)).sum(1)
                weighted.add_(gram(wholes.flatten(0, 1)), alpha=shared)
            live = sizes > 0
        # Layers that are handed one tensor, as q, k and v are, share the work.
        last = self._last
        if product.convolution or not (last and last[0] is product.input and last[1].equal(live)):
            kept = x if live.all() else x[live.to(x.device)]
            last = self._last = (product.input, live, gram(kept.flatten(0, 1)))
        plain += last[2]
        self._tokens[name] += int(live.sum()) * x.shape[1]

    def hessians(self, wanted: Collection[Layer]) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
        """They are made in place of the sums."""
        for layers in by_parameter(self.layers).values():
            tokens = [self._tokens[layer.name] for layer in layers]
            plain, weighted = zip(*map(self._means, layers), strict=True)
            if layers[0].expert is None:
                shrunk(weighted[0], tokens[0])
            else:
                pool_experts(plain, tokens)
                pool_experts(weighted, tokens)
            for number, layer in enumerate(layers):
                if layer in wanted:
                    yield layer, {"plain": plain[number], "weighted": weighted[number]}

    def _means(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The sizes that weigh the second sum are already divided by their number."""
        plain, weighted = self._sums[layer.name].cpu()
        if not plain.diagonal().isfinite().all():
            raise UserError(
                f"The input of {layer.name} holds inf or NaN. Check the data, and that the "
                "original model works."
            )
        return plain.div_(max(self._tokens[layer.name], 1)), weighted


@torch.no_grad()
def _clusters(
    network: Network, head: Layer, predictions: Sequence[Predictions], seed: int
) -> dict[str, Tensor]:
    """At the head the gradient's square is known: E[g_v²] = p_v (1 - p_v)."""
    contexts = torch.cat([batch.values for batch in predictions])
    labels = torch.cat([batch.labels for batch in predictions])
    counts = torch.bincount(labels[labels >= 0], minlength=head.rows) + 0.1
    generator = torch.Generator().manual_seed(seed)
    weight = network.model.weight(head, network.placement)
    cluster = cluster_rows(weight, contexts, counts, head_clusters(head.rows), generator)
    members, weights = torch.nn.functional.one_hot(cluster).float().to(network.device), []
    for span in spans(len(contexts)):
        with network.running():
            p = network.logits(contexts[span]).softmax(-1)
        weights.append(matmul(p.addcmul_(p, p, value=-1), members).cpu())
    return {"cluster": cluster, "contexts": contexts, "cluster_weights": torch.cat(weights)}
