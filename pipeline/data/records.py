"""The rows of a file, read lazily: a huge file costs only what is taken from it."""

import contextlib
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

from pipeline.data.places import suffix
from pipeline.support.errors import UserError, gist

MAX_ROW_CHARACTERS = 64_000_000
COLUMN_NAME = re.compile(
    r"|(?!\d)[^\s:@!?，。！？]{1,40}( [^\s:@!?]{1,20}){0,2}(?<!\.)|unnamed: \d+"
)
WORDS = ("tokens", "words")  # the fields that list the words of one text
_CHUNK = 1 << 16
_TITLE_LINES = 20  # within which a header must come
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train")
_JSON_START = re.compile(r'[\s\[]*\{\s*"|\s*\[\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")
# An escaped backslash or a whole pair, which are kept; or else half of a pair.
_SURROGATE = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)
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


def holds_rows(path: Path, names: Collection[str]) -> bool:
    """Whether a file that is named as text is JSON, or a table with a column of these `names`."""
    with open_text(path) as file:
        head = file.read(_CHUNK // 16)
    cells = [cell.strip('"') for cell in re.split("[,;\t|]", head.partition("\n")[0].lower())]
    is_header = len(cells) > 1 and all(re.fullmatch(r"\w*", cell) for cell in cells)
    return _is_json(head) or (is_header and any(cell in names for cell in cells))


def _is_json(head: str) -> bool:
    """Prose may start with JSON too, but goes on with something else."""
    if not _JSON_START.match(head):
        return False
    try:
        end = json.JSONDecoder().raw_decode(head.lstrip())[1]
    except (ValueError, RecursionError):
        return bool(_unfinished(head))
    return head.lstrip()[end:].lstrip()[:1] in "[{"


def rows_of(path: Path, names: Collection[str] = ()) -> Iterator[Any]:
    """Each a mapping, a text or a list of messages. `names` are those of fields that hold text."""
    if suffix(path) in (".parquet", ".arrow", ".feather", ".ipc"):
        yield from map(without_padding, _arrow_rows(path))
        return
    with open_text(path) as file:
        head = file.read(_CHUNK // 16)
        file.seek(0)
        if suffix(path) in (".json", ".jsonl", ".ndjson") or _is_json(head):
            yield from (row for row in _json_rows(file, path, names) if row not in ({}, None))
        else:
            yield from _separated_rows(file, path, names)


def is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(first.keys() & {"role", "from", "content"})


def _json_rows(file: IO[str], path: Path, names: Collection[str]) -> Iterator[Any]:
    """The rows of each value in turn. A long list's first rows are taken before it is whole."""
    decoder, text, at = json.JSONDecoder(), "", 0
    count = taken = waiting = 0  # rows in all, rows of this value, characters since the last row
    while True:
        at += len(_SPACE.match(text, at)[0])  # type: ignore[index]
        try:
            value, at = decoder.raw_decode(text, at)
            is_alone = count == taken and bool(_SPACE.fullmatch(text, at))
            rows = (is_alone and _frame_rows(value, names)) or _listed_rows(value, names)
            rows, taken = rows[taken:], 0
        except RecursionError:
            raise UserError(f"{path} is nested too deeply for JSON. Mend it.") from None
        except ValueError as error:
            rows = []
            if len(text) - at >= _CHUNK:
                rows = _listed_rows(_unfinished(text[at:]), names)[taken:-1]
                taken += len(rows)
            if not rows:
                size = min(max(_CHUNK, len(text) - at), max(0, MAX_ROW_CHARACTERS - waiting))
                if not (more := file.read(size)):
                    if at < len(text):
                        raise _bad_json(path, count + 1, error, too_long=not size) from None
                    return
                text, at, waiting = text[at:] + more, 0, waiting + len(more)
                continue
        count, waiting = count + len(rows), 0
        yield from rows


def _bad_json(path: Path, row: int, error: ValueError, too_long: bool) -> UserError:
    if too_long:
        return UserError(
            f"Row {row:,} of {path} is not valid JSON, or is past the limit of "
            f"{MAX_ROW_CHARACTERS:,} characters. Save it as JSON Lines, with shorter rows."
        )
    reason = getattr(error, "msg", "a number is too long")
    if isinstance(error, json.JSONDecodeError) and not error.doc[error.pos :].strip():
        reason = "the file ends before the value does"
    return UserError(
        f"Row {row:,} of {path}, or a later one, is not valid JSON ({reason}). Mend it."
    )


def _unfinished(text: str) -> Any:
    """As much of a JSON value as the text holds, or None if it is not the start of one."""
    with contextlib.suppress(ValueError):
        return from_json(_SURROGATE.sub(lambda match: match[1] or "?", text), allow_partial=True)
    return None


def _listed_rows(value: Any, names: Collection[str]) -> list[Any]:
    """Those of [rows] or {"data": [rows]}. Any other value is a row, and so is a conversation."""
    if isinstance(value, list):
        keys = value[0].keys() if is_turns(value) else set()
        return [value] if "role" in keys or keys >= {"from", "value"} else value
    if isinstance(value, dict) and not any(name.lower() in names for name in value):
        rows = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), [value])
        if isinstance(columns := value.get("columns"), list):  # pandas' orient="split"
            columns = list(map(str, columns))
            return [dict(zip(columns, r, strict=False)) if isinstance(r, list) else r for r in rows]
        return rows
    return [value]


