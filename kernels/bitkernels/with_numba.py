"""The solver's kernels for tensors on the CPU. `with_triton` and `with_torch` have the same ones.

Each takes several layers of one shape, along a leading axis or one under the other.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitkernels import codebooks, packing, rounding
from bitkernels.lanes import LANES


def search_ranges(
    weight: Tensor, importance: Tensor, group: int, levels: np.ndarray, mode: int
) -> tuple[Tensor, Tensor]:
    """`rounding.search_ranges` for `weight` [layers, rows, cols], `importance` [layers, cols]."""
    layers = zip(weight.numpy(), importance.contiguous().numpy(), strict=True)
    found = [rounding.search_ranges(*layer, group, levels, mode) for layer in layers]
    scale, offset = (torch.from_numpy(np.stack(side)) for side in zip(*found, strict=True))
    return scale, offset


def grid_errors(
    weight: Tensor, importance: Tensor, levels: np.ndarray, scales: Tensor, offsets: Tensor
) -> Tensor:
    """`rounding.grid_errors`, with grids and a result of [grids, layers, rows, groups]."""
    errors = torch.empty_like(scales)
    for n in range(len(weight)):
        values, costs, scale, offset = _arrays(
            weight[n], importance[n], scales[:, n], offsets[:, n]
        )
        errors[:, n] = torch.from_numpy(rounding.grid_errors(values, costs, levels, scale, offset))
    return errors


def round_block(
    weight: Tensor,
    carried: Tensor,
    coupling: Tensor,
    group_of: Tensor,
    scale: Tensor,
    offset: Tensor,
    levels: np.ndarray,
    codes: Tensor,
    errors: Tensor,
) -> None:
    """`rounding.round_block` for each layer. A layer's `codes` and `errors` are contiguous."""
    for n in range(len(weight)):
        given = _arrays(weight[n], carried[n], coupling[n], group_of[n], scale[n], offset[n])
        rounding.round_block(*given, levels, codes[n].numpy(), errors[n].numpy())  # type: ignore[call-arg]


def round_vectors(
    book: codebooks.Codebook,
    weight: Tensor,
    carried: Tensor,
    coupling: Tensor,
    pivots: Tensor,
    units: Tensor,
    tries: int,
    scales: Tensor,
    codes: Tensor,
    errors: Tensor,
) -> None:
    """`codebooks.round_vectors` for each layer, with any number of rows."""
    rows = weight.shape[2]
    for n in range(len(weight)):
        matrices = (weight, carried, units, scales, codes, errors)
        columns, moves, steps, *filled = _arrays(*(pad(x[n], (0, -rows % LANES)) for x in matrices))
        upper, diagonal = _arrays(coupling[n], pivots[n])
        codebooks.round_vectors(book, columns, moves, upper, diagonal, steps, tries, *filled)
        for output, array in zip((scales, codes, errors), filled, strict=True):
            output[n] = torch.from_numpy(array[:, :rows])


def pack_words(codes: Tensor, bits: int) -> Tensor:
    return torch.from_numpy(packing.pack_words(*_arrays(codes), bits))


def pack_plane(codes: Tensor, shift: int, bits: int, span: int) -> Tensor:
    return torch.from_numpy(packing.pack_plane(*_arrays(codes), shift, bits, span))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy() for tensor in tensors]
