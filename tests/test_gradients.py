"""One contract for every compressor, their mathematics, and the kernels against torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compressors import VARIANTS, every_variant, through

import pipeline
from bitkernels import factors_torch
from bitkernels import gradients_torch as twin
from pipeline.gradients import COMPRESSORS, adaptive, analyze, benchmark, compressor, lowrank
from pipeline.gradients.base import kernel
from pipeline.support.errors import UserError


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@every_variant
@pytest.mark.parametrize("feedback", [False, True])
def test_any_shape_and_type_comes_back_and_the_input_is_left_alone(name, options, feedback):
    for tensor in (
        noise(),
        noise(0, 3),
        noise(301).half(),
        noise(33, 17).T,
        noise(8, 3, 3, 3).bfloat16(),
        noise(40, 50).double(),
        torch.full((20, 20), 65000.0).half(),
    ):
        before = tensor.clone()
        back = through(compressor(name, error_feedback=feedback, **options), tensor)
        assert (back.shape, back.dtype) == (tensor.shape, tensor.dtype)
        assert back.isfinite().all()
        back.zero_()
        assert torch.equal(tensor, before)
    assert not through(compressor(name, **options), torch.zeros(30, 40)).any()


@every_variant
def test_another_instance_decodes_a_packet(name, options):
    sender = compressor(name, **options)
    packet = [sender.compress(noise(30, 40)) for _ in range(2)][-1]
    assert torch.equal(compressor(name, **options).decompress(packet), sender.decompress(packet))


@every_variant
def test_sent_plus_residual_is_the_gradient_and_the_residual_stays_bounded(name, options):
    codec, owed = compressor(name, error_feedback=True, **options), torch.zeros(30, 40)
    for step in range(150):
        gradient = noise(30, 40, seed=step)
        owed += gradient - through(codec, gradient)
    torch.testing.assert_close(codec.residual, owed, atol=1e-3, rtol=1e-3)
    assert owed.norm() < 150**0.5 * gradient.norm()  # what sending nothing would leave
    with pytest.raises(UserError, match="NaN"):
        codec.compress(gradient / 0)
    assert codec.residual.isfinite().all()


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("none", {}, 4 * 131072),
        ("int8", {}, 131072 + 4 * 512),
        ("int4", {"block": 64}, 65536 + 4 * 2048),
        ("int1", {}, 16384 + 4 * 512),
        ("topk", {"ratio": 0.01}, 1311 * 8),
        ("randomk", {"ratio": 0.01}, 1311 * 4),
        ("powersgd", {"rank": 3}, 4 * 3 * (256 + 512)),
        ("lowrank", {"rank": 3}, 3 * (128 + 256 + 4)),
        ("sketch", {"ratio": 5 / 128, "heavy": 100}, 4 * (5 * 1024 + 100)),
    ],
)
def test_bytes_include_indices_and_scales(name, options, size):
    assert pipeline.gradients.compressor(name, **options).compress(noise(256, 512)).nbytes == size


def test_top_k_and_threshold_go_by_magnitude():
    values = torch.tensor([-9.0, 1, 2])
    codec = compressor("topk", ratio=1 / 3, error_feedback=True)
    assert through(codec, values).tolist() == [-9, 0, 0]
    assert codec.residual.tolist() == [0, 1, 2]
    assert through(compressor("threshold", threshold=1.5), values).tolist() == [-9, 0, 2]


@pytest.mark.parametrize("bits", [8, 4])
def test_nearest_rounding_errs_by_half_a_step(bits):
    values = noise(4, 256)
    step = values.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((through(compressor(f"int{bits}"), values) - values).abs() <= 0.501 * step).all()


@pytest.mark.parametrize(
    ("name", "options"), [v for v in VARIANTS if v[1].keys() & {"stochastic", "unbiased"}], ids=str
)
def test_unbiased_compressors_average_to_the_gradient(name, options):
    codec, values = compressor(name, **options), noise(203)
    draws = torch.stack([through(codec, values) for _ in range(1600)])
    assert (draws.mean(0) - values).norm() < 1.3 * (draws[:20] - values).norm(dim=1).mean() / 40


def test_a_sketch_recovers_the_heavy_values():
    values, heavy = 0.01 * noise(50_000), torch.arange(7, 50_000, 1000)
    values[heavy] = 5 * noise(50).sign()
    assert torch.equal(through(compressor("sketch"), values)[heavy], values[heavy])


def test_a_warm_start_converges_to_the_best_low_rank_matrix():
    matrix = noise(40, 30) * 0.8 ** torch.arange(30)
    codec = compressor("powersgd", rank=3)
    through(codec, 0 * matrix)
    errors = [(through(codec, 1e-20 * matrix) * 1e20 - matrix).norm() for _ in range(30)]
    assert errors[-1] < 1.001 * torch.linalg.svdvals(matrix)[3:].norm()
    assert errors[-1] < 0.95 * errors[0]


@pytest.mark.parametrize("shape", [(64, 300), (300, 64), (64, 4, 5, 15)])
@pytest.mark.parametrize("size", [1, 1e-25, 1e25])
def test_four_bit_factors_come_near_the_best_matrix_of_their_rank(shape, size):
    left, right = (
        torch.linalg.qr(noise(side, 64, seed=side)).Q for side in (shape[0], 19200 // shape[0])
    )
    spectrum = 1 / torch.arange(1.0, 65) ** 0.7
    tensor = (left * spectrum @ right.T).view(shape)
    packet = (codec := compressor("lowrank", rank=15)).compress(size * tensor)
    error = (codec.decompress(packet) / size - tensor).square().sum()
    assert error < spectrum[15:].square().sum() + 0.05 * spectrum.square().sum()
    rival = compressor("powersgd", rank=2)
    assert packet.nbytes < rival.compress(tensor).nbytes
    assert error < 0.6 * adaptive.trial(rival, tensor)[1]


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 50), st.sampled_from([0, 1, 3]))
def test_the_ladder_foretells_each_ranks_packet_and_no_error_passes_the_input(
    rows, cols, rank, tail
):
    tensor = noise(rows, cols) * noise(rows, 1, seed=1).mul(tail).exp()
    size, foretold = compressor("lowrank", rank=50).ladder(tensor)[rank - 1]
    found, energy = adaptive.trial(compressor("lowrank", rank=rank), tensor), tensor.square().sum()
    assert found[0] == size
    assert found[1] < energy
    assert abs(found[1] - foretold) < (0.1 if min(rows, cols) > 15 else 0.4) * energy


@given(st.integers(1, 5), st.integers(1, 300), st.sampled_from([0, 1e-30, 1]))
def test_the_factor_kernels_match_torch(rows, cols, size):
    values = size * noise(rows, cols, seed=cols) ** 3
    codes, scales = kernel("quantize_factor", values)
    torch.testing.assert_close(
        (codes, scales), factors_torch.quantize_factor(values), rtol=1e-4, atol=0
    )
    levels = kernel("factor_levels", codes, cols)
    assert torch.equal(levels, factors_torch.factor_levels(codes, cols))
    assert ((levels * scales[:, None] - values).abs() <= 0.15 * values.abs().max()).all()
    left = noise(7, rows)
    torch.testing.assert_close(
        kernel("thin_product", left, levels), factors_torch.thin_product(left, levels)
    )


@given(st.integers(1, 12), st.integers(24, 300), st.sampled_from([1e-25, 1, 1e25]))
def test_the_basis_kernels_match_torch(rank, length, size):
    sketch = size * noise(rank, length, seed=length)
    start = (sketch, rank, length)
    assert torch.equal(kernel("random_start", *start), factors_torch.random_start(*start))
    rows = size * kernel("directions", sketch), size * factors_torch.directions(sketch)
    torch.testing.assert_close(*rows)
    (codes, dual), expected = kernel("rounded_basis", sketch), factors_torch.rounded_basis(sketch)
    torch.testing.assert_close((codes, dual), expected)
    packed = (codes.flatten(), codes.flatten(), noise(rank), length, length)
    left, right = kernel("unpack_factors", *packed)
    torch.testing.assert_close((left, right), factors_torch.unpack_factors(*packed))
    torch.testing.assert_close(dual @ right.T, torch.eye(rank))


@pytest.mark.parametrize("true_rank", [1, 3])
@pytest.mark.parametrize("path", ["numba", "torch"])
def test_factors_of_more_than_a_gradients_rank_stay_accurate(true_rank, path, monkeypatch):
    if path == "torch":
        monkeypatch.setattr(lowrank, "kernel", lambda name, *x: getattr(factors_torch, name)(*x))
    lone_rows = torch.cat([noise(true_rank, 90), torch.zeros(60, 90)])
    for tensor in (noise(60, true_rank) @ noise(true_rank, 90, seed=1), lone_rows, 0 * lone_rows):
        error = through(compressor("lowrank", rank=30), tensor) - tensor
        assert error.norm() <= 0.2 * tensor.norm()


def test_the_top_k_ladder_equals_its_trials():
    tensor, ratios = noise(90, 70) ** 3, (0.1, 0.01, 1e-5)
    found = compressor("topk", ratio=0.1, half=True).ladder(tensor, ratios)
    for ratio, rung in zip(ratios, found, strict=True):
        expected = adaptive.trial(compressor("topk", ratio=ratio, half=True), tensor)
        assert rung == pytest.approx(expected, rel=1e-4)


@given(st.integers(1, 300))
def test_settling_matches_torch(count):
    ours, owed, sent = noise(3, count)
    theirs, change = ours.clone(), (owed - sent - ours).double().square().sum()
    torch.testing.assert_close(kernel("settle", ours, owed, sent), change)
    torch.testing.assert_close(twin.settle(theirs, owed, sent), change)
    assert torch.equal(ours, theirs)
    assert torch.equal(ours, owed - sent)


@given(st.integers(1, 700), st.sampled_from([1, 2, 4, 8]), st.sampled_from([-1, 5]), st.booleans())
def test_the_quantizing_kernels_match_torch(count, bits, seed, refit):
    values = noise(count, seed=count)
    codes, scales = kernel("quantize_blocks", values, bits, 100, seed, refit)
    expected = twin.quantize_blocks(values, bits, 100, seed, refit)
    assert (codes != expected[0]).sum() <= 1  # a value on the edge between two levels
    torch.testing.assert_close(scales, expected[1], rtol=1e-2, atol=0)
    arguments = (codes, scales, bits, 100, count)
    assert torch.equal(kernel("dequantize_blocks", *arguments), twin.dequantize_blocks(*arguments))


@given(st.sampled_from([5, 999, 70_001]), st.floats(0, 1), st.sampled_from([1, 1000]))
def test_selection_matches_torch_with_and_without_ties(count, share, fineness):
    values, k = (noise(count) * fineness).round(), max(1, int(count * share**3))
    assert torch.equal(kernel("select_largest", values, k), twin.select_largest(values, k))
    assert torch.equal(kernel("select_above", values, 0.5), twin.select_above(values, 0.5))


@given(st.integers(1, 900), st.integers(1, 6), st.integers(1, 50), st.integers(0, 2**32 - 1))
def test_the_sketching_kernels_match_torch(count, rows, width, seed):
    table = kernel("sketch", noise(count), rows, width, seed)
    torch.testing.assert_close(table, twin.sketch(noise(count), rows, width, seed))
    assert torch.equal(kernel("unsketch", table, count, seed), twin.unsketch(table, count, seed))


def test_the_adaptive_choice_suits_each_tensor_and_meets_its_goal():
    spiky = 0.001 * noise(200, 200)
    spiky.view(-1)[::401] = 9 * noise(100)
    tensors = [noise(200, 1) * noise(1, 200), spiky, noise(200, 200)]
    sizes, figures = adaptive.measure(tensors)
    rows = range(3)
    picks = adaptive.choose(adaptive.Goal(ratio=50), sizes, figures, 2, 9600)
    assert [adaptive.CANDIDATES[pick][0] for pick in picks] == ["powersgd", "topk", "int1"]
    assert sizes[rows, picks].sum() <= 9600
    offered = [{name for name, _ in adaptive.Goal(ratio=50).candidates(n)} for n in (8, 2)]
    assert offered[0] - offered[1] == {"powersgd"}
    picks = adaptive.choose(adaptive.Goal(tolerance=0.1), sizes, figures, 2, 0)
    energy = figures[:, -2] ** 2
    assert figures[rows, picks] @ energy <= 0.01 * energy.sum()
    assert sizes[rows, picks].sum() < 25_000
    with pytest.raises(UserError, match="needs at least"):
        adaptive.choose(adaptive.Goal(ratio=1e5), sizes, figures, 2, 5)


def test_analysis_describes_and_recommends_from_measurement():
    low = analyze(noise(100, 2) @ noise(2, 100, seed=1), tolerance=0.01)
    assert (low.rank, low.compressor, low.options, low.ratio) == (2, "powersgd", {"rank": 2}, 25)
    sparse = analyze(torch.eye(300).flatten() * 2)
    assert (sparse.compressor, sparse.rank, sparse.max) == ("topk", None, 2)
    assert sparse.sparsity == pytest.approx(299 / 300)
    assert analyze(noise(9000)).kurtosis == pytest.approx(3, abs=0.2)


def test_the_benchmark_covers_every_compressor_on_a_models_gradients():
    model = torch.nn.Linear(64, 64)
    with pytest.raises(UserError, match="backward"):
        benchmark(model)
    model(noise(80, 64)).square().sum().backward()
    table = benchmark(model).set_index("compressor")
    assert {name.split()[0] for name in table.index} == set(COMPRESSORS)
    assert table.error["none"] == 0 < table.error["int8"] < table.error["int4"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("top", {}, "Did you mean topk"),
        ("topk", {"ratio": 50}, "share"),
        ("topk", {"rank": 1}, "no option 'rank'"),
        ("powersgd", {"rank": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_named(name, options, message):
    with pytest.raises(UserError, match=message):
        compressor(name, **options)
