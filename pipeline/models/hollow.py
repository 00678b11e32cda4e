"""Copies of the hub's weight files that have only their headers, which is all that a dry run reads.

A hollow copy is a sparse file of the full size, so every reader of weights takes it as it is.
"""

import io
import json
import math
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

from pipeline.support.errors import UserError

_GGUF_STRING, _GGUF_ARRAY = 8, 9
_GGUF_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def copy_header(repository: str, commit: str, name: str, folder: Path) -> None:
    """Nothing is written if the repository has no such file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import RemoteEntryNotFoundError

    url, path = hf_hub_url(repository, name, revision=commit), folder / name
    try:
        metadata = get_hf_file_metadata(url)
    except RemoteEntryNotFoundError:
        return
    assert metadata.size is not None and metadata.etag
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        copy.truncate(metadata.size)
        remote = _Mirrored(url, metadata.size, copy)
        buffered = io.BufferedReader(remote, min(4096 + metadata.size // 1000, 2**20))
        if path.suffix == ".gguf":
            _read_gguf_header(buffered)
        elif path.suffix == ".safetensors":
            _read_safetensors_header(remote)
        elif buffered.peek().startswith(b"PK"):
            _read_zip_header(buffered, copy)
        else:
            _read_pickles(buffered)
    _digest_file(path).write_text(metadata.etag, "utf-8")


def whole_sha256(path: Path) -> str | None:
    """Of the hub's file, if this is a hollow copy of it."""
    return _digest_file(path).read_text("utf-8") if _digest_file(path).is_file() else None


def _digest_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.whole-sha256")


class _Mirrored(io.RawIOBase):
    """A file on the hub. Whatever is read from it goes to the same place in `copy`."""

    def __init__(self, url: str, size: int, copy: IO[bytes]) -> None:
        self._url, self._size, self._copy, self._position = url, size, copy, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}"}
        with get_session().stream("GET", self._url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise UserError(
                    f"The hub does not serve parts of {self._url}. Fetch the model with "
                    "`hf download`, and repeat the dry run."
                )
            data = response.read()
        buffer[: len(data)] = data
        self._copy.seek(start)
        self._position += self._copy.write(data)
        return len(data)


def _read_safetensors_header(file: io.RawIOBase) -> None:
    (length,) = struct.unpack("<Q", file.read(8))
    for key, entry in json.loads(file.read(length)).items():
        if ".quant_state." in key:  # bitsandbytes keeps each weight's shape in such a tensor
            start, stop = entry["data_offsets"]
            file.seek(8 + length + start)
            file.read(stop - start)


def _read_zip_header(file: IO[bytes], copy: IO[bytes]) -> None:
    """torch's archive has a pickle, and each tensor's bytes in a member under data/."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        for member in members:
            if "/data/" in member.filename:  # made from the index, which saves a request
                copy.seek(member.header_offset)
                copy.write(member.FileHeader())
        for member in members:
            if "/data/" not in member.filename:
                archive.read(member)


def _read_pickles(file: IO[bytes]) -> None:
    """Before 1.6, torch wrote five pickles and then the tensors' bytes. None is run here."""
    for _ in range(5):
        list(pickletools.genops(file))


def _read_gguf_header(file: IO[bytes]) -> None:
    def number(code: str) -> int:
        return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]

    def value(kind: int) -> bytes:
        if kind == _GGUF_ARRAY:
            kind, count = number("I"), number("Q")
            return b"".join(value(kind) for _ in range(count))
        return file.read(number("Q") if kind == _GGUF_STRING else _GGUF_VALUE_BYTES[kind])

    if not file.read(8).startswith(b"GGUF"):  # and the version
        return
    tensors, keys = number("Q"), number("Q")
    metadata = {value(_GGUF_STRING): value(number("I")) for _ in range(keys)}
    tables = []  # RoPE's factors are settings that are stored as tensors of at most 4 bytes a value
    for _ in range(tensors):
        name, sides = value(_GGUF_STRING), [number("Q") for _ in range(number("I"))]
        _, offset = number("I"), number("Q")
        if name.startswith(b"rope_"):
            tables.append((offset, 4 * math.prod(sides)))
    alignment = int.from_bytes(metadata.get(b"general.alignment", b""), "little") or 32
    start = file.tell() + -file.tell() % alignment
    for offset, size in tables:
        file.seek(start + offset)
        file.read(size)
