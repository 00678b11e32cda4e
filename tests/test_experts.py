"""Mixtures of experts: pooled statistics, routers, and what the report says of routing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import families

from pipeline.algorithms.curvature import pool_experts
from pipeline.allocate.choices import Constraints, find_choices
from pipeline.engine.hessians import curvatures
from pipeline.models.routing import routing_metrics
from pipeline.targets.native.target import Native


def sampled(covariance, counts, generator):
    root = torch.linalg.cholesky(covariance)
    inputs = [torch.randn(n, len(root), generator=generator) @ root.T for n in counts]
    return [x.T @ x / max(len(x), 1) for x in inputs]


@given(st.integers(0, 1000))
def test_an_expert_with_few_tokens_learns_from_the_others(seed):
    generator, counts = torch.Generator().manual_seed(seed), [0, 4, 4000, 4000]
    mixing = torch.randn(32, 32, generator=generator)
    truth = mixing @ mixing.T + torch.eye(32)
    own = sampled(truth, counts, generator)
    pooled = torch.stack(own)
    pool_experts(pooled, counts)
    errors = [[float((h - truth).norm() / truth.norm()) for h in hs] for hs in (own, pooled)]
    assert max(errors[1][:2]) < 0.5 * min(errors[0][:2])
    assert (pooled[2] - own[2]).norm() < 0.01 * own[2].norm()
    assert all(torch.linalg.eigvalsh(hessian)[0] > 0 for hessian in pooled)


def test_one_loud_expert_does_not_decide_the_pool():
    eye = torch.eye(8)
    hessians = torch.stack([eye, eye, 1e6 * (1 + eye), 0 * eye])
    pool_experts(hessians, [100, 100, 100, 0])
    assert hessians[3].diagonal().tolist() == pytest.approx([1] * 8)
    assert hessians[3][0, 1] < 0.2


def test_routing_ignores_the_order_of_a_tokens_experts():
    before, after = torch.tensor([[0, 1], [2, 3]]), torch.tensor([[1, 0], [2, 0]])
    figures = routing_metrics([before], [after])
    assert figures == {"routing_agreement": 0.75, "routing_unchanged": 0.5}


@pytest.mark.slow
def test_a_mixture_reports_its_tokens_and_its_routing(project, tmp_path, capsys):
    project.model = families.save(tmp_path / "model", "granitemoe")
    settings = ("target=native", "search.schemes=[int4-g32-sym]", "evaluate.uniform=false")
    metrics = project.compress(*settings)
    assert 0.5 < metrics["routing_unchanged"] < metrics["routing_agreement"] < 1
    assert not any("router" in note for note in metrics["notes"])
    assert "Routing keeps" in capsys.readouterr().out
    assert "fewest tokens" in (project.output / "report.html").read_text()

    rounder = project.calibrated(*settings, "store_limit=0").rounder
    experts = [layer for layer in rounder.model.layers if layer.expert is not None]
    together = dict(
        curvatures(rounder.model, rounder.placement, rounder.calibration, experts, "", 0.5)
    )
    ((_, alone),) = curvatures(
        rounder.model, rounder.placement, rounder.calibration, experts[1:2], "", 0.5
    )
    assert torch.equal(alone.hessian, together[experts[1]].hessian)


def test_routers_and_towers_stay_in_float_unless_asked(project, tmp_path):
    def floats(family, **constraints):
        project.model = families.save(tmp_path / family, family)
        target = Native(project.open("target=native").model)
        units = find_choices(target, Constraints(**constraints)).units
        return [x for u in units for x in u.layers if all(s.is_float for s in u.schemes)]

    assert {x.kind for x in floats("qwen3_5_moe_text")} == {"mlp.shared_expert_gate"}
    tower = floats("LlavaForConditionalGeneration")
    assert tower and all(layer.vision for layer in tower)
    assert len(floats("LlavaForConditionalGeneration", vision=True)) < len(tower) / 4


def test_a_budget_in_bits_leaves_a_float_tower_out(project, tmp_path):
    project.model = families.save(tmp_path / "model", "LlavaForConditionalGeneration")
    four, five = (project.open("target=native", f"objective.bits={n}") for n in (4, 5))
    tower = sum(layer.parameters for layer in four.model.layers if layer.vision)
    step = five.limits.max_bytes - four.limits.max_bytes
    assert step == (four.model.parameters - tower) / 8
    assert four.limits.max_bytes > 4 * step + 4 * tower
    assert any("The vision tower stays in float" in note for note in four.notes)
