"""The GGUF container: a header of metadata records and tensor entries, then the tensors."""

import glob
import itertools
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from pipeline.support.errors import UserError, gist

Records = dict[str, bytes]  # by metadata key, the value's type and then the value, as stored
TensorInfo = tuple[str, tuple[int, ...], str]  # name, shape in torch's order, and ggml type

CONFIG_KEY = "bitbudget.config"  # config.json, from which `pipeline.load` builds the model
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
STOP_KEYS = ("eos", "eot", "eom", "fim_pad")  # llama.cpp ends a generation at the id in each


def row_order(architecture: str, parameter: str, rows: int, head_width: int) -> np.ndarray | None:
    """The source row at each place in the file, where they differ.

    transformers rotates a head's row i with row i + width/2; llama.cpp's llama rotates neighbours.
    """
    if architecture != "llama" or parameter.split(".")[-2] not in ("q_proj", "k_proj"):
        return None
    return np.arange(rows).reshape(-1, 2, head_width // 2).swapaxes(1, 2).flatten()


class _Reader(gguf.GGUFReader):
    """Steps over arrays. The stock reader takes seconds to make a view of each token."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
        at, data = orig_offs + 12, self.data.data
        if kind[0] != gguf.GGUFValueType.STRING:
            at += int(count[0]) * np.dtype(self.gguf_scalar_to_np[kind[0]]).itemsize
        else:
            for _ in range(int(count[0])):
                at += 8 + int.from_bytes(data[at : at + 8], "little")
                if at > len(data):
                    raise ValueError("it ends inside its header")
        return at - orig_offs, [kind, count], [], [gguf.GGUFValueType.ARRAY]

    def _build_fields(self, offs: int, count: int) -> int:
        self.metadata_end = super()._build_fields(offs, count)
        return self.metadata_end


def _opened(path: Path) -> _Reader:
    try:
        reader = _Reader(path)
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        raise UserError(
            f"{path} is not a whole GGUF file ({gist(error)}). Copy it again."
        ) from None
    if reader.byte_order != "I":
        raise UserError(f"{path} is for machines of the other byte order. Convert it again.")
    return reader


def part_path(whole: Path, number: int, count: int) -> Path:
    return whole.with_stem(f"{whole.stem}-{number + 1:05}-of-{count:05}")


def parts_of(path: Path) -> list[Path]:
    """The files of a GGUF, given any of its parts or the name that it would have in one piece."""
    if not path.exists():
        path = min(path.parent.glob(f"{glob.escape(path.stem)}-00001-of-*.gguf"), default=path)
    if not (match := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})", path.stem)):
        return [path]
    count = int(match[2])
    parts = [part_path(path.with_stem(match[1]), number, count) for number in range(count)]
    if lacking := [part.name for part in parts if not part.is_file()]:
        raise UserError(f"{path} needs {lacking[0]} beside it. Copy all of its parts.")
    return parts


class Container:
    """A GGUF file with all of its parts, opened for reading."""

    def __init__(self, path: Path) -> None:
        readers = {part: _opened(part) for part in parts_of(path)}
        self.path, self._reader = path, next(iter(readers.values()))
        self._tensors = {t.name: t for reader in readers.values() for t in reader.tensors}
        self._parts = {t.name: part for part, reader in readers.items() for t in reader.tensors}
        self.types = {name: t.tensor_type.name for name, t in self._tensors.items()}
        self.shapes = {name: tuple(t.shape.tolist()[::-1]) for name, t in self._tensors.items()}
        self.architecture = self.field("general.architecture")

    def field(self, key: str) -> Any:
        """A number or a string, or None."""
        fields = self._reader.fields
        return fields[key].contents() if key in fields else None

    def records(self) -> Records:
        fields = [f for f in self._reader.fields.values() if not f.name.startswith("GGUF.")]
        ends = [field.offset for field in fields[1:]] + [self._reader.metadata_end]
        return {
            field.name: self._reader.data[field.offset + len(_string(field.name)) : end].tobytes()
            for field, end in zip(fields, ends, strict=True)
        }

    def data(self, name: str) -> Tensor:
        """Flat: floats as such, other types as bytes. It has a mapping of its own, so that its
        pages leave the process when it does."""
        stored = self._tensors[name]
        mapped = np.memmap(
            self._parts[name], np.uint8, "c", stored.data_offset, int(stored.n_bytes)
        )
        return torch.from_numpy(mapped).view(FLOAT_TYPES.get(self.types[name], torch.uint8))


def block_of(kind: str) -> tuple[int, int]:
    """The values and the bytes in one block of a ggml type. A float is a block of one."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def size_bytes(kind: str, values: int) -> int:
    span, block_bytes = block_of(kind)
    return values // span * block_bytes


def aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def record(value: str | int) -> bytes:
    """A string or a uint32."""
    if isinstance(value, str):
        return struct.pack("<I", gguf.GGUFValueType.STRING) + _string(value)
    return struct.pack("<II", gguf.GGUFValueType.UINT32, value)


def number_of(stored: bytes) -> Any:
    """That of a record that is one number."""
    kind = gguf.GGUFValueType(int.from_bytes(stored[:4], "little"))
    return np.frombuffer(stored, _Reader.gguf_scalar_to_np[kind], offset=4).item()


def strings_of(stored: bytes) -> list[str]:
    """Those of a record that is a string or an array of them."""
    string, array = gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY
    heads = {struct.pack("<I", string): 4, struct.pack("<II", array, string): 16}  # and their ends
    at = next((end for head, end in heads.items() if stored.startswith(head)), len(stored))
    strings = []
    while at < len(stored):
        start, at = at + 8, at + 8 + int.from_bytes(stored[at : at + 8], "little")
        strings.append(stored[start:at].decode(errors="replace"))
    return strings


def header(records: Records, tensors: Sequence[TensorInfo]) -> bytes:
    """All that comes before the first tensor's data. Its size does not depend on the types."""
    parts = [struct.pack("<IIQQ", gguf.GGUF_MAGIC, gguf.GGUF_VERSION, len(tensors), len(records))]
    parts += [_string(key) + value for key, value in records.items()]
    sizes = (aligned(size_bytes(kind, math.prod(shape))) for _, shape, kind in tensors)
    offsets = itertools.accumulate(sizes, initial=0)
    for (name, shape, kind), offset in zip(tensors, offsets, strict=False):
        numbers = (len(shape), *shape[::-1], gguf.GGMLQuantizationType[kind], offset)
        parts.append(_string(name) + struct.pack(f"<I{len(shape)}QIQ", *numbers))
    whole = b"".join(parts)
    return whole.ljust(aligned(len(whole)), b"\0")


def projector_of(model: Path) -> Path:
    """The file beside a vision-language model's that holds its tower."""
    stem = re.sub(r"-\d{5}-of-\d{5}$", "", model.stem)
    return model.with_name("mmproj.gguf" if stem == "model" else f"mmproj-{stem}.gguf")


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
