"""Measured speed and memory of a language model in the packed runtime."""

import gc
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from pipeline.models.generation import cache_argument
from pipeline.runtime.loading import load
from pipeline.runtime.modules import weight_bytes
from pipeline.support import memory


@torch.no_grad()
def time_tokens(model: Any, prompt: Tensor, count: int) -> tuple[float, float]:
    """Seconds for the prompt [1, n], and the median for each of `count` greedy tokens after it."""
    argument, times = cache_argument(model), []
    ids, cache = prompt, None
    for _ in range(1 + count):
        started = time.perf_counter()
        output = model(ids, use_cache=True, logits_to_keep=1, **{argument: cache})
        ids, cache = (
            torch.tensor([[output.logits[0, -1].float().numpy().argmax()]]),
            output[argument],
        )
        times.append(time.perf_counter() - started)
    return times[0], statistics.median(times[1:])


def measure(path: Path, ids: Tensor) -> dict[str, float]:
    """`ids` [1, n] is the prompt, and its first tokens are the context of the decoding."""
    short, count = ids[:, : min(16, ids.shape[1] // 2)], min(32, ids.shape[1] // 2)
    model = load(path)
    time_tokens(model, short, 1)  # compiles the kernels
    figures = {
        "tokens_per_second": 1 / time_tokens(model, short, count)[1],
        "prompt_tokens_per_second": (ids.shape[1] - 1) / time_tokens(model, ids[:, 1:], 1)[0],
        "weights_mb": weight_bytes(model) / 1e6,
    }
    # What the process gives back without the model leaves out the libraries and the compiler.
    held = _resident_bytes()
    del model
    return figures | {"resident_mb": max(held - _resident_bytes(), 0) / 1e6}


def _resident_bytes() -> int:
    gc.collect()
    memory.trim()
    return psutil.Process().memory_info().rss
