"""The fit, search and report splits as batches. What the data lacks, the model writes itself."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline import memory
from pipeline.console import progress
from pipeline.data.mixed import PictureRow
from pipeline.data.pictures import Vision
from pipeline.data.splits import DataOptions, Rows, Splits, read_report_split, read_splits
from pipeline.engine import Cache
from pipeline.engine.estimates import Workload
from pipeline.engine.own_text import own_text
from pipeline.errors import UserError
from pipeline.models.checkpoint import load_image_processor
from pipeline.models.model import Model
from pipeline.models.products import Precision
from pipeline.models.tasks import IGNORED, picture_token, with_answers
from pipeline.tensorfiles import tensors_digest

_BATCH_TOKENS, _BATCH_IMAGES = 1024, 4
_ANSWERED_AT_ONCE = 32
_IMAGE_USES = 180  # of a weight in one image: about as often in ViT-B/16 as in ResNet-50
_PATCH_VALUES = 3 * 16 * 16  # of pixels, for each place in a usual vision tower


@dataclass(frozen=True)
class Batches:
    fit: list[Any]
    search: list[Any]
    report: list[Any]
    gradient_batches: int  # how many of the first of `fit` the backward pass uses


def read_data(model: Model, options: DataOptions) -> Splits:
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


def require_pictures(splits: Splits) -> None:
    """For a run that quantizes the vision tower, which text never reaches."""
    if not splits.pictures.get("fit"):
        raise UserError(
            "search.vision=true needs pictures among the first data.samples rows, since text never "
            "reaches the vision tower. Give chat rows with pictures in data.path, or leave "
            "search.vision out to keep the tower in float."
        )


def lacks_answers(model: Model, splits: Splits) -> bool:
    """Whether a sequence-to-sequence model has to write some, for which all of it is held."""
    return model.task.needs_answers and any("labels" not in rows for rows in splits.rows.values())


def workload(model: Model, splits: Splits, options: DataOptions, gradient_samples: int) -> Workload:
    length, batch = options.length, max(options.length, _BATCH_TOKENS)
    if "pixel_values" in (fit := splits.rows.get("fit", {})):
        length, batch = _IMAGE_USES, _BATCH_IMAGES * _IMAGE_USES
    elif fit:
        length = fit["input_ids"].shape[1]
    if pictures := splits.pictures.get("fit"):
        # A picture has more places in the tower than tokens in its row, and each batch holds them.
        places = [max(len(row.ids), row.pixel_values // _PATCH_VALUES) for row in pictures]
        length = (fit["input_ids"].numel() + sum(places)) // options.samples
        batch = max(batch, *places)
    first = min(gradient_samples, options.samples) if model.task.continues_text else options.samples
    sampled = 0 if fit else options.samples + options.search_samples + options.report_samples
    return Workload(batch, options.samples * length, first * length, sampled=sampled * length)


def examples(model: Model, splits: Splits) -> list[Any]:
    """Two small batches to check the model on, and the smallest row with pictures."""
    if model.task.continues_text:
        texts = [{"input_ids": torch.arange(1, 1 + length)[None]} for length in (4, 3)]
        pictures = [row for rows in splits.pictures.values() for row in rows]
        return texts + _picture_batches(sorted(pictures, key=lambda row: row.pixel_values)[:1])
    rows = splits.rows["fit"]
    if model.task.needs_answers:
        rows = rows | {"labels": rows["input_ids"][:, :4].contiguous()}
    return batches_of(rows, 1)[:2]


def make_batches(
    model: Model,
    splits: Splits,
    options: DataOptions,
    gradient_samples: int,
    precision: Precision,
    cache: Cache,
) -> Batches:
    rows, pictures = {}, {}
    for split in ("fit", "search", "report"):
        rows[split], pictures[split] = split_rows(model, splits, split, options, precision, cache)
    # A row of a language model has many predictions. Other models need all of their examples.
    first = gradient_samples if model.task.continues_text else options.samples
    # The backward pass gets rows with pictures and rows without them in the data's proportion.
    shown = math.ceil(len(pictures["fit"]) * min(1, first / options.samples))
    start, rest = (
        batches_of({name: values[part] for name, values in rows["fit"].items()}, options.samples)
        for part in (slice(first - shown), slice(first - shown, None))
    )
    start, rest = pictures["fit"][:shown] + start, pictures["fit"][shown:] + rest
    # The search prunes trials on its first quarter.
    search = pictures["search"] + batches_of(rows["search"], max(1, options.search_samples // 4))
    report = pictures["report"] + batches_of(rows["report"], options.report_samples)
    return Batches(start + rest, search, report, len(start))


def split_rows(
    model: Model,
    splits: Splits,
    split: str,
    options: DataOptions,
    precision: Precision,
    cache: Cache,
) -> tuple[Rows, list[Rows]]:
    """One split's rows without pictures, and a batch for each row with them."""
    if (rows := splits.rows.get(split)) is None:
        count = {"search": options.search_samples, "report": options.report_samples}.get(
            split, options.samples
        )
        rows = {
            "input_ids": own_text(
                model, split, count, options.length, options.seed, precision, cache
            )
        }
    if model.task.needs_answers and "labels" not in rows:
        rows = rows | _answers(model, rows, cache)
    return rows, _picture_batches(splits.pictures.get(split, []))


def _picture_batches(rows: Sequence[PictureRow]) -> list[Rows]:
    """A row each, since they differ in length. A streamed run keeps them in mapped files."""
    return [{name: _mapped(tensor) for name, tensor in row.batch().items()} for row in rows]


def _mapped(tensor: Tensor) -> Tensor:
    memory.spill(copy := tensor.clone())  # numpy owns the processor's tensors, so they cannot move
    return copy


def batches_of(rows: Mapping[str, Tensor], most: int) -> list[Rows]:
    first = rows["input_ids"] if "input_ids" in rows else rows["pixel_values"]
    size = min(most, max(1, _BATCH_TOKENS // first.shape[1]) if first.dim() == 2 else _BATCH_IMAGES)
    return [{k: v[i : i + size] for k, v in rows.items()} for i in range(0, len(first), size)]


def _answers(model: Model, rows: Rows, cache: Cache) -> Rows:
    if (name := tensors_digest([rows])) not in cache:
        module, answers = model.rebuilt(model, torch.float32), list[Tensor]()
        for start in progress(
            range(0, len(rows["input_ids"]), _ANSWERED_AT_ONCE), "writing answers"
        ):
            batch = {key: values[start : start + _ANSWERED_AT_ONCE] for key, values in rows.items()}
            answers += with_answers(module, batch)["labels"]
        cache[name] = {"labels": torch.nn.utils.rnn.pad_sequence(answers, True, IGNORED)}
    return cache[name]
