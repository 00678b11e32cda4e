"""Rows of tokens for a causal language model."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.arrays import array_batches, holds_arrays
from pipeline.data.documents import PIECE, Document, as_example, documents
from pipeline.data.pictures import Vision
from pipeline.data.sources import Example, Source, open_source
from pipeline.support.errors import UserError
from pipeline.support.kinds import RUNNING_TEXT

_SPARE_TOKENS = 64  # so that the place where reading stopped cannot change a token that is used
_SHORT_PIECE = re.compile(r".{0,255}(\s|.\Z)|.{256}", re.DOTALL)
TOKEN_CHARACTERS = 64  # far more than the mean token of any text takes
FEWER_ROWS = "lower data.samples, data.search_samples and data.report_samples"


def text_rows(place: Path, tokenizer: Any, rows: int, length: int) -> Tensor:
    """The data's first tokens as [rows, length]."""
    source = open_source(str(place), None)
    return packed_rows(causal_examples(source, tokenizer), source, tokenizer, rows, length)[0]


def causal_examples(
    source: Source, tokenizer: Any, seed: int = 0, vision: Vision | None = None
) -> Iterator[Example]:
    """Each holds a text or, from arrays, a list of token ids."""
    if not holds_arrays(source):
        for document in documents(source, RUNNING_TEXT, tokenizer, seed, vision):
            if document.text.strip():
                source.show(document.text)
            text = document.text + ("\n\n" if document.whole and not document.chat else "")
            if document.chat or (document.whole and len(text) <= PIECE):
                yield as_example(document, text)
            else:  # in short pieces, so that a repeat takes little else with it
                for piece in _SHORT_PIECE.finditer(text):
                    yield as_example(Document(piece[0], whole=False), piece[0])
        return
    for batch in array_batches(source, "input_ids"):
        ids = batch["input_ids"]
        if ids.is_floating_point() or (ids < 0).any():
            raise UserError(f"{source.name} must hold token ids: integers from 0.")
        mask = batch.get("attention_mask", torch.ones_like(ids)).bool()
        for row, real in zip(torch.atleast_2d(ids), torch.atleast_2d(mask), strict=True):
            tokens = row[real].tolist()
            source.show(content := "".join(f"{token}," for token in tokens))
            whole = ids.dim() > 1 and len(ids) > 1
            yield Example(content, tokens, whole=whole, text=content, exact=True)


def packed_rows(
    examples: Iterator[Example], source: Source, tokenizer: Any, rows: int, length: int
) -> tuple[Tensor, list[Example]]:
    """[rows, length], and the examples that they hold.

    Texts of any length run on into each other, so there is no padding and none is dropped. Where
    the tokenizer starts a text with a special token, each row starts with exactly one.
    """
    start = [] if holds_arrays(source) else start_token(tokenizer)
    body = length - len(start)
    if holds_arrays(source):
        ids, used = list[int](), []
        while len(ids) < rows * body and (example := next(examples, None)):
            ids += example.value
            used.append(example)
    else:
        ids, used = _first_tokens(examples, tokenizer, rows * body, without=start)
    if len(ids) < rows * body:
        raise UserError(
            f"{source.name} holds {len(ids):,} tokens, and {rows} rows of {length} need "
            f"{rows * body:,}. Give more text; or {FEWER_ROWS}, or data.length; or leave data.path "
            "out to let the model write its own."
        )
    return torch.tensor([start + ids[i : i + body] for i in range(0, rows * body, body)]), used


def start_token(tokenizer: Any) -> list[int]:
    """The id that the tokenizer puts before a text, if there is one."""
    start = tokenizer("a").input_ids[:1]
    return start if start == [tokenizer.bos_token_id] else []


def _first_tokens(
    examples: Iterator[Example], tokenizer: Any, count: int, without: list[int]
) -> tuple[list[int], list[Example]]:
    """At least `count` tokens if the texts have them, reading little more than they take."""
    read: list[Example] = []
    size, wanted = 0, 5 * (count + _SPARE_TOKENS)
    while True:
        for example in examples:
            read.append(example)
            if (size := size + len(example.value)) >= wanted:
                break
        text = "".join(example.value for example in read)[:wanted]
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        ids = [token for token in ids if token not in without]
        if size < wanted or len(ids) >= count + _SPARE_TOKENS:
            break
        wanted *= 2
    # The texts that start before the surplus. Decoding may lose characters, which errs to more.
    surplus = tokenizer.decode(ids[count + _SPARE_TOKENS :])
    starts = accumulate((len(example.value) for example in read), initial=0)
    return ids, [e for e, at in zip(read, starts, strict=False) if at < len(text) - len(surplus)]
