"""Bit kernels against dense integers, and whole networks through the backend."""

import numpy as np
import pytest
import torch
from torch import nn

import pipeline
from bitkernels.vectors import available_paths, using_path
from bitkernels.xnor import BitMatrix, pack_signs, xnor_product
from pipeline import Backend, Sign, UserError
from pipeline.runtime.bits import BitProduct, Bits, Window

pytestmark = pytest.mark.usefixtures("seeded")


def signs(*shape, levels=(-1, 1)):
    return torch.tensor(levels).float()[torch.randint(len(levels), shape)]


@pytest.mark.parametrize("path", available_paths())
def test_xnor_products_equal_dense_ones(path):
    for cols in (4, 130, 256, 2100):
        weights = torch.cat([signs(67, cols), torch.ones(1, cols)])
        x = torch.cat([2 * torch.eye(cols)[:130] - 1, signs(4, cols), -torch.ones(1, cols)])
        with using_path(path):
            matrix = BitMatrix.of(pack_signs(weights.numpy() > 0))
        found = xnor_product(pack_signs(x.numpy() > 0), matrix, cols, threads=2)
        assert np.array_equal(found, (x @ weights.T).numpy())


@pytest.mark.parametrize("levels", [(-1, 1), (-1, 0, 1)])
@pytest.mark.parametrize(
    ("window", "groups"),
    [
        (Window((3, 3), padding=(1, 1)), 1),
        (Window((3, 2), (2, 1), (2, 1), (2, 3)), 2),
        (Window(), 5),
    ],
)
def test_convolutions_equal_dense_ones(levels, window, groups):
    x, weights = signs(2, 70, 9, 8), signs(10, 70 // groups, *window.kernel, levels=levels)
    expected = torch.conv2d(x, weights, None, *list(vars(window).values())[1:], groups)
    layer = BitProduct(weights.to(torch.int8).numpy(), window, groups, (9, 8))
    differences = layer.differences(Bits.of(x, 1).words, 70, np.empty)
    dots = layer.dots(differences, np.empty(differences.shape, np.float32)) / layer.divisor
    assert np.array_equal(dots, expected.movedim(1, -1).reshape(-1, 10).numpy())


def network(scheme):
    def block(width, out, **options):
        norm = nn.BatchNorm2d(out)
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            nn.init.normal_(tensor)
        return nn.Conv2d(width, out, 3, **options), norm, Sign()

    layers = (*block(3, 40), *block(40, 64, padding=1), *block(64, 32, stride=2, groups=2))
    head = (nn.Flatten(), nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 5), nn.Sigmoid())
    plan = dict.fromkeys(("3", "6", "10", "12"), scheme)
    return pipeline.export(pipeline.simulate(nn.Sequential(*layers, *head), plan)).model


@pytest.mark.parametrize("scheme", ["binary", "ternary", "binary-channel-asym"])
def test_every_level_gives_the_models_outputs(scheme):
    model, x = network(scheme), torch.randn(6, 3, 8, 8)
    tolerance = {"atol": 1e-3 if "asym" in scheme else 1e-5, "rtol": 0}  # an offset is held in fp16
    for level in ("none", "fused", "reuse"):
        backend = Backend(level)
        compiled = backend.compile(model, torch.randn_like(x))
        first = compiled(x)
        compiled(torch.randn_like(x))  # must not write into the first result
        torch.testing.assert_close(first, model(x), **tolerance)
        assert bool(backend.memory()["reuses"]) == (level == "reuse")
    torch.testing.assert_close(compiled(x[:1]), model(x[:1]), **tolerance)


def test_it_says_what_it_leaves_to_torch_and_never_rounds():
    verdicts = Backend().explain(network("binary"), torch.randn(1, 3, 8, 8))
    convolutions = [verdict for verdict in verdicts if "conv2d" in verdict.operator]
    assert [verdict.taken for verdict in convolutions] == [False, True, True]
    assert "never rounds" in convolutions[0].reason
    with pytest.raises(UserError, match="eval"):
        Backend().explain(nn.Linear(2, 2), torch.ones(1, 2))


class Arithmetic(nn.Module):
    def forward(self, x, y):
        a, b = x > 0, y >= 0.5
        product = torch.where(a ^ b, 1.0, -1.0) @ torch.where(y.T > 0, 1.0, -1.0)
        return product, a & b, a | b, (x + y) * x - 2 * y


def test_logic_arithmetic_and_products_of_two_inputs():
    model, inputs = Arithmetic().eval(), (torch.randn(5, 70), torch.randn(5, 70))
    left = [v.operator for v in Backend().explain(model, *inputs) if not v.taken]
    assert len(left) == 1  # the transposition
    torch.testing.assert_close(Backend().compile(model)(*inputs), model(*inputs), atol=0, rtol=0)


def test_the_cache_keeps_within_its_bytes_and_estimates_are_timed():
    model, x = network("binary"), torch.randn(4, 3, 8, 8)
    roomy = Backend(vectors="portable")
    estimate = roomy.estimate(model, x, repeats=2)
    assert estimate["speed_up"] == pytest.approx(estimate["torch_ms"] / estimate["backend_ms"])
    assert roomy.memory()["hits"] > 0 == roomy.memory()["evictions"]
    tight = Backend(cache_bytes=roomy.memory()["bytes"] - 1, vectors="portable")
    torch.testing.assert_close(tight.compile(model, x)(x), model(x), atol=1e-5, rtol=1e-4)
    assert tight.memory()["bytes"] <= tight.cache_bytes
    assert tight.memory()["evictions"]


def test_making_an_ordinary_model_ternary_warns_with_the_loss(project):
    metrics = project.compress("target=native", "search.schemes=[ternary]", "objective.bits=3")
    assert any(f"measured KL is {metrics['kl']:.3g}" in note for note in metrics["notes"])
