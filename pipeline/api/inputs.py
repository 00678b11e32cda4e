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

from pipeline.engine.estimates import Workload
from pipeline.engine.options import ModelOptions
from pipeline.engine.splits import Batches, count_tokens
from pipeline.models import tasks
from pipeline.models.batches import moved, shows_pictures, with_answers
from pipeline.models.checkpoint import Checkpoint, find_checkpoint, load_tokenizer
from pipeline.models.model import Model
from pipeline.support.errors import UserError
from pipeline.support.notes import Note
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache

_HELD_OUT = 5  # one batch in this many


def take_batches(data: Iterable[Any] | Tensor, most: int) -> list[Any]:
    """As float32 on the CPU. A lone tensor or mapping is one batch."""
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise UserError("data must be an iterable of batches, such as a DataLoader or a list.")
    if not (isinstance(most, int) and 0 < most < 2**32):
        raise UserError(f"max_batches={most} must be a positive whole number.")
    lone = isinstance(data, Tensor | Mapping)
    batches = [moved(batch) for batch in islice([data] if lone else data, most)]
    if not batches:
        raise UserError("data holds no batches. A generator can be read only once.")
    if isinstance(batches[0], str):
        raise UserError(
            "data holds strings. Tokenize them: a batch is what the model is called on."
        )
    return batches


def open_model(model: nn.Module | str | Path, options: ModelOptions, batch: Any) -> Model:
    task = options.task
    if isinstance(model, str | Path):
        from pipeline.models.pretrained import open_checkpoint

        checkpoint = find_checkpoint(str(Path(model).expanduser()), options.revision)
        return open_checkpoint(checkpoint, task)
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


def answered(model: Model, batches: list[Any]) -> list[Any]:
    if not model.task.needs_answers or not hasattr(model.module, "generate"):
        return batches
    module = model.rebuilt(model, torch.float32)
    return [with_answers(module, batch) for batch in batches]


class GivenBatches:
    """Every fifth is for the report and, if plans are to be scored, as many for the search."""

    is_private, lacks_answers, writes_text = True, False, False

    def __init__(self, model: Model, batches: list[Any], searches: bool) -> None:
        if searches and len(batches) < 2:
            raise UserError("Trials need at least two batches. Give more, or leave `trials` out.")
        batches, self.notes = answered(model, batches), list[Note]()
        fit = search = report = batches
        if len(batches) < (2 if searches else 1) * _HELD_OUT:
            self.notes = [
                Note("There are too few batches to hold any out, so the metrics are optimistic.")
            ]
        else:
            places = range(_HELD_OUT - 2 if searches else _HELD_OUT - 1)
            fit = [batch for index, batch in enumerate(batches) if index % _HELD_OUT in places]
            search = batches[_HELD_OUT - 2 :: _HELD_OUT] if searches else []
            report = batches[_HELD_OUT - 1 :: _HELD_OUT]
        self._batches, tokens = Batches(fit, search, report, len(fit)), count_tokens(batches[0])
        self.work = Workload(tokens, tokens * len(fit), tokens * len(fit))
        self.shows_pictures = any(map(shows_pictures, fit))

    def examples(self) -> list[Any]:
        return self._batches.fit[:2]

    def batches(self, model: Model, placement: Placement, cache: TensorCache) -> Batches:
        return self._batches
