"""What the benchmarks share: their arguments, timed commands, and results that survive a stop."""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pipeline.support.files import read_json, write_json

if TYPE_CHECKING:
    from pipeline.engine.job import Job

Record = dict[str, Any]

# Taken before `console.configure`, whose thread settings would slow a peer down.
_ENVIRONMENT = dict(os.environ)
PEERS = Path(__file__).with_name("peers")


def arguments(description: str | None, scored: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--calibration", type=Path, required=True, help="text to calibrate on")
    parser.add_argument("--work", type=Path, required=True, help="folder for files and results")
    parser.add_argument("--only", nargs="*", help="the steps to run; by default all that are left")
    if scored:
        parser.add_argument("--evaluation", type=Path, required=True, help="text to score on")
        parser.add_argument(
            "--scorer",
            type=Path,
            default=Path(__file__).with_name("score.py"),
            help="a script with the arguments and output of score.py",
        )
    return parser


def job_with(overrides: list[str]) -> "Job":
    """The heavy imports wait until here, since not every benchmark needs them."""
    from pipeline.cli.overrides import config_from
    from pipeline.cli.run import find_model
    from pipeline.stages.inputs import job_of

    config = config_from(overrides)
    return job_of(config, find_model(config))


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The quickest of several calls, so the first can compile and fill caches."""
    return min(timeit.repeat(work, number=1, repeat=repeats))


def show(rows: Any) -> None:
    """A list of records, or records by name."""
    rows = {k: v for k, v in rows.items() if v} if isinstance(rows, dict) else [*filter(None, rows)]
    if not rows:
        return
    frame = pd.DataFrame.from_dict(rows, "index") if isinstance(rows, dict) else pd.DataFrame(rows)
    print(frame.to_string(index=isinstance(rows, dict), float_format="{:.4g}".format), flush=True)


def answer(*command: object) -> Record:
    """The JSON on the last line that a command prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=_ENVIRONMENT)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


class Bench:
    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self.args, self.work = args, args.work.resolve()
        self.folder = self.work / name
        self.folder.mkdir(parents=True, exist_ok=True)

    def step(self, name: str, measure: Callable[[], Record]) -> Record:
        """A step's record, measured unless the work folder has it. Empty if it is left out."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            if self.args.only is not None and name not in self.args.only:
                return {}
            print(f"running {name}", file=sys.stderr, flush=True)
            write_json(path, measure())
        return read_json(path)

    def timed(self, command: Sequence[object]) -> Record:
        """Wall time and peak resident memory."""
        log, started = self.folder / "log.txt", time.monotonic()
        with log.open("a") as file:
            process = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=_ENVIRONMENT
            )
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{command[0]} failed: see {log}")
        unit = 1 if sys.platform == "darwin" else 1024
        return {"seconds": time.monotonic() - started, "peak_bytes": usage.ru_maxrss * unit}

    def compress(
        self, name: str, *overrides: str, store: str = "store", model: bool = True
    ) -> Record:
        places = [f"output={self.folder / name}", f"store={self.work / store}"]
        given = [f"model.path={self.args.model}"] * model
        return self.timed([sys.executable, "-m", "pipeline", *given, *overrides, *places])

    @property
    def text(self) -> str:
        return f"data.path={self.args.calibration.resolve()}"

    def score(self, name: str, checkpoint: Path, *options: object) -> Record:
        def measure() -> Record:
            command = [sys.executable, self.args.scorer, self.args.model, checkpoint]
            scores = answer(*command, "--text", self.args.evaluation, *options)
            return {key: scores[key] for key in ("bytes", "kl", "top1", "ppl")}

        return self.step(f"{name}-score", measure)
