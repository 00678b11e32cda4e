"""Optional lm-eval scores of the original and of the reloaded file."""

import copy
import functools
import importlib.util
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.console import log, silenced
from pipeline.errors import UserError, suggestion
from pipeline.files import digest
from pipeline.models.network import Network
from pipeline.models.source import Source
from pipeline.stages.run import Run


def key(run: Run) -> str | None:
    options = run.config.evaluate
    if not options.tasks:
        return None
    own = sorted(Path(options.task_folder).rglob("*")) if options.task_folder else []
    contents = [run.store.content_digest(file) for file in own if file.is_file()]
    return digest(options.tasks, options.task_limit, contents)


def check(run: Run) -> None:
    options = run.config.evaluate
    if not options.tasks:
        return
    if not isinstance(run.source, Source) or (run.input_formats and run.target.name == "native"):
        raise UserError("evaluate.tasks needs a dense decoder; with target=native, weights only.")
    if importlib.util.find_spec("lm_eval") is None:
        raise UserError("evaluate.tasks needs lm-eval. Run: pip install 'bitbudget[eval]'")
    known = _manager(options.task_folder).all_tasks
    for task in options.tasks:
        if task not in known:
            raise UserError(
                f"lm-eval has no task {task!r}.{suggestion(task, known)} `lm_eval ls tasks` lists "
                "them; your own go in evaluate.task_folder."
            )


def scores(run: Run, path: Path) -> dict[str, dict[str, float]]:
    """By `task/metric`: the original's and the compressed model's score."""
    if not run.config.evaluate.tasks:
        return {}
    log.info(f"evaluate: lm-eval on {', '.join(run.config.evaluate.tasks)}")
    before, after = _score(run, run.source.network()), _score(run, run.reloaded(path)[0])
    return {name: {"original": before[name], "compressed": after[name]} for name in before}


@functools.cache
def _manager(folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)


def _score(run: Run, network: Network) -> dict[str, float]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    options = run.config.evaluate
    model = network.model
    if parameters := network.parameters():
        model = copy.deepcopy(model)
        for name, tensor in parameters.items():
            module, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(module), leaf, nn.Parameter(tensor, requires_grad=False))
    try:
        with silenced():
            wrapped = HFLM(pretrained=model, tokenizer=copy.deepcopy(run.tokenizer))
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
