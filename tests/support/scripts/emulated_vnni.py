"""Run tests on the VNNI path, with its two instructions spelled out in plainer ones.

So its logic is tested on AVX2 too. test_runtime.py runs this with a cache of its own.
"""

import sys

import pytest

from bitkernels import vectors
from bitkernels.vectors import BYTES, INTS, Emitter

real = Emitter.call


def call(self, name, result, *arguments):
    b = self.b
    if name == "llvm.x86.avx512.vpdpbusd.512":
        total, unsigned, signed = arguments
        for k in range(4):
            left, right = (self.pick(v, v, list(range(k, 64, 4))) for v in (unsigned, signed))
            total = b.add(total, b.mul(b.zext(left, INTS), b.sext(right, INTS)))
        return total
    if name == "llvm.x86.avx512.pshuf.b.512":  # the AVX2 one, on each half
        return self.by_halves("llvm.x86.avx2.pshuf.b", BYTES, *arguments)
    return real(self, name, result, *arguments)


Emitter.call = call
vectors.available_paths = lambda: ["vnni"]
sys.exit(pytest.main(sys.argv[1:]))
