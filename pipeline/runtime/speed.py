"""The speed of an export in the runtime that its target is for."""

from functools import partial
from pathlib import Path
from typing import Any

from pipeline.runtime.loading import load
from pipeline.targets.base import Target
from pipeline.targets.native.target import Native
from pipeline.targets.timing import Speed, writing_speed


def measure(target: Target, path: Path, batch: Any, runs: int) -> Speed | None:
    """As `Target.speed`. The packed runtime is built on the targets, so they cannot call it."""
    if isinstance(target, Native) and target.source.task.continues_text:
        return writing_speed("the packed runtime", partial(load, path), batch, runs)
    return target.speed(path, batch, runs)
