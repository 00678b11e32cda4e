"""The rows of a file, read lazily: a huge file costs only what is taken from it."""

import codecs
import contextlib
import copy
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any

from pipeline.data.places import suffix
from pipeline.errors import UserError, gist

MAX_ROW_CHARACTERS = 64_000_000
_CHUNK = 1 << 16
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TITLE_LINES = 20  # within which a header must come
_CELL_LINES = 1000  # of a quoted cell in TSV
_NO_ROW = re.compile(r"[\s,;]*|sep=.\s*")  # blank, or Excel's hint
_AS_UTF8 = "Save it as UTF-8."


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Unzipped, decoded by its byte order mark or else as UTF-8, and with any line end as LF."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = raw.peek(1024)[:1024]
            encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
            if encoding == "utf-8-sig" and head.count(0) > 2 + len(head) // 100:
                raise UserError(f"{path} is binary, or UTF-16 with no byte order mark. {_AS_UTF8}")
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). {_AS_UTF8}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


def is_table(path: Path) -> bool:
    return suffix(path) in _READERS


def rows_of(path: Path, names: Collection[str] = ()) -> Iterator[Any]:
    """Each a mapping, a text or a list of messages. A header is known by one of the `names`."""
    reader: Any = _READERS[suffix(path)]
    return reader(path, names) if reader is _separated_rows else reader(path)


def _json_rows(path: Path) -> Iterator[Any]:
    """One array, or any sequence of values, such as JSON Lines."""
    decoder, text, at, rows, in_array = json.JSONDecoder(), "", 0, 0, None
    with open_text(path) as file:
        ended = closed = False
        while True:
            while at < len(text) and (
                text[at].isspace() or text[at] in ("\ufeff,]" if in_array else "\ufeff")
            ):
                closed |= text[at] == "]"
                at += 1
            if in_array is None and at < len(text):
                # A list at the start of a line of JSON Lines is a row: a conversation.
                in_array = text[at] == "[" and not _is_conversation(decoder, text, at)
                at += in_array
                continue
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                if ended and at == len(text):
                    if in_array and not closed:
                        raise UserError(
                            f"{path} ends before its list does. Copy it again."
                        ) from None
                    return
                if (
                    ended
                    or len(text) - at > MAX_ROW_CHARACTERS
                    or isinstance(error, RecursionError)
                ):
                    reason = getattr(error, "msg", "it is nested too deeply")
                    raise UserError(
                        f"Row {rows + 1} of {path} is not valid JSON ({reason}), or is past the "
                        f"limit of {MAX_ROW_CHARACTERS:,} characters. Mend it."
                    ) from None
                more = file.read(max(_CHUNK, len(text) - at))
                text, at, ended = text[at:] + more, 0, not more
                continue
            at, rows = end, rows + 1
            yield value


def _is_conversation(decoder: json.JSONDecoder, text: str, at: int) -> bool:
    try:
        first = decoder.raw_decode(text[at + 1 : at + _CHUNK].lstrip())[0]
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and first.keys() >= {"role", "content"}


def _separated_rows(path: Path, names: Collection[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
        top = list(islice(lines, _TITLE_LINES))
        filled = [i for i, line in enumerate(top) if not _NO_ROW.fullmatch(line)]
        cells = ({c.strip('" \n').lower() for c in re.split("[,;\t|]", top[i])} for i in filled)
        named = [i for i, own in zip(filled, cells, strict=True) if own & set(names)]
        if not filled:
            return
        first = top[skipped := (named or filled)[0]]
        delimiter = max("\t,;|" if suffix(path) == ".tsv" else ",;\t|", key=first.count)
        rest, number = chain(top[skipped:], lines), 0
        options: Any = {"delimiter": delimiter, "strict": True, "skipinitialspace": True}
        rows = _tab_rows(rest) if delimiter == "\t" else csv.reader(rest, **options)
        try:
            header = [name.strip() for name in next(rows)]
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the header {len(header)}")
                if any(cell.strip() for cell in row):
                    number += 1
                    yield dict(zip(header, row, strict=False))
        except csv.Error as error:
            raise UserError(
                f"Cannot read row {number + 1} of {path}: {error}. The first line must name the "
                "columns, and a field that holds the separator must be quoted."
            ) from None


def _tab_rows(lines: Iterator[str]) -> Iterator[list[str]]:
    """Spreadsheets quote a cell as in CSV. To most other writers a quote is just a character."""
    (lines,), width = tee(lines, 1), None
    while line := next(lines, ""):
        row = line.rstrip("\n").split("\t")
        if '"' in line:
            ahead = chain([line], islice(copy.copy(lines), _CELL_LINES))
            reader = csv.reader(ahead, delimiter="\t", strict=True)
            with contextlib.suppress(csv.Error):
                if len(quoted := next(reader)) == (width or len(quoted)):
                    row, _ = quoted, list(islice(lines, reader.line_num - 1))
        width = width or len(row)
        yield row


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as file:
            if suffix(path) == ".parquet":
                batches = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(
                    64
                )
            else:  # as `save_to_disk` writes it
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                for start in range(0, len(batch), 64):
                    yield from batch.slice(start, 64).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged ({gist(error)}). Copy or download it again.") from None


_READERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _separated_rows),
    **dict.fromkeys((".parquet", ".arrow"), _arrow_rows),
}
