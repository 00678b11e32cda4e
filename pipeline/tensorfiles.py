"""Named tensors on disk, as safetensors: atomic, and never pickled."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline.errors import UserError
from pipeline.files import atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode  # safetensors makes its files private to their owner
        try:
            dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(dense, scratch, metadata={"format": "pt"})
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


def load_tensor(path: Path, name: str) -> Tensor:
    return load_tensors(path, name)[name]
