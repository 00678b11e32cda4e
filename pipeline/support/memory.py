"""Ways to keep a process small."""

import contextlib
import ctypes
import math
from collections.abc import Sequence

_CHUNK_VALUES = 1 << 22
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def chunks(shape: Sequence[int], values: int = _CHUNK_VALUES) -> list[slice]:
    """Runs of rows to work on. They never depend on the memory budget, so results do not either."""
    step = math.ceil(shape[0] / (math.ceil(math.prod(shape) / values) or 1)) or 1
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def reuse_pages() -> None:
    """Or glibc hands back a batch's activations, and faults their pages in again for the next."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_THRESHOLD, 1 << 24)
        mallopt(_M_TRIM_THRESHOLD, 1 << 27)


def trim() -> None:
    """glibc keeps freed memory until it is told."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
