"""Quantization-aware training, and exporting what was simulated."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.networks import Mixed, mlp, noise

import pipeline

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.parametrize(
    ("scheme", "span", "levels", "error"),  # `span` values share a scale
    [
        ("int3-g16-asym", 16, 8, 0.16),
        ("IQ4_NL", 32, 16, 0.085),
        ("ternary", 1024, 3, 0.53),
        ("binary", 1024, 2, 0.62),
        ("fp8-channel", 1024, 253, 0.029),
    ],
)
def test_rounding_is_true_and_gradients_pass_straight_through(scheme, span, levels, error):
    tensor, direction = torch.randn(8, 1024, requires_grad=True), torch.randn(8, 1024)
    rounded = pipeline.fake_quantize(tensor, scheme)
    assert levels / 2 < max(len(run.unique()) for run in rounded.detach().view(-1, span)) <= levels
    assert 0.8 * error < (rounded - tensor).norm() / tensor.norm() < error
    rounded.backward(direction)
    assert torch.equal(tensor.grad, direction)


@pytest.mark.parametrize("scheme", ["int2-channel-asym", "binary-channel-asym", "int4-tensor-sym"])
def test_the_users_own_loop_exports_exactly_what_it_simulated(tmp_path, scheme):
    model = pipeline.simulate(Mixed(), scheme)
    start = pipeline.export(model).encoded
    ids, labels = torch.randint(50, (32, 3, 3)), torch.randint(5, (32,))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model.train()(ids), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]
    gains = [p for name, p in model.named_parameters() if "log_gains" in name and "head" in name]
    assert gains and all(gain.any() for gain in gains)
    exported = pipeline.export(model)
    assert {encoded.scheme.name for encoded in exported.encoded.values()} == {scheme}
    # Norms, biases and scales could lower the loss alone.
    unmoved = [
        name for name in start if torch.equal(start[name].codes, exported.encoded[name].codes)
    ]
    assert unmoved == ["idle"]
    path = exported.save(tmp_path / "trained")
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


@pytest.mark.parametrize(
    ("rate", "message"), [(1000, "diverged"), (1e6, "at most"), (float("inf"), "at most")]
)
def test_a_rate_that_is_too_high_is_named(rate, message):
    def grow(output, batch):
        return -output.abs().mean().log()

    model = pipeline.simulate(mlp(), "int4-channel-sym")
    with pytest.raises(pipeline.UserError, match=message):
        pipeline.distil(model, noise(), 200, rate=rate, loss=grow)


def test_a_gradient_that_is_not_finite_stops_the_training():
    model = pipeline.simulate(mlp(), "int4-channel-sym")
    with pytest.raises(pipeline.UserError, match="diverged at step 1:"):
        pipeline.distil(model, noise(), 5, loss=lambda output, batch: (0 * output).sqrt())


def test_int8_biases_last_through_training(tmp_path):
    data = noise()
    result = pipeline.compress(mlp(), data, schemes="int4-channel-sym", bias="int8")
    model = pipeline.simulate(result)
    assert pipeline.export(model).metrics["bytes"] == result.metrics["bytes"]
    pipeline.distil(model, data, 5)
    exported = pipeline.export(model)
    assert exported.plan.untouched["0.bias"].bits == 8
    assert not torch.equal(model[0].bias, result.model[0].bias)
    loaded = pipeline.load(exported.save(tmp_path / "trained"), model=mlp(), packed=False)
    with torch.no_grad():
        assert torch.equal(loaded(data[0]), model.eval()(data[0]))


@pytest.mark.slow
def test_the_search_mends_a_bad_damping(project):
    settings = ("quantize.damping=1000", "objective.bits=5", "evaluate.uniform=false")
    plain, chosen = (project.compress(*settings, f"search.setting_trials={n}") for n in (0, 3))
    assert chosen["kl"] < 0.9 * plain["kl"]


@pytest.mark.slow
def test_distilling_under_torchrun_compresses_its_gradients():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["-m", "support.scripts.distil_ranks"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", *script]
    here = Path(__file__).parent
    done = subprocess.run(command, cwd=here, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("agreed") == 2
