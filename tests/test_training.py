"""Quantization-aware training, and exporting what was simulated."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_api import Mixed, mlp, noise, seeded  # noqa: F401

import pipeline


@pytest.mark.parametrize("scheme", ["int3-g16-asym", "IQ4_NL", "ternary", "binary", "fp8-channel"])
def test_rounding_is_true_and_gradients_pass_straight_through(scheme):
    tensor, direction = torch.randn(8, 64, requires_grad=True), torch.randn(8, 64)
    rounded = pipeline.fake_quantize(tensor, scheme)
    most = {"int3-g16-asym": 8, "IQ4_NL": 16, "ternary": 3, "binary": 2}.get(scheme, 16)
    assert all(len(row[:16].unique()) <= most for row in rounded.detach())
    assert 0 < (rounded - tensor).norm() < 0.7 * tensor.norm()
    rounded.backward(direction)
    assert torch.equal(tensor.grad, direction)


@pytest.mark.parametrize("scheme", ["int2-channel-asym", "binary-channel-asym", "int4-tensor-sym"])
def test_the_users_own_loop_exports_exactly_what_it_simulated(tmp_path, scheme):
    model = pipeline.simulate(Mixed(), scheme)
    ids, labels = torch.randint(50, (32, 3, 3)), torch.randint(5, (32,))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model.train()(ids), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]
    gains = [p for name, p in model.named_parameters() if "log_gains" in name and "head" in name]
    assert all(gain.any() for gain in gains)
    assert gains
    path = pipeline.export(model).save(tmp_path / "trained")
    loaded = pipeline.load(path, model=Mixed(), packed=False)
    with torch.no_grad():
        assert torch.equal(loaded(ids), model.eval()(ids))


def test_distilling_starts_from_the_results_rounding_and_improves_on_it():
    original, data = mlp(), noise(40)
    result = pipeline.compress(original, data, schemes="int2-channel-asym")
    model, x = pipeline.simulate(result), torch.cat(noise())
    assert torch.equal(model(x), result.model(x))
    pipeline.distil(model, data, 200)
    before, after = ((m(x) - original(x)).norm() for m in (result.model, model))
    assert after < 0.9 * before


def test_the_pipeline_trains_under_its_plan(project):
    narrow = ("search.schemes=[int2-g32-asym]", "objective.bits=8", "evaluate.uniform=false")
    plain = project.compress(*narrow)
    trained = project.compress(*narrow, "quantize.train_steps=60")
    assert trained["bytes"] == plain["bytes"]
    assert trained["kl"] < 0.95 * plain["kl"]


@pytest.mark.slow
def test_distilling_under_torchrun_compresses_its_gradients():
    script = Path(__file__).with_name("distil_ranks.py")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agreed") == 2
