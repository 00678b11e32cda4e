"""A pass over the blocks that carries on from the last one it finished."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pipeline import memory
from pipeline.console import log, progress
from pipeline.tensorfiles import load_tensors, save_tensors

_FILE = "progress.safetensors"


def resumable(
    folder: Path,
    what: str,
    blocks: Sequence[int],
    start: Callable[[], dict[str, Tensor]],
    step: Callable[[int, dict[str, Tensor]], None],
) -> dict[str, Tensor]:
    """Call `step` for each block on the float32 tensors from `start`, which it changes in place."""
    path = folder / _FILE
    if path.exists():
        state = {name: memory.floats(tensor) for name, tensor in load_tensors(path).items()}
        done = int(state.pop("done"))
        log.info(f"{what}: resuming after {done} of {len(blocks)} blocks")
    else:
        state, done = start(), 0
    for block in progress(blocks[done:], what):
        step(block, state)
        memory.tidy()
        done += 1
        save_tensors(path, state | {"done": torch.tensor(done)})
    return state


def forget_progress(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


def block_file(folder: Path, block: int | None, suffix: str = ".safetensors") -> Path:
    return folder / f"{'ends' if block is None else f'block-{block}'}{suffix}"
