"""Examples that are tensors already, in .npy or safetensors files."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.data.places import ARRAYS, suffix
from pipeline.data.sources import Source
from pipeline.support.errors import UserError, gist

_ROWS_AT_ONCE = 64


def holds_arrays(source: Source) -> bool:
    return bool(source.files) and all(suffix(file) in ARRAYS for file in source.files)


def array_batches(source: Source, main: str) -> Iterator[dict[str, Tensor]]:
    """A few rows of each field at a time. A file's only array is the field `main`."""
    layouts = set()
    for file in source.files:
        source.record("files", file)
        for start in count(0, _ROWS_AT_ONCE):
            batch = _read(file, main, slice(start, start + _ROWS_AT_ONCE))
            layouts.add(tuple((name, rows.shape[1:]) for name, rows in batch.items()))
            if len(layouts) > 1:
                raise UserError(
                    f"The arrays in {source.name} differ in their names or shapes. Make them alike."
                )
            if not len(batch[main]):
                break
            source.record("fields", *batch)
            yield batch


def _read(file: Path, main: str, rows: slice) -> dict[str, Tensor]:
    try:
        if suffix(file) == ".npy":
            array = np.load(file, mmap_mode="r", allow_pickle=False)[rows]
            batch = {main: torch.tensor(array.astype(array.dtype.newbyteorder("=")))}
        else:
            with safe_open(file, "pt") as opened:  # mapped, so only these rows are read
                batch = {k: opened.get_tensor(k)[rows].clone() for k in opened.keys()}  # noqa: SIM118
    except (ValueError, TypeError, EOFError, IndexError, TokenError, SafetensorError) as error:
        raise UserError(
            f"{file} is not an array of numbers ({gist(error)}). Save it again."
        ) from None
    if len(batch) == 1:
        batch = {main: next(iter(batch.values()))}
    if main not in batch or len({len(tensor) for tensor in batch.values()}) > 1:
        raise UserError(
            f"{file} holds {', '.join(batch)}. It needs {main}, and equally many rows of each."
        )
    return {k: v.float() if v.is_floating_point() else v.long() for k, v in batch.items()}
