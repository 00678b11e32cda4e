"""What the GGUF writer and its reader share."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pipeline.errors import UserError, gist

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


def open_gguf(path: Path) -> gguf.GGUFReader:
    try:
        return _Reader(path)
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        raise UserError(
            f"{path} is not a whole GGUF file ({gist(error)}). Copy it again."
        ) from None
