"""One contract for every scheme, and the mathematics of the rounding."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitkernels import reference
from pipeline.errors import UserError
from pipeline.quant.ggml import GGML_SCHEMES
from pipeline.quant.ggml_blocks import pack_blocks
from pipeline.quant.integer import IntScheme
from pipeline.quant.registry import parse_scheme
from pipeline.quant.rounding import encode, gptq_feedback, plain_feedback, row_losses, typical

INTEGERS = [
    IntScheme(bits, group, symmetric)
    for bits in (2, 3, 4, 8)
    for group in (32, "channel", "tensor")
    for symmetric in (True, False)
]
GGML = list(GGML_SCHEMES.values())
every_scheme = pytest.mark.parametrize("scheme", INTEGERS + GGML, ids=lambda s: s.name)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated_hessian(seed, cols, tokens=2000):
    x = normal(seed, tokens, 12) @ normal(seed + 1, 12, cols) + normal(seed + 2, tokens, cols)
    x *= normal(seed + 3, cols).mul(0.5).exp()
    return x.T @ x / tokens


def plain(cols):
    return plain_feedback(torch.eye(cols))


@every_scheme
def test_each_method_improves_on_the_last(scheme):
    weight, hessian = normal(0, 70, 256), correlated_hessian(1, 256)

    def loss(feedback, search):
        return row_losses(encode(weight, scheme, feedback, search).decode() - weight, hessian).sum()

    nearest, searched = loss(plain(256), False), loss(plain_feedback(hessian), True)
    assert searched < 1.02 * nearest
    assert loss(gptq_feedback(hessian, 0.01), True) < 0.5 * searched


@every_scheme
def test_gptq_with_an_identity_hessian_is_plain_rounding(scheme):
    weight = normal(2, 5, 256)
    identity = encode(weight, scheme, gptq_feedback(torch.eye(256), 0.01))
    assert torch.equal(identity.codes, encode(weight, scheme, plain(256)).codes)


@every_scheme
@pytest.mark.parametrize("search", [True, False])
def test_degenerate_groups_stay_finite_and_zeros_stay_zero(scheme, search):
    weight = torch.zeros(6, 256)
    weight[1], weight[2], weight[3, 7], weight[4], weight[5] = 1e-30, 3.0, -1e3, 1e-42, -0.5
    decoded = encode(weight, scheme, plain(256), search).decode()
    assert decoded.isfinite().all()
    assert not decoded[0].any()
    assert decoded[3, 7] == pytest.approx(-1e3, rel=0.5)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_1", "Q6_K", "int8-g32-sym"])
def test_a_tiny_row_keeps_a_scale_and_its_codes_come_from_it(name):
    scheme, weight = parse_scheme(name), normal(3, 2, 256) * 1e-7
    encoded = encode(weight, scheme, plain(256))
    stored = encoded.fields.get("d", encoded.fields.get("scale"))
    assert (stored.float().abs() > 0).all()
    assert (encoded.decode() - weight).norm() < 0.5 * weight.norm()


@given(
    st.integers(0, 999), st.integers(2, 8), st.sampled_from([7, "channel", "tensor"]), st.booleans()
)
def test_unclipped_rounding_errs_by_at_most_half_a_step(seed, bits, group, symmetric):
    weight = normal(seed, 3, 21) + normal(seed + 1, 1)
    encoded = encode(weight, IntScheme(bits, group, symmetric), plain(21), search=False)
    step = encoded.fields["scale"].float()
    error = (encoded.decode() - weight).abs().view(*step.shape, -1).amax(-1)
    assert (error <= 0.5001 * step).all()


@pytest.mark.parametrize("name", ["int3-g32-asym", "int8-channel-sym", "IQ4_NL", "Q4_K"])
def test_gptq_matches_the_published_update_rule(name):
    scheme, weight, hessian = parse_scheme(name), normal(4, 67, 256), correlated_hessian(5, 256)
    feedback = gptq_feedback(hessian, 0.01)
    encoded = encode(weight, scheme, feedback)
    ridge = 0.01 * (typical(hessian.diagonal()) + 1e-3 * hessian.diagonal())
    arrays = (weight, hessian + ridge.diag(), feedback.order, *scheme.grid(encoded.fields))
    expected = reference.gptq(*(tensor.numpy() for tensor in arrays), scheme.levels)
    assert hessian.diagonal()[feedback.order].diff().le(0).all()
    # One float32 tie sends the rest of its row another way.
    assert (encoded.codes.numpy() == expected).all(1).mean() > 0.9


def test_a_singular_hessian_raises_the_damping_and_says_so():
    x = normal(6, 8, 64)
    x[:, 5] = 0
    feedback = gptq_feedback(x.T @ x, damping=0)
    assert "damping rose" in feedback.fallback
    assert encode(normal(7, 4, 64), parse_scheme("Q4_0"), feedback).decode().isfinite().all()


@pytest.mark.parametrize("hessian", [torch.zeros(32, 32), 1e6 - (1e6 - 1) * torch.eye(32)])
def test_a_hopeless_hessian_ends_in_plain_rounding_and_says_so(hessian):
    feedback, weight, scheme = gptq_feedback(hessian, 0.01), normal(8, 4, 32), parse_scheme("Q4_0")
    assert "plainly" in feedback.fallback
    assert torch.equal(
        encode(weight, scheme, feedback).codes, encode(weight, scheme, plain(32)).codes
    )


@pytest.mark.parametrize("scheme", GGML, ids=lambda s: s.name)
def test_the_gguf_package_decodes_our_blocks_exactly(scheme):
    weight = normal(9, 9, 512) * normal(10, 9, 32).exp().repeat_interleave(16, 1)
    encoded = encode(weight, scheme, plain(512))
    packed = pack_blocks(encoded)
    decoded = gguf.dequantize(packed, gguf.GGMLQuantizationType[scheme.name])
    assert packed.nbytes == scheme.size_bytes(9, 512)
    assert len(encoded.codes.unique()) > 0.9 * 2**scheme.bits
    np.testing.assert_array_equal(decoded, encoded.decode().numpy())


@every_scheme
def test_names_parse_in_any_case(scheme):
    assert parse_scheme(scheme.name.swapcase()) == scheme


@pytest.mark.parametrize("name", ["int9-g32-sym", "int4-g0-sym", "Q4_K_M", ""])
def test_an_unknown_name_lists_the_valid_ones(name):
    with pytest.raises(UserError, match=r"int4-g64-asym.*Q4_K"):
        parse_scheme(name)
