"""The command: Hydra in, a typed config out."""

import argparse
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

from pipeline import __version__
from pipeline.cli import profile, stage, store
from pipeline.cli.init import init
from pipeline.cli.overrides import config_from, quoted, resolved, tidy
from pipeline.stages import multirun
from pipeline.stages.config import parse_config
from pipeline.support import console
from pipeline.support.errors import UserError, exit_code_of, suggestion
from pipeline.support.settings import CONF


def _job(composed: DictConfig) -> None:
    """One run, or one job of a multirun, perhaps in a worker process."""
    console.configure()
    about = HydraConfig.get()
    is_multirun, overrides = about.mode == RunMode.MULTIRUN, list(about.overrides.task)

    def work() -> None:
        config = parse_config(resolved(composed), Path(about.runtime.cwd))
        from pipeline.cli.run import run_job

        if is_multirun:
            launcher: Any = about.launcher
            multirun.run_one(config, about.job.num, overrides, launcher.get("n_jobs", 1), run_job)
        else:
            run_job(config)

    if is_multirun:
        code, reason = multirun.job_outcome(work)
        multirun.record_exit(about.job.num, overrides, code, reason)
    else:
        code = exit_code_of(work)
    if code and (not is_multirun or code == 130):
        sys.exit(code)


def _compare(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget compare")
    parser.add_argument("original", help="a Hugging Face name or a folder")
    parser.add_argument("files", nargs="+", help="GGUF or ONNX files, or models' folders")
    parser.epilog = "Keys such as data.report_path=my.txt may follow. They choose the rows."
    words, overrides = _without_overrides(arguments)
    args = parser.parse_args(words)
    config = config_from([*overrides, f"model.path={quoted(args.original)}"])
    from pipeline.cli.compare import run_compare

    run_compare(config, args.files)


def _init(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget init")
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.epilog = "Keys such as model.path=NAME may follow. They go into params.yaml."
    words, overrides = _without_overrides(arguments)
    init(parser.parse_args(words).folder, overrides)


def _without_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """A file may have `=` in its name too."""
    overrides = [word for word in arguments if "=" in word and not Path(word[:200]).exists()]
    return [word for word in arguments if word not in overrides], overrides


def _fetch_converter(arguments: list[str]) -> None:
    argparse.ArgumentParser("bitbudget fetch-converter").parse_args(arguments)
    from pipeline.targets.llamacpp.converter import fetch

    print(f"llama.cpp's converter is in {fetch()}")


SUBCOMMANDS: dict[str, Callable[[list[str]], None]] = {
    "compare": _compare,
    "init": _init,
    "stage": stage.main,
    "fetch-converter": _fetch_converter,
    "store": store.main,
    "profile": profile.main,
}


def _command() -> None:
    first, *rest = sys.argv[1:] or ["-"]
    if "--version" in (first, *rest):
        print(f"bitbudget {__version__}")
        return
    if first in SUBCOMMANDS:
        SUBCOMMANDS[first](rest)
        return
    if "=" not in first and not first.startswith(("-", "~")):
        raise UserError(
            f"Unknown subcommand {first!r}.{suggestion(first, SUBCOMMANDS)} Choose from "
            f"{', '.join(SUBCOMMANDS)}, or write a setting as KEY=VALUE."
        )
    sys.argv[1:] = tidy(sys.argv[1:])
    entry: Callable[[], None] = hydra.main(str(CONF), "config", version_base="1.3")(_job)
    with tempfile.TemporaryDirectory(prefix="bitbudget-") as folder:
        os.environ[multirun.FOLDER_VARIABLE] = folder
        entry()
        multirun.conclude(Path(folder))


def main() -> None:
    console.configure()
    sys.exit(exit_code_of(_command))
