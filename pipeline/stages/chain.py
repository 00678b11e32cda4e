"""The table of stages. Each has `key(run)` and `execute(run)`, which returns its store folder."""

import time

from pipeline.config import Stage
from pipeline.console import log
from pipeline.stages import calibrate, evaluate, quantize, search, sensitivity
from pipeline.stages.run import Run

STAGES = {
    "calibrate": calibrate,
    "sensitivity": sensitivity,
    "search": search,
    "quantize": quantize,
    "evaluate": evaluate,
}


def advance(run: Run, last: Stage) -> dict[str, float]:
    """Run the stages up to `last`, and return the seconds that each took."""
    seconds = {}
    for name, stage in STAGES.items():
        # With a saved table, calibration waits for the first stage that needs it, if any does.
        if name != "calibrate" or last == name or not run.given_table:
            started = time.monotonic()
            reused = run.store.path(name, stage.key(run)).is_dir()
            stage.execute(run)
            seconds[name] = time.monotonic() - started
            log.info(f"{name}: " + ("reused" if reused else f"done in {seconds[name]:.0f} s"))
        if name == last:
            break
    return seconds
