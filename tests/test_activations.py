"""Quantized activations, smoothing, biases and the FP8 cache, reloaded by stock transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.tiers import slow

from pipeline.allocate.plan import Plan
from pipeline.models.generation import whole_network
from pipeline.support.errors import UserError
from pipeline.support.placement import IN_MEMORY

IDS = torch.arange(3, 43)[None]
ALONE = ("objective.bits=16", "evaluate.uniform=false")


@pytest.mark.parametrize(
    "overrides",
    [
        ["search.schemes=[W8A8]"],
        ["search.schemes=[W4A8,FP8]", "objective.bits=9"],
        ["search.schemes=[int8-channel-sym]", "quantize.activations=static"],
        slow(["search.schemes=[FP8-static]", "calibrate.observer=percentile"]),
        ["search.schemes=[NVFP4A16]", "quantize.activations=dynamic"],
        slow(["search.schemes=[MXFP4A4]"]),
    ],
)
def test_stock_transformers_computes_what_was_simulated(project, overrides):
    metrics, target = project.compress(*ALONE, *overrides), project.open(*ALONE, *overrides).target
    plan, rounder = (
        Plan.load(project.output / "plan.json").layers,
        project.calibrated(*ALONE, *overrides).rounder,
    )
    assert sum(bool(scheme.activations) for scheme in plan.values()) == 14
    assert metrics["bytes"] == target.file_bytes(plan)
    weights_only = {name: scheme.weights for name, scheme in plan.items()}
    stock, simulated, other = (
        whole_network(rounder.model, IN_MEMORY, weights).module(IDS).logits
        for weights in (
            target.load(project.output / "model"),
            rounder.weights(plan),
            rounder.weights(weights_only),
        )
    )
    # An input that lies between two codes may round either way.
    assert (stock - simulated).norm() < 0.5 * (stock - other).norm()


@pytest.mark.slow
def test_smoothing_keeps_the_function_and_tames_outliers(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "outliers")
    tensors = load_file(project.model / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor[5] *= 64
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            tensor[:, 5] /= 64
    save_file(tensors, project.model / "model.safetensors", {"format": "pt"})
    w8a8 = (*ALONE, "search.schemes=[W8A8]")
    models = (project.open(*w8a8).model, project.calibrated(*w8a8).rounder.model)
    before, after = (whole_network(model, IN_MEMORY).module(IDS).logits for model in models)
    torch.testing.assert_close(before, after, atol=1e-4, rtol=1e-4)
    rough = project.compress(*w8a8, "quantize.smoothing=false")
    assert project.compress(*w8a8)["kl"] < 0.1 * rough["kl"]


def test_cache_scales_and_rounded_biases_are_written(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "qwen2", "qwen2", dtype=torch.float32)
    extras = ("quantize.kv_cache=fp8", "quantize.bias=int8")
    metrics = project.compress("objective.bits=9", "evaluate.uniform=false", *extras)
    stored = load_file(project.output / "model/model.safetensors")
    attention = "model.layers.1.self_attn"
    assert 0 < float(stored[f"{attention}.k_scale"]) < 0.1
    bias = stored[f"{attention}.q_proj.bias"]
    codes = bias / bias.abs().unique().diff().min()
    torch.testing.assert_close(codes, codes.round(), atol=0.02, rtol=0)
    assert metrics["kl"] < 0.02
    assert any("Biases" in note for note in metrics["notes"])


def test_a_target_without_activations_refuses_them(project):
    with pytest.raises(UserError, match="activations of no layer"):
        project.compress("target=llamacpp", "quantize.activations=dynamic")
