"""The IQ1, IQ2 and IQ3 types: their bytes, and vector rounding with feedback."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.weights import correlated_hessian, normal, plain

from bitkernels import reference, with_numba, with_torch
from bitkernels.codebooks import EVEN_SIGNS
from pipeline.algorithms.fake import Simulated, fake_quantize
from pipeline.algorithms.rounding import encode, gptq_feedback, plain_feedback, row_losses
from pipeline.algorithms.solver import Solver, SolverOptions
from pipeline.formats.codebooks import CODEBOOK_SCHEMES, codebook
from pipeline.formats.registry import parse_scheme
from pipeline.runtime.matrix import PackedMatrix

every_type = pytest.mark.parametrize("scheme", CODEBOOK_SCHEMES, ids=lambda s: s.name)
seeds = st.integers(0, 999)
few = settings(max_examples=5)


def decoded_by_gguf(scheme, blob, rows):
    kind = gguf.GGMLQuantizationType[scheme.name]
    return torch.from_numpy(gguf.dequantize(blob.view(rows, -1).numpy(), kind))


def loss(encoded, weight, hessian):
    return float(row_losses(encoded.decode() - weight, hessian).sum())


@every_type
@few
@given(seed=seeds)
def test_any_bytes_decode_as_in_gguf_and_pack_again(scheme, seed):
    random = np.random.default_rng(seed).integers(256, size=scheme.size_bytes(3, 512))
    blob = torch.from_numpy(random.astype(np.uint8))
    encoded = scheme.unpack(blob, 3, 512)
    assert torch.equal(scheme.pack(encoded), blob)
    with np.errstate(invalid="ignore"):  # some random scales are not numbers
        np.testing.assert_array_equal(encoded.decode(), decoded_by_gguf(scheme, blob, 3))


@every_type
@few
@given(seed=seeds, rows=st.integers(1, 35), size=st.floats(-9, 9), search=st.booleans())
def test_gguf_decodes_what_was_rounded_at_any_scale(scheme, seed, rows, size, search):
    weight = normal(seed, rows, 256) * normal(seed + 1, rows, 256).exp() * 10**size
    encoded = encode(weight, scheme, gptq_feedback_for(scheme, seed), search)
    decoded = encoded.decode()
    assert decoded.isfinite().all()
    assert torch.equal(decoded, decoded_by_gguf(scheme, scheme.pack(encoded), rows))
    if scheme.signs == EVEN_SIGNS:
        assert not ((decoded < 0).view(-1, 8).sum(1) % 2).any()


def gptq_feedback_for(scheme, seed):
    return gptq_feedback(correlated_hessian(seed, 256, 300), 0.2, run_length=scheme.run_length)


@every_type
@pytest.mark.parametrize("size", [1e-4, 1.0, 1e3])
def test_the_error_is_within_reach_of_the_least_that_the_bits_allow(scheme, size):
    weight = size * normal(0, 32, 512)
    error = (encode(weight, scheme, plain(512)).decode() - weight).square().mean() / size**2
    shannon = 4 ** -(8 * scheme.size_bytes(1, 256) / 256)
    assert shannon < error < 2.6 * shannon


@every_type
@pytest.mark.parametrize("search", [True, False])
def test_degenerate_rows_and_dead_columns_stay_finite(scheme, search):
    weight, hessian = torch.zeros(7, 256), correlated_hessian(1, 256)
    weight[1], weight[2], weight[3, 7], weight[4], weight[5] = 1e-30, 3.0, -1e3, 1e-42, 1e30
    weight[6] = normal(2, 256)
    for dead in (slice(5, 6), slice(16, 24), slice(64, 128)):
        hessian[dead], hessian[:, dead] = 0, 0
    options = SolverOptions(range="search" if search else "minmax")
    decoded = Solver(hessian, options).solve(weight, scheme).decode()
    assert decoded.isfinite().all()
    assert not decoded[0].any()
    assert decoded[3, 7] < -300
    assert (decoded[6] - weight[6])[64:128].norm() < weight[6, 64:128].norm()


@every_type
def test_each_method_improves_on_the_last(scheme):
    weight, hessian = normal(3, 32, 512), correlated_hessian(4, 512)
    nearest, searched, fed = (
        loss(Solver(hessian, options).solve(weight, scheme), weight, hessian)
        for options in (
            SolverOptions("nearest", "minmax"),
            SolverOptions("nearest"),
            SolverOptions(),
        )
    )
    assert fed < 0.5 * searched < 0.5 * nearest


@every_type
def test_an_identity_hessian_gives_plain_rounding(scheme):
    weight = normal(5, 5, 256)
    ours = Solver(torch.eye(256), SolverOptions()).solve(weight, scheme)
    assert torch.equal(ours.codes, encode(weight, scheme, plain(256)).codes)


def test_the_most_active_runs_go_first_and_stay_whole():
    hessian = correlated_hessian(6, 256)
    runs = gptq_feedback(hessian, 0.2, run_length=32).order.view(8, 32)
    assert runs.diff().eq(1).all() and not (runs[:, 0] % 32).any()
    assert hessian.diagonal()[runs].mean(1).diff().le(0).all()


def beside_the_reference(round_vectors, scheme, hessian, seed):
    """16 rows of 64 columns as the function and the reference round them, trying every scale."""
    book, weight = codebook(scheme), normal(seed, 16, 64)
    lower = torch.linalg.cholesky(hessian.double().flip(0, 1))
    coupling = (lower / lower.diagonal()).flip(0, 1).float().contiguous()
    pivots, groups = lower.diagonal().square().flip(0).float(), 64 // book.group
    unit = 1 / (book.spread * book.scale_count)
    columns, units = weight.T.contiguous(), torch.full((groups, 16), unit)
    outputs = [torch.empty(n, 16, dtype=torch.int32) for n in (groups, 64 // book.length)]
    errors = torch.empty(64, 16)
    inputs = columns, torch.zeros(64, 16), coupling, pivots, units
    filled = (x[None] for x in (*outputs, errors))
    round_vectors(book, *(x[None] for x in inputs), book.scale_count, *filled)
    scales, codes = (output.T for output in outputs)
    ours = scheme.points(codes) * unit * (2 * scales + 1).repeat_interleave(book.group, 1)
    torch.testing.assert_close(weight - ours, errors.T)
    trials = np.tile(unit * (2 * np.arange(book.scale_count) + 1), (groups, 1))
    expected = [reference.block_ldlq(row, hessian.numpy(), book, trials) for row in weight.numpy()]
    return weight, ours, torch.tensor(np.stack(expected)).float()


def rows_alike(ours, expected):
    """One near tie sends the rest of its row another way."""
    return torch.isclose(ours, expected, atol=1e-4).all(1).float().mean()


@every_type
def test_the_torch_path_matches_the_reference(scheme):
    hessian = correlated_hessian(7, 64)
    _, ours, expected = beside_the_reference(with_torch.round_vectors, scheme, hessian, 8)
    assert rows_alike(ours, expected) > 0.9


@every_type
def test_the_kernel_matches_the_reference_where_each_vectors_metric_is_diagonal(scheme):
    vectors = torch.arange(64) // scheme.vector_length
    upper = torch.eye(64) + 0.1 * normal(9, 64, 64) * (vectors[:, None] < vectors)
    hessian = upper * normal(10, 64).exp() @ upper.T
    _, ours, expected = beside_the_reference(with_numba.round_vectors, scheme, hessian, 11)
    assert rows_alike(ours, expected) > 0.8


@every_type
def test_the_kernels_shortlist_loses_little_under_a_full_metric(scheme):
    hessian = correlated_hessian(12, 64) + 2 * torch.eye(64)
    weight, *rounded = beside_the_reference(with_numba.round_vectors, scheme, hessian, 13)
    ours, expected = (row_losses(matrix - weight, hessian).sum() for matrix in rounded)
    assert ours < 1.15 * expected


@every_type
@pytest.mark.parametrize("search", [True, False])
def test_a_whole_layer_is_as_good_by_the_torch_path(scheme, search, monkeypatch):
    weight, hessian = normal(14, 30, 256), correlated_hessian(15, 256)
    solver = Solver(hessian, SolverOptions(range="search" if search else "minmax"))
    expected = loss(solver.solve(weight, scheme), weight, hessian)
    monkeypatch.setattr(with_numba, "round_vectors", with_torch.round_vectors)
    assert 0.8 < loss(solver.solve(weight, scheme), weight, hessian) / expected < 1.05


@pytest.mark.parametrize("name", ["IQ2_XS", "Q4_K"])
def test_threads_change_nothing(name, monkeypatch):
    """The main thread shares out the rows, and the threads of a pool each take a whole layer."""
    monkeypatch.setattr(numba, "get_num_threads", lambda: 3)
    scheme, weight = parse_scheme(name), normal(16, 1100, 256)
    feedback = gptq_feedback_for(scheme, 17)
    expected = scheme.pack(encode(weight, scheme, feedback))
    with ThreadPoolExecutor(3) as pool:
        for blob in pool.map(lambda _: scheme.pack(encode(weight, scheme, feedback)), range(3)):
            assert torch.equal(blob, expected)


@every_type
def test_simulation_computes_with_what_it_stores_and_trains_its_scales(scheme):
    weight = normal(18, 3, 256)
    start = encode(weight, scheme, plain_feedback(torch.eye(256)))
    assert torch.equal(fake_quantize(weight, scheme), start.decode())
    simulated = Simulated(start)
    simulated(weight).square().sum().backward()
    assert simulated.log_gains["d"].grad.all()
    assert torch.equal(simulated.encoded(weight).decode(), simulated(weight))


@every_type
def test_the_runtime_holds_the_decoded_matrix(scheme):
    encoded = encode(normal(19, 5, 256), scheme, plain(256))
    assert torch.equal(PackedMatrix(encoded).take(torch.arange(5)), encoded.decode())
