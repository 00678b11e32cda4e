"""The pictures of a conversation: where they stand in its turns, and where they are stored."""

import base64
import hashlib
import io
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from pipeline.data.images import open_image
from pipeline.data.sources import Source
from pipeline.support.errors import UserError, gist

_TYPES = ("image", "image_url", "input_image")
_KEYS = ("image", "image_url", "path", "url")
_PLACEHOLDER = re.compile(r"\n?<image>\n?")  # LLaVA sets it off from the text by a line end


@dataclass(frozen=True)
class Vision:
    """How a vision-language model takes pictures."""

    processor: Any  # None if the model has none that loads, which is no matter for text
    placeholder: int | None  # the token that stands for a part of a picture
    problem: str = ""  # why it has none

    @cached_property
    def needs_parts(self) -> bool:
        """Whether a chat without pictures needs the processor's template too.

        Some tokenizers have none, and some have one that drops a turn which is a plain string.
        """
        if not self.processor:
            return False
        turn = {"role": "user", "content": "A plain string."}
        try:
            text = self.processor.tokenizer.apply_chat_template([turn], tokenize=False)
        except Exception:  # a template raises what it likes
            return True
        return turn["content"] not in text


@dataclass(frozen=True)
class Picture:
    stored: Path | bytes | Image.Image  # its pixels are decoded only while they are used
    digest: str  # of its pixels, so that a copy in another file or lossless format is recognised

    def open(self) -> Image.Image:
        return _decoded(self.stored, "the data")


def is_picture(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _TYPES if part.get("type") else bool(part.get("image"))


def with_parts(turns: list[Any], column: Any, source: Source) -> tuple[list[Any], list[Any]]:
    """The turns with lists of parts, as processors take them, and the cell of each picture.

    `column` holds the pictures beside the turns. They fill, in order, the parts that name no
    picture and the placeholders in the text. With neither, they open the user's first turn.
    """
    beside = [cell for cell in (column if isinstance(column, list) else [column]) if cell]
    messages, cells = list[Any](), list[Any]()
    for turn in turns:
        if not isinstance(turn, dict):
            raise UserError(f"A turn in {source.name} has no role. Give `role` and `content`.")
        content: Any = turn.get("value") or turn.get("content") or ""
        parts = []
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if is_picture(part):
                parts.append({"type": "image"})
                cells.append(_cell(part))
            elif text is None:
                source.note("the parts of turns that are neither text nor pictures are left out")
            else:
                first, *others = _PLACEHOLDER.split(str(text)) if beside else [str(text)]
                parts += _text_parts(first)
                for piece in others:
                    parts += [{"type": "image"}, *_text_parts(piece)]
                    cells.append(None)
        messages.append(turn | {"value": None, "content": parts or [{"type": "text", "text": ""}]})
    if not cells:
        asked = (m for m in messages if (m.get("from") or m.get("role")) != "system")
        next(asked, messages[0])["content"][:0] = [{"type": "image"} for _ in beside]
        return messages, beside
    if (places := cells.count(None)) != len(beside):
        raise UserError(
            f"A row of {source.name} has {places} places for pictures in its turns, and "
            f"{len(beside)} in its `images` or `image` column. Give one picture for each place."
        )
    return messages, [beside.pop(0) if cell is None else cell for cell in cells]


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []


def _cell(part: dict[str, Any]) -> Any:
    """What a part says of its picture, if anything. Parquet fills absent keys with nulls."""
    if part.get("base64"):
        return f"data:;base64,{part['base64']}"
    return next((part[key] for key in _KEYS if part.get(key)), None)


def read_picture(cell: Any, origin: str, source: Source) -> Picture:
    """`origin` is the file that holds the row, or the name of a data set on the hub."""
    if isinstance(cell, dict):  # as `datasets` and OpenAI wrap it
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(cell, str):
        cell = _located(cell, origin, source)
    if not isinstance(cell, Path | bytes | Image.Image):
        raise UserError(
            f"A picture in {origin} is neither a path, a data: URI nor the bytes of a file. Give "
            "one of those."
        )
    image = _decoded(cell, origin)
    digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).hexdigest()
    return Picture(cell, digest)


def _located(address: str, origin: str, source: Source) -> Path | bytes:
    if address.startswith("data:"):
        try:
            return base64.b64decode(address.partition(",")[2])
        except ValueError as error:
            raise UserError(
                f"A data: URI in {origin} is damaged ({gist(error)}). Mend it."
            ) from None
    if address.startswith("file://"):
        address = unquote(address.removeprefix("file://"))
    # The rows of a data set on the hub never name files of this machine.
    if "://" in address or not source.files:
        raise UserError(
            f"{origin} gives a picture's address, and pictures are never fetched. Download "
            "the rows and their pictures, and name each picture by its path from the data file."
        )
    file = Path(origin).parent / address
    try:
        file.stat()
    except (OSError, ValueError):
        raise UserError(
            f"{origin} names a picture that does not exist. Give its path "
            f"from {Path(origin).parent}, or a data: URI."
        ) from None
    source.picture_files.add(file)
    return file


def _decoded(stored: Path | bytes | Image.Image, origin: str) -> Image.Image:
    if isinstance(stored, Image.Image):
        return stored.convert("RGB")
    if isinstance(stored, Path):
        return open_image(stored, stored)
    return open_image(io.BytesIO(stored), origin)
