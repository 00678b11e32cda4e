"""Rows for a vision-language model: a chat with pictures is one row, and text is packed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.data.pictures import Picture
from pipeline.data.sources import Example, Source
from pipeline.data.text import FEWER_ROWS, TOKEN_CHARACTERS, start_token
from pipeline.support.errors import UserError, gist, out_of_memory, suggestion


@dataclass(frozen=True)
class PictureEncoder:
    processor: Any
    settings: Mapping[str, Any]  # for its image processor
    length: int  # of a row's text, in tokens
    placeholder: int | None  # the token that stands for a part of a picture
    positions: int | None  # the most tokens that the model takes

    def __post_init__(self) -> None:
        known = self.processor.image_processor.valid_kwargs.__annotations__
        if name := next((name for name in self.settings if name not in known), None):
            raise UserError(
                f"data.processor has the setting {name}, which this model's image processor "
                f"lacks.{suggestion(name, known)} It has: {', '.join(known)}."
            )

    def encode(self, text: str, pictures: tuple[Picture, ...]) -> dict[str, Tensor]:
        """The arguments of `forward`, for a batch of this one row."""
        start = self.processor.tokenizer.bos_token
        inputs = self.processor(
            text=[text],
            images=[[picture.open() for picture in pictures]],
            images_kwargs=dict(self.settings),
            add_special_tokens=not (start and text.startswith(start)),
            return_tensors="pt",
        )
        return first_tokens(inputs, self._end(inputs["input_ids"][0]))

    def _end(self, ids: Tensor) -> int:
        """After `length` tokens of text, or after the token that follows the last picture."""
        if self.placeholder is None:  # so no place is known to be safe to cut at
            return len(ids)
        is_text = ids != self.placeholder
        last = max((~is_text).nonzero()[:, 0].tolist(), default=0)
        return max(int((is_text.cumsum(0) <= self.length).sum()), last + 2)


@dataclass(frozen=True)
class PictureRow:
    """Pixel values are large, so they are made again when the row becomes a batch."""

    example: Example
    encoder: PictureEncoder
    ids: Tensor  # [tokens]
    pixel_values: int  # how many numbers the vision tower is handed

    def batch(self) -> dict[str, Tensor]:
        return self.encoder.encode(self.example.value, self.example.pictures)


def first_tokens(batch: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    """Cuts the tensors that have an entry for each token. Those of the pictures stay whole."""
    shape, cut = batch["input_ids"].shape, dict(batch)
    for name, tensor in batch.items():
        if tensor.shape[:2] == shape and not name.startswith(("pixel_", "image_")):
            cut[name] = tensor[:, :count]
    return cut


def has_pictures(examples: Iterator[Example], tokenizer: Any, tokens: int) -> bool:
    """Whether a picture comes before that much text."""
    for example in examples:
        if example.pictures:
            return True
        if (tokens := tokens - len(_token_ids(example, tokenizer, tokens))) <= 0:
            break
    return False


def mixed_rows(
    examples: Iterator[Example], source: Source, encoder: PictureEncoder, counts: dict[str, int]
) -> tuple[dict[str, Tensor], dict[str, list[PictureRow]], list[Example]]:
    """Each split's text as [rows, length], its rows with pictures, and the examples in them."""
    tokenizer, length = encoder.processor.tokenizer, encoder.length
    start = start_token(tokenizer)
    body = length - len(start)
    texts: dict[str, list[list[int]]] = {split: [] for split in counts}
    pictured: dict[str, list[PictureRow]] = {split: [] for split in counts}
    owners: dict[str, str] = {}  # the split of each picture, by its digest
    waiting, used = list[int](), []  # tokens that are yet to fill a row
    for number, split in enumerate(name for name in counts for _ in range(counts[name])):
        row = None
        while row is None and len(waiting) < body:
            if (example := next(examples, None)) is None:
                raise UserError(
                    f"{source.name} fills {number:,} rows, and {sum(counts.values()):,} are "
                    f"needed. A chat with pictures is one row. Give more, or {FEWER_ROWS}."
                )
            if not example.pictures:
                tokens = _token_ids(example, tokenizer, sum(counts.values()) * length)
                waiting += [token for token in tokens if token not in start]
                used.append(example)
            elif any(owners.get(picture.digest, split) != split for picture in example.pictures):
                source.note("rows with a picture that an earlier split holds are left out")
            else:
                row = _picture_row(example, encoder, source)
        if row:
            owners |= {picture.digest: split for picture in row.example.pictures}
            pictured[split].append(row)
            used.append(row.example)
        else:
            texts[split].append(start + waiting[:body])
            del waiting[:body]
    if waiting and not any(texts.values()):
        source.note("the text without pictures is too short to fill a row, and is left out")
    if without := [split for split in counts if not pictured[split]]:
        source.note(f"shuffle the rows, since these splits have no picture: {', '.join(without)}")
    ids = {split: torch.tensor(own).long().view(-1, length) for split, own in texts.items()}
    return ids, pictured, used


def _token_ids(example: Example, tokenizer: Any, needed: int) -> list[int]:
    text = example.value[: needed * TOKEN_CHARACTERS]
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _picture_row(example: Example, encoder: PictureEncoder, source: Source) -> PictureRow | None:
    try:
        batch = encoder.encode(example.value, example.pictures)
    except Exception as error:  # each processor raises what it likes
        if out_of_memory(error):
            raise
        reason = gist(error)
        if any(reason[at : at + 12] in repr(example.value) for at in range(len(reason) - 11)):
            reason = type(error).__name__  # its message quotes the row
        raise UserError(
            f"The model's processor refuses a row of {source.name} ({reason}). Check the "
            "row's pictures and placeholders, and data.processor."
        ) from None
    ids = batch["input_ids"][0]
    if encoder.positions and 0 < encoder.positions < len(ids):
        source.note(
            f"rows of more than the {encoder.positions:,} tokens that the model takes are left "
            "out. Lower data.length, or have data.processor make pictures smaller"
        )
        return None
    pixel_values = sum(tensor.numel() for tensor in batch.values() if tensor.is_floating_point())
    if "first row with pictures" not in source.facts:
        size = f"{len(ids):,} tokens and {pixel_values:,} pixel values"
        source.record("first row with pictures", size)
    return PictureRow(example, encoder, ids, pixel_values)
