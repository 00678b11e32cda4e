"""The kernels for GPUs against numba's and the references. Run by test_device_kernels.py.

Triton chooses between its compiler and its interpreter when it is imported, so each gets a process.
"""

import sys

import numpy as np
import torch

from bitkernels import reference, rounding, with_numba, with_torch
from bitkernels.launching import OPTIONS
from pipeline.formats.codebooks import CODEBOOK_SCHEMES, codebook
from pipeline.formats.registry import parse_scheme

RANGES = [
    ("int3-g32-asym", rounding.ZERO_POINT, 24),
    ("IQ4_NL", rounding.SIGNED, 32),
    ("Q2_K", rounding.NEGATIVE_OFFSET, 16),
    ("Q4_1", rounding.OFFSET, 300),
    ("int4-g32-sym", rounding.POSITIVE, 32),
]
GRIDS = ["int4-g32-asym", "IQ4_NL", "fp8-channel", "int12-g32-sym", "MXFP4", "binary"]
BOOKS = sorted(CODEBOOK_SCHEMES, key=lambda s: s.name not in ("IQ3_XXS", "IQ1_S"))


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


class OnDevice:
    """Calls kernels with copies of tensors on a device, and brings back what they give or fill."""

    def __init__(self, kernels, device):
        self.kernels, self.device = kernels, device

    def __call__(self, name, *arguments):
        there = [x.to(self.device) if torch.is_tensor(x) else x for x in arguments]
        found = getattr(self.kernels, name)(*there)
        for here, other in zip(arguments, there, strict=True):
            if here is not other:
                here.copy_(other)
        return (
            [x.cpu() for x in found] if isinstance(found, tuple) else found is None or found.cpu()
        )


def check_ranges(run, case):
    name, mode, group = case
    weight, importance = normal((2, 17, 2 * group), (2, 2 * group))
    weight[0, 0], weight[0, 1, :group] = 0, 1e-30
    given, levels = (weight, importance.exp()), parse_scheme(name).levels
    ours = run("search_ranges", *given, group, levels, mode)
    theirs = with_numba.search_ranges(*given, group, levels, mode)
    grids = [torch.stack(sides) for sides in zip(ours, theirs, strict=True)]
    found, errors = (
        run("grid_errors", *given, levels, *grids),
        with_numba.grid_errors(*given, levels, *grids),
    )
    yield
    assert np.isclose(*errors, rtol=1e-3).mean() > 0.97  # a tie may go either way
    np.testing.assert_allclose(found, errors, rtol=1e-3, atol=1e-9)


