"""One contract for every scheme, and the mathematics of the rounding."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.weights import REGISTERED, correlated_hessian, normal, plain

from bitkernels import reference
from pipeline.algorithms.clusters import Clusters
from pipeline.algorithms.correction import regress
from pipeline.algorithms.linalg import add_gram, factorize, mirror
from pipeline.algorithms.rounding import (
    encode,
    encode_by_groups,
    gptq_feedback,
    plain_feedback,
    row_losses,
    typical,
)
from pipeline.algorithms.solver import Solver, SolverOptions, row_gain
from pipeline.formats.fp8 import code_values, value_codes
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, GridScheme
from pipeline.support.errors import UserError

INTEGERS = [
    IntScheme(bits, group, symmetric)
    for bits in (2, 3, 4, 8)
    for group in (32, "channel", "tensor")
    for symmetric in (True, False)
]
GGML = [scheme for scheme in GGML_SCHEMES.values() if isinstance(scheme, GridScheme)]
OTHERS = [
    parse_scheme(name)
    for name in (
        "int12-g32-asym",
        "int16-channel-sym",
        "fp8-channel",
        "fp8-block",
        "nvfp4-g16",
        "affine4-g32",
        "affine6-g64-f16",
        "ternary-g64",
        "ternary2-channel",
    )
]
every_scheme = pytest.mark.parametrize("scheme", INTEGERS + GGML + OTHERS, ids=lambda s: s.name)
every_registered = pytest.mark.parametrize(
    "scheme", sorted(REGISTERED, key=lambda s: s.name), ids=lambda s: s.name
)


@every_scheme
def test_each_method_improves_on_the_last(scheme):
    weight, hessian = normal(0, 70, 256), correlated_hessian(1, 256)

    def loss(feedback, search):
        return row_losses(encode(weight, scheme, feedback, search).decode() - weight, hessian).sum()

    nearest, searched = loss(plain(256), False), loss(plain_feedback(hessian), True)
    assert searched < 1.02 * nearest
    assert (
        loss(gptq_feedback(hessian, 0.01), True)
        < (0.5 if len(scheme.levels) > 3 else 0.7) * searched
    )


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
    stored = encoded.qparams.get("d", encoded.qparams.get("scale"))
    assert (stored.float().abs() > 0).all()
    assert (encoded.decode() - weight).norm() < 0.5 * weight.norm()


@given(
    st.integers(0, 999), st.integers(2, 8), st.sampled_from([7, "channel", "tensor"]), st.booleans()
)
def test_unclipped_rounding_errs_by_at_most_half_a_step(seed, bits, group, symmetric):
    weight = normal(seed, 3, 21) + normal(seed + 1, 1)
    encoded = encode(weight, IntScheme(bits, group, symmetric), plain(21), search=False)
    step = encoded.qparams["scale"].float()
    error = (encoded.decode() - weight).abs().view(*step.shape, -1).amax(-1)
    assert (error <= 0.5001 * step).all()


@pytest.mark.parametrize("name", ["int3-g32-asym", "int8-channel-sym", "IQ4_NL", "Q4_K"])
def test_gptq_matches_the_published_update_rule(name):
    scheme, weight, hessian = parse_scheme(name), normal(4, 67, 256), correlated_hessian(5, 256)
    feedback = gptq_feedback(hessian, 0.01)
    encoded = encode(weight, scheme, feedback)
    ridge = 0.01 * (typical(hessian.diagonal()) + 1e-3 * hessian.diagonal())
    arrays = (weight, hessian + ridge.diag(), feedback.order[0], *scheme.grid(encoded.qparams))
    expected = reference.gptq(*(tensor.numpy() for tensor in arrays), scheme.levels)
    assert hessian.diagonal()[feedback.order[0]].diff().le(0).all()
    # One float32 tie sends the rest of its row another way.
    assert (encoded.codes.numpy() == expected).all(1).mean() > 0.9


def test_a_singular_hessian_raises_the_damping_and_says_so():
    x = normal(6, 8, 64)
    x[:, 5] = 0
    feedback = gptq_feedback(x.T @ x, damping=0)
    assert "damping rose" in feedback.fallbacks[0]
    assert encode(normal(7, 4, 64), parse_scheme("Q4_0"), feedback).decode().isfinite().all()


@pytest.mark.parametrize("hessian", [torch.zeros(32, 32), 1e6 - (1e6 - 1) * torch.eye(32)])
def test_a_hopeless_hessian_ends_in_plain_rounding_and_says_so(hessian):
    feedback, weight, scheme = gptq_feedback(hessian, 0.01), normal(8, 4, 32), parse_scheme("Q4_0")
    assert "plainly" in feedback.fallbacks[0]
    assert torch.equal(
        encode(weight, scheme, feedback).codes, encode(weight, scheme, plain(32)).codes
    )


@pytest.mark.parametrize("scheme", GGML, ids=lambda s: s.name)
def test_the_gguf_package_decodes_our_blocks_exactly(scheme):
    weight = normal(9, 9, 512) * normal(10, 9, 32).exp().repeat_interleave(16, 1)
    encoded = encode(weight, scheme, plain(512))
    packed = scheme.pack(encoded).view(9, -1).numpy()
    decoded = gguf.dequantize(packed, gguf.GGMLQuantizationType[scheme.name])
    assert packed.nbytes == scheme.size_bytes(9, 512)
    assert len(encoded.codes.unique()) > 0.9 * len(scheme.levels)
    np.testing.assert_array_equal(decoded, encoded.decode().numpy())


@every_registered
def test_names_parse_in_any_case(scheme):
    assert parse_scheme(scheme.name.swapcase()) == scheme


@pytest.mark.parametrize(
    "name",
    [
        "int17-g32-sym",
        "int4-g0-sym",
        "Q4_K_M",
        "",
        "int4-g32",
        "fp8-g32-asym",
        "f16+int8-static",
        "int8-channel-sym+uint8-static",
    ],
)
def test_an_unknown_name_lists_the_valid_ones(name):
    with pytest.raises(UserError, match=r"int4-g64-asym.*Q4_K"):
        parse_scheme(name)


def nearest_rounding(scheme):
    """Five rows, of a width that leaves the last word or byte part full where it may."""
    cols = next(cols for cols in (21, 64, 512) if scheme.fits(cols))
    weight = normal(11, 5, cols)
    qparams = scheme.fit(weight, torch.ones(cols))
    return weight, Encoded(scheme.weights, scheme.nearest(weight, qparams), qparams)


@every_registered
def test_packing_has_exactly_the_schemes_bytes_and_reads_back(scheme):
    weight, encoded = nearest_rounding(scheme)
    if inputs := scheme.activations:
        encoded = replace(encoded, inputs=InputQuantizer(inputs, 0.375 if inputs.static else None))
    blob = scheme.pack(encoded)
    assert (blob.dtype, blob.shape) == (torch.uint8, (scheme.size_bytes(*weight.shape),))
    read = scheme.unpack(blob, *weight.shape)
    assert (read.whole_scheme, read.inputs, read.shape) == (scheme, encoded.inputs, weight.shape)
    torch.testing.assert_close(read.codes, encoded.codes, rtol=0, atol=0)
    torch.testing.assert_close(read.qparams, encoded.qparams, rtol=0, atol=0)
    with pytest.raises(UserError, match="stored bytes"):
        scheme.unpack(blob[1:], *weight.shape)


@every_registered
def test_nearest_is_as_close_as_the_kernel_and_keeps_decoded_values(scheme):
    weight, encoded = nearest_rounding(scheme)
    decoded = encoded.decode()
    by_kernel = encode(weight, scheme.weights, plain(weight.shape[1])).decode()
    torch.testing.assert_close((decoded - weight).abs(), (by_kernel - weight).abs())
    again = scheme.decode(scheme.nearest(decoded, encoded.qparams), encoded.qparams)
    assert torch.equal(again, decoded)


def test_fp8_weights_are_real_casts():
    weight = normal(12, 4, 300) * normal(13, 4, 300).mul(3).exp()
    encoded = encode(weight, parse_scheme("fp8-channel"), plain(300))
    cast = (weight / encoded.qparams["scale"].float()).to(torch.float8_e4m3fn)
    assert torch.equal(code_values(encoded.codes).float(), cast.float())
    assert torch.equal(value_codes(cast), encoded.codes)


def test_few_levels_are_the_least_squares_ones():
    def rounded(name, *values):
        return encode(torch.tensor([values]), parse_scheme(name), plain(4)).decode()[0].tolist()

    assert rounded("binary", 1.0, 3, -2, -2) == [2, 2, -2, -2]
    assert rounded("binary-channel-asym", 1.0, 2, 7, 8) == [1.5, 1.5, 7.5, 7.5]
    assert rounded("ternary", 0.1, -0.2, 3, -5) == [0, 0, 4, -4]


@pytest.mark.parametrize("name", ["IQ4_NL", "Q4_K", "int4-g32-asym"])
def test_feedback_between_rows_gains_what_it_predicts(name):
    def loss(*given):
        error = solver.solve(weight, parse_scheme(name), *given).decode() - weight
        return float((outputs @ error @ solver.hessians * error).sum())

    weight, outputs = normal(14, 128, 256), correlated_hessian(19, 128)
    solver = Solver(correlated_hessian(15, 256), SolverOptions())
    assert loss(outputs) / loss() < 1.1 * row_gain(weight, outputs) < 0.8


def test_schemes_and_layers_share_factorizations(monkeypatch):
    def counted(matrices):
        counts.append(len(matrices))
        return factorize(matrices)

    weight, hessian, counts = normal(14, 32, 64), correlated_hessian(15, 64), []
    schemes, options = list(map(parse_scheme, ("Q4_0", "int8-channel-sym"))), SolverOptions()
    monkeypatch.setattr("pipeline.algorithms.rounding.factorize", counted)
    solver = Solver(hessian, options)
    for scheme in schemes:
        solver.solve(torch.stack([weight, -weight]), scheme, numbers=[0, 0])
    clusters = Clusters(torch.arange(32) % 3, normal(16, 99, 64), normal(17, 3, 99).exp(), hessian)
    together = clusters.solve(weight, schemes, options, at_once=2)
    assert counts == [1, 2, 1]
    for scheme, (encoded, _) in zip(schemes, together, strict=True):
        ((alone, _),) = clusters.solve(weight, [scheme], options)
        assert torch.equal(alone.decode(), encoded.decode())


BATCHED = [
    "int3-g32-asym",
    "Q4_K",
    "IQ3_XXS",
    "nvfp4-g16",
    "fp8-block",
    "int4-tensor-asym",
    "ternary",
]


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize(
    "options", [SolverOptions(), SolverOptions(groups="dynamic")], ids=["static", "dynamic"]
)
def test_a_batch_gives_each_layer_the_bytes_that_it_gets_alone(name, options):
    scheme, numbers = parse_scheme(name), [2, 0, 1, 2]
    weights = normal(23, 4, 19, 256) * torch.tensor([1, 9, 1e-3, 1])[:, None, None]
    x = normal(24, 8, 256)
    hessians = torch.stack([0 * x.T @ x, x.T @ x - 9 * torch.eye(256), correlated_hessian(25, 256)])
    outputs = torch.stack([correlated_hessian(seed, 19) * seed for seed in range(4)])
    solver = Solver(hessians, options)
    packed = scheme.pack_layers(solver.solve(weights, scheme, outputs, numbers), 4)
    for layer, number in enumerate(numbers):
        alone = Solver(hessians[number], options)
        assert torch.equal(
            packed[layer], scheme.pack(alone.solve(weights[layer], scheme, outputs[layer]))
        )
        assert alone.feedback(scheme).fallbacks == [solver.feedback(scheme).fallbacks[number]]
    assert list(map(bool, solver.feedback(scheme).fallbacks)) == [True, True, False]


def test_a_massive_token_leaves_a_bf16_sum_exact_enough():
    x = normal(26, 512, 200)
    x[7] *= 1000
    x = x.bfloat16()
    exact, total = x.double().T @ x.double(), torch.zeros(200, 200)
    add_gram(total, x.clone())
    assert (
        torch.linalg.matrix_norm(mirror(total) - exact, 2) < 0.1 * torch.linalg.eigvalsh(exact)[0]
    )


def test_in_the_same_order_dynamic_groups_beat_static_ones():
    weight, hessian = normal(16, 256, 256), correlated_hessian(17, 256)
    given = (weight, parse_scheme("IQ4_NL"), gptq_feedback(hessian, 0.2, 32))
    static, dynamic = (
        row_losses(method(*given).decode() - weight, hessian).sum()
        for method in (encode, encode_by_groups)
    )
    assert dynamic < static


def test_the_correction_fits_what_is_there_and_not_noise():
    x, true, noise = normal(20, 2000, 64), normal(21, 32, 64), normal(22, 2000, 32)

    def fitted(misses):
        halves = misses.view(2, 1000, 32).mT @ x.view(2, 1000, 64) / 2000
        return regress(halves, x.T @ x / 2000, torch.ones(32), 0.01)

    assert (fitted(x @ true.T + noise) - true).norm() < 0.06 * true.norm()
    assert fitted(noise).norm() < 0.3 * torch.linalg.lstsq(x, noise).solution.norm()
