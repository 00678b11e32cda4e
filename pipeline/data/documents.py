"""From rows of any shape to texts, with their labels or answers where they have them."""

import heapq
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

from pipeline.data.chats import Chat, as_text, chat_of, history_turns, parsed, turns_of
from pipeline.data.hub import hub_rows
from pipeline.data.pictures import Picture, Vision, is_picture, read_picture, with_parts
from pipeline.data.places import ARRAYS, IMAGES, TABLES, suffix
from pipeline.data.records import COLUMN_NAME, WORDS, holds_rows, is_turns, open_text, rows_of
from pipeline.data.sources import Example, Source, encodable
from pipeline.support.errors import UserError, suggestion
from pipeline.support.kinds import RUNNING_TEXT, DataKind, Pairs

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem")
# Every one of these that a row has is read, in this order.
_INPUTS = (
    *(*_PROMPTS, "premise", "anchor", "sentence1", "question1", "text1", "text_a"),
    *("input", "text", "content", "sentence", "context", "passage", "document"),
    *("hypothesis", "positive", "sentence2", "question2", "text2", "text_b", "text_pair"),
)
_ANSWERS = ("output", "completion", "response", "answer", "chosen", "solution", "summary", "target")
_LABELS = ("label", "labels", "target", "answer", "summary", "output")
_TAGS = ("ner_tags", "tags", "labels", "label", "pos_tags")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_PICTURES = ("images", "image")
PIECE = 1 << 14  # characters of a long text that are handled at a time
_NO_SPACE = str.maketrans("", "", string.whitespace)
_NOT_TEXT = {".zip", ".tar", ".bz2", ".xz", ".zst", ".xlsx", ".docx", ".pdf", ".pt", ".pkl"}
_NOT_TEXT |= IMAGES | ARRAYS
_SAMPLED_ROWS = 20  # that show which column holds prose
_FIRST_DRAW = 2048  # rows of a chat log that are held at first
_HUB_ROWS = 20_000  # that a chat log on the hub is sampled from, since all must be fetched
_STORED_TURNS = re.compile(r"""\s*\[\s*\{\s*(['"])(role|from|content|value)\1\s*:""")
# Two words, or a run of a script without spaces: Thai, Lao, Tibetan, Burmese, Khmer, CJK.
_PROSE = re.compile(
    r"[^\W\d]\S*\s.*[^\W\d]|[\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff]{5}", re.DOTALL
)
_IDENTIFIER = re.compile(r"|[a-z_][a-z0-9_]{0,39}")
_PROSE_FILE = re.compile(r"(?!readme|licen[cs]e).*\.(txt|text|md|rst)(\.gz)?", re.IGNORECASE)

_Row = tuple[str, int, Any]  # its file or data set, its number there, and what it holds


@dataclass(frozen=True)
class Document:
    text: str
    pair: str | None = None  # a classifier's second text
    label: Any = None
    chat: Chat | None = None  # whose template has added its own special tokens
    whole: bool = True  # False for a line of running text, which keeps its own line end
    pictures: tuple[Picture, ...] = ()
    words: tuple[str, ...] = ()  # for a token classifier, whose label is then their tags


def as_example(document: Document, value: Any) -> Example:
    """What tells whether the document repeats another."""
    text, pictures = document.text + (document.pair or ""), document.pictures
    content = text.translate(_NO_SPACE) + "".join(picture.digest for picture in pictures)
    exact = bool(document.chat or document.pair)
    return Example(content, value, None, document.whole, pictures, text[:PIECE], exact)


def documents(
    source: Source, kind: DataKind, tokenizer: Any, seed: int = 0, vision: Vision | None = None
) -> Iterator[Document]:
    if source.path is None:
        yield from _manual(seed)
    elif not source.files:
        yield from _table(_hub_rows(source.path), source, kind, tokenizer, vision)
    for file in _text_files(source, takes_pictures=vision is not None):
        if _is_table(file, source):
            yield from _table(_file_rows([file], source), source, kind, tokenizer, vision)
            continue
        source.record("files", file)
        with open_text(file) as text:
            line = "\n"
            for line in iter(lambda: text.readline(PIECE), ""):
                yield Document(line, whole=False)
            if not line.endswith("\n"):
                yield Document("\n", whole=False)


