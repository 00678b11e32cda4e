"""Look at gradients before choosing how to compress them."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipeline.gradients.adaptive import CANDIDATES, Choice, label, trial
from pipeline.gradients.base import check_finite, flat_values
from pipeline.gradients.registry import compressor
from pipeline.support.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

Gradients = Tensor | nn.Module | Mapping[str, Tensor] | Iterable[Tensor]


@dataclass(frozen=True)
class Analysis:
    min: float
    max: float
    mean: float
    std: float
    skewness: float
    kurtosis: float  # 3 for a bell curve
    sparsity: float  # the share of exact zeros
    top_share: float  # the share of the squared norm in the largest 1% of values
    rank: int | None  # singular values that hold 90% of the squared norm; None for a vector
    compressor: str  # the candidate that met the tolerance with the fewest bytes,
    options: Mapping[str, Any]  # its options,
    ratio: float  # and what it measured
    error: float


def analyze(gradient: Tensor, tolerance: float = 0.3) -> Analysis:
    """Describe one gradient, and recommend a compressor for that relative error."""
    values = flat_values(gradient).double()
    if not len(values) or not tolerance >= 0:
        raise UserError("analyze needs a gradient that has values, and a tolerance of 0 or more.")
    check_finite(values)
    energy, std = float(values @ values), float(values.std(correction=0))
    standard = (values - values.mean()) / (std or 1)
    rank = None
    if gradient.dim() > 1:
        spectrum = torch.linalg.svdvals(values.view(len(gradient), -1)).square().cumsum(0)
        rank = int((spectrum < 0.9 * energy).sum()) + bool(energy)
    trials = [(*trial(compressor(name, **o), gradient), (name, o)) for name, o in CANDIDATES]
    within = [found for found in trials if found[1] <= tolerance**2 * energy]
    size, error, (name, options) = min(within or trials[:1], key=lambda found: found[:2])
    return Analysis(
        min=float(values.min()),
        max=float(values.max()),
        mean=float(values.mean()),
        std=std,
        skewness=float(standard.pow(3).mean()),
        kurtosis=float(standard.pow(4).mean()),
        sparsity=float((values == 0).double().mean()),
        top_share=float(values.square().topk(max(1, len(values) // 100))[0].sum()) / (energy or 1),
        rank=rank,
        compressor=name,
        options=dict(options),
        ratio=gradient.nbytes / size,
        error=math.sqrt(error / (energy or 1)),
    )


def benchmark(gradients: Gradients, choices: Sequence[Choice] | None = None) -> "pd.DataFrame":
    """Bytes, ratio, relative error and time of every compressor on these gradients.

    Give a model after its backward pass, or tensors.
    """
    import pandas as pd

    tensors = _tensors(gradients)
    values = torch.cat([flat_values(tensor) for tensor in tensors]).double()
    if choices is None:
        stochastic = [(f"int{bits}", {"stochastic": True}) for bits in (8, 4, 2, 1)]
        threshold = ("threshold", {"threshold": float(f"{2 * values.square().mean().sqrt():.2g}")})
        sampled = [(name, {"ratio": r}) for name in ("randomk", "sketch") for r in (0.1, 0.01)]
        choices = [*CANDIDATES, *stochastic, threshold, *sampled]
    rows = []
    for name, options in choices:
        size, error, seconds = 0, 0.0, 0.0
        for tensor in tensors:
            codec = compressor(name, **options)
            found = trial(codec, tensor)  # also loads the kernels, before the clock starts
            started = time.perf_counter()
            float(codec.decompress(codec.compress(tensor)).flatten()[0])  # waits for a GPU
            seconds += time.perf_counter() - started
            size, error = size + found[0], error + found[1]
        rows.append(
            {
                "compressor": label((name, options)),
                "bytes": size,
                "ratio": sum(tensor.nbytes for tensor in tensors) / max(size, 1),
                "error": math.sqrt(error / (float(values @ values) or 1)),
                "milliseconds": 1000 * seconds,
            }
        )
    return pd.DataFrame(rows).sort_values("bytes", ascending=False, ignore_index=True)


def _tensors(gradients: Gradients) -> list[Tensor]:
    found: Iterable[Tensor | None]
    if isinstance(gradients, nn.Module):
        found = [parameter.grad for parameter in gradients.parameters()]
    elif isinstance(gradients, Mapping):
        found = gradients.values()
    else:
        found = [gradients] if isinstance(gradients, Tensor) else gradients
    if tensors := [tensor for tensor in found if tensor is not None and tensor.numel()]:
        return tensors
    raise UserError("There are no gradients to measure. Run a backward pass first.")
