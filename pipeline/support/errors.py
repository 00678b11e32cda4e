"""Failures that the user can mend. The command prints them without a traceback."""

import contextlib
import difflib
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

# torch reports both of these as a plain RuntimeError, so only the words tell them apart.
_NO_MEMORY = re.compile(
    r"(can't|cannot) allocate memory|(out of|not enough) memory|bad_alloc", re.I
)
# SQLite, numpy, safetensors, Arrow and other processes pass on a full disk in words only.
_NO_SPACE = re.compile(
    r"no space left on device|not enough space on the disk|disk quota exceeded|file too large|"
    r"database or disk is full|disk I/O error|\d+ requested and \d+ written",
    re.I,
)
_WRONG_TENSOR = re.compile(r"\b(shapes?|sizes?|dimensions?|dtypes?|implemented for)\b", re.I)
_LESS_MEMORY = (
    "Lower data.samples or data.length, or set memory.limit to what is really free, so that a "
    "language model is streamed. If it was a GPU's memory, device=cpu also helps."
)
_MORE_SPACE = "Check the free space of the disks that hold `store`, `output` and the caches."


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy."""

    exit_code = 2


class MachineError(UserError):
    """The input is good, but the machine lacks something, such as room on a disk."""

    exit_code = 1


class MismatchError(UserError):
    """The runtime cannot load a file, or computes something else with it than we measured."""

    exit_code = 3


class GateError(UserError):
    """The run finished and wrote its output, but the result is past one of the user's limits."""

    exit_code = 3

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result  # that `pipeline.compress` would have returned


def suggestion(word: str, valid: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def gist(error: BaseException) -> str:
    """The first line of a library's message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed: in the error itself, or in one that it was raised over."""
    if error is None:
        return False
    reported = isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error))
    if reported or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return out_of_memory(error.__context__)


def out_of_space(error: BaseException | None) -> BaseException | None:
    """The first error that tells of a full disk: this one, or one that it was raised over."""
    if error is None:
        return None
    return out_of_space(error.__context__) or (error if _NO_SPACE.search(str(error)) else None)


@contextlib.contextmanager
def parsing(origin: object, remedy: str) -> Iterator[None]:
    """For code that takes a file's word for its own shape: a wrong key, type or size is damage."""
    try:
        yield
    except Exception as error:
        wrong_value = LookupError | TypeError | ValueError | AttributeError | ArithmeticError
        wrong_tensor = isinstance(error, RuntimeError) and _WRONG_TENSOR.search(gist(error))
        damage = isinstance(error, wrong_value | RecursionError) or wrong_tensor
        if not damage or isinstance(error, UserError) or out_of_memory(error):
            raise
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
    return outcome_of(work)[0]


def outcome_of(work: Callable[[], object]) -> tuple[int, str]:
    """Do the work, and turn what is not a bug into an exit code and a message, which it prints."""
    again = "Finished work is in the store: the same command resumes."
    try:
        with _noticing_interrupts():
            work()
    except Exception as error:
        if out_of_memory(error):
            message, code = f"error: out of memory ({gist(error)}). {_LESS_MEMORY} {again}", 1
        elif cause := out_of_space(error):
            message, code = f"error: a write failed ({gist(cause)}). {_MORE_SPACE} {again}", 1
        elif isinstance(error, UserError):
            message, code = f"error: {error}", error.exit_code
        elif isinstance(error, OSError):
            message, code = f"error: {error}. Check the path, its rights and free space. {again}", 1
        else:
            raise
    except KeyboardInterrupt:
        message, code = f"Interrupted. {again}", 130
    else:
        return 0, ""
    print(message, file=sys.stderr)
    return code, message
