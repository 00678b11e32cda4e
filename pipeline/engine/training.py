"""From a job's options to what learning takes: its budget, its text and its room."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pipeline.algorithms.learning import STATE_BYTES
from pipeline.engine import estimates
from pipeline.engine.job import Job, model_key
from pipeline.engine.learning import Budget, Learning
from pipeline.engine.own_text import training_rows, training_shape
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.placement import CPU

_MOST_EPOCHS = 4  # over the fit split, where the model can write more


def learning_of(job: Job, model: Model, fit: Sequence[Any]) -> Learning:
    options = job.options.quantize
    budget = Budget(
        options.train_tokens, options.train_batches(model.parameters), options.train_minutes
    )
    text = _text(job, model, fit, budget)
    hook, ratio = job.gradient_hook, options.train_compression
    attach = functools.partial(hook, ratio=ratio) if hook and ratio else None
    room = room_bytes(job, model)
    longest = training_shape(model, job.work.batch, 1)[1] if job.data.writes_text else 0
    activations = estimates.activation_bytes(model, model.layers, max(job.work.batch, longest))
    keeps = room + activations <= _free_bytes(job, model)
    return Learning(budget, text, options.train_rate, room, attach, keeps)


def learning_key(job: Job, model: Model) -> list[Any]:
    """What decides the result, besides the roundings that it starts from."""
    settings = {k: v for k, v in job.options.quantize if k.startswith("train_")}
    machine = [room_bytes(job, model), len(job.placement.other_devices)]
    return [settings, machine, job.options.data.length, job.data.writes_text]


def room_bytes(job: Job, model: Model) -> int:
    """All that the state needs, or else a half, a quarter and so on: free memory is never the same
    twice, and a run that resumes must find the same windows.
    """
    room = STATE_BYTES * model.parameters
    while room > max(_free_bytes(job, model), estimates.least_state_bytes(model)):
        room //= 2
    return room


def _free_bytes(job: Job, model: Model) -> int:
    placement = job.placement
    if placement.device != CPU:
        return placement.device_bytes // 2
    return placement.memory_bytes - estimates.memory_bytes(model, job.work, placement.streamed)


def _text(job: Job, model: Model, fit: Sequence[Any], budget: Budget) -> Callable[[int], Any]:
    """Batches by number: the fit split's, spread evenly among those that the model writes."""
    if not job.data.writes_text:
        return lambda number: fit[number % len(fit)]
    options, placement = job.options, job.placement
    share = options.quantize.train_data_share
    rows, length = training_shape(model, options.data.length, min(job.work.batch, job.work.fit))
    cache = job.cache.tensors(job.cache.place("splits", {}, model_key(model)))
    most = math.inf if share == 1 else _MOST_EPOCHS * len(fit)
    wanted = budget.batches or math.ceil(budget.tokens / (rows * length))  # 0 under a time limit
    if wanted and wanted * share > most:
        log.info(
            f"quantize: the fit split is used {_MOST_EPOCHS} times, which is less than "
            "quantize.train_data_share asks. Raise data.samples to give it more weight."
        )

    def given(count: int) -> int:
        """How many of the first `count` batches are the fit split's."""
        even = min(share, most / wanted) if wanted else share
        return int(min(math.ceil(count * even), most))

    @functools.lru_cache(1)
    def wave(number: int) -> Sequence[Tensor]:
        needed = max(1, wanted - given(wanted)) if wanted else None
        return training_rows(model, placement, number, rows, needed, length, options.seed, cache)

    size = functools.cache(lambda: len(wave(0)))

    def batch(number: int) -> Any:
        if given(number + 1) > (used := given(number)):
            return fit[used % len(fit)]
        place, index = divmod(number - used, size())
        return {"input_ids": wave(place)[index]}

    return batch
