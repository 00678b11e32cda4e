"""What a cold run will take, from the model's shapes and this machine's speed."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pipeline.algorithms.clusters import CLUSTER_TOKENS
from pipeline.algorithms.learning import STATE_BYTES
from pipeline.algorithms.prediction import block_shape
from pipeline.algorithms.solver import MOST_VALUES
from pipeline.engine.calibrate import coupled_layers, sum_bytes
from pipeline.engine.hessians import head_clusters
from pipeline.engine.probe import Costs
from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter

_LIBRARY_BYTES = 550_000_000  # taken once torch, transformers, numba and MLflow are imported
_RECORD_BYTES = 8_000_000  # of a run's report, tables and MLflow database
_REFINED_VALUES, _FEWEST_REFINED = 3 * 2**26, 2**15  # the first takes 3.2 GB: see `refined_tokens`
_FILE_BYTES = 4096  # that a file system may add to each file


@dataclass(frozen=True)
class Workload:
    """In tokens, or in uses of a weight for images."""

    batch: int
    fit: int
    gradient: int  # of those, in the backward pass
    measured: int = 0  # in all the passes that score a plan, the original's among them
    sampled: int = 0
    roundings: float = 1  # how many times over the model is rounded
    most_roundings: float = 1  # if the search goes on to all of its trials
    sweeps: int = 1  # that need Hessians
    predictions: int = 0  # rows of a matrix that are rounded for the table, over all schemes
    dynamic_groups: bool = False
    refines: bool = False
    learns: bool = False
    trained: int = 0  # the most that learning sees, if that is limited
    training_seconds: float = 0  # the longest that it takes, if that is


def memory_bytes(model: Model, work: Workload, streamed: bool) -> int:
    """The peak, mapped files aside."""
    block, ends = _largest_block(model), model.outside.layers
    widest, width = max(x.cols for x in model.layers), _width(model)
    largest, vocabulary = max(x.parameters for x in block), max(x.rows for x in ends or block)
    # Fused experts are mapped in float32, but are first put together in the source's type.
    weights = sum(4 * layer.parameters for layer in block if layer.expert is None)
    weights += 5 * max(sum(x.parameters for x in own) for own in by_parameter(block).values())
    activations = activation_bytes(model, block, work.batch)
    states = 4 * width * work.batch * max(1, len(model.blocks))
    # Grids, codebooks and dynamic groups each order the columns their own way, and so have their
    # own factor. Beside those stand the Hessian and the copy in which a factor is made.
    factors = 3 if work.dynamic_groups else 2
    squares = 4 * (factors + 2) * widest**2
    refined = min(work.gradient, refined_tokens(model))
    peak = max(
        weights + activations + 2 * states,  # a backward pass
        weights + squares + 24 * min(largest, MOST_VALUES),  # rounding, inside a sweep
        3 * vocabulary * width + 6000 * vocabulary + 12 * work.gradient * width,  # the head
        2 * weights + activations + 20 * refined * width + 32 * widest**2 if work.refines else 0,
        weights + activations + 2 * states + least_state_bytes(model) if work.learns else 0,
    )
    if streamed:
        return _LIBRARY_BYTES + peak
    backward = 4 * model.parameters + sum_bytes(model)
    sweep = _hessian_bytes(block) + 12 * work.fit * width
    evaluate = 7 * model.parameters  # the stock runtime expands the file, and then widens it
    return _LIBRARY_BYTES + peak + max(backward, sweep, evaluate)


def activation_bytes(model: Model, layers: Sequence[Layer], tokens: int) -> int:
    """What a backward pass through these layers holds."""
    return round(10 * tokens * sum(_share(model, x) * (x.rows + x.cols) for x in layers))


def refined_tokens(model: Model) -> int:
    """The most that a refiner gets. A block's inputs and outputs are held, for both models."""
    return max(_REFINED_VALUES // _width(model), _FEWEST_REFINED)


def longest_row(model: Model, room: int) -> int:
    """The tokens that a block runs at once in so many bytes, its mask of attention included.

    A power of two, since free memory is never the same twice.
    """
    tokens, block = 1024, _largest_block(model)
    while activation_bytes(model, block, 2 * tokens) + 5 * (2 * tokens) ** 2 <= room:
        tokens *= 2
    return tokens


def least_state_bytes(model: Model) -> int:
    """Of learning: for one block, or one layer outside them."""
    block = sum(layer.parameters for layer in _largest_block(model))
    return STATE_BYTES * max(block, *(layer.parameters for layer in model.layers))


def kept_bytes(model: Model, work: Workload) -> int:
    """At most, of all the Hessians as a cache holds them. A head's come with its inputs."""
    heads = [layer for layer in model.layers if layer.head]
    contexts = sum(4 * work.gradient * (x.cols + head_clusters(x.rows)) + 8 * x.rows for x in heads)
    return _hessian_bytes(model.layers) + contexts + _FILE_BYTES * len(model.layers)


def disk_bytes(model: Model, work: Workload, streamed: bool, file_bytes: int) -> int:
    """At most, without kept Hessians or the state of learning. The file is written twice."""
    calibration = sum(x.rows**2 for x in coupled_layers(model)) + sum(
        8 * x.rows + 12 * x.cols + 4 * work.gradient * _share(model, x) + 4 * x.lookup * x.cols**2
        for x in model.layers
    )
    roundings = work.most_roundings + work.refines + work.learns
    files = _FILE_BYTES * len(model.layers) * (2 + roundings)
    originals = 4 * _width(model) * work.measured
    rounded = roundings * min(file_bytes, 9 / 8 * model.parameters)  # float layers are not kept
    text = 8 * (work.sampled + work.trained)
    stored = calibration + rounded + 2 * file_bytes + files + originals + text + _RECORD_BYTES
    return round(stored) + (_mapped_bytes(model, work) if streamed else 0)


def _mapped_bytes(model: Model, work: Workload) -> int:
    """The peak of what a streamed run keeps in nameless files."""
    block, ends = _largest_block(model), model.outside.layers
    weights = sum(4 * layer.parameters for layer in (*block, *ends))
    states = 3 * 4 * _width(model) * work.fit  # a block's inputs and outputs, and the first inputs
    sweep = weights + _hessian_bytes([*block, *ends]) + states
    # A plan is run beside the original, and refining runs both beside the sweep for Hessians.
    return max(weights + sum_bytes(model), sweep + (1 + work.refines) * weights)


def seconds(
    model: Model, work: Workload, costs: Costs, keeps_hessians: bool, skipped: Container[Layer] = ()
) -> float:
    """Of the five stages. Trials that the search goes on to, since they pay, add to it."""
    readers = [layer for layer in _first_readers(model) if layer not in skipped]
    body = [x for x in model.layers if x.product and not x.head]
    heads = [x for x in model.layers if x.head]

    # For one token. In rows as short as ours, attention takes about as long as the pointwise work.
    flops = sum(2 * _share(model, x) * x.parameters for x in body)
    values = 2 * sum(_share(model, x) * (x.rows + x.cols) for x in body) * costs.pointwise
    fast, exact = (flops * cost + values for cost in (costs.fast_product, costs.product))
    logits = sum(x.rows for x in heads) * costs.logit
    fast_head, exact_head = (
        sum(2 * x.parameters for x in heads) * cost for cost in (costs.fast_product, costs.product)
    )
    grams = sum(_share(model, x) * x.cols**2 for x in readers + heads) * costs.gram
    block_grams = sum(_share(model, x) * x.cols * block_shape(x.cols)[1] for x in body + heads)
    coupling = sum(x.rows**2 for x in coupled_layers(model)) * costs.product
    # A block is run twice and then backwards, and each product's two sides are read once more.
    backward = 3 * fast + 4 * values + 2 * block_grams * costs.gram + coupling

    sweeps = 1 if keeps_hessians else work.sweeps
    total = work.sampled * (fast + values + fast_head + logits)
    total += work.gradient * (backward + 2 * fast_head + logits)
    total += sweeps * work.fit * (fast + grams)
    total += work.measured * (exact + exact_head + logits / 2)
    refined = min(work.gradient, refined_tokens(model)) if work.refines else 0
    total += refined * (3 * (fast + values) + exact / 2)
    # A token is written, run through the original, and then three and a half times more.
    learning = work.trained * (7 * fast + 3 * values + 5 * fast_head + 2 * logits)
    total += min((limit for limit in (learning, work.training_seconds) if limit), default=0)
    total += work.sweeps * sum(x.cols**3 for x in readers) * costs.factorization
    return total + sum(
        _solving_seconds(layer, work, costs) for layer in model.layers if layer not in skipped
    )


def _solving_seconds(layer: Layer, work: Workload, costs: Costs) -> float:
    """For the table and the roundings, and for loading the layer whenever a plan is run."""
    rounded, sampled = work.roundings * layer.rows, min(work.predictions, 12 * layer.rows)
    total = rounded * layer.cols**2 * costs.product  # feedback
    total += (rounded + sampled) * layer.cols * costs.rounding
    if layer.head:  # each of its clusters makes and factorizes a Hessian
        each = CLUSTER_TOKENS * layer.cols**2 * costs.gram + layer.cols**3 * costs.factorization
        total += work.sweeps * head_clusters(layer.rows) * each
    return total + (2 * work.roundings + 4) * layer.parameters * costs.storing


def _first_readers(model: Model) -> list[Layer]:
    """One layer for each Hessian, by a guess: neighbours of one shape that widen share theirs."""
    layers = [layer for layer in model.layers if layer.product and not layer.head]
    return layers[:1] + [
        layer
        for before, layer in pairwise(layers)
        if layer.expert is not None or not before.rows == layer.rows > layer.cols == before.cols
    ]


def _hessian_bytes(layers: Sequence[Layer]) -> int:
    """If none shared another's."""
    return sum(4 * layer.cols**2 for layer in layers if layer.product)


def _largest_block(model: Model) -> Sequence[Layer]:
    blocks = [block.layers for block in model.blocks] or [model.layers]
    return max(blocks, key=lambda layers: sum(layer.parameters for layer in layers))


def _width(model: Model) -> int:
    """Of the states between blocks."""
    return min(layer.cols for layer in model.outside.layers or _largest_block(model))


def _share(model: Model, layer: Layer) -> float:
    """Of the tokens, that pass through the layer."""
    if layer.expert is None:
        return 1
    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else None
    return getattr(config, "num_experts_per_tok", 2) / model.shape(layer.parameter)[0]
