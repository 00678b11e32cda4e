import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitkernels import packing, reference, rounding
from pipeline.formats.ggml import GGML_SCHEMES

SEEDS = st.integers(0, 2**16)
TABLE = GGML_SCHEMES["IQ4_NL"].levels
CENTRED, FROM_ZERO = np.arange(-8, 8, dtype=np.float32), np.arange(16, dtype=np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@given(SEEDS, st.integers(1, 8), st.integers(1, 5), st.integers(1, 130))
def test_words_match_the_reference_and_unpack(seed, bits, rows, cols):
    codes = np.random.default_rng(seed).integers(0, 2**bits, (rows, cols), np.uint8)
    words = packing.pack_words(codes, bits)
    assert np.array_equal(words, reference.pack_words(codes, bits))
    assert np.array_equal(packing.unpack_words(words, bits, cols), codes)


@given(SEEDS, st.integers(0, 4), st.sampled_from([1, 2, 4]), st.sampled_from([1, 4, 16, 32]))
def test_planes_match_the_reference(seed, shift, bits, span):
    codes = np.random.default_rng(seed).integers(0, 256, (3, 256), np.uint8)
    expected = reference.pack_plane(codes, shift, bits, span)
    assert np.array_equal(packing.pack_plane(codes, shift, bits, span), expected)


@given(SEEDS, st.integers(1, 140), st.integers(1, 35), st.sampled_from([CENTRED, FROM_ZERO, TABLE]))
def test_grid_errors_match_the_reference(seed, rows, group, levels):
    weight, importance = normal(seed, rows, 2 * group), np.abs(normal(seed + 1, 2 * group))
    scale, offset = normal(seed + 2, 3, rows, 2) * 2 / levels[-1], normal(seed + 3, 3, rows, 2)
    scale[0, 0] = 0
    arguments = (weight, importance, levels, scale, offset)
    expected = reference.grid_errors(*arguments)
    np.testing.assert_allclose(rounding.grid_errors(*arguments), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("group", [16, 30, 240])
@pytest.mark.parametrize(
    ("mode", "levels"),
    [
        (rounding.POSITIVE, CENTRED),
        (rounding.SIGNED, CENTRED),
        (rounding.SIGNED, TABLE),
        (rounding.ZERO_POINT, FROM_ZERO),
        (rounding.ZERO_POINT, FROM_ZERO[:4]),
        (rounding.OFFSET, FROM_ZERO),
        (rounding.NEGATIVE_OFFSET, FROM_ZERO[:4]),
    ],
)
def test_range_search_comes_close_to_a_dense_search(mode, levels, group):
    weight, importance = normal(0, 67, 240), np.exp(normal(1, 240))

    def error(found):
        grids = (side[None].astype(np.float32) for side in found)
        return rounding.grid_errors(weight, importance, levels, *grids).sum()

    scale, offset = rounding.search_ranges(weight, importance, group, levels, mode)
    dense = reference.search_ranges(weight, importance, group, levels, mode)
    assert error((scale, offset)) < 1.08 * error(dense)
    if mode != rounding.SIGNED:
        assert (scale > 0).all()
    if mode == rounding.ZERO_POINT:
        np.testing.assert_allclose(offset / scale, np.rint(offset / scale), atol=1e-4)
    if mode == rounding.NEGATIVE_OFFSET:
        assert (offset <= 0).all()
