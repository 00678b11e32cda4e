"""Cut a GGUF into parts, as llama.cpp's own `llama-gguf-split` names and numbers them."""

import math
import struct
from pathlib import Path

import gguf
import torch

from pipeline.support.errors import UserError
from pipeline.targets.gguf_container import (
    Container,
    Records,
    aligned,
    header,
    part_path,
    size_bytes,
)

PART_BYTES = 160  # at most what a part adds: its header, three keys and their padding


def split(path: Path, most_bytes: int) -> None:
    """Replace the file by parts of at most this size, unless it is within it."""
    if path.stat().st_size <= most_bytes:
        return
    whole = Container(path)
    parts = _parts(whole, most_bytes)
    for number, names in enumerate(parts):
        records = _numbering(number, len(parts), len(whole.types))
        infos = [(name, whole.shapes[name], whole.types[name]) for name in names]
        with part_path(path, number, len(parts)).open("wb") as file:
            file.write(header(records if number else whole.records() | records, infos))
            for data in map(whole.data, names):
                file.write(data.view(torch.uint8).numpy().data)
                file.write(bytes(aligned(data.nbytes) - data.nbytes))
    del whole, data  # Windows removes no file that is mapped
    path.unlink()


def _parts(whole: Container, most_bytes: int) -> list[list[str]]:
    """The first also holds all the metadata."""
    parts, used = [list[str]()], len(header(whole.records(), [])) + PART_BYTES
    for name, shape in whole.shapes.items():
        kind = whole.types[name]
        entry = 24 + len(name.encode()) + 8 * len(shape)
        size = entry + aligned(size_bytes(kind, math.prod(shape)))
        if (least := max(size + PART_BYTES, used)) > most_bytes:
            raise UserError(
                f"target.split_bytes={most_bytes} is too small, since neither a tensor nor the "
                f"metadata can be cut. One of them takes {least:,} bytes. Raise it."
            )
        if used + size > most_bytes:
            parts.append([])
            used = PART_BYTES
        parts[-1].append(name)
        used += size
    return parts


def _numbering(number: int, count: int, tensors: int) -> Records:
    keys, types = gguf.Keys.Split, gguf.GGUFValueType
    return {
        keys.LLM_KV_SPLIT_NO: struct.pack("<IH", types.UINT16, number),
        keys.LLM_KV_SPLIT_COUNT: struct.pack("<IH", types.UINT16, count),
        keys.LLM_KV_SPLIT_TENSORS_COUNT: struct.pack("<Ii", types.INT32, tensors),
    }
