"""Named tensors on disk, as safetensors: atomic, and never pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline.errors import UserError
from pipeline.files import atomic, check_format


def file_metadata(header: Any = None) -> dict[str, str]:
    """Always one entry: safetensors writes several in an order that differs between runs."""
    if header is None:
        return {"format": "pt"}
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
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in names or file.keys()}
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


def load_tensor(path: Path, name: str) -> Tensor:
    return load_tensors(path, name)[name]
