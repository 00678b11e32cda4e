"""The Hessians of rounding, which are summed in a sweep and live only while their block is current.

A Hessian is a weighted mean of x xᵀ over the tokens. A share `mix` of the weight goes by |g|², to
the tokens that the backward pass saw, and the rest evenly to all. The weights are known before the
sweep, so one sum makes it. Layers that are handed one tensor share that sum if they weight the
tokens alike, as gate and up do. Queries, keys and values each matter at other tokens.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.algorithms.clusters import OWN_SHARE, Clusters, cluster_rows
from pipeline.algorithms.curvature import Curvature, output_covariance, pool_experts, shrunk
from pipeline.algorithms.linalg import add_gram, mirror
from pipeline.engine.activations import GradientSizes
from pipeline.engine.calibrate import Calibration
from pipeline.engine.sweep import Sweep
from pipeline.formats.kernels import beside
from pipeline.models.batches import roles_of
from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter
from pipeline.models.network import Network, spans
from pipeline.models.taps import Product
from pipeline.models.tasks import Predictions
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.kinds import Role
from pipeline.support.placement import CPU, Placement

_LEAST_OVERLAP = 0.7  # of two layers' shares of |g|² by token, for them to have one Hessian
_HEAD_CLUSTERS = 96
_CLUSTER_ROWS = 128  # the fewest that a cluster should have

Readers = tuple[Layer, ...]  # of one tensor
Measured = dict[str, Tensor]  # `hessian`; for a head also what `_clusters` gives


@dataclass(frozen=True)
class Input:
    """Layers that have one Hessian."""

    weights: dict[Layer, Tensor]  # [rows, cols], in any float type and on any device
    hessian: Tensor  # [cols, cols], on the placement's device
    clusters: Clusters | None = None  # of a head's rows


def head_clusters(rows: int) -> int:
    return min(_HEAD_CLUSTERS, 1 + rows // _CLUSTER_ROWS)


def inputs_of(
    model: Model,
    placement: Placement,
    calibration: Calibration,
    layers: Sequence[Layer],
    what: str,
    mix: float,
) -> Iterator[tuple[list[Input], int]]:
    """Those of `layers`, some at a time, with the bytes of the device that are free meanwhile.

    One sweep measures all that the calibration has not cached. A GPU keeps none, since it sums a
    Hessian sooner than it reads one.
    """
    keeps = placement.device == CPU and calibration.hessians is not None
    cache = calibration.hessians if keeps and calibration.hessians is not None else {}
    owners = {x: cache[_key(x, mix)]["owner"] for x in layers if _key(x, mix) in cache}
    missing = [
        layer
        for layer in layers
        if layer.product
        and layer not in owners
        and (layer.expert is not None or calibration.statistics[layer.name]["calls"])
    ]
    numbers, wanted = {layer: number for number, layer in enumerate(model.layers)}, set(missing)
    for network, found, room in _measured(model, placement, calibration, missing, what, mix):
        inputs = []
        for (first, *others), measured in found.items():
            if keeps:
                owner = {"owner": torch.tensor(numbers[first])}
                cache[_key(first, mix)] = measured | owner
                cache.update({_key(layer, mix): owner for layer in others})
            if own := [layer for layer in (first, *others) if layer in wanted]:
                weights = {layer: _exact_weight(network, layer) for layer in own}
                inputs.append(_input(calibration, weights, measured, placement.device))
        found.clear()
        yield inputs, room
        inputs.clear()  # before the next are summed
    by_owner: dict[Layer, list[Layer]] = {}
    for layer in (layer for layer in layers if layer not in wanted):
        owner_layer = model.layers[int(owners[layer])] if layer in owners else layer
        by_owner.setdefault(owner_layer, []).append(layer)
    for first, own in progress(by_owner.items(), what):
        measured = cache[_key(first, mix)] if own[0] in owners else {}
        weights = {layer: model.encoded(layer).codes for layer in own}
        yield [_input(calibration, weights, measured, placement.device)], placement.device_bytes
        placement.tidy()


def _exact_weight(network: Network, layer: Layer) -> Tensor:
    """The one that the device holds already, unless loading has rounded it."""
    loaded = layer.matrix(network.tensor(layer.parameter))
    is_exact = loaded.dtype in (torch.float32, layer.original.dtype)
    return loaded if is_exact else network.model.encoded(layer).codes


def _key(layer: Layer, mix: float) -> str:
    return f"{layer.name}@{mix}"


def _input(
    calibration: Calibration, weights: dict[Layer, Tensor], measured: Measured, device: torch.device
) -> Input:
    """Nothing is measured of a mere table, or of a layer that never ran."""
    layer = next(iter(weights))
    hessian = measured["hessian"] if measured else torch.zeros((layer.cols,) * 2, device=device)
    if not (layer.lookup or "cluster" in measured):
        return Input(weights, hessian)
    factors, lookups = calibration.fisher[layer.name], hessian.new_zeros(())
    if layer.lookup:  # a tied table has two parts, as head and as embedding
        tokens = calibration.statistics[layer.name]["tokens"]
        lookups = shrunk(factors["lookups"].to(device, copy=True), tokens)
    size = float(factors["sizes"].sum())
    clusters = None
    if "cluster" in measured:
        shares, common = OWN_SHARE * size * measured["shares"], (1 - OWN_SHARE) * size * hessian
        clusters = Clusters(measured["cluster"], measured["contexts"], shares, common + lookups)
    return Input(weights, size * hessian + lookups, clusters)


def curvatures(
    model: Model,
    placement: Placement,
    calibration: Calibration,
    layers: Sequence[Layer],
    what: str,
    mix: float,
    batches: float = math.inf,
) -> Iterator[tuple[Layer, Curvature]]:
    """For each of `layers`, on the placement's device. Its tokens are the first `batches`'."""
    for inputs, _ in inputs_of(model, placement, calibration, layers, what, mix):
        for layer, hessian in [(x, own.hessian) for own in inputs for x in own.weights]:
            factors = calibration.fisher[layer.name]
            count = sum(length for batch, _, length in factors["calls"].tolist() if batch < batches)
            sizes, rows = (
                beside(hessian, factors["sizes"][:count]),
                beside(hessian, factors["rows"]),
            )
            weights = mix * _shares(sizes) + (1 - mix) * _shares((sizes > 0).float())
            outputs = output_covariance(factors, placement.device)
            yield layer, Curvature(hessian, len(sizes) * weights, rows, outputs)


def _shares(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True).clamp(min=1e-30)


def _measured(
    model: Model,
    placement: Placement,
    calibration: Calibration,
    layers: Sequence[Layer],
    what: str,
    mix: float,
) -> Iterator[tuple[Network, dict[Readers, Measured], int]]:
    """While the network holds their block. It is run once for each part that the device holds."""
    if not (wanted := set(layers)):
        return
    network = Network(model, placement, precision=placement.precision)

    def sums_for(part: Sequence[Layer]) -> _Sums:
        parameters = {layer.parameter for layer in part if layer in wanted}
        own = [x for x in part if x.parameter in parameters]  # an expert needs its fellows' sums
        return _Sums(own, calibration, placement, mix)

    outside = sums_for(model.outside.layers)
    sweep = Sweep(network, calibration.batches, what, outside.add if outside.layers else None)
    for block in sweep:
        free = placement.device_bytes - sweep.device_bytes() - _sum_bytes(outside.layers)
        for part in _parts([x for x in block.layers if x in wanted], block.layers, free // 2):
            if (sums := sums_for(part)).layers:
                with network.experts_at_once():
                    sweep.run(sums.add)
                found, room = sums.hessians(), free - _sum_bytes(sums.layers)
                del sums
                done = {layer for readers in found for layer in readers}
                yield network, found, room
                wanted -= done
        if not wanted:
            return
    predictions, found = sweep.finish()[: calibration.spec.gradient_batches], outside.hessians()
    for (layer, *_), measured in found.items():
        if layer.head and model.tail:
            measured |= _clusters(network, layer, predictions, calibration.spec.seed)
    yield network, found, placement.device_bytes - sweep.device_bytes() - _sum_bytes(outside.layers)


def _parts(wanted: list[Layer], layers: Sequence[Layer], room: int) -> list[list[Layer]]:
    """The parameters that hold a wanted layer, in runs whose sums fit the room."""
    parts: list[list[Layer]] = []
    for own in map(by_parameter(layers).__getitem__, by_parameter(wanted)):
        if not parts or _sum_bytes(parts[-1] + own) > room:
            parts.append([])
        parts[-1] += own
    return parts


def _sum_bytes(layers: Sequence[Layer]) -> int:
    return sum(4 * layer.cols**2 for layer in layers)


class _TokenWeights:
    """Of one layer, on the host. Over a whole sweep they add up to about 1."""

    def __init__(self, layer: Layer, calibration: Calibration, mix: float) -> None:
        factors, self._seen = calibration.fisher[layer.name], calibration.spec.gradient_batches
        self._sizes = GradientSizes({**factors, "sizes": mix * _shares(factors["sizes"])})
        self._live = GradientSizes({**factors, "sizes": (factors["sizes"] > 0).float()})
        tokens = int((factors["sizes"] > 0).sum()) * len(calibration.batches) / self._seen
        # Of conversations, by batch: the places that count. A head or an expert sees only some.
        roles = [] if layer.head or layer.expert is not None else map(roles_of, calibration.batches)
        self._new = [(own >= Role.CONTEXT).flatten() for own in roles if own is not None]
        self._even = (1 - mix) / max(sum(int(new.sum()) for new in self._new) or tokens, 1)
        self._coherence = float(factors.get("coherence", 0))

    def of(self, product: Product, places: int) -> Tensor:
        """[2, places]: for x xᵀ at each place, and for the square of each example's summed x."""
        even = torch.full((places,), self._even)
        if self._new and len(self._new[product.call[0]]) == places:
            even *= self._new[product.call[0]]
        if product.call[0] >= self._seen:
            return torch.stack([even, torch.zeros(places)])
        sizes = self._sizes.of(product, places)
        pooled = sizes * (self._coherence if product.examples else 0)
        return torch.stack([sizes - pooled + even * self._live.of(product, places), pooled])


