"""Failures that the user can mend. The command prints them without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. The message names the cause and the remedy."""

    exit_code = 2


class GateError(UserError):
    """The run finished and wrote its output, but the result is past one of the user's limits."""

    exit_code = 3


def suggestion(word: str, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean {close[0]}?" if close else ""
