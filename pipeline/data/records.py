"""The rows of a file, read lazily: a huge file costs only what is taken from it."""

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
_TITLE_LINES = 20  # within which a header must come
_CELL_LINES = 1000  # of a quoted cell in TSV
_NO_ROW = re.compile(r"[\s,;]*|sep=.\s*")  # blank, or Excel's hint
_COLUMN_NAME = re.compile(r"|(?!\d)[^\s:]+( [^\s:]+){0,2}|unnamed: \d+")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train")
_LARGE_OBJECT = 1 << 20  # characters, past which wrapped rows are read one at a time
_AS_UTF8 = "Save it as UTF-8."


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Unzipped, decoded by its byte order mark or else as UTF-8, and with any line end as LF."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = raw.peek(1024)[:1024]
            encoding = json.detect_encoding(head)
            if encoding not in ("utf-16", "utf-32"):  # any other wide encoding is only its guess
                encoding = "utf-8-sig"
            if encoding == "utf-8-sig" and head.count(0) > 2 + len(head) // 100:
                raise UserError(f"{path} is binary, or UTF-16 with no byte order mark. {_AS_UTF8}")
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError as error:
        raise UserError(f"{path} is not valid Unicode text ({error}). {_AS_UTF8}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


def rows_of(path: Path, names: Collection[str] = ()) -> Iterator[Any]:
    """Each a mapping, a text or a list of messages. `names` are those of fields that hold text."""
    if suffix(path) in (".csv", ".tsv"):
        yield from _separated_rows(path, names)
    elif suffix(path) in (".json", ".jsonl", ".ndjson"):
        for row in _json_rows(path, names):
            if wrapper := _wrapper(row, names):
                yield from row[wrapper]
            elif row != {}:
                yield row
    else:
        yield from _arrow_rows(path)


def _wrapper(row: Any, names: Collection[str]) -> str | None:
    """The key of the rows, in a value such as {"data": [rows]}."""
    if not isinstance(row, dict) or any(name.lower() in names for name in row):
        return None
    return next((key for key in _WRAPPERS if isinstance(row.get(key), list)), None)


def _json_rows(path: Path, names: Collection[str]) -> Iterator[Any]:
    """One array, or any sequence of values, such as JSON Lines."""
    decoder, text, at, rows, in_array = json.JSONDecoder(), "", 0, 0, None
    with open_text(path) as file:
        ended = closed = wrapped = False
        while True:
            while at < len(text) and (
                text[at].isspace() or text[at] in ("\ufeff,]" if in_array else "\ufeff")
            ):
                closed |= text[at] == "]"
                at += 1
            if closed and wrapped:
                return
            if in_array is None and at < len(text):
                # A list at the start of a line of JSON Lines is a row: a conversation.
                in_array = text[at] == "[" and not _is_conversation(decoder, text, at)
                if in_array:
                    at += 1
                continue
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                size = len(text) - at
                if ended and not size:
                    if in_array and not closed:
                        raise UserError(
                            f"{path} ends before its list does. Copy it again."
                        ) from None
                    return
                if ended or size > MAX_ROW_CHARACTERS or isinstance(error, RecursionError):
                    reason = getattr(error, "msg", "it is nested too deeply")
                    raise UserError(
                        f"Row {rows + 1} of {path} is not valid JSON ({reason}), or is past the "
                        f"limit of {MAX_ROW_CHARACTERS:,} characters. Mend it."
                    ) from None
                is_large = not (in_array or rows) and size > _LARGE_OBJECT
                if is_large and (start := _wrapped_rows_start(text, names)):
                    at, in_array, wrapped = start, True, True
                    continue
                more = file.read(max(_CHUNK, size))
                text, at, ended = text[at:] + more, 0, not more
                continue
            at, rows = end, rows + 1
            yield value


def _wrapped_rows_start(text: str, names: Collection[str]) -> int | None:
    """Where the rows start in the first part of {"data": [rows]}."""
    for match in islice(re.finditer(rf'"({"|".join(_WRAPPERS)})"\s*:\s*\[', text), 20):
        with contextlib.suppress(ValueError):  # it closes only if the key is the outer object's
            if _wrapper(json.loads(text[: match.end()] + "]}"), names):
                return match.end()
    return None


def _is_conversation(decoder: json.JSONDecoder, text: str, at: int) -> bool:
    try:
        first = decoder.raw_decode(text[at + 1 : at + _CHUNK].lstrip())[0]
    except (ValueError, RecursionError):
        return False
    keys = set(first) if isinstance(first, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _separated_rows(path: Path, names: Collection[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
        top = list(islice(lines, _TITLE_LINES))
        filled = [i for i, line in enumerate(top) if not _NO_ROW.fullmatch(line)]
        if not filled:
            return
        delimiters = "\t,;|" if suffix(path) == ".tsv" else ",;\t|"
        skipped = next((i for i in filled if _is_header(top[i:], delimiters, names)), filled[0])
        delimiter = max(delimiters, key=top[skipped].count)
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


def _is_header(lines: list[str], delimiters: str, names: Collection[str]) -> bool:
    """Whether the first line names columns. A title is narrower than the table, or is a phrase."""
    reader = csv.reader(lines, delimiter=max(delimiters, key=lines[0].count))
    header, *rows = ([cell.strip(' "').lower() for cell in row] for row in reader)
    if set(header) & set(names):
        return True
    following = next(filter(any, rows), [])
    while header and not header[-1]:  # a spreadsheet pads its titles
        header.pop()
    if any(following[len(header) :]):
        return False
    if len(header) == 1:
        return header[0].isidentifier() and not re.search(f"[{delimiters}]", "".join(following))
    return all(_COLUMN_NAME.fullmatch(cell) for cell in header)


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
                    row = quoted
                    for _ in range(reader.line_num - 1):  # the further lines of its cells
                        next(lines)
        width = width or len(row)
        yield row


def _arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.memory_map(str(path)) as file:
            if suffix(path) == ".parquet":
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = parquet.iter_batches(64)
            elif file.read_at(6, 0) == b"ARROW1":  # the file format, which Feather is too
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:  # the stream format, as `save_to_disk` writes it
                batches = pa.ipc.open_stream(file)
            for batch in batches:
                for start in range(0, len(batch), 64):
                    yield from batch.slice(start, 64).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged ({gist(error)}). Copy or download it again.") from None
