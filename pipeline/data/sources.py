"""The data behind one path, and the account of how it was read."""

import filecmp
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.data.places import data_files, locate

_LISTED = 8  # names in a message


@dataclass(frozen=True)
class Example:
    content: str  # equal for two examples that are the same input to the model
    value: Any  # what its task makes a row from: a text, token ids or named tensors
    label: Any = None
    whole: bool = True  # False for a line of running text, or a piece of a flat array of tokens
    pictures: tuple[Any, ...] = ()  # a `Picture` for each that a chat shows
    text: str = ""  # in which passages are compared
    exact: bool = False  # only its equal repeats it, since chats share templates and pairs a text


@dataclass
class Source:
    path: str | None  # None for stand-ins
    files: list[Path]  # none for stand-ins, or for a data set on the hub
    column: str | None = None
    title: str = "The data"  # what the notes call it
    facts: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    remarks: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    quotes: dict[str, str] = field(default_factory=dict)
    picture_files: set[Path] = field(default_factory=set)  # that the rows read so far name

    @property
    def name(self) -> str:
        return self.path or "The stand-in data"

    def record(self, heading: str, *values: object) -> None:
        """For the log, which may name files and columns but never quotes the data."""
        self.facts[heading] |= dict.fromkeys(map(str, values))

    def note(self, remark: str, *names: object) -> None:
        """The remark is published, with the number of the names. Only the log gets those."""
        self.remarks[remark] |= dict.fromkeys(map(str, names))

    def show(self, text: str, heading: str = "First row") -> None:
        """For a dry run alone, so it may quote the data."""
        shortened = text if len(text) < 1000 else f"{text[:600]} … {text[-400:]}"
        self.quotes.setdefault(f"{heading} of {self.name}", shortened)

    def description(self) -> str:
        listed = (self.facts | self.remarks).items()
        lines = [f"  {heading}: {_listed(values)}" for heading, values in listed if values]
        return encodable("\n".join([f"Data: {self.name}", *lines]))

    def notes(self) -> list[str]:
        return [
            f"{self.title}: {remark}: {len(names):,}." if names else f"{self.title}: {remark}."
            for remark, names in self.remarks.items()
        ]

    def leave_out_copies(self, others: Iterable[Path]) -> None:
        """Drop the files that have the bytes of one of the `others`, unless that is all of them."""
        if len(self.files) < 2:
            return
        by_size = defaultdict(list)
        for other in others:
            by_size[other.stat().st_size].append(other)
        copies = {
            file
            for file in self.files
            for other in by_size[file.stat().st_size]
            if file.samefile(other) or filecmp.cmp(file, other, shallow=False)
        }
        if 0 < len(copies) < len(self.files):
            self.note("files kept for the report split", *sorted(copies))
            self.files = [file for file in self.files if file not in copies]


def open_source(path: str | None, column: str | None, exclude: Collection[Path] = ()) -> Source:
    place = locate(path) if path else None
    return Source(path, data_files(place, exclude) if place else [], column)


def encodable(text: str) -> str:
    """JSON can spell half of a character, which no tokenizer or file takes. It becomes `?`."""
    return text.encode(errors="replace").decode()


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more
