"""Examples that are tensors already, in .npy or safetensors files."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.data.places import data_files, suffix
from pipeline.errors import UserError, gist


def holds_arrays(place: Path) -> bool:
    return all(suffix(file) in (".npy", ".safetensors") for file in data_files(place))


def array_rows(place: Path, main: str, rows: int) -> dict[str, Tensor]:
    """The first rows of each field. A file's only array is the field `main`."""
    parts: list[dict[str, Tensor]] = []
    for file in data_files(place):
        if (wanted := rows - sum(len(part[main]) for part in parts)) > 0:
            parts.append(_read(file, main, wanted))
    if len({tuple((k, v.shape[1:]) for k, v in part.items()) for part in parts}) > 1:
        raise UserError(f"The arrays in {place} differ in their names or shapes. Make them alike.")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _read(file: Path, main: str, rows: int) -> dict[str, Tensor]:
    try:
        if suffix(file) == ".npy":
            array = np.load(file, mmap_mode="r", allow_pickle=False)[:rows]
            found = {main: torch.tensor(array.astype(array.dtype.newbyteorder("=")))}
        else:
            with safe_open(file, "pt") as opened:
                views = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                found = {k: view[: min(rows, view.get_shape()[0])] for k, view in views.items()}
    except (ValueError, TypeError, EOFError, IndexError, TokenError, SafetensorError) as error:
        raise UserError(
            f"{file} is not an array of numbers ({gist(error)}). Save it again."
        ) from None
    if len(found) == 1:
        found = {main: next(iter(found.values()))}
    if main not in found or len({len(tensor) for tensor in found.values()}) > 1:
        raise UserError(
            f"{file} holds {', '.join(found)}. It needs {main}, and equally many rows of each."
        )
    return {k: v.float() if v.is_floating_point() else v.long() for k, v in found.items()}
