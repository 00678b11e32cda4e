"""Find a model's tensors in a float GGUF by their contents, whatever the converter did to them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import gguf
import numpy as np
import torch
from torch import Tensor

from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter
from pipeline.support import memory
from pipeline.support.console import progress
from pipeline.targets.gguf_container import FLOAT_TYPES, Container
from pipeline.targets.llamacpp.pieces import TRANSFORMS, Index, Piece, as_rows

_PROBES = 16  # of a tensor's rows, which name the parameters that it may come from
_MOST_STARTS = 4096  # of an order that is worth recording

Key = Callable[[np.ndarray], np.ndarray]  # from rows' bits to what identifies them


def trace(model: Model, template: Container) -> list[Piece]:
    """A tensor of the file is traced whole, or not at all."""
    names = _Names(model, template)
    floats = [name for name, kind in template.types.items() if kind in FLOAT_TYPES]
    small = _trace_small(model, template, floats, names)
    taken = {piece.tensor for piece in small if piece.certain}
    matrices = _trace_matrices(model, template, [n for n in floats if n not in taken], names)
    biases = _trace_biases(model, template, matrices)
    placed = {piece.parameter for piece in biases}
    return [*matrices, *biases, *(piece for piece in small if piece.parameter not in placed)]


def differing(model: Model, template: Container, pieces: Sequence[Piece]) -> list[str]:
    """The model's tensors that the template seems to hold with other values.

    A matrix that the converter has only rescaled keeps its signs, and is not among them.
    """
    names, found = _Names(model, template), {piece.parameter for piece in pieces}
    spare = template.types.keys() - {piece.tensor for piece in pieces}
    spare = {name for name in spare if template.types[name] in FLOAT_TYPES}
    others = []
    for name in model.untouched.keys() - found:
        sizes = [math.prod(template.shapes[t]) for t in spare & names.of(name)]
        if math.prod(model.shape(name)) in sizes:
            others.append(name)
    for name, layers in by_parameter(model.layers).items():
        width = layers[0].cols
        alike = [t for t in spare if template.shapes[t][-1] == width and template.shapes[t][1:]]
        if name in found or not alike or (layers[0].vision != (template.architecture == "clip")):
            continue
        signs = _hashes(_stacked(model, layers), torch.bfloat16, _signs)
        theirs = [_hashes(template.data(t).view(-1, width), torch.bfloat16, _signs) for t in alike]
        if np.isin(signs, np.concatenate(theirs)).mean() < 0.9:  # F16 flushes a few values to 0
            others.append(name)
    return sorted(others)


class _Names:
    """The gguf package's guesses at a parameter's name. They only choose among equal contents."""

    def __init__(self, model: Model, template: Container) -> None:
        known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        kind = known.get(template.architecture)
        self._map = None if kind is None else gguf.get_tensor_name_map(kind, model.depth)

    def of(self, parameter: str) -> set[str]:
        if self._map is None:
            return set()
        parts = parameter.split(".")
        tails = [".".join(parts[start:]) for start in range(len(parts))]
        for name in (prefix + tail for tail in tails for prefix in ("", "model.")):
            if guess := self._map.get_name(name, try_suffixes=(".weight", ".bias")):
                return {guess, f"{guess}.weight"}
        return set()


def _stacked(model: Model, layers: Sequence[Layer]) -> Tensor:
    """[experts x rows, cols], as stored."""
    parameter, first = model.tensor(layers[0].parameter), layers[0]
    if first.expert is None:
        return first.matrix(parameter)
    return (parameter.mT if first.transposed else parameter).flatten(0, 1)


def _bits(rows: Tensor, dtype: torch.dtype) -> np.ndarray:
    return rows.to(dtype).contiguous().view(torch.int16).numpy()


def _in_order(bits: np.ndarray) -> np.ndarray:
    return bits


def _in_any_order(bits: np.ndarray) -> np.ndarray:
    return np.sort(bits, axis=1)


def _signs(bits: np.ndarray) -> np.ndarray:
    return bits < 0


def _hashes(rows: Tensor, dtype: torch.dtype, key: Key = _in_order) -> np.ndarray:
    """One int64 a row, of its values cast to a 16-bit `dtype`. Valid within this process."""
    chunks = (key(_bits(rows[chunk], dtype)) for chunk in memory.chunks(rows.shape))
    return np.fromiter((hash(row.tobytes()) for chunk in chunks for row in chunk), np.int64)


def _pair(wanted: np.ndarray, offered: np.ndarray, used: np.ndarray) -> np.ndarray:
    """For each wanted hash the place of an equal one, or -1. Equal hashes are dealt out in order,
    those not `used` first, so that rows with equal contents each get a place of their own."""
    order = np.lexsort((used, offered))
    first, end = (np.searchsorted(offered[order], wanted, side) for side in ("left", "right"))
    ranked, turn = np.argsort(wanted, kind="stable"), np.empty(len(wanted), np.int64)
    turn[ranked] = np.arange(len(wanted)) - np.searchsorted(wanted[ranked], wanted[ranked])
    return np.where(first < end, order[np.minimum(first + turn, end - 1)], -1)


class _Rows:
    """The hash of every row of some parameters, and which rows have been found in the file."""

    def __init__(
        self, model: Model, groups: dict[str, list[Layer]], dtype: torch.dtype, key: Key
    ) -> None:
        self.model, self.groups, self.dtype, self.key = model, groups, dtype, key
        self.hashes = {
            name: _hashes(_stacked(model, groups[name]), dtype, key)
            for name in progress(groups, "template, hashing")
        }
        self.used = {name: np.zeros(len(own), bool) for name, own in self.hashes.items()}
        self.widths = {layers[0].cols for layers in groups.values()}
        every = np.concatenate([np.empty(0, np.int64), *self.hashes.values()])
        order, counts = np.argsort(every), list(map(len, self.hashes.values()))
        self._sorted = every[order]
        self._owners = np.repeat(np.arange(len(groups), dtype=np.int32), counts)[order]

    def pieces(self, tensor: str, rows: Tensor, transposed: bool, names: _Names) -> list[Piece]:
        """Empty unless each of the tensor's `rows` is found or is padding, which is all zeros."""
        hashes, width = _hashes(rows, self.dtype, self.key), rows.shape[1]
        is_zero = hashes == _hashes(torch.zeros(1, width), self.dtype, self.key)
        waiting, pieces = np.arange(len(hashes)), []
        while len(waiting):
            telling = waiting[~is_zero[waiting]]
            candidates = self._candidates(hashes[telling if len(telling) else waiting])
            if not len(telling):  # zeros match too much
                candidates = [name for name in candidates if tensor in names.of(name)]
            if not candidates:
                return []
            name, found = self._best(candidates, hashes[waiting], tensor, names)
            source, places = Index.of(found[found >= 0]), Index.of(waiting[found >= 0])
            shape = self.model.shape(name)
            pieces.append(Piece(name, shape, tensor, width, source, places, None, transposed))
            waiting = waiting[found < 0]
            if is_zero[waiting].all():
                break
        if self.key is _in_any_order:
            pieces = self._with_columns(pieces, rows)
        for piece in pieces:
            self.used[piece.parameter][piece.rows.values()] = True
        return pieces

    def _candidates(self, hashes: np.ndarray) -> list[str]:
        probes, names = np.unique(hashes[:: 1 + len(hashes) // _PROBES]), list(self.groups)
        bounds = (np.searchsorted(self._sorted, probes, side) for side in ("left", "right"))
        owners = [self._owners[first:end] for first, end in zip(*bounds, strict=True)]
        return [names[number] for number in np.unique(np.concatenate(owners))]

    def _best(
        self, candidates: list[str], hashes: np.ndarray, tensor: str, names: _Names
    ) -> tuple[str, np.ndarray]:
        """The parameter that has most of these rows, and its row for each."""
        paired = {name: _pair(hashes, self.hashes[name], self.used[name]) for name in candidates}

        def votes(name: str) -> tuple[int, bool, int]:
            found = paired[name][paired[name] >= 0]
            return len(np.unique(found)), tensor in names.of(name), -self.used[name][found].sum()

        best = max(candidates, key=votes)
        return best, paired[best]

    def _with_columns(self, pieces: list[Piece], rows: Tensor) -> list[Piece]:
        """Empty unless one order of the columns serves all the rows of each piece."""
        ordered = []
        for piece in pieces:
            ours = _stacked(self.model, self.groups[piece.parameter])[piece.rows.values()]
            wanted = _hashes(rows[piece.places.values()].T, self.dtype)
            order = _pair(wanted, _hashes(ours.T, self.dtype), np.zeros(piece.width, bool))
            if (np.sort(order) != np.arange(piece.width)).any():
                return []
            ordered.append(replace(piece, columns=Index.of(order)))
        return ordered


def _trace_matrices(
    model: Model, template: Container, tensors: list[str], names: _Names
) -> list[Piece]:
    """By whole rows first. What is left may have had its columns reordered."""
    dtype = torch.float16 if "F16" in template.types.values() else torch.bfloat16
    if "BF16" in template.types.values():
        dtype = torch.bfloat16
    is_tower = template.architecture == "clip"
    groups = by_parameter([layer for layer in model.layers if layer.vision == is_tower])
    pieces: list[Piece] = []
    for key in (_in_order, _in_any_order):
        index = _Rows(model, groups, dtype, key)
        for tensor in progress(tensors, "template, tracing"):
            for width, transposed in _views(template.shapes[tensor], groups, index.widths):
                rows = as_rows(template.data(tensor), template.shapes[tensor], width, transposed)
                if found := index.pieces(tensor, rows, transposed, names):
                    pieces += found
                    break
        traced = {piece.tensor for piece in pieces}
        tensors = [tensor for tensor in tensors if tensor not in traced]
        groups = {name: own for name, own in groups.items() if not index.used[name].all()}
    return pieces


def _views(
    shape: tuple[int, ...], groups: dict[str, list[Layer]], widths: set[int]
) -> Iterator[tuple[int, bool]]:
    """The widths of row that a tensor may have, each with whether it is then transposed."""
    if len(shape) == 1:  # the converter drops the first axis of a matrix with one row
        if any((own[0].rows, own[0].cols) == (1, *shape) for own in groups.values()):
            yield shape[0], False
        return
    views = [(shape[-1], False), (math.prod(shape[1:]), False), (shape[-2], True)]
    yield from (view for view in dict.fromkeys(views) if view[0] in widths)


def _trace_biases(model: Model, template: Container, matrices: list[Piece]) -> list[Piece]:
    """A bias goes where the rows of its matrix go."""
    pieces = []
    for matrix in matrices:
        tensor = matrix.tensor.removesuffix("weight") + "bias"
        names = {matrix.parameter.removesuffix("weight") + "bias", f"{matrix.parameter}_bias"}
        for name in names & model.untouched.keys():
            if template.types.get(tensor) not in FLOAT_TYPES:
                continue
            ours, theirs = model.tensor(name).flatten(), template.data(tensor)
            rows, places = matrix.rows.values(), matrix.places.values()
            fits = rows.max() < len(ours) and places.max() < len(theirs)
            if fits and ours[rows].to(theirs.dtype).equal(theirs[places]):
                pieces.append(Piece(name, model.shape(name), tensor, 1, matrix.rows, matrix.places))
    return pieces


def _trace_small(
    model: Model, template: Container, tensors: list[str], names: _Names
) -> list[Piece]:
    """Each tensor that is no layer, to one of the file's with as many values."""
    by_size = defaultdict(list)
    for tensor in tensors:
        by_size[math.prod(template.shapes[tensor])].append(tensor)
    sizes = {math.prod(model.shape(name)) for name in model.untouched}
    summaries = {t: _summary(template.data(t)) for size in sizes for t in by_size[size]}
    pieces = []
    for name in model.untouched:
        found = _matches(name, model.tensor(name), template, by_size, summaries)
        named = [piece for piece in found if piece.tensor in names.of(name)]
        if named or len({piece.tensor for piece in found}) == 1:
            pieces.append((named or found)[0])
        elif found:
            pieces.append(replace(found[0], certain=False))
    claims = Counter(piece.tensor for piece in pieces if piece.certain)
    return [p if claims[p.tensor] == 1 else replace(p, certain=False) for p in pieces]


def _summary(values: Tensor) -> np.ndarray:
    """Two numbers that no reordering changes."""
    return torch.stack(values.float().aminmax()).numpy()


def _matches(
    name: str,
    stored: Tensor,
    template: Container,
    by_size: dict[int, list[str]],
    summaries: dict[str, np.ndarray],
) -> list[Piece]:
    """A piece for each tensor of the file that holds these values, perhaps transformed."""
    candidates, pieces = by_size[stored.numel()], []
    if not candidates:
        return []
    known = np.stack([summaries[tensor] for tensor in candidates])
    for transform, (apply, _) in TRANSFORMS.items():
        ours = apply(stored.float()).reshape(-1, stored.shape[-1] if stored.dim() > 1 else 1)
        for number in np.flatnonzero(np.isclose(known, _summary(ours), 1e-2, 1e-7).all(1)):
            tensor = candidates[number]
            theirs = template.data(tensor).view(ours.shape)
            # The converter may have computed in the source's type, or on another processor.
            tolerance = 0 if transform == "none" else 1e-3
            if order := _row_order(ours.to(theirs.dtype).float(), theirs.float(), tolerance):
                rows, certain = order
                places = Index.range(stored.numel())
                piece = Piece(name, tuple(stored.shape), tensor, 1, rows, places)
                pieces.append(replace(piece, transform=transform, certain=certain))
    return pieces


def _row_order(ours: Tensor, theirs: Tensor, tolerance: float) -> tuple[Index, bool] | None:
    """Our value at each of their places, and whether no other order would do as well."""
    if torch.allclose(ours, theirs, tolerance, 0):
        return Index.range(ours.numel()), True
    order = np.empty(len(ours), np.int64)
    order[np.lexsort(theirs.numpy().T)] = np.lexsort(ours.numpy().T)
    if not torch.allclose(ours[order], theirs, tolerance, 0):
        return None
    index = Index.of(np.arange(ours.numel()).reshape(ours.shape)[order].flatten())
    if len(index.starts) > _MOST_STARTS:
        return None
    return index, len(ours.unique(dim=0)) == len(ours)