def logged_chats(
    source: Source, tokenizer: Any, seed: int, vision: Vision | None = None
) -> Iterator[Document] | None:
    """A chat log's rows in a random order. It is tables alone, whose first row is a chat."""
    path, files = source.path, _text_files(source, takes_pictures=vision is not None)
    if path is None or not all(_is_table(file, source) for file in files):
        return None
    first = next(documents(source, RUNNING_TEXT, tokenizer, seed, vision), None)
    if not (first and first.chat):
        return None

    def read() -> Iterator[_Row]:
        if files:
            yield from _file_rows(files, source)
            return
        yield from islice(rows := _hub_rows(path), _HUB_ROWS)
        if next(rows, None):
            source.note(f"conversations are drawn from the first {_HUB_ROWS:,} rows on the hub")

    return _table(_shuffled(read, seed), source, RUNNING_TEXT, tokenizer, vision)


def _shuffled(read: Callable[[], Iterator[_Row]], seed: int) -> Iterator[_Row]:
    """Each row draws a lot. A pass over them all keeps only those whose turn comes next."""
    last, count = -1.0, _FIRST_DRAW
    while True:
        lots = zip(iter(random.Random(seed).random, None), read(), strict=False)
        drawn = heapq.nsmallest(count, (x for x in lots if x[0] > last), key=lambda x: x[0])
        yield from (row for _, row in drawn)
        if len(drawn) < count:
            return
        last, count = drawn[-1][0], min(2 * count, 16 * _FIRST_DRAW)


def _is_table(file: Path, source: Source) -> bool:
    """Among source files, a notebook or a settings file is no table."""
    may_be_misnamed = len(source.files) == 1 or bool(_PROSE_FILE.fullmatch(file.name))
    names = (*_known_names(source), *WORDS)
    return suffix(file) in TABLES or (may_be_misnamed and holds_rows(file, names))


def _file_rows(files: Iterable[Path], source: Source) -> Iterator[_Row]:
    for file in files:
        for number, row in enumerate(rows_of(file, (*_known_names(source), *WORDS)), 1):
            yield str(file), number, row


def _hub_rows(path: str) -> Iterator[_Row]:
    for number, (origin, row) in enumerate(hub_rows(path, decode_images=False), 1):
        yield origin, number, row


def _known_names(source: Source) -> tuple[str, ...]:
    return (source.column.strip().lower(),) if source.column else (*_CHATS, *_INPUTS, "chosen")


def _text_files(source: Source, takes_pictures: bool) -> list[Path]:
    """Beside tables only prose is read, and beside prose only tables that hold texts themselves."""
    files = [file for file in source.files if suffix(file) not in _NOT_TEXT]
    if source.files and not files:
        raise UserError(
            f"{source.files[0]} is not text. Give text, JSON, CSV, TSV, Parquet or Arrow files."
        )
    if tables := [file for file in files if suffix(file) in TABLES]:
        prose = [file for file in files if _PROSE_FILE.fullmatch(file.name)]
        files = sorted(prose + [t for t in tables if not (prose and _is_index(t, prose, source))])
    unread = sorted(set(source.files) - set(files))
    if takes_pictures and tables:  # whose rows name the pictures
        unread = [file for file in unread if suffix(file) not in IMAGES]
    if unread:
        source.note("files not read", *unread)
    return files


def _is_index(table: Path, prose: list[Path], source: Source) -> bool:
    """Whether the table names the files beside it, or has no text of its own."""
    row = next(rows_of(table, _known_names(source)), None)
    if not isinstance(row, dict):
        return False
    fields = _fields(row)
    if {Path(str(cell)).name for cell in fields.values()} & {file.name for file in prose}:
        return True
    return not (fields.keys() & _known_names(source) or _prose_column([fields]))


def _fields(row: dict[Any, Any]) -> dict[str, Any]:
    fields = {str(name).strip().lower(): value for name, value in row.items()}
    for name, cell in fields.items():
        may_be_turns = name in _CHATS or (isinstance(cell, str) and _STORED_TURNS.match(cell))
        if may_be_turns and is_turns(turns := parsed(cell)):
            fields[name] = turns
    return fields


