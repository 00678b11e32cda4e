"""One GGUF file to be written: what it costs under a plan, and the writing of it."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from torch import Tensor

from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.targets.base import Encoder, Schemes, Tensors
from pipeline.targets.gguf_container import (
    FLOAT_TYPES,
    Records,
    aligned,
    block_of,
    header,
    record,
    size_bytes,
)
from pipeline.targets.lineage import Lineage
from pipeline.targets.llamacpp.metadata import public_records
from pipeline.targets.llamacpp.pieces import TRANSFORMS, Piece

# The presets that are not named after their commonest type.
_PRESETS = {
    "F32": "ALL_F32",
    "MXFP4": "MOSTLY_MXFP4_MOE",
    **{name: f"MOSTLY_{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")},
}


@dataclass(frozen=True)
class Entry:
    """A tensor of the file. It is made of `pieces`, or else is what `given` returns."""

    name: str
    shape: tuple[int, ...]
    kind: str | None  # its ggml type; None if the plan decides
    pieces: Sequence[Piece] = ()
    given: Callable[[], Tensor] | None = None

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Blueprint:
    def __init__(
        self,
        model: Model,
        records: Records,
        entries: Sequence[Entry],
        lineage: Lineage,
        origin: str = "",
    ) -> None:
        """`lineage` is what the template records, and `origin` a digest of its sources."""
        assert model.checkpoint
        self.records, self.entries = public_records(records, model.checkpoint, lineage), entries
        # Besides the model and the plan, these two decide the file's bytes.
        self.origin = origin + hashlib.sha256(header(self.records, [])).hexdigest()
        self._groups = by_parameter(model.layers)
        self.layers: dict[str, list[Layer]] = {}  # by entry, those with rows in it
        # By layer, each entry that it is in and the values that it has there.
        self.shares: dict[str, list[tuple[Entry, int]]] = defaultdict(list)
        self._padding: dict[str, int] = {}  # by entry, the values that are no layer's
        for entry in entries:
            counts = self._count(entry)
            self.layers[entry.name] = list(counts)
            self._padding[entry.name] = entry.values - counts.total()
            for layer, count in counts.items():
                self.shares[layer.name].append((entry, count))
        infos = [(entry.name, entry.shape, "F32") for entry in entries]
        sizes = [
            size_bytes(e.kind, e.values) for e in entries if e.kind and not self.layers[e.name]
        ]
        self.fixed_bytes = len(header(self.records, infos)) + sum(map(aligned, sizes))

    def _count(self, entry: Entry) -> Counter[Layer]:
        counts: Counter[Layer] = Counter()
        for piece in entry.pieces:
            if layers := self._groups.get(piece.parameter):
                rows = (piece.rows.values() // layers[0].rows).bincount().tolist()
                counts += Counter({x: n * x.cols for x, n in zip(layers, rows, strict=False)})
        return counts

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        shares = self.shares.get(layer.name, ())
        return sum(size_bytes(entry.kind or scheme.name, count) for entry, count in shares)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """A tensor's first layer pays for its rows of padding and its alignment."""
        total = 0
        for entry, _ in self.shares.get(layer.name, ()):
            if self.layers[entry.name][0].name == layer.name:
                kind = entry.kind or scheme.name
                size = size_bytes(kind, entry.values)
                total += aligned(size) - size + size_bytes(kind, self._padding[entry.name])
        return total

    def write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        kinds = {e.name: e.kind or schemes[self.layers[e.name][0].name].name for e in self.entries}
        records = self.records | {gguf.Keys.General.FILE_TYPE: record(self._file_type(kinds))}
        with path.open("wb") as file:
            file.write(header(records, [(e.name, e.shape, kinds[e.name]) for e in self.entries]))
            for entry in progress(self.entries, "quantize"):
                if entry.given:
                    data = entry.given()
                elif self.layers[entry.name]:
                    data = self._matrix(entry, kinds[entry.name], encoder)
                else:
                    data = _small(entry, FLOAT_TYPES[kinds[entry.name]], tensors)
                file.write(data.reshape(-1).view(torch.uint8).numpy().data)
                file.write(bytes(aligned(data.nbytes) - data.nbytes))

    def _matrix(self, entry: Entry, kind: str, encoder: Encoder) -> Tensor:
        """Each row is packed alone, and so is each block, so that their scales move with them."""
        first, (span, block_bytes) = entry.pieces[0], block_of(kind)
        dtype = FLOAT_TYPES.get(kind, torch.uint8)
        shape = (entry.values // first.width, first.width // span, block_bytes // dtype.itemsize)
        data = torch.zeros(shape, dtype=dtype)  # zero bytes decode to 0 in every type
        for piece in entry.pieces:
            layers, rows = self._groups[piece.parameter], piece.rows.values()
            owners, places = rows // layers[0].rows, piece.places.values()
            for number in owners.unique().tolist():
                layer, own = layers[number], owners == number
                encoded = encoder(layer)
                stored = encoded.codes if kind in FLOAT_TYPES else encoded.scheme.pack(encoded)
                blocks = stored.reshape(layer.rows, *shape[1:])[rows[own] % layer.rows]
                if piece.columns:
                    blocks = blocks[:, piece.columns.values()[::span] // span]
                data[places[own]] = blocks.to(dtype)
        if first.transposed:
            return data.view(*entry.shape[:-2], entry.shape[-1], entry.shape[-2]).mT.contiguous()
        return data

    def _file_type(self, kinds: dict[str, str]) -> int:
        """The preset that front ends will display: that of the commonest type."""
        counts: Counter[str] = Counter()
        for entry in self.entries:
            counts[kinds[entry.name]] += entry.values if self.layers[entry.name] else 0
        name = counts.most_common(1)[0][0]
        return gguf.LlamaFileType[_PRESETS.get(name, f"MOSTLY_{name}")]


def _small(entry: Entry, dtype: torch.dtype, tensors: Tensors) -> Tensor:
    data = torch.zeros(entry.values, dtype=dtype)
    for piece in entry.pieces:
        given = tensors(piece.parameter).detach().float().flatten()
        values = TRANSFORMS[piece.transform][0](given).to(dtype)
        if not values.isfinite().all():
            raise UserError(f"{piece.parameter} is not finite in {entry.kind}. Use another target.")
        data[piece.places.values()] = values[piece.rows.values()]
    return data
