"""The command: Hydra in, a typed config out."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pipeline import console
from pipeline.config import CONF, parse_config, resolved
from pipeline.errors import exit_code_of
from pipeline.overrides import tidy
from pipeline.stages import sweep


def _job(composed: DictConfig) -> None:
    """One run, or one job of a sweep, perhaps in a worker process."""
    console.configure()
    about = HydraConfig.get()
    in_sweep = about.mode == RunMode.MULTIRUN

    def work() -> None:
        config = parse_config(resolved(composed), Path(about.runtime.cwd))
        from pipeline.stages.job import run_job

        if in_sweep:
            launcher: Any = about.launcher
            overrides = list(about.overrides.task)
            sweep.run_one(config, about.job.num, overrides, launcher.get("n_jobs", 1), run_job)
        else:
            run_job(config)

    code = exit_code_of(work)
    if in_sweep:
        sweep.record_exit(about.job.num, code)
    if code and (not in_sweep or code == 130):
        sys.exit(code)


def _command() -> None:
    if sys.argv[1:] == ["fetch-converter"]:
        from pipeline.targets.gguf_converter import fetch

        print(f"llama.cpp's converter is in {fetch()}")
        return
    sys.argv[1:] = tidy(sys.argv[1:])
    entry: Callable[[], None] = hydra.main(str(CONF), "config", version_base="1.3")(_job)
    with tempfile.TemporaryDirectory(prefix="bitbudget-") as folder:
        os.environ[sweep.FOLDER_VARIABLE] = folder
        entry()
        sweep.conclude(Path(folder))


def main() -> None:
    console.configure()
    sys.exit(exit_code_of(_command))


if __name__ == "__main__":
    main()
