"""Failures that the user can mend. The command prints them without a traceback."""

import contextlib
import difflib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy."""

    exit_code = 2


class GateError(UserError):
    """The run finished and wrote its output, but the result is past one of the user's limits."""

    exit_code = 3


def suggestion(word: str, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def gist(error: BaseException) -> str:
    """The first line of a library's message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


@contextlib.contextmanager
def parsing(origin: object, remedy: str) -> Iterator[None]:
    """For code that takes a file's word for its own shape: any stumble is the file's damage."""
    try:
        yield
    except UserError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        raise UserError(f"{origin} is damaged ({gist(error)}). {remedy}") from None


@contextlib.contextmanager
def _noticing_interrupts() -> Iterator[None]:
    """Native libraries turn a Ctrl-C that lands inside them into errors of their own."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    seen = []

    def interrupt(number: int, frame: object) -> None:
        seen.append(number)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if seen:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, before)


def exit_code_of(work: Callable[[], object]) -> int:
    """Do the work, and turn what is not a bug into a message and an exit code."""
    again = "Finished work is in the store: the same command resumes."
    try:
        with _noticing_interrupts():
            work()
    except UserError as error:
        message, code = f"error: {error}", error.exit_code
    except OSError as error:
        message, code = f"error: {error}. Check the path, its rights and free space. {again}", 1
    except MemoryError:
        message, code = f"error: out of memory. Lower data.samples or data.length. {again}", 1
    except KeyboardInterrupt:
        message, code = f"Interrupted. {again}", 130
    else:
        return 0
    print(message, file=sys.stderr)
    return code
