"""The plain torch kernels that a GPU runs, held to numba's on the CPU."""

import numpy as np
import pytest
import torch

from bitkernels import rounding, rounding_torch
from pipeline.formats.registry import parse_scheme

CASES = [
    ("int4-g32-sym", rounding.POSITIVE),
    ("IQ4_NL", rounding.SIGNED),
    ("int3-g32-asym", rounding.ZERO_POINT),
    ("Q4_1", rounding.OFFSET),
    ("Q2_K", rounding.NEGATIVE_OFFSET),
]


def matrices(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_the_range_search_finds_the_same_grids(name, mode):
    (weight, importance), levels = matrices((70, 128), 128), parse_scheme(name).levels
    weight[0], weight[1, :32], importance = 0, 1e-30, importance.exp()
    arrays = (weight.numpy(), importance.numpy())
    theirs = rounding.search_ranges(*arrays, 32, levels, mode)
    ours = rounding_torch.search_ranges(weight, importance, 32, levels, mode)
    scales, offsets = (np.stack([a, b.numpy()]) for a, b in zip(theirs, ours, strict=True))
    errors = rounding.grid_errors(*arrays, levels, scales, offsets)
    assert np.isclose(*errors, rtol=1e-3).mean() > 0.99  # a tie may go either way
    grids = map(torch.from_numpy, (scales, offsets))
    found = rounding_torch.grid_errors(weight, importance, levels, *grids)
    np.testing.assert_allclose(found, errors, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("name", ["int4-g32-asym", "IQ4_NL", "fp8-channel", "int12-g32-sym"])
def test_rounding_to_a_fixed_point_is_rounding_in_turn(name):
    scheme, (weight, carried, coupling) = parse_scheme(name), matrices((96, 70), (96, 70), (96, 96))
    scale, offset = (
        side.T.contiguous() for side in scheme.grid(scheme.fit(weight.T.contiguous(), None))
    )
    given = (
        weight,
        carried * scale.mean(),
        coupling / 8,
        torch.arange(96) * len(scale) // 96,
        scale,
        offset,
    )
    codes, errors = torch.zeros(2, 96, 70, dtype=scheme.code_type), torch.zeros(2, 96, 70)
    rounding.round_block(
        *(x.numpy() for x in given), scheme.levels, codes[0].numpy(), errors[0].numpy()
    )
    rounding_torch.round_block(*given, scheme.levels, codes[1], errors[1])
    same_rows = (codes[0] == codes[1]).all(0)
    assert same_rows.float().mean() > 0.9
    torch.testing.assert_close(errors[0][:, same_rows], errors[1][:, same_rows])
