"""Examples that stay apart, a row each, as the keyword arguments of a model's `forward`."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.data.arrays import array_batches, holds_arrays
from pipeline.data.documents import Document, as_example, documents
from pipeline.data.encoders import IGNORED, as_pairs, as_sentences, class_numbers, masked, tagged
from pipeline.data.images import images
from pipeline.data.overlap import unseen
from pipeline.data.sources import Example, Source
from pipeline.data.text import TOKEN_CHARACTERS
from pipeline.support.errors import UserError
from pipeline.support.kinds import DataKind, Pairs


def separate_examples(
    source: Source,
    kind: DataKind,
    preprocessor: Any,
    config: Any,
    length: int,
    seed: int,
    prompts: Sequence[str] = (),
    earlier: Sequence[Example] = (),
) -> Iterator[Example]:
    """Each holds the tensors of one row. No text of the `earlier` ones is read again."""
    main = "pixel_values" if kind.is_images else "input_ids"
    if holds_arrays(source):
        for batch in array_batches(source, main):
            for row in range(len(batch[main])):
                yield _example({name: rows[row] for name, rows in batch.items()}, main)
    elif kind.is_images:
        for image, label in images(source, seed):
            source.show(f"an image of {image.width} x {image.height} pixels, labelled {label}")
            pixels = preprocessor(image, return_tensors="pt").pixel_values[0]
            yield _example({main: pixels}, main, label)
    else:
        side = preprocessor.truncation_side
        texts: Iterator[Document] = (
            _cut(document, length, side) for document in documents(source, kind, preprocessor, seed)
        )
        if source.path:  # before a prompt or a made-up query makes two copies differ
            read = (as_example(document, document) for document in texts)
            texts = (example.value for example in unseen(read, source, earlier))
        if kind.pairs is Pairs.REQUIRED:
            texts = as_pairs(texts, source, seed)
        elif kind.pairs is Pairs.APART:
            texts = as_sentences(texts, prompts)
        yield from _tokenized(texts, source, kind, preprocessor, config, length, seed)


def _cut(document: Document, tokens: int, side: str) -> Document:
    """Well past the tokens that are kept, since a tokenizer encodes all before it truncates."""
    most = tokens * TOKEN_CHARACTERS
    kept = slice(-most, None) if side == "left" else slice(most)
    parts: Any = {k: v[kept] for k, v in vars(document).items() if isinstance(v, str | list)}
    return replace(document, **parts, words=document.words[kept])


def _example(tensors: dict[str, Tensor], main: str, label: Any = None) -> Example:
    inputs = tensors[main]
    if "attention_mask" in tensors and tensors["attention_mask"].shape == inputs.shape:
        inputs = inputs[tensors["attention_mask"].bool()]
    return Example(hashlib.sha256(inputs.numpy().tobytes()).hexdigest(), tensors, label)


def _tokenized(
    texts: Iterator[Document],
    source: Source,
    kind: DataKind,
    tokenizer: Any,
    config: Any,
    length: int,
    seed: int,
) -> Iterator[Example]:
    if tokenizer.pad_token is None:
        raise UserError("The tokenizer has no padding token. Save it with one.")
    # T5 lists the prefixes that tell it what to do, which stand-ins need.
    uses = {} if source.path else getattr(config, "task_specific_params", None) or {}
    prefixes = cycle([use["prefix"] for use in uses.values() if "prefix" in use] or [""])
    options = {"truncation": True, "max_length": length}
    for document in texts:
        if not document.text.strip():
            continue
        text, pair = next(prefixes) + document.text.strip(), document.pair and document.pair.strip()
        encoded = dict(tokenizer(text, pair, add_special_tokens=not document.chat, **options))
        if kind.has_answers and isinstance(document.label, str):
            encoded["labels"] = tokenizer(text_target=document.label, **options).input_ids
        elif kind.masks_tokens and tokenizer.mask_token_id is None:
            source.note("the tokenizer has no mask token, so every token is shown and scored")
        elif kind.masks_tokens:
            encoded = masked(encoded, tokenizer, seed)
        elif document.words:
            encoded = tagged(document, tokenizer, length, config)
        answer = "" if document.label is None else f" -> {document.label}"
        source.show(tokenizer.decode(encoded["input_ids"]) + answer)
        tensors = {name: torch.tensor(ids, dtype=torch.long) for name, ids in encoded.items()}
        example = _example(tensors, "input_ids", document.label)
        yield replace(example, text=text + (pair or ""), exact=True)


def padded_rows(
    examples: list[Example], source: Source, kind: DataKind, preprocessor: Any, config: Any
) -> dict[str, Tensor]:
    rows = {}
    for name in dict.fromkeys(name for example in examples for name in example.value):
        tensors = [example.value[name] for example in examples if name in example.value]
        if len(tensors) < len(examples):
            remedy = "the model writes all those" if kind.has_answers else "there is no accuracy"
            source.note(f"some rows have no answer, so {remedy} of their split")
        elif len({tensor.shape for tensor in tensors}) == 1:
            rows[name] = torch.stack(tensors)
        elif name == "pixel_values":
            raise UserError(f"The images of {source.name} differ in size. Give them one size.")
        else:
            padding = {"input_ids": preprocessor.pad_token_id, "labels": IGNORED}.get(name, 0)
            rows[name] = pad_sequence(tensors, True, padding, preprocessor.padding_side)
    if kind.labels_tokens:
        return rows
    labels = [example.label for example in examples]
    names = ["" if x is None else str(x).strip().lower().removesuffix(".0") for x in labels]
    own = {name: number for number, name in enumerate(sorted(set(names) - {"", "-1"}))}
    return rows | _classes(names, own if kind.has_own_classes else class_numbers(config), source)


def _classes(names: list[str], known: dict[str, int], source: Source) -> dict[str, Tensor]:
    if unknown := sorted({name[:40] for name in names if name not in known} - {"", "-1"}):
        source.show(", ".join(unknown), "Unknown labels")
        source.note("accuracy leaves out the labels that the model lacks, which a dry run lists")
    numbers = torch.tensor([known.get(name, IGNORED) for name in names])
    return {"labels": numbers} if (numbers >= 0).any() else {}
