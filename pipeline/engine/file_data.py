"""A job's data from files or stand-ins. What they lack, the model writes itself."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.logs import conversation_batches, lengths
from pipeline.data.mixed import PictureRow
from pipeline.data.pictures import Vision
from pipeline.data.splits import DataSpec, Rows, Splits, read_report_split, read_splits
from pipeline.engine.estimates import Workload, refined_tokens
from pipeline.engine.options import Options
from pipeline.engine.own_text import own_text, start_tokens
from pipeline.engine.splits import Batches
from pipeline.models.batches import IGNORED, picture_token, with_answers
from pipeline.models.checkpoint import load_image_processor
from pipeline.models.model import Model
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.kinds import ROLES, Role
from pipeline.support.notes import Note
from pipeline.support.placement import IN_MEMORY, Placement
from pipeline.support.tensorfiles import TensorCache, tensors_digest

_BATCH_TOKENS, _BATCH_IMAGES = 1024, 4
_ANSWERED_AT_ONCE = 32
_TOKENS_A_COLUMN = 256  # for each unknown of a regression
_IMAGE_USES = 180  # of a weight in one image: about as often in ViT-B/16 as in ResNet-50
_PATCH_VALUES = 3 * 16 * 16  # of pixels, for each place in a usual vision tower


class FileData:
    """Making one reads the files, and no weights. Folders in `exclude` are never data."""

    def __init__(self, model: Model, options: Options, exclude: Sequence[Path] = ()) -> None:
        given = options.data.model_dump(exclude={"gradient_samples", "written_samples"})
        self.spec = spec = DataSpec(**given, seed=options.seed, exclude=tuple(exclude))
        self.splits = splits = read_data(model, spec)
        self._task = task = model.task
        # A row of a language model has many predictions. Other models need all of their examples.
        self._gradient_rows = options.data.gradient_samples if task.continues_text else spec.samples
        self.is_private = bool(spec.path or spec.report_path)
        self.shows_pictures = bool(splits.pictures.get("fit"))
        self.writes_text = task.continues_text and bool(start_tokens(model))
        self._written_rows = _written_rows(model, options) if self.writes_text else 0
        self.work = self._workload()
        self.lacks_answers = task.needs_answers and any(
            "labels" not in rows for rows in splits.rows.values()
        )
        self.notes = list(map(Note, splits.notes))
        if not spec.path and splits.rows.get("fit"):
            self.notes.append(
                Note(
                    "With no data.path, stand-in examples are used, which are unlike this model's "
                    "real inputs. Give your own for a better result and figures that apply to you."
                )
            )
        if options.data.written_samples and not self.writes_text:
            self.notes.append(Note("This model cannot write rows to calibrate on.", "info"))
        if spec.processor and not splits.pictures:
            self.notes.append(
                Note("data.processor is not used, since no chat row with pictures was read.")
            )

    def _workload(self) -> Workload:
        spec = self.spec
        length, batch = spec.length, max(spec.length, _BATCH_TOKENS)
        if "pixel_values" in (fit := self.splits.rows.get("fit", {})):
            length, batch = _IMAGE_USES, _BATCH_IMAGES * _IMAGE_USES
        elif ROLES in fit:
            length = math.ceil(int(lengths(fit).sum()) / spec.samples)
        elif fit:
            length = fit["input_ids"].shape[1]
        if pictures := self.splits.pictures.get("fit"):
            # A picture has more places in the tower than tokens in its row, and a batch holds them.
            places = [max(len(row.ids), row.pixel_values // _PATCH_VALUES) for row in pictures]
            length = (fit["input_ids"].numel() + sum(places)) // spec.samples
            batch = max(batch, *places)
        logs = [rows for rows in self.splits.rows.values() if ROLES in rows]
        batch = max([batch, *(rows[ROLES].shape[1] for rows in logs)])
        first = min(self._gradient_rows, spec.samples)
        sampled = 0 if fit else spec.samples + spec.search_samples + spec.report_samples
        counts = (spec.samples, first, sampled)
        written = self._written_rows * spec.length
        fitted, backward, sampled = (rows * length + written for rows in counts)
        return Workload(batch, fitted, backward, sampled=sampled)

    def examples(self) -> list[Any]:
        """Two small batches, and the smallest row with pictures."""
        if self._task.continues_text:
            texts = [{"input_ids": torch.arange(1, 1 + length)[None]} for length in (4, 3)]
            pictures = [row for rows in self.splits.pictures.values() for row in rows]
            smallest = sorted(pictures, key=lambda row: row.pixel_values)[:1]
            return texts + _picture_batches(smallest, IN_MEMORY)
        rows = self.splits.rows["fit"]
        if self._task.needs_answers:
            rows = rows | {"labels": rows["input_ids"][:, :4].contiguous()}
        return batches_of(rows, 1)[:2]

    def batches(self, model: Model, placement: Placement, cache: TensorCache) -> Batches:
        spec, first = self.spec, self._gradient_rows
        rows, pictures = self._rows("fit", spec.samples, model, placement, cache)
        if ROLES in rows:  # there are as many conversations as fill the rows that were asked for
            first = math.ceil(len(rows[ROLES]) * first / spec.samples)
        # The backward pass gets rows with pictures and rows without them in the data's proportion.
        shown = math.ceil(len(pictures) * min(1, first / spec.samples))
        start, rest = (
            batches_of({name: values[part] for name, values in rows.items()}, spec.samples)
            for part in (slice(first - shown), slice(first - shown, None))
        )
        start, rest = pictures[:shown] + start, pictures[shown:] + rest
        written = []
        if count := self._written_rows:
            # Under another seed, since the fit split may be the model's own too.
            ids = own_text(model, placement, "fit", count, spec.length, spec.seed + 1, cache)
            scored = {ROLES: torch.full_like(ids, Role.SCORED)} if ROLES in rows else {}
            written = batches_of({"input_ids": ids, **scored}, count)
        rows, pictures = self._rows("search", spec.search_samples, model, placement, cache)
        # The search prunes trials on its first quarter.
        search = pictures + batches_of(rows, max(1, spec.search_samples // 4))
        report = self.report(model, placement, cache)
        return Batches(start + written + rest, search, report, len(start + written), len(written))

    def report(self, model: Model, placement: Placement, cache: TensorCache) -> list[Any]:
        rows, pictures = self._rows("report", self.spec.report_samples, model, placement, cache)
        return pictures + batches_of(rows, self.spec.report_samples)

    def _rows(
        self, split: str, count: int, model: Model, placement: Placement, cache: TensorCache
    ) -> tuple[Rows, list[Rows]]:
        """One split's rows without pictures, and a batch for each row with them."""
        if (rows := self.splits.rows.get(split)) is None:
            length, seed = self.spec.length, self.spec.seed
            rows = {"input_ids": own_text(model, placement, split, count, length, seed, cache)}
        if self._task.needs_answers and "labels" not in rows:
            rows = rows | _answers(model, rows, cache)
        return rows, _picture_batches(self.splits.pictures.get(split, []), placement)


