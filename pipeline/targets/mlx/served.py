"""A folder in mlx-lm, which answers lm-eval's requests and is timed."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.support.errors import UserError
from pipeline.targets.mlx import runner
from pipeline.targets.stored import Pair
from pipeline.targets.timing import NEW_TOKENS, Speed


@dataclass(frozen=True)
class ServedFolder:
    name: str
    folder: Path

    def run(self, **requests: Any) -> Any:
        """None where MLX cannot start."""
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch, "requests.json")).write_text(json.dumps(requests), "utf-8")
            command = [sys.executable, "-P", runner.__file__, "answer", self.folder, file]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            if done.returncode == runner.UNAVAILABLE:
                return None
            if done.returncode:
                last = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
                raise UserError(
                    f"{self.name} failed on the folder ({last}). Lower objective.context, or leave "
                    "evaluate.tasks and evaluate.speed out."
                )
            return json.loads(file.read_bytes())

    def log_likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        return list(map(tuple, self.run(pairs=pairs)))

    def continued(
        self, prompts: Sequence[list[int]], count: int, until: Sequence[str]
    ) -> list[list[int]]:
        return self.run(prompts=prompts, count=count)

    def speed(self, prompt: list[int], runs: int) -> Speed:
        answers = self.run(timed=[prompt] * runs, count=NEW_TOKENS)
        readings, writings, peaks = zip(*answers, strict=True)
        return Speed(self.name, max(peaks) / 1e6, max(writings), max(readings))


def served_folder(folder: Path) -> ServedFolder | None:
    if not importlib.util.find_spec("mlx_lm"):
        return None
    served = ServedFolder(f"mlx-lm {importlib.metadata.version('mlx-lm')}", folder)
    return None if served.run() is None else served
