"""What a cold run will take, from the model's shapes and this machine's speed."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.engine.calibrate import coupled_layers
from pipeline.engine.hessians import head_clusters
from pipeline.engine.probe import Costs
from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter

_LIBRARY_BYTES = 550_000_000  # taken once torch, transformers, numba and MLflow are imported


@dataclass(frozen=True)
class Workload:
    """In tokens, or in uses of a weight for images."""

    batch: int
    fit: int
    gradient: int  # of those, in the backward pass
    measured: int = 0  # in all the passes that score a plan
    sampled: int = 0
    roundings: float = 1  # how many times over the model is rounded
    sweeps: int = 2  # that need Hessians
    predictions: int = 0  # rows of a matrix that are rounded for the table, over all schemes
    dynamic_groups: bool = False
    refines: bool = False
    trained: int = 0  # in the steps of learning, for each block and again end to end


def memory_bytes(model: Model, work: Workload, streamed: bool) -> int:
    """The peak, mapped files aside."""
    blocks = [block.layers for block in model.blocks] or [model.layers]
    block = max(blocks, key=lambda layers: sum(layer.parameters for layer in layers))
    ends = model.outside.layers
    widest, width = max(x.cols for x in model.layers), min(x.cols for x in ends or block)
    largest, vocabulary = max(x.parameters for x in block), max(x.rows for x in ends or block)
    # Fused experts are mapped in float32, but are first put together in the source's type.
    weights = sum(4 * layer.parameters for layer in block if layer.expert is None)
    weights += 5 * max(sum(x.parameters for x in own) for own in by_parameter(block).values())
    activations = round(10 * work.batch * sum(_share(model, x) * (x.rows + x.cols) for x in block))
    states = 4 * width * work.batch * len(blocks)
    # Grids, codebooks and dynamic groups each order the columns their own way, and so have their
    # own factor. Beside those stand the mixed Hessian and the copy in which a factor is made.
    factors = 3 if work.dynamic_groups else 2
    squares = 4 * (factors + 2) * widest**2
    peak = max(
        weights + activations + 4 * widest**2 + 2 * states,  # a backward pass
        weights + squares + 24 * min(largest, 1 << 24),  # rounding, inside a sweep
        3 * vocabulary * width + 6000 * vocabulary + 12 * work.gradient * width,  # the head
        12 * work.gradient * widest + 32 * widest**2 if work.refines else 0,
        16 * sum(x.parameters for x in block) + activations if work.trained else 0,  # Adam
    )
    peak += model.parameters // 2 if work.trained else 0  # the scales' own
    if streamed:
        return _LIBRARY_BYTES + peak
    backward = len(blocks) * activations + sum(4 * x.rows**2 for x in coupled_layers(model))
    sweep = hessian_bytes(block) + 12 * work.fit * width
    # Evaluate holds the reloaded model and, for its samples, the original, in fp32.
    whole = 4 * model.parameters + max(backward, sweep, 4 * model.parameters)
    return _LIBRARY_BYTES + peak + whole


def hessian_bytes(layers: Sequence[Layer]) -> int:
    return sum(8 * layer.cols**2 for layer in layers if layer.product)


def kept_bytes(model: Model, work: Workload) -> int:
    """Of all the Hessians, as a cache holds them. A head's come with its inputs."""
    heads = [layer for layer in model.layers if layer.head]
    contexts = sum(4 * work.gradient * (x.cols + head_clusters(x.rows)) + 8 * x.rows for x in heads)
    return hessian_bytes(model.layers) + contexts + 1000 * len(model.layers)


def disk_bytes(model: Model, work: Workload, streamed: bool, file_bytes: int) -> int:
    """Kept Hessians aside: the backward pass's result, the roundings, and the file twice."""
    coupling = sum(layer.rows**2 for layer in coupled_layers(model))
    mapped = 8 * sum(layer.parameters for layer in model.outside.layers) if streamed else 0
    return coupling + mapped + round((2 + work.roundings) * file_bytes)


def seconds(
    model: Model, work: Workload, streamed: bool, costs: Costs, keeps_hessians: bool
) -> float:
    """Of the five stages. Trials that the search goes on to, since they pay, add to it."""
    body = [x for x in model.layers if x.product and not x.head]
    heads = [x for x in model.layers if x.head]
    # For one token. Attention is left out, being small beside the products in a short row.
    flops = sum(2 * _share(model, x) * x.parameters for x in body)
    values = sum(_share(model, x) * (x.rows + x.cols) for x in body) * costs.pointwise
    fast, exact = (flops * cost + values for cost in (costs.fast_product, costs.product))
    head = sum(2 * x.parameters * costs.product + x.rows * costs.logit for x in heads)
    grams = sum(_share(model, x) * x.cols**2 for x in body + heads) * costs.gram
    coupling = sum(x.rows**2 for x in coupled_layers(model)) * costs.gram

    sweeps = 1 if keeps_hessians else work.sweeps
    total = work.sampled * (fast + head)
    total += work.gradient * ((3 if streamed else 2) * (fast + head) + coupling)
    total += sweeps * (work.fit * (fast + grams) + work.gradient * (grams + head))
    total += work.measured * (exact + 2 * head)
    total += 6 * work.gradient * exact if work.refines else 0
    total += work.trained * (6 * fast + 4 * head)
    return total + sum(_solving_seconds(layer, work, costs) for layer in model.layers)


def _share(model: Model, layer: Layer) -> float:
    """Of the tokens, that pass through the layer."""
    if layer.expert is None:
        return 1
    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else None
    return getattr(config, "num_experts_per_tok", 2) / model.shape(layer.parameter)[0]


def _solving_seconds(layer: Layer, work: Workload, costs: Costs) -> float:
    """For the table and the roundings, and for loading the layer whenever a plan is run."""
    rounded, sampled = work.roundings * layer.rows, min(work.predictions, 12 * layer.rows)
    factorizations = work.sweeps
    if layer.head:  # each of its clusters makes and factorizes a Hessian
        factorizations += 2 * (work.sweeps - 1) * head_clusters(layer.rows)
    total = factorizations * layer.cols**3 * costs.factorization
    total += (rounded + 3 * sampled) * layer.cols**2 * costs.product  # feedback, and the losses
    total += (rounded + sampled) * layer.cols * costs.rounding
    return total + (2 * work.roundings + 4) * layer.parameters * costs.storing
