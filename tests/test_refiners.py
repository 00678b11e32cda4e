"""The contract of every refiner, on a small residual block whose inputs are already in error."""

import pytest
import torch

from pipeline.algorithms.blocks import BlockProblem
from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.refiners import REFINERS
from pipeline.algorithms.solver import SolverOptions
from pipeline.formats.registry import parse_scheme

pytestmark = pytest.mark.parametrize("refiner", REFINERS.values(), ids=REFINERS)
TOKENS = 2048


def problem(scheme, squashed=False, batch=600):
    """Also returns the first roundings, and the block's error under any others."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(TOKENS, 32, generator=generator)
    weights = {
        "up": torch.randn(256, 32, generator=generator) / 6,
        "down": torch.randn(32, 256, generator=generator) / 16,
    }

    def block(x, matrices):
        hidden = (x @ matrices["up"].T).relu()
        added = hidden @ matrices["down"].T
        return x + (-added.tanh() if squashed else added), {"up": x, "down": hidden}

    expected, inputs = block(x, weights)
    curvatures = {}
    for name, seen in inputs.items():
        rows, hessian = len(weights[name]), seen.T @ seen / TOKENS
        curvatures[name] = Curvature(hessian, torch.ones(TOKENS), torch.full((rows,), 1 / rows))
    rounded = {
        name: curvatures[name].solve(weight, parse_scheme(scheme), SolverOptions())
        for name, weight in weights.items()
    }

    def run(changed, watched):
        outputs, inputs = block(0.8 * x, {k: e.decode() for k, e in (rounded | changed).items()})
        seen = inputs.get(watched, outputs)
        return zip(outputs.split(batch), seen.split(batch), strict=True)

    def error(changed):
        return float((torch.cat([y for y, _ in run(changed, None)]) - expected).square().mean())

    problem = BlockProblem(
        run, expected.split(batch), weights.get, curvatures, "down", SolverOptions()
    )
    return problem, rounded, error


@pytest.mark.parametrize("scheme", ["int4-g32-asym", "Q4_1", "fp8-channel"])
def test_it_lowers_the_blocks_error_within_the_same_schemes(refiner, scheme):
    block, rounded, error = problem(scheme)
    before = {name: encoded.decode() for name, encoded in rounded.items()}
    improved = refiner(block, rounded)
    assert error(improved) < 0.8 * error({})
    for name, encoded in improved.items():
        assert (encoded.scheme, encoded.shape) == (rounded[name].scheme, rounded[name].shape)
        assert torch.equal(refiner(block, rounded)[name].decode(), encoded.decode())
    torch.testing.assert_close({k: e.decode() for k, e in rounded.items()}, before, atol=0, rtol=0)


def test_the_batches_do_not_matter(refiner):
    whole, parts = (refiner(*problem("Q8_0", batch=n)[:2])["down"].decode() for n in (TOKENS, 300))
    assert (whole - parts).norm() < 0.01 * whole.norm()


def test_it_never_makes_a_block_worse(refiner):
    block, rounded, error = problem("int4-g32-asym", squashed=True)
    assert error(refiner(block, rounded)) <= error({})


def test_layers_in_floating_point_are_left_alone(refiner):
    assert refiner(problem("int4-g32-asym")[0], {}) == {}
