"""numba kernels on plain arrays. `reference` holds the plain twin of each."""

import atexit
import logging
import os
import shutil
import tempfile

import numba


def _ensure_cache() -> None:
    """numba refuses to define a cached function if it has no folder to write to."""
    try:
        numba.njit(cache=True)(_ensure_cache)  # looks for the folder, and compiles nothing
    except RuntimeError:
        # A private folder, because numba runs whatever it finds in its cache.
        folder = os.environ["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(prefix="bitkernels-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        numba.config.reload_config()
        logging.getLogger(__name__).warning(
            "There is no folder to keep compiled kernels in, so each run compiles them again. "
            "Set NUMBA_CACHE_DIR to a folder that you can write to."
        )


_ensure_cache()