def check_rounding(run, name):
    """In the middle of larger matrices, as the solver hands them over."""
    scheme = parse_scheme(name)
    weight, carried, coupling = normal((2, 64, 37), (2, 40, 37), (2, 64, 64))
    grid = scheme.grid(scheme.fit(weight.mT.flatten(0, 1), None))
    scale, offset = (side.unflatten(0, (2, -1)).mT for side in grid)
    block, group_of = slice(8, 48), (torch.arange(64) * scale.shape[1] // 64).repeat(2, 1)
    given = (weight[:, block], carried / 8, (coupling / 8)[:, block, block], group_of[:, block])
    codes, errors = torch.zeros(2, 2, 64, 37, dtype=scheme.code_type), torch.zeros(2, 2, 64, 37)
    given += (scale, offset, scheme.levels)
    run("round_block", *given, codes[0, :, block], errors[0, :, block])
    yield
    with_numba.round_block(*given, codes[1, :, block], errors[1, :, block])
    same_rows = torch.isclose(*errors, atol=1e-4).all(1)
    assert same_rows.float().mean() > 0.9  # one near tie sends the rest of its row another way
    assert torch.equal(*(scheme.points(own.mT[same_rows]) for own in codes))


def check_codebook(run, scheme):
    """Two layers of two groups: searching three scales, and then reading the best."""
    book, rows, cols = codebook(scheme), 5, 2 * scheme.group
    weight, x = normal((2, cols, rows), (2, 3 * cols, cols))
    hessians = (x.mT @ x).double() / cols
    lower = torch.linalg.cholesky(hessians.flip(1, 2))
    diagonals = lower.diagonal(dim1=1, dim2=2)
    coupling = (lower / diagonals[:, None]).flip(1, 2).float().contiguous()
    unit = 1 / (book.spread * book.scale_count)
    given = (
        weight,
        0 * weight,
        coupling,
        diagonals.square().flip(1).float(),
        torch.full((2, 2, rows), unit),
    )
    scales, codes = (
        torch.zeros(2, 2, 2, rows).int(),
        torch.zeros(3, 2, cols // book.length, rows).int(),
    )
    errors = torch.zeros(3, 2, cols, rows)
    run("round_vectors", book, *given, 3, scales[0], codes[0], errors[0])
    run("round_vectors", book, *given, 0, scales[0], codes[1], errors[1])
    yield
    with_torch.round_vectors(book, *given, 3, scales[1], codes[2], errors[2])
    assert torch.equal(codes[0], codes[1])
    assert (scales[0] == scales[1]).all(1).float().mean() >= 0.9
    steps = unit * (2 * scales[0].mT.flatten(0, 1) + 1)
    decoded = scheme.points(codes[0].mT.flatten(0, 1).contiguous()) * steps.repeat_interleave(
        book.group, 1
    )
    torch.testing.assert_close(decoded, (weight - errors[0]).mT.flatten(0, 1))
    expected = [
        reference.block_ldlq(
            row.numpy(), hessians[n // rows].numpy(), book, steps[n, :, None].numpy()
        )
        for n, row in enumerate(weight.mT.flatten(0, 1))
    ]
    assert np.isclose(decoded, np.stack(expected), atol=1e-4).all(1).mean() >= 0.9


def check_packing(run, bits):
    codes = torch.randint(2**bits, (3, 67), generator=torch.Generator().manual_seed(bits))
    codes = codes.byte() if bits <= 8 else codes.int()
    octets = (normal((3, 256))[0] * 99).int().byte()
    plane = (8 - bits, bits, 16) if 8 % bits == 0 else (3, 2, 1)
    words, packed = run("pack_words", codes, bits), run("pack_plane", octets, *plane)
    yield
    assert torch.equal(words, with_numba.pack_words(codes, bits))
    assert np.array_equal(packed, reference.pack_plane(octets.numpy(), *plane))


# Each check launches its kernels, yields, and then judges what they gave.
CHECKS = {
    check_ranges: RANGES,
    check_rounding: GRIDS,
    check_codebook: BOOKS,
    check_packing: [3, 4, 1, 2, 5, 6, 7, 8, 12, 16],
}


def compiler(capability, compiled):
    """In place of `launch`: compiles the kernel for just those arguments."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    def launch(kernel, grid, arguments):
        constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
        constants |= {k: v for k, v in arguments.items() if type(v) is int and v == 1}
        types = {
            k: "constexpr" if k in constants else mangle_type(arguments[k])
            for k in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, types, constants)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)
        assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"]
        assert binary.metadata.shared <= 64 * 1024  # what the smallest GPUs allow
        compiled.add(kernel.fn.__name__)

    return launch


def main(what, cases):
    """`what` is a device, or a compute capability. `cases` is how many of each check's to take."""
    from bitkernels import codebooks_triton, with_triton

    compiled = set()
    if what.isdigit():
        with_triton.launch = codebooks_triton.launch = compiler(int(what), compiled)
    run = OnDevice(with_triton, "cpu" if what.isdigit() else what)
    for check, all_cases in CHECKS.items():
        for case in all_cases[: int(cases)]:
            steps = check(run, case)
            next(steps)
            if not what.isdigit():
                list(steps)
    print(*sorted(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])
