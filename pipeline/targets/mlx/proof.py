"""Hold mlx-lm to our reading of a folder."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.support.console import log
from pipeline.support.errors import MismatchError
from pipeline.support.machine import available_bytes
from pipeline.targets.mlx import runner
from pipeline.targets.mlx.checks import REMEDY
from pipeline.targets.stored import Outputs

_TOKENS = 8  # MLX multiplies slowly on a CPU
_TOLERANCE = 0.03  # of the median token, since a tie may send one to another expert


def prove_in_mlx(folder: Path, ours: Outputs, row: Tensor) -> str | None:
    """On a row's first token and its last few, which are text even where it holds a picture."""
    if not importlib.util.find_spec("mlx_lm"):
        return None
    runtime = f"mlx-lm {importlib.metadata.version('mlx-lm')}"
    ids = torch.cat([row[:1], row[1:][1 - _TOKENS :]])
    if (theirs := _logits_in_mlx(folder, ids, runtime)) is None:
        log.warning(f"{runtime} cannot start here, or lacks the memory, so it checks nothing.")
        return None
    if not (expected := ours({"input_ids": ids[None]})).isfinite().all():
        return None  # the measurement refuses such a file, and says why
    if not (error := _error(theirs, expected)) <= _TOLERANCE:
        raise MismatchError(
            f"In {runtime}, the folder's logits differ by {error:.1%} from those that its weights "
            f"give in transformers. {REMEDY}"
        )
    return runtime


def _logits_in_mlx(folder: Path, ids: Tensor, runtime: str) -> Tensor | None:
    """None where the machine is at fault, and not the folder."""
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    if 2 * size > available_bytes():  # its floats are widened to 32 bits
        return None
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "logits.npy")
        words = [runner.__file__, "logits", str(folder), str(output), *map(str, ids.tolist())]
        run = subprocess.run([sys.executable, "-P", *words], capture_output=True, text=True)
        if run.returncode < 0 or run.returncode == runner.UNAVAILABLE:
            return None
        if run.returncode:
            log.debug(run.stderr)
            last = run.stderr.strip().rpartition("\n")[2]
            raise MismatchError(f"{runtime} cannot run the folder ({last}). {REMEDY}")
        return torch.from_numpy(np.load(output))


def _error(theirs: Tensor, expected: Tensor) -> float:
    """Without what all of a token's logits share, which changes no prediction."""
    if theirs.shape != expected.shape:
        return torch.inf
    return float(((theirs - expected).std(-1) / expected.std(-1).clamp(min=1e-6)).median())
