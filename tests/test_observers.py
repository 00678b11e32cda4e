"""Online calibrators, alone and on a model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bitkernels.histograms import EDGES, count_magnitudes, extremes
from pipeline import Calibrator, Observer, UserError
from pipeline.algorithms.observers import METHODS

SAMPLES = Path(__file__).with_name("samples")
every_method = pytest.mark.parametrize("method", METHODS)


def seen(*batches, method="maxabs", **settings):
    observer = Observer(method, **settings)
    for batch in batches:
        observer.observe(torch.as_tensor(batch))
    return observer


def normal(seed, count=4000):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@every_method
def test_nothing_and_zeros(method):
    observer = seen([], method=method)
    assert (observer.scale, observer.zero_point, observer.count) == (None, None, 0)
    with pytest.raises(UserError, match="no values"):
        observer.quantize([1.0])
    observer.observe(torch.zeros(5))
    assert (observer.scale, observer.zero_point, observer.count) == (1 / 127, 0, 1)
    observer.reset()
    assert observer.scale is None


def test_known_scales():
    assert seen([1, 2, 3]).scale == 3 / 127
    assert seen([1, 2, -3], dtype="int4").scale == 3 / 7
    assert seen([1, 2, 3], max_code=1000).scale == 3 / 1000
    assert seen([0], dtype="fp8").scale == 1 / 448
    assert 1 / 127 <= seen([1] * 999 + [1000], method="percentile").scale < 10 / 127
    assert seen([2], [4], method="ema").max_abs == pytest.approx(2.002)
    lopsided = seen([-1, 4], method="minmax")
    assert (lopsided.scale, lopsided.zero_point) == (5 / 255, -77)
    assert lopsided.quantize([-9, 0, 9]).tolist() == [-128, -77, 127]


def test_fp8_saturates():
    codes = seen([448], dtype="fp8").quantize([1000, -float("inf"), 17])
    assert codes.dtype == torch.float8_e4m3fn
    assert codes.float().tolist() == [448, -448, 16]


@every_method
def test_a_degenerate_range_keeps_every_count_in_bounded_memory(method):
    batches = ([0.0] * 3, [5e-10], [1e-9, 2e-9], [1e4, 3.0], [2.0, -7.0])
    observer = Observer(method)
    bins = len(observer.histogram)
    for batch in batches:
        observer.observe(torch.tensor(batch))
        assert 0 < observer.scale < 100
    assert len(observer.histogram) == bins
    assert observer.histogram.sum() == (10 if bins else 0)


@pytest.mark.parametrize(("value", "word"), [(float("nan"), "1 NaN"), (-float("inf"), "1 inf")])
def test_a_value_that_is_not_finite_is_named_and_changes_nothing(value, word):
    observer = seen([1.0], method="percentile")
    before = observer.state_dict()
    with pytest.raises(UserError, match=f"logits holds .*{word}"):
        observer.observe(torch.cat([normal(0), torch.tensor([value]), normal(1)]), "logits")
    assert observer.state_dict() == before


@pytest.mark.parametrize("method", ["mse", "entropy", "percentile"])
def test_clipping_serves_the_bulk_of_heavy_tailed_values(method):
    values = normal(0, 100_000) * normal(1, 100_000)

    def error(observer):
        return (observer.dequantize(observer.quantize(values)) - values).square().mean()

    assert error(seen(values, method=method, dtype="int4")) < error(seen(values, dtype="int4"))


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(-30, 30)), min_size=2, max_size=5))
def test_merging_equals_observing_in_one_place(draws):
    batches = [normal(seed, 50) * 2.0**power for seed, power in draws]
    merged = seen(batches[0], method="percentile").merge(seen(*batches[1:], method="percentile"))
    whole = seen(*batches, method="percentile")
    assert merged.histogram.tolist() == whole.histogram.tolist()
    assert (merged.scale, merged.count) == (whole.scale, whole.count)


@given(st.integers(0, 99), st.sampled_from([1, 63, 300_001, 2_100_001]))
def test_the_kernels_equal_numpy(seed, count):
    values = normal(seed, count).numpy()
    assert extremes(values) == (values.min(), values.max())
    expected = np.histogram(np.abs(values).astype(float), EDGES)[0]
    assert count_magnitudes(values).ravel().tolist() == expected.tolist()


@pytest.mark.parametrize("percentile", [1, 50, 99.9])
@pytest.mark.parametrize(("spread", "outlier"), [(1, 1e4), (1, -1e30), (1e-25, 3e38)])
def test_a_percentile_is_within_two_percent_at_any_spread(percentile, spread, outlier):
    batches = [*(spread * normal(0, 200_000)).chunk(4), torch.tensor([outlier])]
    expected = np.percentile(torch.cat(batches).abs().numpy(), percentile)
    settings = {"method": "percentile", "percentile": percentile}
    merged = seen(*batches[:4], **settings).merge(seen(batches[4], **settings))
    for observer in (seen(*batches, **settings), seen(*batches[::-1], **settings), merged):
        assert observer.range[1] == pytest.approx(expected, rel=0.02, abs=0)
        assert len(json.dumps(observer.state_dict())) < 20_000


@pytest.mark.parametrize("outlier", [1e4, 1e30])
def test_an_outlier_does_not_move_the_entropy_limit(outlier):
    values = normal(0, 200_000).relu()
    alone = seen(values, method="entropy").scale
    assert seen(values, [outlier], method="entropy").scale == pytest.approx(alone, rel=0.15)


@pytest.mark.parametrize("outlier", [30, 300, 1e4])
def test_mse_is_near_the_least_squared_error_despite_an_outlier(outlier):
    values = torch.cat([normal(0, 200_000), torch.tensor([outlier])])

    def error(scale):
        return ((values / scale).round().clamp(-7, 7) * scale - values).square().sum()

    least = min(map(error, np.geomspace(1, outlier, 100) / 7))
    assert error(seen(values, method="mse", dtype="int4").scale) < 1.02 * least


@pytest.mark.parametrize("version", ["v1-observers", "v2"])
@pytest.mark.parametrize("method", ["percentile", "entropy", "mse"])
def test_a_stored_calibrator_gives_its_scale_and_carries_on(version, method, tmp_path):
    """Each sample has observed `normal(0) * normal(1)` in int4."""
    path = SAMPLES / version / f"{method}.json"
    stored = json.loads(path.read_text())
    Calibrator.load(path).save(tmp_path / "again.json")
    assert Calibrator.load(tmp_path / "again.json").scales() == stored["scales"]
    observer = Observer.from_state_dict(stored["observers"]["x"])
    more = 2 * normal(2) * normal(3)
    observer.observe(more)
    observer.merge(seen(more, **observer.settings))
    whole = seen(normal(0) * normal(1), more, more, **observer.settings)
    assert observer.histogram.sum() == 12_000
    assert observer.scale == pytest.approx(whole.scale, rel=0.05)


@every_method
def test_a_saved_observer_carries_on_alike(method, tmp_path):
    first = seen(normal(0), method=method)
    first.save(tmp_path / "observer.json")
    second = Observer.load(tmp_path / "observer.json")
    for observer in (first, second):
        observer.observe(3 * normal(1))
    assert first.state_dict() == second.state_dict()
    (tmp_path / "observer.json").write_text(json.dumps(first.state_dict() | {"histogram": [1]}))
    with pytest.raises(UserError, match="not a whole observer"):
        Observer.load(tmp_path / "observer.json")


def test_a_calibrator_tracks_a_model_and_reports_drift(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), normal(0).view(-1, 4)
    with Calibrator().attach(model) as calibrator:
        model(x)
        scales = calibrator.scales()
        calibrator.freeze()
        model(2 * x)
    model(100 * x)
    assert scales.keys() == {"0", "2"}
    assert scales["0"] == pytest.approx(float(x.abs().max()) / 127)
    calibrator.save(tmp_path / "state.json")
    loaded = Calibrator.load(tmp_path / "state.json")
    assert loaded.scales() == scales
    assert loaded.drift()["0"]["ratio"] == pytest.approx(2)
    assert loaded.drift()["0"]["clipped"] == pytest.approx(
        (2 * x.abs() > x.abs().max()).float().mean()
    )
    with pytest.raises(UserError, match="matches no module"):
        calibrator.attach(model, "head")
