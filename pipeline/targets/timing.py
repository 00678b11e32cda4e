"""How fast a runtime runs an export on this machine, and the memory that it takes for that."""

import gc
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor

from pipeline.models.batches import moved, split, token_ids
from pipeline.models.generation import cache_argument
from pipeline.support import memory

NEW_TOKENS = 16  # that are decoded, after as many of context
_PROMPT_TOKENS = 128


@dataclass(frozen=True)
class Speed:
    """The best of several runs. A model writes tokens, or else it takes rows."""

    name: str  # of the runtime
    resident_mb: float
    tokens_per_second: float | None = None
    prompt_tokens_per_second: float | None = None
    rows_per_second: float | None = None


def prompt_of(batch: Any) -> Tensor:
    """[1, tokens]."""
    return token_ids(batch)[:1, :_PROMPT_TOKENS]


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


def writing_speed(name: str, load: Callable[[], Any], batch: Any, runs: int) -> Speed:
    """Of a language model that runs in this process."""
    prompt = prompt_of(batch)
    count = min(NEW_TOKENS, prompt.shape[1] // 2)

    def rates(model: Any) -> dict[str, float]:
        step = min(time_tokens(model, prompt[:, :count], count)[1] for _ in range(runs))
        whole = min(time_tokens(model, prompt[:, 1:], 1)[0] for _ in range(runs))
        reading = (prompt.shape[1] - 1) / whole
        return {"tokens_per_second": 1 / step, "prompt_tokens_per_second": reading}

    return _in_process(name, load, rates)


def encoding_speed(name: str, load: Callable[[], Any], batch: Any, runs: int) -> Speed:
    """Of an encoder that runs in this process."""

    def rates(model: Any) -> dict[str, float]:
        args, kwargs, _ = split(model, moved(batch))
        rows = len(model(*args, **kwargs))
        seconds = min(timeit.repeat(lambda: model(*args, **kwargs), number=1, repeat=runs))
        return {"rows_per_second": rows / seconds}

    return _in_process(name, load, rates)


def _in_process(
    name: str, load: Callable[[], Any], rates: Callable[[Any], dict[str, float]]
) -> Speed:
    """What the process gives back without the model leaves out the libraries and the compiler."""
    model = load()
    measured, held = rates(model), _resident_bytes()
    del model
    return Speed(name, max(held - _resident_bytes(), 0) / 1e6, **measured)


def _resident_bytes() -> int:
    gc.collect()
    memory.trim()
    return psutil.Process().memory_info().rss
