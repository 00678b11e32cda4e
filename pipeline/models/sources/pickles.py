"""pytorch_model.bin and adapter_model.bin, read without running anything that they hold."""

import contextlib
import functools
import pickle
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pipeline.models.checkpoint import Checkpoint, StoredTensor
from pipeline.support.errors import UserError, gist, out_of_memory
from pipeline.support.notes import Note
from pipeline.support.tensorfiles import TYPE_NAMES


def unpickled(checkpoint: Checkpoint) -> Checkpoint:
    own = set(checkpoint.shards) - set(checkpoint.adapter.shards if checkpoint.adapter else ())
    files = sorted(file for file in own if file.suffix == ".bin")
    if not files:
        return checkpoint
    stored, notes = dict[str, StoredTensor](), checkpoint.notes
    for file in files:
        stored |= _listed(file)
    unmappable = {file for file in files if not zipfile.is_zipfile(file)}
    if unmappable:
        notes += (
            Note(
                f"{min(unmappable).name} has the format of torch before 1.6, which cannot be "
                "mapped, so one whole file is held in memory."
            ),
        )
    read_whole = functools.lru_cache(1)(_read)

    def load(keys: Sequence[str]) -> dict[str, Tensor]:
        tensors = {}
        for file in {stored[key].file for key in keys}:
            state = read_whole(file) if file in unmappable else _read(file)
            for key in keys:
                if stored[key].file == file:  # a copy, since pickled tensors may share their bytes
                    tensors[key] = state[key].detach().clone(memory_format=torch.contiguous_format)
        return tensors

    return replace(checkpoint, tensors=stored, reader=load, notes=notes)


def _listed(file: Path) -> dict[str, StoredTensor]:
    """No values are read: the file is mapped or, if it cannot be, its data is skipped."""
    with contextlib.nullcontext() if zipfile.is_zipfile(file) else torch.serialization.skip_data():
        state = _read(file)
    stored, first_keys = {}, dict[tuple[object, ...], str]()
    for key, tensor in state.items():
        shape, dtype = tuple(tensor.shape), TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
        first = first_keys.setdefault((tensor.data_ptr(), tensor.stride(), shape, dtype), key)
        stored[key] = StoredTensor(file, shape, dtype, same_as=None if first == key else first)
    return stored


def _read(file: Path) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise UserError(
            f"{file} is damaged, or holds more than tensors and would run code if it were loaded. "
            "Download it again or, if you trust it, load it yourself and save it as safetensors."
        ) from None
    except Exception as error:  # damage shows as almost any type
        if out_of_memory(error):
            raise
        raise UserError(f"{file} is damaged ({gist(error)}). Download or copy it again.") from None
    if not isinstance(state, dict) or not all(isinstance(t, Tensor) for t in state.values()):
        raise UserError(
            f"{file} is not a dict of tensors. Save the model again with `save_pretrained`."
        )
    return state