class _Sums:
    """For `layers`, and for any others that read the same tensors.

    A product waits until the next one shows whether another layer reads its input too.
    """

    def __init__(
        self, layers: list[Layer], calibration: Calibration, placement: Placement, mix: float
    ) -> None:
        self.layers, self._calibration, self._placement = layers, calibration, placement
        self._mix, self._names = mix, {layer.name for layer in layers}
        self._weights: dict[Layer, _TokenWeights] = {}
        self._sums: dict[Readers, Tensor] = {}
        self._totals: dict[Readers, float] = defaultdict(float)  # of the weights
        self._tokens: Counter[Readers] = Counter()
        self._alike: dict[tuple[Layer, Layer], bool] = {}
        self._waiting: list[Product] = []
        self._columns, self._version = torch.empty(0), 0  # a copy of their input, and its changes
        self._experts: dict[str, tuple[list[Layer], Tensor]] = {}  # by their parameter
        for name, experts in by_parameter([x for x in layers if x.expert is not None]).items():
            cols = experts[0].cols
            (stack,) = placement.zeros([(len(experts), cols, cols)], placement.device)
            self._experts[name] = experts, stack
            self._sums |= {(x,): total for x, total in zip(experts, stack, strict=True)}

    def add(self, product: Product) -> None:
        if product.experts and product.layer.name in self._names:
            self._add_experts(product)
        if product.lookup or product.experts:
            return
        version = 0 if product.input.is_inference() else product.input._version
        if not (
            self._waiting
            and version == self._version
            and self._shares_with(self._waiting[-1], product)
        ):
            self._flush()
            if _may_share(product) or product.layer.name in self._names:
                self._columns = product.columns(dtype=self._placement.dtype, copy=True)
            self._version = version
        self._waiting.append(product)

    def _shares_with(self, earlier: Product, product: Product) -> bool:
        same = earlier.input is product.input and earlier.call[0] == product.call[0]
        if not (same and _may_share(earlier) and _may_share(product)):
            return False
        if product.call[0] >= self._calibration.spec.gradient_batches:  # all weight these evenly
            return True
        if (pair := (earlier.layer, product.layer)) not in self._alike:
            first, second = (_shares(self._calibration.fisher[x.name]["sizes"]) for x in pair)
            overlap = first.minimum(second).sum() if len(first) == len(second) else 0
            self._alike[pair] = bool(overlap >= _LEAST_OVERLAP)
        return self._alike[pair]

    def _flush(self) -> None:
        products, self._waiting, x = self._waiting, [], self._columns
        readers = tuple(dict.fromkeys(product.layer for product in products))
        if not any(layer.name in self._names for layer in readers) or not len(x):
            return
        if readers not in self._sums:
            (self._sums[readers],) = self._placement.zeros([(x.shape[2],) * 2], x.device)
        weights = self._noted(readers, products, len(x), x.shape[1])
        roots, pooled_roots = beside(x, weights.sqrt())[..., None, None]
        if weights[1].any():
            wholes = (x * pooled_roots).unflatten(0, (products[0].examples, -1)).sum(1)
            add_gram(self._sums[readers], wholes.flatten(0, 1))
        if weights[0].any():
            add_gram(self._sums[readers], x.mul_(roots.to(x.dtype)).flatten(0, 1))

    def _add_experts(self, product: Product) -> None:
        x, weights = product.input, torch.zeros(product.input.shape[:2])
        for own, (layer, count) in zip(weights, product.experts, strict=True):
            alone = Product(layer, product.call, torch.empty(0))
            own[:count] = self._noted((layer,), [alone], count, 1)[0]
        x = (
            x.to(self._placement.dtype)
            * beside(x, weights.sqrt().to(self._placement.dtype))[..., None]
        )
        add_gram(self._experts[product.layer.parameter][1], x)

    def _noted(self, readers: Readers, products: list[Product], places: int, groups: int) -> Tensor:
        """The mean of the readers' `_TokenWeights`, which is added to their totals."""
        for layer in set(readers) - self._weights.keys():
            self._weights[layer] = _TokenWeights(layer, self._calibration, self._mix)
        each = [self._weights[product.layer].of(product, places) for product in products]
        weights = torch.stack(each).sum(0) / len(readers)
        self._totals[readers] += groups * float(weights.numpy().sum(dtype=float))
        self._tokens[readers] += groups * int(weights.any(0).sum())
        return weights

    def hessians(self) -> dict[Readers, Measured]:
        """They are made in place of the sums."""
        self._flush()
        found: dict[Readers, Tensor] = {}
        for experts, stack in self._experts.values():
            _refuse_overflow(experts, stack)
            totals = torch.tensor([self._totals[x,] or 1.0 for x in experts])
            mirror(stack).div_(beside(stack, totals)[:, None, None])
            pool_experts(stack, [self._tokens[x,] for x in experts])
            found |= {(x,): self._sums.pop((x,)) for x in experts}
        # A layer may be used in several ways, each time with other fellow readers.
        by_uses: dict[tuple[Readers, ...], list[Layer]] = {}
        for layer in dict.fromkeys(x for readers in self._sums for x in readers):
            by_uses.setdefault(tuple(r for r in self._sums if layer in r), []).append(layer)
        counts = Counter(readers for uses in by_uses for readers in uses)
        for (first, *others), layers in by_uses.items():
            if not any(layer.name in self._names for layer in layers):
                continue
            total = self._sums[first].clone() if counts[first] > 1 else self._sums[first]
            for readers in others:
                total += self._sums[readers]
            _refuse_overflow(layers[:1], total[None])
            mirror(total).div_(sum(self._totals[r] for r in (first, *others)) or 1)
            tokens = sum(self._tokens[r] for r in (first, *others))
            found[tuple(layers)] = shrunk(total, tokens, self._mix)
        measured = {x for readers in found for x in readers}
        for layer in (x for x in self.layers if x not in measured):  # it did not run this time
            found[layer,] = torch.zeros((layer.cols,) * 2, device=self._placement.device)
        return {readers: {"hessian": hessian} for readers, hessian in found.items()}