def _frame_rows(value: Any, names: Collection[str]) -> list[Any] | None:
    """The rows of a table that is saved as one object, by row or by column, as pandas does."""
    if not isinstance(value, dict) or not value:
        return None
    cells, is_named = list(value.values()), any(name.lower() in names for name in value)
    if all(map(str.isdigit, value)):
        return cells
    if all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        are_columns = all(len(set(map(type, c.values())) - {type(None)}) < 2 for c in cells)
        if is_named or (are_columns and not any(key.lower() in names for key in cells[0])):
            return [{name: value[name][index] for name in value} for index in cells[0]]
        return cells if len(cells) > 1 else None
    is_even = all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells)
    if is_named and is_even and not any(map(is_turns, cells)) and not value.keys() & WORDS:
        return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
    return None


def _separated_rows(file: IO[str], path: Path, names: Collection[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(io.StringIO(file.read(_CHUNK)), 2 * _TITLE_LINES))
    start, delimiter, header = _layout(top, "\t,;|" if suffix(path) == ".tsv" else ",;\t|", names)
    columns = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := next((n for n in names if [c.lower() for c in columns].count(n) > 1), None):
        raise UserError(f"{path} has two columns named {twice}. Rename one.")
    # Spreadsheets quote their cells. Other writers of TSV, or of a lone column, leave them bare.
    dialects: list[Any] = [{"delimiter": delimiter, "skipinitialspace": True, "strict": True}]
    if delimiter == "\t" or len(header) == 1:
        dialects.append({"delimiter": "\t" if len(header) > 1 else "\x1f", "quotechar": None})
    for dialect in dialects:  # the second goes on from the line that the first cannot read
        file.seek(0)
        reader, skipped = csv.reader(islice(_lines(file, path), start, None), **dialect), start
        try:
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the table {len(header)}")
                start = skipped + reader.line_num
                if any(cell.strip() for cell in row) and row != header:
                    yield dict(zip(columns, row + [""] * len(columns), strict=False))
            return
        except csv.Error as error:
            problem = str(error)
    raise UserError(
        f"Cannot read line {start + 1:,} of {path}: {problem}. The first line must name the "
        "columns, and a field that holds the separator must be quoted."
    )


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"A row of {path} is past the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
            )
        yield line


def _layout(top: list[str], delimiters: str, names: Collection[str]) -> tuple[int, str, list[str]]:
    """How many lines precede the rows, their separator, and the header, which may be all blank."""
    headless = None  # the layout if no header follows the first line that is no title
    for at, line in enumerate(top[:_TITLE_LINES]):
        if re.fullmatch(r"[\s,;]*|sep=.\s*", line):  # blank, or Excel's hint
            continue
        delimiter = max(delimiters, key=re.sub('"[^"]*"', "", line).count)
        reader = csv.reader(top[at:], delimiter=delimiter, skipinitialspace=True)
        header, start = next(reader), at + reader.line_num
        rows = [row for row in reader if any(row) and row != header]
        cells = [cell.strip().lower() for cell in header]
        # A cell that recurs in its column is a value, such as a label, and no name.
        others = [*csv.reader(top[:at], delimiter=delimiter), *rows]
        values = {(n, cell.strip().lower()) for row in others for n, cell in enumerate(row) if cell}
        unique = [cell for n, cell in enumerate(cells) if (n, cell) not in values]
        are_names = unique == cells and all(map(COLUMN_NAME.fullmatch, cells))
        if set(unique) & set(names) and (are_names or not headless):
            return start, delimiter, header
        if _width(cells) == 1:  # so the line does not show the separator
            is_title = any(_has_columns(top[start:], other) for other in delimiters)
            are_names &= "".join(cells).isidentifier()
        else:
            is_title = bool(rows) and _width(rows[0]) > _width(cells)
        if not (is_title or headless):
            if are_names:
                return start, delimiter, header
            headless = at, delimiter, [""] * len(header)
    return headless or (0, delimiters[0], [""])


def _width(row: list[str]) -> int:
    """Without the empty cells that a spreadsheet pads a row with."""
    return max((number for number, cell in enumerate(row, 1) if cell), default=0)


def _has_columns(lines: list[str], delimiter: str) -> bool:
    """Prose has commas too, but not equally many in most of its lines."""
    widths = [len(row) for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    return any(2 * widths.count(width) > len(widths) for width in set(widths) - {1})


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls."""

    def stripped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stripped(item) for key, item in value.items() if item is not None}
        return list(map(stripped, value)) if isinstance(value, list) else value

    return {name: stripped(cell) for name, cell in row.items()}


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
                    yield from batch.slice(start, 64).to_pylist(maps_as_pydicts="lossy")
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged ({gist(error)}). Copy or download it again.") from None
