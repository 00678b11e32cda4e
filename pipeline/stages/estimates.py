"""What a cold run will take, from the model's shapes and this machine's speed."""

import time

import psutil
import torch

from pipeline.console import log, megabytes
from pipeline.errors import UserError
from pipeline.models.products import Precision, fast_products
from pipeline.models.source import Source
from pipeline.stages.run import Run

_LIBRARY_BYTES = 900_000_000  # resident once torch, transformers, numba and MLflow are imported
_OVERHEAD = 1.5  # time of a pass over that of its products: softmax, norms, copies
_IMAGE_USES = 180  # of a weight in one image: about as often in ViT-B/16 as in ResNet-50
_ROUNDING_FLOPS = 5000  # what rounding one weight costs, in operations of a matrix product


def memory_bytes(run: Run) -> int:
    """The peak. Evaluate holds the reloaded model and, for its samples, the original, in fp32."""
    source, data = run.source, run.config.data
    if not isinstance(source, Source):  # the model four times, and two sums for each layer
        sums = 8 * sum(layer.cols**2 for layer in source.layers)
        return (
            _LIBRARY_BYTES
            + 16 * source.parameters
            + sums
            + 40 * max(x.cols for x in source.layers) ** 2
        )
    states = 4 * data.samples * data.length * source.embedding.cols
    ends = 4 * max(layer.parameters for layer in source.layers)
    factoring = 40 * max(layer.cols for layer in source.layers) ** 2
    return _LIBRARY_BYTES + 2 * 4 * source.parameters + 3 * states + 6 * ends + factoring


def disk_bytes(run: Run) -> int:
    """Store and output: Hessians of both passes, block inputs, roundings and the file twice."""
    source, data = run.source, run.config.data
    hessians = 4 * sum(layer.cols**2 for layer in source.layers) * 1.85  # some inputs are shared
    rows = min(data.gradient_samples, data.samples) * (source.depth + 1)
    width = source.embedding.cols if isinstance(source, Source) else 0
    states = 4 * (rows + data.search_samples + data.report_samples) * data.length * width
    file = min(run.limits.max_bytes or source.parameters, run.choices.reach()[1])
    return round(hessians + states + (2 + _roundings(run)) * file)


def seconds(run: Run) -> float:
    source, data, search = run.source, run.config.data, run.config.search
    # Two baselines, the probe (worth three), the corrected plan, and trials that are mostly culled.
    plans = (6 + search.trials / 2 if search.trials else 0) + search.frontier
    measured = data.search_samples * plans + data.report_samples * 3
    sampled = sum(min(x.rows, run.config.sensitivity.rows) * x.cols for x in source.layers)
    rounded = _roundings(run) * source.parameters + sampled * len(run.target.defaults())
    if not isinstance(source, Source):
        uses = _IMAGE_USES if run.task == "image-classification" else data.length
        products = 2 * uses * sum(x.parameters for x in source.layers if x.product)
        passes = (4 * data.samples + 2 * measured) * products * _OVERHEAD
        return (passes + rounded * _ROUNDING_FLOPS) / _flops("fp32")
    inner = [layer for layer in source.layers if layer.block is not None]
    heads, _, width = source.heads
    # Operations for one token.
    blocks = 2 * sum(x.parameters for x in inner) + 3 * source.depth * data.length * heads * width
    head, outer = 2 * source.head.parameters, sum(layer.cols**2 for layer in inner)
    gradient_rows = min(data.gradient_samples, data.samples)
    fast = data.samples * blocks + gradient_rows * 2 * (blocks + head)
    if not data.path:
        fast += (data.samples + data.search_samples + data.report_samples) * (blocks + head)
    if run.config.quantize.correction:
        fast += gradient_rows * 2 * 1.7 * blocks  # for the plan and for the baseline
    exact = (
        measured * (blocks + 2 * head) + (0.8 * data.samples + gradient_rows) * outer / _OVERHEAD
    )
    exact_flops = exact * data.length * _OVERHEAD + rounded * _ROUNDING_FLOPS
    return fast * data.length * _OVERHEAD / _flops(run.precision) + exact_flops / _flops("fp32")


def check_memory(run: Run, sharers: int) -> None:
    """A stated limit is enforced. The machine's own memory only earns a warning."""
    limit, needed = run.config.memory.limit, memory_bytes(run)
    share = (limit or psutil.virtual_memory().total) // sharers
    if needed <= share:
        return
    whose = "memory.limit allows" if limit else "this machine has"
    each = f" for each of {sharers} jobs" if sharers > 1 else ""
    problem = f"The run needs about {megabytes(needed)}, and {whose} {megabytes(share)}{each}."
    if limit:
        raise UserError(f"{problem} Raise the limit, or run fewer jobs at once.")
    log.warning(problem)


def _roundings(run: Run) -> float:
    """How many times over the model is rounded: plan and baseline, then probe and trials."""
    search = run.config.search
    return 1.7 + (1.3 if search.trials else 0) + min(search.frontier, 8) / 2


def _flops(precision: Precision) -> float:
    x, times = torch.ones(1024, 1024), []
    with fast_products(precision):
        for _ in range(4):
            started = time.perf_counter()
            torch.nn.functional.linear(x, x, None)
            times.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(times)