def _may_share(product: Product) -> bool:
    layer = product.layer
    return not (product.convolution or layer.head or layer.lookup) and layer.expert is None


def _refuse_overflow(layers: Sequence[Layer], sums: Tensor) -> None:
    finite = sums.diagonal(dim1=1, dim2=2).isfinite().all(1).tolist()
    if not all(finite):
        raise UserError(
            f"The input of {layers[finite.index(False)].name} holds inf or NaN. Check the data, "
            "and that the original model works."
        )


@torch.no_grad()
def _clusters(
    network: Network, head: Layer, predictions: Sequence[Predictions], seed: int
) -> Measured:
    """At the head the gradient's square is known: E[g_v²] = p_v (1 - p_v)."""
    placement, loaded = network.placement, head.matrix(network.tensor(head.parameter))
    contexts = torch.cat([batch.values for batch in predictions]).to(loaded.device, placement.dtype)
    labels = torch.cat([batch.labels for batch in predictions])
    counts = torch.bincount(labels[labels >= 0], minlength=head.rows) + 0.1
    generator, count = torch.Generator().manual_seed(seed), head_clusters(head.rows)
    weight = placement.empty(*loaded.shape, device=loaded.device).copy_(loaded)
    cluster = cluster_rows(weight, contexts, counts, count, generator)
    del weight
    members = (cluster == torch.arange(count, device=cluster.device)[:, None]).float()
    weights = []
    for span in spans(len(contexts)):
        with network.running():
            p = network.logits(contexts[span].float()).softmax(-1)
            weights.append(torch.nn.functional.linear(p.addcmul_(p, p, value=-1), members).float())
    return {
        "cluster": cluster,
        "contexts": contexts,
        "shares": _shares(torch.cat(weights).T.contiguous()),
    }
