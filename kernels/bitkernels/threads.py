"""Threads for the serial kernels that release the GIL.

numba's own parallel loops abort the process on some platforms if two threads start them at once.
These may be called from any number of threads.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba

_LEAST_VALUES = 1 << 15  # that are worth waking a thread for


def share_rows(
    kernel: Callable[..., None], rows: int, cols: int, tile: int, *arguments: Any
) -> None:
    """Call `kernel(start, stop, *arguments)` on runs of whole tiles that cover the rows.

    The main thread shares them out among as many threads as numba is set to use. Any other thread
    does them all itself, since it is likely to be one of a pool that fills the cores already.
    """
    count = min(rows * cols // _LEAST_VALUES, rows // tile)
    if count < 2 or threading.current_thread() is not threading.main_thread():
        return kernel(0, rows, *arguments)
    size = tile * -(-rows // (tile * min(count, numba.get_num_threads())))
    others = [
        _pool(os.getpid()).submit(kernel, start, min(start + size, rows), *arguments)
        for start in range(size, rows, size)
    ]
    kernel(0, min(size, rows), *arguments)
    for other in others:
        other.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a forked child inherits none of the threads."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)
