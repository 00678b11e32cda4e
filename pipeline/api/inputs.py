"""What a caller passes as a model and as data, as the engine's values."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pipeline.engine.estimates import Workload
from pipeline.engine.splits import Batches
from pipeline.errors import UserError
from pipeline.models import tasks
from pipeline.models.checkpoint import Checkpoint, find_checkpoint, load_tokenizer
from pipeline.models.model import Model

_HELD_OUT = 5  # one batch in this many


def take_batches(data: Iterable[Any] | Tensor, most: int) -> list[Any]:
    """As float32 on the CPU. A lone tensor or mapping is one batch."""
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UserError("data must be an iterable of batches, such as a DataLoader or a list.")
    if not (isinstance(most, int) and 0 < most < 2**32):
        raise UserError(f"max_batches={most} must be a positive whole number.")
    lone = isinstance(data, Tensor | Mapping)
    batches = [tasks.moved(batch) for batch in islice([data] if lone else data, most)]
    if not batches:
        raise UserError("data holds no batches. A generator can be read only once.")
    if isinstance(batches[0], str):
        raise UserError(
            "data holds strings. Tokenize them: a batch is what the model is called on."
        )
    return batches


def open_model(model: nn.Module | str | Path, task: str, batch: Any) -> Model:
    if isinstance(model, str | Path):
        from pipeline.models.pretrained import open_checkpoint

        opened = open_checkpoint(find_checkpoint(str(Path(model).expanduser())))
        if not (task in ("auto", "embedding") and opened.task.embeds):
            opened.task = tasks.task_of(opened.module, task, batch)
        return opened
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a torch.nn.Module or a path, not {type(model).__name__}.")
    return Model.from_module(model, tasks.task_of(model, task, batch))


def add_companions(model: Model, tokenizer: Any) -> None:
    """A stock runtime needs files beside the weights. A loaded model gets them in a scratch folder.

    With no `tokenizer`, it is that of the checkpoint which the model was loaded from.
    """
    if model.checkpoint or not hasattr(model.config, "save_pretrained"):
        return
    name, folder = model.module.name_or_path, Path(tempfile.mkdtemp(prefix="bitbudget-"))
    model.checkpoint = Checkpoint(name or model.name, folder, None, (), {})
    weakref.finalize(model.checkpoint, shutil.rmtree, folder, ignore_errors=True)
    model.config.architectures = [type(model.module).__name__]
    model.config.save_pretrained(folder)
    if settings := getattr(model.module, "generation_config", None):
        settings.to_json_file(folder / "generation_config.json")
    if tokenizer is None and not name:
        raise UserError("This target stores the model's tokenizer too. Pass it as `tokenizer=`.")
    if tokenizer is None:
        tokenizer = load_tokenizer(Checkpoint(name, Path(name), None, (), {}))
    tokenizer.save_pretrained(folder)


def with_answers(model: Model, batches: list[Any]) -> list[Any]:
    if not model.task.needs_answers or not hasattr(model.module, "generate"):
        return batches
    module = model.rebuilt(model, torch.float32)
    return [tasks.with_answers(module, batch) for batch in batches]


def split_batches(batches: list[Any], searches: bool) -> tuple[Batches, list[str]]:
    """Every fifth is for the report and, if trials are scored, as many for them. Also notes."""
    if len(batches) < (2 if searches else 1) * _HELD_OUT:
        note = "There are too few batches to hold any out, so the metrics are optimistic."
        if searches and len(batches) < 2:
            raise UserError("Trials need at least two batches. Give more, or leave `trials` out.")
        return Batches(batches, batches, batches, len(batches)), [note]
    places = range(_HELD_OUT - 2 if searches else _HELD_OUT - 1)
    fit = [batch for index, batch in enumerate(batches) if index % _HELD_OUT in places]
    search = batches[_HELD_OUT - 2 :: _HELD_OUT] if searches else []
    return Batches(fit, search, batches[_HELD_OUT - 1 :: _HELD_OUT], len(fit)), []


def workload_of(batch: Any, count: int) -> Workload:
    """Each integer is taken for a token, and each row of any other tensor for one."""
    first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)), torch.zeros(1))
    tokens = first.shape[:-1].numel() if first.is_floating_point() else first.numel()
    return Workload(tokens, tokens * count, tokens * count)
