"""Optional lm-eval scores of the original and of the reloaded file."""

import copy
import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.engine.cache import Cache
from pipeline.engine.options import EvaluateOptions
from pipeline.models.model import Model, Weights
from pipeline.support.console import log, silenced
from pipeline.support.errors import UserError, suggestion
from pipeline.support.files import digest


def key(options: EvaluateOptions, cache: Cache) -> str | None:
    if not options.tasks:
        return None
    own = sorted(Path(options.task_folder).rglob("*")) if options.task_folder else []
    contents = [cache.content_digest(file) for file in own if file.is_file()]
    return digest(options.tasks, options.task_limit, contents)


def check(options: EvaluateOptions, model: Model) -> None:
    if not options.tasks:
        return
    if not model.task.continues_text:
        raise UserError("evaluate.tasks needs a causal language model. Leave it out.")
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("evaluate.tasks needs lm-eval. Run: pip install 'bitbudget[eval]'")
    known = _manager(options.task_folder).all_tasks
    for task in options.tasks:
        if task not in known:
            raise UserError(
                f"lm-eval has no task {task!r}.{suggestion(task, known)} `lm_eval ls tasks` lists "
                "them; your own go in evaluate.task_folder."
            )


def scores(
    options: EvaluateOptions, model: Model, weights: Weights | nn.Module
) -> dict[str, dict[str, float]]:
    """By `task/metric`: the original's and the compressed model's score."""
    if not options.tasks:
        return {}
    log.info(f"evaluate: lm-eval on {', '.join(options.tasks)}")
    before = _score(options, model.rebuilt(model, torch.float32), model.tokenizer)
    compressed = (
        weights if isinstance(weights, nn.Module) else model.rebuilt(weights, torch.float32)
    )
    after = _score(options, compressed, model.tokenizer)
    return {name: {"original": before[name], "compressed": after[name]} for name in before}


@functools.cache
def _manager(folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)


def _score(options: EvaluateOptions, module: nn.Module, tokenizer: Any) -> dict[str, float]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    try:
        with silenced():
            wrapped = HFLM(pretrained=module, tokenizer=copy.deepcopy(tokenizer))
        results = simple_evaluate(
            wrapped,
            tasks=list(options.tasks),
            task_manager=_manager(options.task_folder),
            limit=options.task_limit,
            bootstrap_iters=0,
        )["results"]
    except Exception as error:  # mostly the download of a task's data, in many types
        raise UserError(
            f"lm-eval failed ({error}). Check that its data is within reach, or leave "
            "evaluate.tasks out: the compressed model is in the store, so a rerun is quick."
        ) from None
    return {
        f"{task}/{metric}": float(value)
        for task, figures in results.items()
        for metric, value in figures.items()
        if "," in metric and isinstance(value, float)
    }
