"""Examples for a model that is held whole, as the keyword arguments of its `forward`."""

import random
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.console import log, progress
from pipeline.data.arrays import array_rows, holds_arrays
from pipeline.data.documents import Document, documents
from pipeline.data.images import images, stand_in_images
from pipeline.data.text import FEWER_ROWS, packed_rows, text_rows
from pipeline.errors import UserError
from pipeline.models.module import ModuleSource
from pipeline.models.pretrained import load_image_processor, load_tokenizer
from pipeline.models.tasks import IGNORED, with_answers

_ANSWERED_AT_ONCE = 32


def example_rows(
    source: ModuleSource,
    task: str,
    place: Path | None,
    rows: int,
    length: int,
    column: str | None,
    seed: int,
) -> dict[str, Tensor]:
    """With no `place`, stand-ins: Python's own manual, or crops of a few photographs."""
    assert source.checkpoint
    visual, config = task == "image-classification", source.model.config
    if task == "causal-lm":
        tokenizer = load_tokenizer(source.checkpoint)
        if place:
            return {"input_ids": text_rows(place, tokenizer, rows, length, column)}
        return {
            "input_ids": packed_rows(_manual(seed), tokenizer, rows, length, "The stand-in text")
        }
    if place and holds_arrays(place):
        found = array_rows(place, "pixel_values" if visual else "input_ids", rows)
        _first(next(iter(found.values())), rows, place)
    elif visual:
        processor = load_image_processor(source.checkpoint)
        stream = images(place, seed) if place else stand_in_images(seed)
        made = ((processor(x, return_tensors="pt").pixel_values, label) for x, label in stream)
        pixels, labels = zip(*_first(made, rows, place), strict=True)
        found = {"pixel_values": torch.cat(pixels)} | _classes(labels, config)
    else:
        tokenizer = load_tokenizer(source.checkpoint)
        texts = documents(place, tokenizer, column) if place else _manual(seed)
        chosen = _first((text for text in texts if text.text.strip()), rows, place)
        found = _tokenized(chosen, tokenizer, length, task, config, stand_in=not place)
    return _answered(source.model, found) if task == "seq2seq" and "labels" not in found else found


def _first(items: Iterable[Any], rows: int, place: Path | None) -> list[Any]:
    if len(found := list(islice(items, rows))) < rows:
        raise UserError(
            f"{place or 'The stand-in text'} holds {len(found):,} examples, and {rows:,} are "
            f"needed. Give more, or {FEWER_ROWS}."
        )
    return found


def _manual(seed: int) -> Iterator[Document]:
    from pydoc_data.topics import topics

    prose = " ".join(" ".join(topics.values()).split())
    sentences = [
        s
        for s in dict.fromkeys(re.split(r"(?<=\.) ", prose))
        if re.fullmatch(r"[A-Z][\w ,.:;'\"“”‘’()-]{30,400}\.", s)
    ]
    random.Random(seed).shuffle(sentences)
    return map(Document, sentences)


def _tokenized(
    chosen: list[Document], tokenizer: Any, length: int, task: str, config: Any, stand_in: bool
) -> dict[str, Tensor]:
    if tokenizer.pad_token is None:
        raise UserError("The tokenizer has no padding token. Save it with one.")
    options = {"padding": True, "truncation": True, "max_length": length, "return_tensors": "pt"}
    # T5 lists the prefixes that tell it what to do.
    uses = (getattr(config, "task_specific_params", None) or {}).values()
    prefixes = [use["prefix"] for use in uses if "prefix" in use] * stand_in or [""]
    texts = [prefixes[i % len(prefixes)] + d.text.strip() for i, d in enumerate(chosen)]
    found = dict(tokenizer(texts, add_special_tokens=not chosen[0].chat, **options))
    labels = [document.label for document in chosen]
    if task != "seq2seq":
        return found | _classes(labels, config)
    if all(isinstance(label, str) for label in labels):
        answers = tokenizer(text_target=labels, **options)
        found["labels"] = answers.input_ids.masked_fill(answers.attention_mask == 0, IGNORED)
    return found


def _classes(labels: Iterable[Any], config: Any) -> dict[str, Tensor]:
    """By the model's own name for a class, any of its synonyms, or its number."""
    known: dict[str, int] = {}
    for number, name in config.id2label.items():
        known |= dict.fromkeys([name.lower(), *name.lower().split(", ")], int(number))
    known = {str(number): number for number in range(config.num_labels)} | known
    names = ["" if x is None else str(x).strip().lower().removesuffix(".0") for x in labels]
    if unknown := sorted({name for name in names if name not in known} - {"", "-1"}):
        log.warning(f"Accuracy leaves out labels that the model lacks: {', '.join(unknown[:5])}.")
    numbers = torch.tensor([known.get(name, IGNORED) for name in names])
    return {"labels": numbers} if (numbers >= 0).any() else {}


def _answered(model: Any, found: dict[str, Tensor]) -> dict[str, Tensor]:
    answers: list[Tensor] = []
    for start in progress(range(0, len(found["input_ids"]), _ANSWERED_AT_ONCE), "writing answers"):
        batch = {name: rows[start : start + _ANSWERED_AT_ONCE] for name, rows in found.items()}
        answers += with_answers(model, batch)["labels"]
    return found | {"labels": torch.nn.utils.rnn.pad_sequence(answers, True, IGNORED)}
