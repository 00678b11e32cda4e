"""Where a model's tensors lie in a GGUF file. The writer and the reader both follow this map."""

import base64
import json
import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.support.errors import parsing
from pipeline.support.files import check_format

TRACE_KEY, FORMAT, VERSION = "bitbudget.trace", "bitbudget-trace", 1
_MOST_TRACE_BYTES = 1 << 28
TOWERS = re.compile(r"vis(ion|ual)|audio|projector|connector")  # no part of the model's own file

_Function = Callable[[Tensor], Tensor]
# What llama.cpp's converter may do to a small tensor's values, and how to undo it.
TRANSFORMS: dict[str, tuple[_Function, _Function]] = {
    "none": (lambda x: x, lambda y: y),
    "plus one": (lambda x: x + 1, lambda y: y - 1),  # Gemma's norms
    "minus exp": (lambda x: -x.exp(), lambda y: (-y).log()),  # a state-space block's decay
}


@dataclass(frozen=True)
class Index:
    """Integers, as nested runs: each start is followed through every (count, step) in turn.

    Converters reshape, slice and join, so a million rows take a few numbers.
    """

    starts: Sequence[int]
    runs: Sequence[Sequence[int]] = ()  # the outermost first

    @classmethod
    def of(cls, values: np.ndarray) -> "Index":
        runs: list[tuple[int, int]] = []
        while len(values) > 1:
            steps = np.diff(values)
            count = int(np.gcd.reduce(np.flatnonzero(steps != steps[0]) + 1, initial=len(values)))
            if count == 1:
                break
            runs.insert(0, (count, int(steps[0])))
            values = values[::count]
        return cls(values.tolist(), runs)

    @classmethod
    def range(cls, count: int) -> "Index":
        return cls([0], [(count, 1)])

    def __len__(self) -> int:
        return len(self.starts) * math.prod(count for count, _ in self.runs)

    def values(self) -> Tensor:
        values = torch.tensor(self.starts)
        for count, step in self.runs:
            values = (values[:, None] + step * torch.arange(count)).flatten()
        return values

    def moves_whole(self, span: int) -> bool:
        """Whether it keeps aligned blocks of `span` together."""
        count, step = self.runs[-1] if self.runs else (1, 1)
        return span == 1 or (step == 1 and count % span == 0)


@dataclass(frozen=True)
class Piece:
    """Rows of one of the model's tensors, and their places in one of the file's.

    Both are seen as rows of `width` values. A layer's rows are those of its matrix, and fused
    experts follow one another. Any other tensor has rows of one value.
    """

    parameter: str
    shape: Sequence[int]  # of the parameter
    tensor: str
    width: int
    rows: Index
    places: Index
    columns: Index | None = None  # the model's column at each of the file's, if they differ
    transposed: bool = False  # the rows are those of the tensor with its last two axes swapped
    transform: str = "none"
    certain: bool = True  # False if equal values lie elsewhere too: it can be read, not replaced


def as_rows(flat: Tensor, shape: Sequence[int], width: int, transposed: bool) -> Tensor:
    """A float tensor of the file as a piece sees it."""
    return (flat.view(*shape).mT if transposed else flat).reshape(-1, width)


def trace_text(pieces: Sequence[Piece], **facts: Any) -> str:
    """The value of TRACE_KEY: JSON, deflated, in base 64."""
    trace = {"format": FORMAT, "version": VERSION, **facts, "pieces": list(map(asdict, pieces))}
    return base64.b64encode(zlib.compress(json.dumps(trace).encode(), 9)).decode()


def parse_trace(text: str, origin: Path) -> tuple[list[Piece], dict[str, Any]]:
    """The pieces, and the facts that were stored with them."""
    with parsing(origin, "Make it again."):
        try:
            inflated = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_TRACE_BYTES)
        except zlib.error as error:
            raise ValueError(error) from None
        trace = json.loads(inflated)
        check_format(trace, FORMAT, VERSION, origin)
        pieces = []
        for fields in trace.pop("pieces"):
            indices = {k: Index(**fields[k]) for k in ("rows", "places", "columns") if fields[k]}
            pieces.append(Piece(**fields | indices))
        return pieces, trace


def named_piece(
    parameter: str, tensor: str, shape: Sequence[int], width: int, order: np.ndarray | None = None
) -> Piece:
    """A whole tensor that is known by its name. `order` is the model's row at each place."""
    places = Index.range(math.prod(shape) // width)
    rows = places if order is None else Index.of(order)
    return Piece(parameter, shape, tensor, width, rows, places)
