"""What a cold run will take, from the model's shapes and this machine's speed."""

import shutil
import time

import torch

from pipeline import machine
from pipeline.config import Config
from pipeline.console import log, megabytes
from pipeline.errors import UserError
from pipeline.models.products import Precision, fast_products
from pipeline.models.source import Source
from pipeline.stages import calibrate, curvature
from pipeline.stages.run import Run

_LIBRARY_BYTES = 550_000_000  # taken once torch, transformers, numba and MLflow are imported
_OVERHEAD = 1.5  # time of a pass over that of its products: softmax, norms, copies
_IMAGE_USES = 180  # of a weight in one image: about as often in ViT-B/16 as in ResNet-50
# Fitted to the runs in docs/benchmarks.md. In operations of a matrix product: what rounding one
# weight costs, and all its reading, decoding and storing.
_ROUNDING_FLOPS, _HANDLING_FLOPS = 3000, 20_000
_START_SECONDS, _LAYER_SECONDS = 16, 0.13


def memory_limit(config: Config) -> int:
    return config.memory.limit or machine.available_bytes()


def must_stream(run: Run, limit_bytes: int) -> bool:
    return isinstance(run.source, Source) and memory_bytes(run, streamed=False) > limit_bytes


def memory_bytes(run: Run, streamed: bool) -> int:
    """The peak, mapped files aside."""
    source, data = run.source, run.config.data
    widest = max(layer.cols for layer in source.layers)
    if not isinstance(source, Source):  # the model four times, and two sums for each layer
        sums = 8 * sum(layer.cols**2 for layer in source.layers)
        return _LIBRARY_BYTES + 16 * source.parameters + sums + 16 * widest**2
    block, width, tokens = source.layers_in(0), source.embedding.cols, max(data.length, 1024)
    weights, largest = 4 * sum(x.parameters for x in block), max(x.parameters for x in block)
    squares = 4 * (sum(x.cols**2 for x in block) + 4 * width**2)
    gradients = min(data.gradient_samples, data.samples) * data.length
    needs = [
        weights + squares + 4 * widest**2 + 44 * tokens * widest,  # a backward pass
        weights // 2 + 16 * widest**2 + 24 * min(largest, 1 << 24),  # rounding, inside a pass
        3 * source.head.parameters + 6000 * source.head.rows + 12 * gradients * width,  # the head
        (12 * gradients * widest + 32 * widest**2) * run.config.quantize.correction,
    ]
    if streamed:
        return _LIBRARY_BYTES + max(needs)
    # Evaluate holds the reloaded model and, for its samples, the original, in fp32.
    states, ends = 4 * data.samples * data.length * width, 4 * source.head.parameters
    training = 60 * source.parameters * bool(run.config.quantize.train_steps)
    return _LIBRARY_BYTES + max(needs) + 8 * source.parameters + states + 2 * ends + training


def disk_bytes(run: Run) -> int:
    """Store and output: both passes' factors, block inputs, roundings and the file twice."""
    file = min(run.limits.max_bytes or run.source.parameters, run.choices.reach()[1])
    return _pass_bytes(run) + round((2 + _roundings(run)) * file)


