"""Time a file in llama-bench, on the devices that its build has."""

import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

from pipeline.support.errors import UserError
from pipeline.targets.llamacpp import programs
from pipeline.targets.timing import NEW_TOKENS, Speed

_POLL_SECONDS = 0.05


def bench_speed(path: Path, tokens: int, writes: bool, runs: int) -> Speed | None:
    """After a prompt of so many `tokens`. None where llama-bench is not installed."""
    if not programs.is_installed(programs.TIMES):
        return None
    work = ("-n", min(NEW_TOKENS, tokens)) if writes else ("-n", 0, "-embd", 1)
    options = ("-p", tokens, *work, "-r", runs, "-t", torch.get_num_threads(), "-o", "json")
    printed, peak = _watched([programs.TIMES, "-m", path, *options])
    tests = json.loads(printed)
    reading, *writing = (max(test["samples_ts"]) for test in tests)
    name = f"llama.cpp ({tests[0]['backends']})"
    if writes:
        return Speed(name, peak / 1e6, writing[0], reading)
    return Speed(name, peak / 1e6, rows_per_second=reading / tokens)


def _watched(command: list[object]) -> tuple[str, int]:
    """What it prints, and its most resident bytes. The system's own peak would count ours in."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as said,
        psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=said,
            text=True,
            env=programs.environment(),
        ) as process,
    ):
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(_POLL_SECONDS)
        if process.returncode:
            said.seek(0)
            cause = programs.cause(said.read(), process.returncode)
            raise UserError(f"{programs.TIMES} cannot run the file ({cause}). Update llama.cpp.")
        return process.stdout.read(), peak
