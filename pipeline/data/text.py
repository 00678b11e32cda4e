"""Rows of tokens for a causal language model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.data.arrays import array_rows, holds_arrays
from pipeline.data.documents import Document, documents
from pipeline.errors import UserError

_SPARE_TOKENS = 64  # so that the place where reading stopped cannot change a token that is used
FEWER_ROWS = "lower data.samples, data.search_samples and data.report_samples"


def text_rows(
    place: Path, tokenizer: Any, rows: int, length: int, column: str | None = None
) -> Tensor:
    """The data's first tokens as [rows, length]."""
    if not holds_arrays(place):
        return packed_rows(documents(place, tokenizer, column), tokenizer, rows, length, place)
    found = array_rows(place, "input_ids", rows * length)
    ids = found["input_ids"]
    if ids.is_floating_point() or (ids < 0).any():
        raise UserError(f"{place} must hold token ids: integers from 0.")
    ids = ids[found["attention_mask"].bool()] if "attention_mask" in found else ids.flatten()
    _check_enough(place, len(ids), rows, length, rows * length)
    return ids[: rows * length].view(rows, length)


def packed_rows(
    texts: Iterable[Document], tokenizer: Any, rows: int, length: int, origin: Any
) -> Tensor:
    """Texts of any length run on into each other, so there is no padding and none is dropped.

    Where the tokenizer starts a text with a special token, each row starts with exactly one.
    """
    start = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
    body = length - len(start)
    ids = _first_tokens(iter(texts), tokenizer, rows * body, without=start)
    _check_enough(origin, len(ids), rows, length, rows * body)
    return torch.tensor([start + ids[i : i + body] for i in range(0, rows * body, body)])


def adds_bos(tokenizer: Any) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a").input_ids[:1] == [bos]


def _check_enough(origin: Any, found: int, rows: int, length: int, needed: int) -> None:
    if found < needed:
        raise UserError(
            f"{origin} holds {found:,} tokens, and {rows} rows of {length} need {needed:,}. Give "
            f"more text; or {FEWER_ROWS}, or data.length; or leave data.path out to let the model "
            "write its own."
        )


def _first_tokens(
    texts: Iterator[Document], tokenizer: Any, count: int, without: list[int]
) -> list[int]:
    """At least `count` tokens if the texts have them, reading little more than they take."""
    pieces: list[str] = []
    size, wanted = 0, 5 * (count + _SPARE_TOKENS)
    while True:
        for document in texts:
            pieces.append(document.text + "\n\n" * (document.whole and not document.chat))
            if (size := size + len(pieces[-1])) >= wanted:
                break
        text = "".join(pieces)[:wanted]
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        ids = [token for token in ids if token not in without]
        if size < wanted or len(ids) >= count + _SPARE_TOKENS:
            return ids
        wanted *= 2