def _prose_column(rows: list[dict[str, Any]]) -> str | None:
    """The only column that holds prose in half of its cells, or the only column of all."""
    prose = []
    for name in rows[0]:
        cells = [row[name] for row in rows if _has_content(row.get(name))]
        texts = [cell[:200] for cell in cells if isinstance(cell, str)]
        count = sum(map(is_turns, cells)) + sum(bool(_PROSE.search(text)) for text in texts)
        is_alone = len(rows[0]) == 1 and any(map(str.isalpha, "".join(texts)))
        if is_alone or 2 * count >= max(1, len(cells)):
            prose.append(name)
    return prose[0] if len(prose) == 1 else None


def _shown_names(fields: dict[str, Any], origin: str, source: Source) -> dict[str, str]:
    """What messages call each column: its position, where its name may really be a row's text."""
    if fields.keys() & _known_names(source):
        are_names = all(map(COLUMN_NAME.fullmatch, fields))
    else:  # single words above several columns of prose are a header, even in a CSV file
        prose = sum(isinstance(cell, str) and " " in cell for cell in fields.values())
        has_keys = not source.files or suffix(Path(origin)) in TABLES - {".csv", ".tsv"}
        are_names = all(map(_IDENTIFIER.fullmatch, fields)) and (has_keys or prose > 1)
    return {name: name if are_names else f"column {n}" for n, name in enumerate(fields, 1)}


def _table(
    rows: Iterator[_Row],
    source: Source,
    kind: DataKind,
    tokenizer: Any,
    vision: Vision | None,
) -> Iterator[Document]:
    asked, guessed = source.column.strip().lower() if source.column else None, None
    rows, ahead = tee(rows)
    for origin, number, row in rows:
        next(ahead, None)
        source.record("files", origin)
        fields = _fields(row) if isinstance(row, dict) else {asked or "text": row}
        if kind.tags_words and (document := _tagged_words(fields, asked)):
            yield document
            continue
        column = asked
        if asked is None and not fields.keys() & _known_names(source):
            if guessed is None:
                later = (_fields(r) for *_, r in islice(ahead, _SAMPLED_ROWS) if type(r) is dict)
                guessed = _prose_column([fields, *later])
            column = guessed or ""
        shown = _shown_names(fields, origin, source)
        if column is not None and column not in fields:
            names = [name for name in shown if shown[name] == name][:30]
            problem = "Cannot tell which column holds the text."
            if asked:
                problem = f"It has no column {asked!r}.{suggestion(asked, names)}"
            listing = f" Its columns are: {', '.join(names)}." if names else ""
            raise UserError(
                f"Row {number:,} of {origin}: {problem}{listing} Name one with data.column."
            )
        filled = {k: v for k, v in fields.items() if _has_content(v)}
        unused = dict(filled)
        try:
            document = _document(unused, column, kind, tokenizer, source, vision, origin)
        except UserError as error:
            raise UserError(f"{error} See row {number:,} of {origin}.") from None
        source.record("fields", *(shown[name] for name in filled if name not in unused))
        if unused:
            source.note("fields not used", *(shown[name] for name in unused))
        if document.text.strip():
            yield _cleaned(document, source)
        else:
            source.note("rows with no text are left out")


def _tagged_words(fields: dict[str, Any], column: str | None) -> Document | None:
    """Both are lists, which a CSV file holds as JSON."""
    fields = {k: parsed(v) if isinstance(v, str) else v for k, v in fields.items()}
    words = _take(fields, (column,) if column else WORDS)
    if not isinstance(words, list):
        return None
    words = tuple(encodable(str(word)) for word in words)
    return Document(" ".join(words), label=_take(fields, _TAGS), words=words)


