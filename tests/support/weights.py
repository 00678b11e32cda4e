"""Seeded weights and Hessians, and a scheme of every kind."""

import torch

from pipeline.algorithms.rounding import plain_feedback
from pipeline.formats.registry import FAMILIES, NAMED_SCHEMES, parse_scheme

REGISTERED = {
    *NAMED_SCHEMES.values(),
    *map(parse_scheme, ("affine2-g32", "affine3-g64", "affine5-g128", "affine8-g64-f16")),
    *map(
        parse_scheme,
        ("W8A8", "W8A8-batch", "W4A8-static", "FP8-static", "FP8_BLOCK", "NVFP4A4", "MXFP4A4"),
    ),
    *(
        make(extent, symmetric)
        for make in FAMILIES.values()
        for extent in (7, "channel", "tensor")
        for symmetric in (True, False)
    ),
}


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated_hessian(seed, cols, tokens=2000):
    x = normal(seed, tokens, 12) @ normal(seed + 1, 12, cols) + normal(seed + 2, tokens, cols)
    x *= normal(seed + 3, cols).mul(0.5).exp()
    return x.T @ x / tokens


def plain(cols):
    return plain_feedback(torch.eye(cols))
