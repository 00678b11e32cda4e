"""Note: something that went otherwise than one might expect, for the log and the report."""

import logging
from collections.abc import Iterable
from typing import Any, Literal, Self

from pipeline.support.console import log

Severity = Literal["info", "warning"]  # a warning asks for the user's attention


class Note(str):
    """Its text, with a severity. Only a `public` one goes into the model card."""

    severity: Severity
    public: bool

    def __new__(cls, text: str, severity: Severity = "warning", public: bool = False) -> Self:
        note = super().__new__(cls, text)
        note.severity, note.public = severity, public
        return note


def caveat(text: str, severity: Severity = "warning") -> Note:
    """A note on the export itself, which anyone who downloads it should see."""
    return Note(text, severity, public=True)


def log_notes(notes: Iterable[Note]) -> None:
    for note in dict.fromkeys(notes):
        log.log(logging.WARNING if note.severity == "warning" else logging.INFO, note)


def notes_to_json(notes: Iterable[Note]) -> list[dict[str, Any]]:
    return [{"text": note, **vars(note)} for note in notes]


def notes_from_json(stored: Iterable[dict[str, Any]]) -> list[Note]:
    return [Note(**fields) for fields in stored]
