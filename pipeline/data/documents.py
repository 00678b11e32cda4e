"""From rows of any shape to texts, with their labels or answers where they have them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.places import IMAGES, data_files, suffix
from pipeline.data.records import is_table, open_text, rows_of
from pipeline.errors import UserError, gist, suggestion

_TEXTS = ("messages", "conversations", "text", "content", "sentence", "document", "input", "prompt")
_LABELS = ("label", "labels", "target", "answer", "summary", "output")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train")  # {"data": [rows]}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_PIECE = 1 << 14  # characters of a long line that are read at a time
_NOT_TEXT = {".zip", ".tar", ".bz2", ".xz", ".zst", ".xlsx", ".docx", ".pdf", ".pt", ".pkl"}


@dataclass(frozen=True)
class Document:
    text: str
    label: Any = None
    chat: bool = False  # the template has added its own special tokens
    whole: bool = True  # False for a line of running text, which keeps its own line end


def documents(place: Path, tokenizer: Any, column: str | None = None) -> Iterator[Document]:
    files = data_files(place)
    # Beside tables, a text file is their README or licence.
    for file in [file for file in files if is_table(file)] or files:
        if is_table(file):
            yield from _table(file, tokenizer, column)
        elif suffix(file) in IMAGES | _NOT_TEXT:
            raise UserError(f"{file} is not text. Give text, JSON, CSV, TSV or Parquet files.")
        else:
            yield from _lines(file)


def _lines(file: Path) -> Iterator[Document]:
    with open_text(file) as text:
        line = "\n"
        for line in iter(lambda: text.readline(_PIECE), ""):
            yield Document(line, whole=False)
        if not line.endswith("\n"):
            yield Document("\n", whole=False)


def _table(file: Path, tokenizer: Any, column: str | None) -> Iterator[Document]:
    for row in _unwrapped(rows_of(file, [column.strip().lower()] if column else _TEXTS)):
        label = None
        if isinstance(row, Mapping):
            fields = {str(name).strip().lower(): value for name, value in row.items()}
            column = _text_column(fields, column, file)
            label = next((fields[k] for k in _LABELS if k in fields and k != column), None)
            row = fields[column]
        if isinstance(row, list) and row:
            yield Document(_chat(row, tokenizer, file), chat=True)
        elif isinstance(row, str) and row.strip():
            # JSON can spell half of a character, which no tokenizer takes.
            text = row.encode(errors="replace").decode().replace("\r\n", "\n")
            yield Document(text, label)
        elif not (row is None or isinstance(row, str | list)):
            raise UserError(
                f"{file} has {str(row)[:40]!r} where a text should be. Check data.column."
            )


def _unwrapped(rows: Iterator[Any]) -> Iterator[Any]:
    for row in rows:
        lists = (
            [row[k] for k in _WRAPPERS if isinstance(row.get(k), list)]
            if isinstance(row, dict)
            else []
        )
        if lists and not any(name in row for name in _TEXTS):
            yield from lists[0]
        elif row != {}:
            yield row


def _text_column(fields: Mapping[str, Any], asked: str | None, file: Path) -> str:
    if asked is not None:
        if (name := asked.strip().lower()) in fields:
            return name
        problem = f"A row of {file} has no column {asked!r}.{suggestion(name, fields)}"
    else:
        prose = [k for k, v in fields.items() if isinstance(v, str) and " " in v.strip()]
        # A name with a full stop or many words is no name: the file starts with its data.
        named = [k for k in prose if k.count(" ") < 3 and not k.endswith(".")]
        if found := [name for name in _TEXTS if name in fields] or named * (len(prose) == 1):
            return found[0]
        problem = f"Cannot tell which column of {file} holds the text."
    columns = ", ".join(name[:40] for name in list(fields)[:30])
    raise UserError(f"{problem} Its columns are: {columns}. Name one with data.column.")


def _chat(turns: list[Any], tokenizer: Any, file: Path) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise UserError(
            f"{file} holds conversations, but the model has no chat template. Use its "
            "instruction-tuned variant, or give plain text."
        )
    try:
        messages = []
        for turn in turns:
            role = str(turn["role"] if "role" in turn else turn["from"]).lower()
            content = turn["content"] if "content" in turn else turn["value"]
            if isinstance(content, list):
                content = "".join(part.get("text") or "" for part in content)
            messages.append({"role": _ROLES.get(role, role), "content": content or ""})
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template raises what it likes
        raise UserError(
            f"A conversation in {file} does not suit the model's template ({gist(error)}). Each "
            "turn needs `role` and `content`, or `from` and `value`."
        ) from None