def _pass_bytes(run: Run) -> int:
    source, data = run.source, run.config.data
    if not isinstance(source, Source):
        return 8 * sum(layer.cols**2 for layer in source.layers)
    block = source.layers_in(0)
    most = max(layer.rows for layer in block)
    # Of the forward pass's Hessians, three in seven are another layer's.
    forward = sum(x.cols**2 for x in block) - 3 * (len(block) // 7) * source.embedding.cols**2
    backward = sum(x.cols**2 + x.rows**2 * (x.rows < most) for x in block)
    rows = min(data.gradient_samples, data.samples) * (source.depth + 2)
    states = (
        (rows + data.search_samples + data.report_samples) * data.length * source.embedding.cols
    )
    return 4 * (source.depth * (forward + backward) + states)


def check_disk(run: Run) -> None:
    """What the store has of the two passes need not be found again."""
    config = run.config
    if config.sensitivity.table and config.stop_after in ("sensitivity", "search"):
        return
    held = run.store.held_bytes("calibrate", calibrate.key(run))
    held += run.store.held_bytes("curvature", curvature.key(run))
    needed, free = disk_bytes(run) - held, shutil.disk_usage(run.store.root).free
    if needed > free:
        raise UserError(
            f"The run needs about {megabytes(needed)} more disk, and {config.store} has "
            f"{megabytes(free)} free. Choose another `store`, or `python -m pipeline.store prune`."
        )


def seconds(run: Run) -> float:
    source, data, search = run.source, run.config.data, run.config.search
    # Two baselines, the probe (worth three), the corrected plan, and trials that are mostly culled.
    plans = (6 + search.trials / 2 if search.trials else 0) + search.frontier
    measured = data.search_samples * plans + data.report_samples * 3
    rate = _flops("fp32")
    fixed = _START_SECONDS + _LAYER_SECONDS * len(source.layers) + _solving_flops(run) / rate
    if not isinstance(source, Source):
        uses = _IMAGE_USES if run.task == "image-classification" else data.length
        products = 2 * uses * sum(x.parameters for x in source.layers if x.product)
        passes = (4 * data.samples + 2 * measured) * products * _OVERHEAD
        return fixed + passes / rate
    inner = [layer for layer in source.layers if layer.block is not None]
    heads, _, width = source.heads
    # Operations for one token.
    blocks = 2 * sum(x.parameters for x in inner) + 3 * source.depth * data.length * heads * width
    head, outer = 2 * source.head.parameters, sum(layer.cols**2 for layer in inner)
    gradient_rows = min(data.gradient_samples, data.samples)
    fast: float = data.samples * blocks + gradient_rows * 2 * (blocks + head)
    if not data.path:
        fast += (data.samples + data.search_samples + data.report_samples) * (blocks + head)
    if run.config.quantize.correction:
        fast += gradient_rows * 2 * 1.7 * blocks  # for the plan and for the baseline
    exact = (
        measured * (blocks + 2 * head) + (0.8 * data.samples + gradient_rows) * outer / _OVERHEAD
    )
    return fixed + data.length * _OVERHEAD * (fast / _flops(run.precision) + exact / rate)


def _solving_flops(run: Run) -> float:
    """The table and the roundings: factorizations in float64, feedback, and range searches."""
    times, schemes, total = _roundings(run), len(run.target.defaults()), 0.0
    for x in run.source.layers:
        sampled = schemes * min(x.rows, run.config.sensitivity.rows)
        total += (1 + times) * 0.75 * x.cols**3 + _HANDLING_FLOPS * x.parameters
        if x.head:  # each of its clusters makes and factorizes a Hessian
            total += times * curvature.head_clusters(x.rows) * 1.5 * x.cols**3
        total += (times * x.rows + 3 * sampled) * x.cols**2
        total += (times * x.rows + sampled) * x.cols * _ROUNDING_FLOPS
    return total


def check_memory(run: Run, sharers: int) -> None:
    """A stated limit is enforced. The machine's own memory only earns a warning."""
    limit, needed = run.config.memory.limit, memory_bytes(run, run.streamed)
    share = memory_limit(run.config) // sharers
    if needed <= share:
        return
    whose = "memory.limit allows" if limit else "this machine has free"
    each = f" for each of {sharers} jobs" if sharers > 1 else ""
    problem = f"The run needs about {megabytes(needed)}, and {whose} {megabytes(share)}{each}."
    if limit:
        raise UserError(f"{problem} Raise the limit, or run fewer jobs at once.")
    log.warning(problem)


def _roundings(run: Run) -> float:
    """How many times over the model is rounded: plan and baseline, then probe and trials."""
    search = run.config.search
    return (
        1
        + 0.7 * run.config.evaluate.uniform
        + (1.3 if search.trials else 0)
        + min(search.frontier, 8) / 2
    )


def _flops(precision: Precision) -> float:
    x, times = torch.ones(1024, 1024), []
    with fast_products(precision):
        for _ in range(15):
            started = time.perf_counter()
            torch.nn.functional.linear(x, x, None)
            times.append(time.perf_counter() - started)
    return 2 * 1024**3 / sorted(times)[len(times) // 2]
