"""What the user sees while waiting: our own log and progress bars, and nothing from libraries."""

import contextlib
import io
import logging
import os
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

from pipeline.support import memory

T = TypeVar("T")

Listener = Callable[[str, int, int], object]  # what is being done, steps done, steps in all

log = logging.getLogger("bitbudget")
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)

# Read by the libraries as they are imported. The user's own settings win.
_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # torch, numba and OpenBLAS take turns on the same cores, so idle threads must sleep.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "15000",  # but not between two of torch's calls: waking one takes longer
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "THP_MEM_ALLOC_ENABLE": "1",  # large tensors get huge pages, and so far fewer page faults
}


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def configure() -> None:
    """Set the process up as a command. Call it before the heavy imports."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    memory.reuse_pages()
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    log.handlers = [_AboveBars()]
    log.setLevel(logging.INFO)
    log.propagate = False


class _Lines:
    """Turns a bar's redraws into plain lines, for a log file."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(items: Iterable[T], what: str, status: Sequence[str] = ("",)) -> Iterable[T]:
    """A bar with the time left. Quick loops show none, and a log file gets few lines.

    It ends with the one text in `status`, which the loop may replace.
    """
    if listener := _listener.get():
        return _reported(items, what, listener)
    options: dict[str, Any] = {"delay": 1}
    if not sys.stderr.isatty():
        options = {"file": _Lines(), "position": 0, "delay": 10, "mininterval": 10, "ascii": " #"}
    layout = "{desc}: {percentage:3.0f}%|{bar:24}| {n}/{total}, {remaining} left{postfix[0]}"
    return tqdm(
        items, desc=what, leave=False, maxinterval=60, bar_format=layout, postfix=status, **options
    )


def _reported(items: Iterable[T], what: str, listener: Listener) -> Iterator[T]:
    listed = list(items)
    for done, item in enumerate(listed):
        listener(what, done, len(listed))
        yield item
    listener(what, len(listed), len(listed))


@contextlib.contextmanager
def reporting_to(listener: Listener | None) -> Iterator[None]:
    """Show no bars. Tell the listener instead, if there is one."""
    token = _listener.set(listener or (lambda what, done, total: None))
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hide the progress bars of a library that has no switch for them."""
    with contextlib.redirect_stderr(io.StringIO()):
        yield


def shell_command(words: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def megabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes >= 1e6 else f"{size_bytes / 1e3:,.1f} kB"
