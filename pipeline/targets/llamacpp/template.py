"""From a template of a model to the blueprint of its export: only the matrices are replaced."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import torch
from torch import Tensor

from pipeline.algorithms.rounding import encode_plainly
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.models.model import Model, by_parameter
from pipeline.support import memory
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import CONFIG_KEY, FLOAT_TYPES, Records, number_of, record
from pipeline.targets.lineage import Lineage
from pipeline.targets.llamacpp.floats import stays_float
from pipeline.targets.llamacpp.pieces import TRACE_KEY, Piece, named_piece, trace_text
from pipeline.targets.llamacpp.writer import Blueprint, Entry
from pipeline.targets.names import prediction_heads

_DROPPED = ("general.alignment", "split.")  # they describe the template's own layout


@dataclass(frozen=True)
class Template:
    """A float GGUF of a model, and where the model's tensors lie in it."""

    architecture: str
    records: Records
    shapes: Mapping[str, tuple[int, ...]]
    types: Mapping[str, str]
    data: Callable[[str], Tensor]  # is asked only for the tensors that no pieces make up
    pieces: Sequence[Piece]
    path: Path | None = None  # None if it is on no disk, and its pieces follow from their names
    lineage: Lineage = field(default_factory=Lineage)
    origin: str = ""  # a digest of all that it was made from

    def count(self, key: str) -> int:
        """One of the architecture's numbers, or 0."""
        return int(number_of(self.records.get(f"{self.architecture}.{key}", record(0))))


def config_text(model: Model) -> str:
    assert model.checkpoint
    settings = {k: v for k, v in model.checkpoint.settings.items() if k != "_name_or_path"}
    return json.dumps(settings, separators=(",", ":"))


def blueprints_of(
    model: Model, templates: Sequence[Template]
) -> tuple[list[Blueprint], list[Note]]:
    """One for each template, and notes. With no template, an estimate of the model's file."""
    if not templates:
        note = caveat("A dry run makes and traces no template, so the file's sizes are estimates.")
        return [_estimate(model)], [note]
    partial = _partly_traced(model, [piece for t in templates for piece in t.pieces])
    notes: list[Note] = []
    return [_blueprint(model, t, partial, len(templates) > 1, notes) for t in templates], notes


def _partly_traced(model: Model, pieces: Sequence[Piece]) -> set[str]:
    """The parameters with rows that were not found. A table may have lost its last tokens."""
    rows = defaultdict(list)
    for piece in pieces:
        rows[piece.parameter].append(piece.rows)
    tables = {x.parameter for x in model.layers if x.lookup or x.head}
    widths, partial = {piece.parameter: piece.width for piece in pieces}, set()
    for name, indices in rows.items():
        found = torch.cat([index.values() for index in indices]).unique()
        count = (
            int(found[-1]) + 1 if name in tables else math.prod(model.shape(name)) // widths[name]
        )
        if len(found) < count:
            partial.add(name)
    return partial


def _blueprint(
    model: Model, file: Template, partial: set[str], has_tower: bool, notes: list[Note]
) -> Blueprint:
    by_tensor, layers = defaultdict(list), by_parameter(model.layers)
    for piece in file.pieces:
        if piece.certain:
            by_tensor[piece.tensor].append(piece)
    entries, heads = [], []
    for name, shape in file.shapes.items():
        pieces, kind = by_tensor[name], file.types[name]
        if pieces and pieces[0].parameter in layers:
            is_free = _takes_blocks(file, name) and all(
                piece.width == shape[-1] and not piece.transposed and piece.parameter not in partial
                for piece in pieces
            )
            is_free = is_free and not any(layers[p.parameter][0].router for p in pieces)
            entries.append(Entry(name, shape, None if is_free else kind, pieces))
        elif sum(len(piece.places) for piece in pieces) == math.prod(shape):
            entries.append(Entry(name, shape, kind, pieces))
        elif _predicts_further(file, name) and _takes_blocks(file, name) and shape[-1] % 32 == 0:
            rounded = functools.partial(_rounded, file, name)
            entries.append(Entry(name, shape, _head_type(name), given=rounded))
            heads.append(name)
        else:
            entries.append(Entry(name, shape, kind, given=functools.partial(file.data, name)))
    if heads:
        notes.append(
            caveat(
                f"The head that drafts further tokens has {len(heads)} matrices, which are rounded "
                "plainly to 4 and 8 bits. Where llama.cpp can use it, `--spec-type draft-mtp` "
                "does so, in more memory than is stated."
            )
        )
    facts = {
        "class": type(model.module).__name__,
        "tied": any(layer.lookup and layer.head for layer in model.layers),
        "projector": has_tower and file.architecture != "clip",
        "partial": sorted(partial),
    }
    records = {k: v for k, v in file.records.items() if not k.startswith(_DROPPED)}
    records |= {
        gguf.Keys.General.FILE_TYPE: record(0),  # until the plan is known
        gguf.Keys.General.QUANTIZED_BY: record("bitbudget"),
        gguf.Keys.General.QUANTIZATION_VERSION: record(gguf.GGML_QUANT_VERSION),
        CONFIG_KEY: record(config_text(model)),
    }
    if file.path:
        records[TRACE_KEY] = record(trace_text(file.pieces, **facts))
    return Blueprint(model, records, entries, file.lineage, file.origin)


def _takes_blocks(file: Template, name: str) -> bool:
    """Whether llama.cpp can multiply by this tensor in a quantized type."""
    if file.types[name] not in FLOAT_TYPES or stays_float(
        file.architecture, name, file.shapes[name]
    ):
        return False
    # A 16-bit template has F32 only where the converter knows that llama.cpp needs it.
    return file.types[name] != "F32" or not {"F16", "BF16"} & set(file.types.values())


def _predicts_further(file: Template, name: str) -> bool:
    """Whether the tensor is in a block of a multi-token prediction head, which come last."""
    block, heads = re.match(r"blk\.(\d+)\.", name), file.count("nextn_predict_layers")
    return bool(block and heads and int(block[1]) >= file.count("block_count") - heads)


def _head_type(name: str) -> str:
    """The model checks each drafted token, so errors cost some speed and no quality. What joins
    the head's inputs, and its attention, are small.
    """
    return "Q8_0" if re.search(r"attn|eh_proj|\.fc\.", name) else "IQ4_NL"


def _rounded(file: Template, name: str) -> Tensor:
    scheme, rows = GGML_SCHEMES[_head_type(name)], file.data(name).view(-1, file.shapes[name][-1])
    parts = (encode_plainly(rows[chunk], scheme) for chunk in memory.chunks(rows.shape))
    return torch.cat([scheme.pack(part) for part in parts])


def _estimate(model: Model) -> Blueprint:
    """For a dry run: each parameter as a tensor of its own, and a guess at the metadata."""
    assert model.checkpoint
    entries = [Entry(name, model.shape(name), "F32") for name in model.untouched]
    for name in prediction_heads(model):
        entries.append(Entry(name, model.checkpoint.tensors[name].shape, _head_type(name)))
    for name, layers in by_parameter(model.layers).items():
        first = layers[0]
        shape = (len(layers) * first.rows, first.cols)
        is_float = first.router or (first.expert is None and len(model.shape(name)) > 2)
        piece = named_piece(name, name, shape, first.cols)
        entries.append(Entry(name, shape, "F32" if is_float else None, [piece]))
    token_bytes = 36  # its text, its type and a merge
    records = {"tokenizer": bytes(token_bytes * model.embedding.rows)}
    return Blueprint(model, records, entries, Lineage())
