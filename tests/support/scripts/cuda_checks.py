"""The CUDA kernels against their CPU twins: on a GPU, or in the simulator. Run by test_cuda.py."""

import sys
from types import SimpleNamespace

import numpy as np
import torch
from numba import cuda as driver
from numba import types

from bitkernels import cuda, reference, windows, xnor
from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.formats.registry import parse_scheme
from pipeline.runtime.matrix import PackedMatrix

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, np.float32)


def check_products():
    names = ("int3-g16-asym", "Q5_1", "IQ4_NL", "Q8_0", "int7-channel-sym", "ternary", "binary")
    for name in names:
        weight, bias, x = torch.tensor(floats(19, 64)), floats(19), floats(2, 64)
        encoded = encode(weight, parse_scheme(name), plain_feedback(torch.eye(64)))
        matrix, out = PackedMatrix(encoded, torch.tensor(bias)), np.empty((2, 19), np.float32)
        cuda.launch(cuda.multiply, out.size, *matrix.cuda_arguments(), x, out)
        np.testing.assert_allclose(out, x @ encoded.decode().numpy().T + bias, atol=1e-4)
    x, rounded = floats(2, 128), floats(2, 128)
    x[0, 40] = 99
    cuda.launch(cuda.quantize_blocks, len(x), x, rounded)
    np.testing.assert_allclose(rounded, reference.quantize_blocks(x), atol=1e-6)


def check_bits():
    x, weights = floats(3, 70) > 0, floats(5, 70) > 0
    a, b, out = xnor.pack_signs(x), xnor.pack_signs(weights), np.empty((3, 5), np.int32)
    cuda.launch(cuda.differences, out.size, a, np.ascontiguousarray(b.T), out)
    assert np.array_equal(out, (x[:, None] != weights).sum(2))
    for operation, plain in enumerate((np.bitwise_and, np.bitwise_or, np.bitwise_xor)):
        out = np.empty_like(a[0])
        cuda.launch(cuda.logic, len(out), operation, a[0], b[0], out)
        assert np.array_equal(out, plain(a[0], b[0]))
    image, window = (
        rng.integers(99, size=(1, 4, 5, 2), dtype=np.uint32),
        ((3, 2), (2, 1), (1, 1), (1, 2)),
    )
    ours, theirs = np.empty((2, 1, 2, 5, 12), np.uint32)
    cuda.launch(cuda.gather_windows, ours.size, image, *window, ours)
    windows.gather_windows(image, *window, theirs)
    assert np.array_equal(ours, theirs)


def compile_all():
    def array(kind, dimensions):
        return types.Array(getattr(types, kind), dimensions, "C")

    f1, f2, f4 = (array("float32", n) for n in (1, 2, 4))
    w1, w2, w4 = (array("uint32", n) for n in (1, 2, 4))
    number = types.int64
    signatures = {
        cuda.quantize_blocks: (f2, f2),
        cuda.multiply: (array("uint8", 3), f4, f1, f1, number, types.float64, f2, f2),
        cuda.differences: (w2, w2, array("int32", 2)),
        cuda.gather_windows: (w4, *[types.UniTuple(number, 2)] * 4, w4),
        cuda.logic: (number, w1, w1, w1),
    }
    # Even with `cc` given, numba-cuda asks the current device what to compile built-ins for.
    driver.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    for kernel, signature in signatures.items():
        ptx, _ = driver.compile_ptx(kernel.py_func, signature, cc=(9, 0))
        assert ".target sm_90" in ptx
        assert "st.global" in ptx
        assert ("popc" in ptx) == (kernel is cuda.differences)


if sys.argv[1] == "compile":
    compile_all()
else:
    check_products()
    check_bits()
