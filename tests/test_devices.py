"""The GPU path, on a stand-in device: its results, and what it would cost a GPU."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from support import families
from support.stand_in import DEVICE, stand_in
from support.tiers import quick

from pipeline.algorithms import devices
from pipeline.engine import hessians, verify
from pipeline.engine.chain import run_chain
from pipeline.engine.hessians import curvatures
from pipeline.formats.kernels import triton_problem
from pipeline.formats.registry import parse_scheme
from pipeline.models.network import Network
from pipeline.support.errors import UserError
from pipeline.support.files import read_json
from pipeline.support.placement import CPU, Placement


def rounded(rounder, name, placement, layers=None):
    """The packed bytes, by entry."""
    own, scheme = replace(rounder, placement=placement, cache={}), parse_scheme(name)
    own.round({x.name: scheme for x in layers or rounder.model.layers if scheme.fits(x.cols)})
    return {key: entry["packed"] for key, entry in own.cache.items()}


def block_costs(rounder, name, monkeypatch):
    """Of the first block, from when it is loaded; and the bytes that it is packed in."""

    def hold(network, block, hold=Network.hold):
        device.costs.clear()
        hold(network, block)

    with monkeypatch.context() as patch, stand_in(patch) as device:
        patch.setattr(Network, "hold", hold)
        packed = rounded(rounder, name, Placement(DEVICE), rounder.model.blocks[0].layers)
    return device.costs, sum(map(len, packed.values()))


def mixture(project, tmp_path, family="qwen3_moe", overrides=(), **settings):
    project.model = families.save(tmp_path / str(settings), family, **settings)
    return project.calibrated("target=native", "store_limit=0", *overrides).rounder


@pytest.mark.parametrize(
    "name", quick(["int4-g32-asym", "Q4_K", "IQ2_XS", "nvfp4-g16"], "int4-g32-asym")
)
def test_only_the_packed_bytes_leave_the_device(project, monkeypatch, name):
    rounder = project.calibrated().rounder
    costs, size = block_costs(rounder, name, monkeypatch)
    assert size <= costs["to_host"] <= 1.2 * size
    assert costs["waits"] <= 4 * len(rounder.model.blocks[0].layers)


@pytest.mark.parametrize("name", quick(["int4-g32-asym", "Q4_1", "nvfp4-g16"], "int4-g32-asym"))
def test_more_experts_take_no_more_launches_or_waits(project, tmp_path, monkeypatch, name):
    monkeypatch.setattr(hessians, "_LEAST_OVERLAP", 0)  # or chance decides what attention shares
    (few, _), (many, size) = (
        block_costs(mixture(project, tmp_path, num_experts=count), name, monkeypatch)
        for count in (4, 16)
    )
    assert many["to_device"] > few["to_device"]
    assert size <= many["to_host"] <= 1.2 * size
    assert 0 < many["launches"] <= few["launches"]
    assert 0 < many["waits"] <= few["waits"]


@pytest.mark.parametrize("family", quick(["qwen3_moe", "gpt_oss", "granitemoe"], "gpt_oss"))
def test_experts_that_run_at_once_have_the_hessians_of_those_run_in_turn(
    project, tmp_path, monkeypatch, family
):
    def measured(device):
        given = rounder.model, Placement(device), rounder.calibration, rounder.model.layers
        return {x.name: own.hessian.cpu() for x, own in curvatures(*given, "", 0.5)}

    rounder = mixture(project, tmp_path, family)
    with stand_in(monkeypatch):
        found = measured(DEVICE)
    for name, expected in measured(CPU).items():
        assert (found[name] - expected).norm() <= 1e-4 * expected.norm(), name


def test_a_block_that_does_not_fit_is_done_in_parts(project, tmp_path, monkeypatch):
    def within(limit):
        with stand_in(monkeypatch) as device:
            packed = rounded(rounder, "int4-g32-asym", Placement(DEVICE, device_bytes=limit))
        return packed, device.peak_bytes

    rounder = mixture(project, tmp_path, overrides=["data.length=4"], num_experts=32)
    expected, peak = within(10**12)
    found, lower = within(limit := round(0.7 * peak))
    assert lower <= limit
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_devices_and_workers_take_whole_blocks(project):
    rounder = project.calibrated("store_limit=0").rounder
    expected = rounded(rounder, "Q4_0", Placement())
    found = rounded(rounder, "Q4_0", Placement(other_devices=(CPU,)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    worker = replace(rounder, cache={})
    worker.round(
        {x.name: parse_scheme("Q4_0") for x in rounder.model.layers}, share=slice(1, None, 2)
    )
    assert set(worker.cache) == {f"{x.name}@Q4_0" for x in rounder.model.blocks[1].layers}


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "data.path=null",
            "search.trials=1",
            "+experiment=best",
            "data.written_samples=4",
            "quantize.train_data_share=1",
            "quantize.train_steps=3",
            "target=llamacpp",
            "search.schemes=[Q4_1,Q8_0]",
            "evaluate.uniform=false",
        ],
        ["target=native", "quantize.activations=static", "objective.bits=9"],
    ],
)
@pytest.mark.slow
def test_a_run_on_another_device_agrees_with_the_cpu(project, tmp_path, monkeypatch, overrides):
    expected = project.stages("evaluate", *overrides)
    # transformers builds its own models on the meta device, which the stand-in has taken over.
    monkeypatch.setattr(verify, "_stock", lambda *_: None)
    monkeypatch.setattr(devices, "choose", lambda name: DEVICE)
    job = project.open(*overrides)
    with stand_in(monkeypatch, has_triton="target=llamacpp" in overrides) as device:
        folders = run_chain(job, "evaluate")[0].folders
    assert device.costs["launches"]
    assert_alike(folders, expected)


def assert_alike(folders, expected):
    """Other sums tip a few roundings, which the feedback then spreads, so KL cannot be equal."""

    def figures(stages):
        table = pd.read_parquet(stages["sensitivity"] / "sensitivity.parquet")
        return table.predicted_kl, read_json(stages["evaluate"] / "summary.json")["metrics"]

    (predicted, metrics), (on_the_cpu, wanted) = figures(folders), figures(expected)
    assert folders["calibrate"] != expected["calibrate"]
    assert (predicted / on_the_cpu - 1).abs().median() < 0.005
    assert metrics["original_perplexity"] == pytest.approx(wanted["original_perplexity"], rel=1e-4)
    assert metrics["kl"] == pytest.approx(wanted["kl"], rel=0.06)  # other sums tip a few codes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_run_on_a_gpu_agrees_with_the_cpu(project):
    assert_alike(*(project.stages("evaluate", f"device={name}") for name in ("cuda", "cpu")))


def test_a_triton_that_cannot_compile_leaves_rounding_to_torch(project, monkeypatch):
    def launch(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(pytest.importorskip("bitkernels.with_triton"), "launch", launch)
    monkeypatch.setattr(devices, "choose", lambda name: DEVICE)
    triton_problem.cache_clear()
    job = project.open("device=cuda:0", "memory.device_limit=12GB")
    triton_problem.cache_clear()
    assert job.placement.device_bytes == 12 * 10**9
    assert any("plain torch" in str(note) and "find C compiler" in str(note) for note in job.notes)


@pytest.mark.parametrize("name", ["cuda:99", *["mps"] * (not torch.mps.is_available())])
def test_a_gpu_that_is_not_there_is_refused(project, name):
    with pytest.raises(UserError, match="torch finds"):
        project.open(f"device={name}")
