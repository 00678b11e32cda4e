"""`compress`: the API's way into the chain."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline import gradients
from pipeline.allocate.limits import Limits
from pipeline.api import inputs
from pipeline.api.result import Result, result_of
from pipeline.engine import estimates
from pipeline.engine.cache import Cache
from pipeline.engine.chain import run_chain
from pipeline.engine.file_data import FileData
from pipeline.engine.job import check_evaluation, check_reach, open_job, place
from pipeline.engine.options import Options, defaults, options_from
from pipeline.engine.splits import Data
from pipeline.models.model import Model
from pipeline.models.tasks import Loss
from pipeline.support.console import Listener, log, reporting_to
from pipeline.support.errors import UserError


def compress(
    model: nn.Module | str | Path,
    data: Iterable[Any] | str | Path | None = None,
    *,
    bits: float | Sequence[float] | None = None,
    max_bytes: int | str | Sequence[int | str] | None = None,
    ratio: float | Sequence[float] | None = None,
    target: str = "native",
    trials: int = 0,
    task: str = "auto",
    loss: Loss | None = None,
    schemes: Sequence[str] | str | None = None,
    skip: Sequence[str] | str = (),
    pins: Mapping[str, str] | None = None,
    vision: bool = False,
    activations: str = "none",
    observer: str = "mse",
    bias: str = "none",
    rounding: str = "gptq",
    tokenizer: Any = None,
    device: str = "cpu",
    memory_limit: int | str | None = None,
    max_batches: int = 256,
    seed: int = 0,
    progress: Listener | None = None,
    options: Mapping[str, Any] | None = None,
) -> Result:
    """The most faithful copy of `model` whose saved file is within every budget that is given.

    With no budget it is 6 bits a weight, or as large as the given `schemes` allow. `loss(output,
    batch)` replaces the task's own measure of what matters. `progress(what, done, total)` is
    called along the way. `options` holds any of the command's keys, such as `objective.max_kl`.
    Of several sizes the largest is returned, with all of them in its `sizes`.
    """
    is_file = data is None or isinstance(data, str | Path)
    keys = {
        "model.task": task,
        "data.path": data if is_file else None,
        "objective.bits": bits,
        "objective.max_bytes": max_bytes,
        "objective.ratio": ratio,
        "target.name": target,
        "calibrate.observer": observer,
        "calibrate.precision": "fp32",
        "search.trials": trials,
        "search.schemes": schemes,
        "search.skip": skip,
        "search.pins": pins,
        "search.vision": vision,
        "quantize.activations": activations,
        "quantize.bias": bias,
        "quantize.rounding": rounding,
        "evaluate.speed": False,
        "memory.limit": memory_limit,
        "device": str(device),
        "threads": torch.get_num_threads(),
        "seed": seed,
    }
    chosen = _options(keys, options or {}, is_file)
    given = None if is_file else inputs.take_batches(data, max_batches)  # type: ignore[arg-type]
    source = inputs.open_model(model, chosen.model, given and given[0])
    reads_text = is_file or chosen.evaluate.tasks or chosen.evaluate.full
    if chosen.target.name != "native" or tokenizer or reads_text:
        inputs.add_companions(source, tokenizer)

    with reporting_to(progress), scratch_cache() as cache:
        read = _data(source, given, chosen)
        job = open_job(place(chosen, source, read, cache, Path(tempfile.gettempdir())))
        memory = job.limits.memory
        if chosen.search.schemes and not (chosen.objective.is_set or memory.device_bytes):
            job = replace(job, limits=Limits({"The largest plan": job.choices.reach()[1]}, memory))
        check_reach(job)
        check_evaluation(job)
        spare = job.placement.memory_bytes - estimates.memory_bytes(source, job.work, False)
        job = replace(job, loss=loss, hessian_bytes=max(spare, 0), gradient_hook=gradients.attach)
        return result_of(run_chain(job, details=False))


@contextmanager
def scratch_cache() -> Iterator[Cache]:
    with tempfile.TemporaryDirectory(prefix="bitbudget-", ignore_cleanup_errors=True) as folder:
        yield Cache(Path(folder))


def _options(keys: dict[str, Any], more: Mapping[str, Any], is_file: bool) -> Options:
    for key in more:
        section = key.partition(".")[0]
        if section in defaults().keys() - Options.model_fields.keys() or key in (
            "model.path",
            "data.path",
            "evaluate.prompts",
        ):
            raise UserError(
                f"{key} says where the command reads or writes. `compress` takes its model and "
                "data as arguments, and `result.save` writes the result."
            )
        if section == "data" and not is_file:
            raise UserError(f"{key} applies to files, and data holds batches. Leave it out.")
    given = {k: os.fspath(v) if isinstance(v, Path) else v for k, v in {**keys, **more}.items()}
    return options_from(given)


def _data(model: Model, given: list[Any] | None, options: Options) -> Data:
    if given:
        return inputs.GivenBatches(model, given, options.scores_plans)
    if not model.checkpoint:
        raise UserError("data must be an iterable of batches, such as a DataLoader or a list.")
    data = FileData(model, options)
    log.info(data.splits.description)
    return data
