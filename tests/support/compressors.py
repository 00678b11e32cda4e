"""Every compressor of gradients, with its options."""

import pytest

from pipeline.gradients import COMPRESSORS

VARIANTS = [(name, {}) for name in COMPRESSORS]
VARIANTS += [(f"int{bits}", {"stochastic": True}) for bits in (8, 4, 2, 1)]
VARIANTS += [("randomk", {"ratio": 0.2, "unbiased": True}), ("topk", {"half": True})]
every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def through(codec, tensor):
    return codec.decompress(codec.compress(tensor))
