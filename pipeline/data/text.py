"""Rows of tokens from a plain text file."""

import codecs
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Read as prose, these would calibrate on their markup.
_STRUCTURED = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zip"}
_SPARE_TOKENS = 64  # so that the place where reading stopped cannot change a token that is used


def check_text_file(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"data.path={path} {problem}. Give a plain text file.")
    if path.suffix.lower() in _STRUCTURED:
        raise UserError(f"data.path={path} is not plain text. Save its text as a .txt file.")


def text_rows(path: Path, tokenizer: Any, rows: int, length: int) -> Tensor:
    """The file's first tokens as [rows, length].

    Lines of any length run on into each other, so there is no padding and none is dropped. Where
    the tokenizer starts a text with a special token, each row starts with exactly one.
    """
    start = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
    body = length - len(start)
    ids = _first_tokens(path, tokenizer, rows * body, without=start)
    if len(ids) < rows * body:
        raise UserError(
            f"{path} holds {len(ids):,} tokens, and {rows} rows of {length} need {rows * body:,}. "
            "Give more text; or lower data.length, or data.samples, data.search_samples and "
            "data.report_samples; or leave data.path out to let the model write its own."
        )
    return torch.tensor([start + ids[i : i + body] for i in range(0, rows * body, body)])


def adds_bos(tokenizer: Any) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a").input_ids[:1] == [bos]


def _first_tokens(path: Path, tokenizer: Any, count: int, without: list[int]) -> list[int]:
    """At least `count` tokens if the file has them, reading little more than they take."""
    with path.open("rb") as raw:
        head = raw.read(4)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    remedy = "Save it as UTF-8."
    text = ""
    try:
        with path.open(encoding=encoding) as file:  # turns CRLF and CR into LF
            while True:
                more = file.read(max(len(text), 5 * (count + _SPARE_TOKENS)))
                if "\0" in more:
                    raise UserError(
                        f"{path} is binary, or UTF-16 with no byte order mark. {remedy}"
                    )
                text += more
                ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                ids = [token for token in ids if token not in without]
                if not more or len(ids) >= count + _SPARE_TOKENS:
                    return ids
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). {remedy}") from None
