"""Named tensors on disk, as safetensors: atomic, and never pickled."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline.support.errors import UserError
from pipeline.support.files import atomic, check_format

Slot = tuple[str, tuple[int, ...]]  # a stored tensor's type, as safetensors names it, and shape
TensorCache = MutableMapping[str, dict[str, Tensor]]  # a dict, or a `TensorFolder`

TYPES = {  # in the order in which safetensors lays them out
    "I64": torch.int64,
    "F64": torch.float64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def slot_bytes(slot: Slot) -> int:
    return TYPES[slot[0]].itemsize * math.prod(slot[1])


def data_bytes(slots: Mapping[str, Slot]) -> int:
    return sum(map(slot_bytes, slots.values()))


def index_bytes(slots: Mapping[str, Slot], file_bytes: int) -> int:
    """At most what these tensors add to the header of a file that is no larger than this."""
    return sum(
        len(_json({name: {"dtype": dtype, "shape": shape, "data_offsets": [file_bytes] * 2}}))
        for name, (dtype, shape) in slots.items()
    )


def file_size(slots: Mapping[str, Slot], header: Any = None) -> int:
    return len(file_head(slots, header)[0]) + data_bytes(slots)


def stream_tensors(
    path: Path, slots: Mapping[str, Slot], tensors: Iterable[tuple[str, Tensor]], header: Any = None
) -> None:
    """The file that `save_tensors` would write, with one tensor in memory at a time."""
    head, index = file_head(slots, header)
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(head)
        for name, tensor in tensors:
            assert (tensor.dtype, tensor.shape) == (TYPES[slots[name][0]], slots[name][1]), name
            file.seek(len(head) + index.pop(name)["data_offsets"][0])
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        assert list(index) == ["__metadata__"], "a tensor was not written"


def file_head(slots: Mapping[str, Slot], header: Any) -> tuple[bytes, dict[str, Any]]:
    """As safetensors lays a file out: by type and then name, with the index padded to 8 bytes."""
    index: dict[str, Any] = {"__metadata__": file_metadata(header)}
    end, types = 0, list(TYPES)
    for name in sorted(slots, key=lambda name: (types.index(slots[name][0]), name)):
        start, end = end, end + slot_bytes(slots[name])
        dtype, shape = slots[name]
        index[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = _json(index)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, index


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def file_metadata(header: Any = None) -> dict[str, str]:
    """Always one entry: safetensors writes several in an order that differs between runs.

    `header` is one of our formats', or else the name of the framework that the file is for.
    """
    if header is None or isinstance(header, str):
        return {"format": header or "pt"}
    return {"bitbudget": json.dumps(header, separators=(",", ":"))}


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Any = None) -> None:
    """`header` is a JSON value that names one of our formats and its version."""
    with atomic(path) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode  # safetensors makes its files private to their owner
        try:
            dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(dense, scratch, metadata=file_metadata(header))
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        scratch.chmod(usual_mode)


def load_tensors(path: Path, *names: str) -> dict[str, Tensor]:
    """The named tensors, or all of them."""
    with _opened(path) as file:
        tensors = {name: file.get_tensor(name) for name in names or file.keys()}
    # Windows neither renames nor removes a file while a tensor maps it.
    return (
        {name: tensor.clone() for name, tensor in tensors.items()} if os.name == "nt" else tensors
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(
            f"{path} is damaged or missing ({error}). If it is in the store, delete its folder "
            "and run again."
        ) from None


def read_header(path: Path, name: str, version: int) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("bitbudget", "null"))
    except (SafetensorError, OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} ({error}). Give a whole {name} file.") from None
    check_format(header, name, version, path)
    return header


def load_with_header(
    path: Path, name: str, version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    header = read_header(path, name, version)
    return load_tensors(path), header


def tensor_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return file.keys()


def load_tensor(path: Path, name: str) -> Tensor:
    return load_tensors(path, name)[name]


def tensors_digest(batches: Iterable[Mapping[str, Tensor]]) -> str:
    sha256 = hashlib.sha256()
    for name, tensor in (item for batch in batches for item in sorted(batch.items())):
        sha256.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha256.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return sha256.hexdigest()[:20]


class TensorFolder(MutableMapping[str, dict[str, Tensor]]):
    """A dict of named tensors whose entries are files, which several processes can fill."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, name: str) -> Path:
        return self._folder / f"{quote(name, safe='@+')}.safetensors"

    def __contains__(self, name: object) -> bool:
        return self._file(str(name)).exists()

    def __getitem__(self, name: str) -> dict[str, Tensor]:
        if name not in self:
            raise KeyError(name)
        return load_tensors(self._file(name))

    def __setitem__(self, name: str, tensors: dict[str, Tensor]) -> None:
        save_tensors(self._file(name), tensors)

    def __delitem__(self, name: str) -> None:
        self._file(name).unlink()

    def __iter__(self) -> Iterator[str]:
        return (unquote(file.stem) for file in self._folder.glob("*.safetensors"))

    def __len__(self) -> int:
        return sum(1 for _ in self)