def _written_rows(model: Model, options: Options) -> int:
    """`auto` adds as many as the correction can use and hold, since that gains most from them."""
    data = options.data
    if data.written_samples != "auto":
        return data.written_samples
    useful = _TOKENS_A_COLUMN * max(layer.cols for layer in model.layers)
    return max(
        min(useful, refined_tokens(model)) // data.length
        - min(data.samples, data.gradient_samples),
        0,
    )


def read_data(model: Model, options: DataSpec) -> Splits:
    """It reads no weights. The splits that a language model will sample are absent."""
    kind = getattr(model.module, "main_input_name", "")
    if kind not in ("input_ids", "pixel_values"):
        raise UserError(
            f"{model.name} takes {kind}, and only text and images are read from files. Pass "
            "batches of your own to `pipeline.compress`."
        )
    data, config = model.task.data, model.config.get_text_config()
    if kind == "pixel_values":
        assert model.checkpoint
        return read_splits(options, data, load_image_processor(model.checkpoint), model.config)
    positions = getattr(config, "max_position_embeddings", None)
    if positions and 0 < positions < options.length:
        raise UserError(f"The model takes {positions} tokens at most. Lower data.length.")
    tokenizer, splits = model.tokenizer, Splits({}, [], "Data: text that the model writes itself")
    if options.path or not model.task.continues_text:
        options = replace(options, prompts=model.prompts)
        splits = read_splits(options, data, tokenizer, config, _vision(model))
    elif options.report_path:
        splits = read_report_split(options, data, tokenizer, config, _vision(model))
    ids = [rows["input_ids"] for rows in splits.rows.values()]
    ids += [row.ids for rows in splits.pictures.values() for row in rows]
    highest = max((int(own.max()) for own in ids if len(own)), default=0)
    if highest >= model.embedding.rows:
        raise UserError(
            f"The tokenizer gives id {highest}, but the embedding has {model.embedding.rows} "
            "rows. Use the tokenizer that belongs to this model."
        )
    return splits


def _vision(model: Model) -> Vision | None:
    has_tower = any(layer.vision for layer in model.layers)
    if not (model.checkpoint and has_tower and model.task.continues_text):
        return None
    from pipeline.models.processor import load_processor  # other models need not wait for this

    placeholder = picture_token(model.module)
    try:
        return Vision(load_processor(model.checkpoint), placeholder)
    except UserError as error:  # it is raised again at the first picture
        return Vision(None, placeholder, str(error))


def _picture_batches(rows: Sequence[PictureRow], placement: Placement) -> list[Rows]:
    """A row each, since they differ in length. A streamed run keeps them in mapped files."""

    def mapped(tensor: Tensor) -> Tensor:
        placement.spill(copy := tensor.clone())  # numpy owns the processor's, which cannot move
        return copy

    return [{name: mapped(tensor) for name, tensor in row.batch().items()} for row in rows]


def batches_of(rows: Mapping[str, Tensor], most: int) -> list[Rows]:
    if ROLES in rows:
        return conversation_batches(rows, most, _BATCH_TOKENS)
    first = rows["input_ids"] if "input_ids" in rows else rows["pixel_values"]
    size = min(most, max(1, _BATCH_TOKENS // first.shape[1]) if first.dim() == 2 else _BATCH_IMAGES)
    return [{k: v[i : i + size] for k, v in rows.items()} for i in range(0, len(first), size)]


def _answers(model: Model, rows: Rows, cache: TensorCache) -> Rows:
    if (name := tensors_digest([rows])) not in cache:
        module, answers = model.rebuilt(model, torch.float32), list[Tensor]()
        for start in progress(
            range(0, len(rows["input_ids"]), _ANSWERED_AT_ONCE), "writing answers"
        ):
            batch = {key: values[start : start + _ANSWERED_AT_ONCE] for key, values in rows.items()}
            answers += with_answers(module, batch)["labels"]
        cache[name] = {"labels": torch.nn.utils.rnn.pad_sequence(answers, True, IGNORED)}
    return cache[name]