def _has_content(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    is_nan = value != value
    return not (is_nan or value in (None, [], {}))


def _take(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _document(
    fields: dict[str, Any],
    column: str | None,
    kind: DataKind,
    tokenizer: Any,
    source: Source,
    vision: Vision | None,
    origin: str,
) -> Document:
    """Takes the fields that it uses out of `fields`."""
    chats = [name for name in _CHATS if name in fields]
    names = [column] if column else chats[:1] or _INPUTS
    parts = {name: fields.pop(name) for name in names if name in fields}
    main = parts.get(column or "text")
    if isinstance(main[0] if isinstance(main, list) else main, int | float | bytes):
        raise UserError(f"{source.name} has numbers or bytes for a text. Check data.column.")
    read = list(parts.values()) or [fields[name] for name in _ANSWERS if name in fields]
    if read and all(map(_is_markup, read)):
        raise UserError(
            f"{source.name} has objects, or turns that cannot be parsed, where a text should be. "
            "Save it as JSON Lines, with a text or a list of turns in each row."
        )
    texts, answer, label = [as_text(part) for part in parts.values()], None, None
    if kind.has_answers:
        label = _take(fields, _LABELS + _ANSWERS)
    elif not kind.is_packed:
        label = _take(fields, _LABELS)
        is_lone_prompt = not column and len(parts) == 1 and parts.keys() & _PROMPTS
        if is_lone_prompt and (reply := _take(fields, _ANSWERS)):
            texts.append(as_text(reply))
    elif "text" in parts and all(text in as_text(parts["text"]) for text in texts):
        texts = [as_text(parts["text"])]  # the other fields, written out already
    elif not column and not chats:
        answer = _take(fields, _ANSWERS)

    conversation = next(filter(is_turns, parts.values()), None)
    if conversation:
        fields |= {name: part for name, part in parts.items() if part is not conversation}
    has_pictures = bool(vision and fields.keys() & _PICTURES)
    if has_pictures and texts and not conversation and answer is None:  # the text is a caption
        texts, answer = [], "\n\n".join(texts)
    if conversation or answer is not None:
        prompt = conversation or (turns_of("\n\n".join(texts), "user") if texts else [])
        if has_pictures and not prompt and not is_turns(answer):
            prompt = turns_of("", "user")
        turns = _turns(prompt, answer, fields)
        if vision and (has_pictures or any(map(_shows_picture, turns))):
            return _processed_chat(turns, fields, vision, source, origin)
        if conversation or is_turns(answer) or (texts and tokenizer.chat_template):
            if vision and vision.needs_parts:
                return _processed_chat(turns, fields, vision, source, origin)
            chat = chat_of(turns, _take(fields, _TOOLS), tokenizer, source)
            return Document(chat.text() if chat else "", label=label, chat=chat)
        if texts:
            source.note("the model has no chat template, so a row's fields are joined as text")
        texts = [as_text(turn.get("content") or turn.get("value") or "") for turn in turns]
    if kind.pairs is not Pairs.JOINED and len(texts) > 1:
        template = "none" if kind.pairs is Pairs.APART else "the tokenizer's, for a pair"
        source.record("template", template)
        return Document(texts[0], "\n\n".join(texts[1:]), label)
    source.record("template", "none")
    return Document("\n\n".join(texts), label=label)


def _is_markup(part: Any) -> bool:
    if isinstance(part, str):
        return bool(_STORED_TURNS.match(part))
    return not is_turns(part) and isinstance(part[0] if isinstance(part, list) else part, dict)


def _processed_chat(
    turns: list[Any], fields: dict[str, Any], vision: Vision, source: Source, origin: str
) -> Document:
    """A chat in the processor's template. It takes the pictures and the tools out of `fields`."""
    if not vision.processor:
        raise UserError(f"{source.name} holds pictures. {vision.problem}")
    turns, cells = with_parts(turns, _take(fields, _PICTURES), source)
    chat = chat_of(turns, _take(fields, _TOOLS), vision.processor, source, parts=True)
    pictures = tuple(read_picture(cell, origin, source) for cell in cells)
    return Document(chat.text() if chat else "", chat=chat, pictures=pictures)


def _shows_picture(turn: Any) -> bool:
    content = turn.get("content") if isinstance(turn, dict) else None
    return isinstance(content, list) and any(map(is_picture, content))


def _turns(prompt: list[Any], answer: Any, fields: dict[str, Any]) -> list[Any]:
    """The whole conversation. It takes the history and the system prompt out of `fields`."""
    reply = [] if answer is None else turns_of(answer, "assistant")
    repeats_prompt = len(reply) > 1 and reply[0].get("role") in ("system", "user")
    turns = history_turns(parsed(fields.pop("history", []))) + (
        reply if repeats_prompt else prompt + reply
    )
    if turns[0].get("role") != "system" and (system := _take(fields, _SYSTEMS)):
        return turns_of(system, "system") + turns
    return turns


def _cleaned(document: Document, source: Source) -> Document:
    texts = {name: value for name, value in vars(document).items() if isinstance(value, str)}
    if any(encodable(text) != text for text in texts.values()):
        source.note("half of a surrogate pair is read as a question mark")
    cleaned: Any = {name: encodable(text).replace("\r\n", "\n") for name, text in texts.items()}
    return replace(document, **cleaned)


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
