"""lm-eval's scores of the original and of the file, example by example."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import math
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.engine.cache import Cache
from pipeline.engine.options import EvaluateOptions
from pipeline.models.model import Model
from pipeline.support.console import log
from pipeline.support.errors import UserError, suggestion
from pipeline.support.files import digest
from pipeline.targets.stored import Responder

_RESAMPLINGS = 200

Scores = dict[str, Any]  # by `task/metric,filter`: its `score`, and its `items`, one an example


def key(options: EvaluateOptions, cache: Cache) -> str | None:
    if not options.tasks:
        return None
    own = sorted(Path(options.task_folder).rglob("*")) if options.task_folder else []
    contents = [cache.content_digest(file) for file in own if file.is_file()]
    return digest(
        options.tasks, options.task_limit, contents, importlib.metadata.version("lm-eval")
    )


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


@functools.cache
def _manager(folder: str | None) -> Any:
    from lm_eval.tasks import TaskManager

    return TaskManager(include_path=folder)


def scores(
    options: EvaluateOptions, served: Responder, tokenizer: Any, context: int
) -> tuple[Scores, int]:
    """Also how many requests were cut to fit the `context`."""
    from lm_eval import simple_evaluate

    from pipeline.engine.harness_model import HarnessModel

    log.info(f"evaluate: lm-eval on {', '.join(options.tasks)}, in {served.name}")
    model, manager = HarnessModel(served, tokenizer, context), _manager(options.task_folder)
    settings = {"limit": options.task_limit, "bootstrap_iters": 0, "torch_random_seed": None}
    states = random.getstate(), np.random.get_state()  # it seeds them, so the examples are alike
    try:
        results = simple_evaluate(
            model, tasks=list(options.tasks), task_manager=manager, **settings
        )
    except UserError:
        raise
    except Exception as error:  # mostly the download of a task's data, in many types
        raise UserError(
            f"lm-eval failed ({error}). Check that its data is within reach, or leave "
            "evaluate.tasks out: the compressed model is in the store, so a rerun is quick."
        ) from None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    found = {
        f"{task}/{metric}": {"score": float(value), "items": _items(results, task, metric)}
        for task, figures in results["results"].items()
        for metric, value in figures.items()
        if "," in metric and "_stderr," not in metric and isinstance(value, int | float)
    }
    return json.loads(json.dumps(found, default=lambda array: array.tolist())), model.cut


def _items(results: dict[str, Any], task: str, figure: str) -> list[Any]:
    """What each example gave, in the examples' order. A group has those of its tasks."""
    if task not in results["samples"]:
        members = sorted(results.get("group_subtasks", {}).get(task, ()))
        return [item for member in members for item in _items(results, member, figure)]
    metric, _, filtered = figure.partition(",")
    samples = sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
    return [x[metric] for x in samples if x["filter"] == filtered and metric in x]


def paired(original: Scores, compressed: Scores) -> dict[str, dict[str, float]]:
    """Both scores and their difference. Its error is that of the same examples under both."""
    figures = {}
    for name, before in original.items():
        after = compressed[name]
        own = {"original": before["score"], "compressed": after["score"]}
        own |= {"difference": after["score"] - before["score"], "examples": len(after["items"])}
        pairs = list(zip(before["items"], after["items"], strict=True))
        if len(pairs) > 1 and (aggregate := _aggregation(name, before, after)):
            own["stderr"] = _error(aggregate, pairs)
        if pairs and all(item in (0, 1) for pair in pairs for item in pair):
            own |= {"lost": pairs.count((1, 0)), "gained": pairs.count((0, 1))}
        figures[name] = own
    return figures


def _aggregation(name: str, *scored: dict[str, Any]) -> Callable[[Any], float] | None:
    """The mean or the metric's usual one, if it gives these scores. A task may have its own."""
    from lm_eval.api.registry import get_metric_aggregation

    metric = name.rpartition("/")[2].partition(",")[0]
    for find in (lambda _: statistics.fmean, get_metric_aggregation):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            aggregate = find(metric)
            if all(math.isclose(aggregate(x["items"]), x["score"], rel_tol=1e-6) for x in scored):
                return aggregate
    return None


def _error(aggregate: Callable[[Any], float], pairs: Sequence[tuple[Any, Any]]) -> float:
    if aggregate is statistics.fmean:
        return (
            float(np.std([after - before for before, after in pairs], ddof=1)) / len(pairs) ** 0.5
        )
    generator, differences = random.Random(0), []
    for _ in range(_RESAMPLINGS):
        before, after = zip(*generator.choices(pairs, k=len(pairs)), strict=True)
        differences.append(aggregate(after) - aggregate(before))
    return float(np.std(differences, ddof=1))
