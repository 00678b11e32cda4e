"""`pipeline.compress`, `load` and `adjust` on modules of every kind."""

import copy
import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.networks import Mixed, mlp, noise
from support.tiers import slow
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline import UserError
from pipeline.engine.quantize import Export
from pipeline.support.files import file_digest
from pipeline.support.placement import Placement

pytestmark = pytest.mark.usefixtures("seeded")


def test_any_module_is_compressed_saved_and_loaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, heard = Mixed(), []
    data = [(torch.randint(50, (8, 3, 3)), torch.randint(5, (8,))) for _ in range(10)]
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = pipeline.compress(
        model,
        data,
        bits=7,
        options={"evaluate.uniform": True},
        progress=lambda *step: heard.append(step),
    )
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    assert not list(tmp_path.iterdir())
    assert ("calibrate", 8, 8) in heard
    assert any("idle never ran" in note for note in result.notes)
    metrics = result.metrics
    assert 0 < metrics["kl"] <= metrics["uniform"]["kl"]
    assert abs(metrics["accuracy"] - metrics["original"]["accuracy"]) < 0.2

    path = result.save("with space é")
    assert (path / "native.safetensors").stat().st_size == metrics["bytes"]
    assert metrics["bits"] <= 7
    ids, loaded = data[0][0], pipeline.load(path, model=Mixed())
    torch.testing.assert_close(loaded(ids), result.model(ids), atol=1e-5, rtol=1e-4)
    assert pipeline.is_quantized(path)
    assert pipeline.quantization_info(path)["layers"]["head"] == result.plan.layers["head"].name
    with pytest.raises(UserError, match="model=that"):
        pipeline.load(path)
    with pytest.raises(UserError, match="model lacks"):
        pipeline.load(path, model=mlp())


@pytest.mark.parametrize(
    "options",
    [
        {"schemes": "int12-channel-sym", "bias": "int8"},
        {"schemes": "int8-channel-sym", "activations": "static", "observer": "percentile"},
        {"schemes": ["W8A8", "FP8", "W4A8"], "ratio": 4},
    ],
)
def test_the_file_computes_what_the_result_does(tmp_path, options):
    model, data = mlp(), noise()
    result = pipeline.compress(model, data, **options)
    loaded = pipeline.load(result.save(tmp_path / "m.safetensors"), model=mlp(), packed=False)
    assert torch.equal(loaded(data[0]), result.model(data[0]))
    assert 0 < (loaded(data[0]) - model(data[0])).norm() < 0.15 * model(data[0]).norm()


def test_the_users_loss_decides_what_matters():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return torch.stack([self.a(x), self.b(x)], 1)

    for weights, (more, less) in (([30, 1], "ab"), ([1, 30], "ba")):

        def loss(output, batch, weights=weights):
            return (output.square().mean(2) @ torch.tensor(weights).float()).mean()

        plan = pipeline.compress(Two(), noise(), bits=7, loss=loss).plan.layers
        assert plan[more].bits > plan[less].bits


def test_fused_experts_are_quantized_and_an_idle_one_is_reported(tmp_path):
    folder = tiny.save_model(tmp_path / "m", "mixtral", num_local_experts=4, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder)
    router = model.model.layers[0].mlp.gate.weight.data
    model.model.embed_tokens.weight.data[:, 0], router[:, 0] = 1, torch.tensor([0, 0, 0, -9])
    model.model.layers[0].post_attention_layernorm.weight.data[0] = 1
    data = [torch.randint(384, (2, 24)) for _ in range(5)]
    result = pipeline.compress(model, data, bits=6)
    experts = {k: s for k, s in result.plan.layers.items() if "experts" in k}
    assert len(experts) == 16
    assert all(scheme.bits <= 16 for scheme in experts.values())
    assert any("layers.0.mlp.experts.down_proj.3 never ran" in note for note in result.notes)
    loaded = pipeline.load(result.save(tmp_path / "out"), activations="float")
    found, expected = loaded(data[0]).logits, result.model(data[0]).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_padding_changes_no_statistic(shared):
    model = AutoModelForCausalLM.from_pretrained(shared / "llama")
    rows = [torch.randint(3, 384, (length,)) for length in (5, 40, 17)]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    batches = ([{"input_ids": ids, "attention_mask": ids > 0}], [row[None] for row in rows])
    plain = {
        "schemes": "int8-channel-sym",
        "options": {"quantize.mix": 0, "calibrate.precision": "fp32"},
    }
    results = [pipeline.compress(model, data, **plain) for data in batches]
    padded, alone = (result.made.calibrated.rounder.calibration.hessians for result in results)
    assert len(padded) == 15
    assert 9 <= sum("hessian" in entry for entry in padded.values()) <= 13  # gate and up share one
    for name in (name for name, entry in padded.items() if "hessian" in entry):
        found, expected = (hessians[name]["hessian"] for hessians in (padded, alone))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("target", ["transformers", "vllm", "llamacpp", "native"])
@pytest.mark.parametrize("loaded", [True, False])
def test_any_target_is_written_from_a_path_or_a_model(shared, tmp_path, target, loaded):
    source, data = shared / "llama", [torch.randint(3, 378, (2, 32)) for _ in range(10)]
    model = AutoModelForCausalLM.from_pretrained(source) if loaded else source
    result = pipeline.compress(model, data, bits=9, target=target, trials=int(loaded))
    path = result.save(tmp_path / "out")
    assert pipeline.quantization_info(path)["bytes"] == result.metrics["bytes"]
    assert result.metrics["bits"] <= 9
    assert len(result.source.blocks) == 2
    if target in ("transformers", "vllm"):
        reloaded = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        assert AutoTokenizer.from_pretrained(path)("river").input_ids
    else:
        reloaded = pipeline.load(path, activations="float")
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    held_out = torch.cat(data[4::5])
    p, q = (each(held_out).logits[:, :-1].log_softmax(-1) for each in (original, reloaded))
    kl = (p.exp() * (p - q)).sum(-1).mean().item()
    if target == "llamacpp":  # whose own rounding of inputs is counted too
        assert 0.2 * result.metrics["kl"] < kl < result.metrics["kl"]
    else:
        assert kl == pytest.approx(result.metrics["kl"], rel=0.01)


@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("llamacpp", {"objective.max_kl": 0.02, "quantize.correction": True}),
        slow("transformers", {"search.trials": 2, "search.stop_early": False}),
        slow("vllm", {"objective.bits": 12, "quantize.activations": "static"}),
        slow("mlx", {"quantize.train_steps": 2, "quantize.groups": "dynamic"}),
        slow("native", {"search.setting_trials": 2, "data.path": None}),
    ],
)
def test_the_api_writes_the_bytes_that_the_command_does(project, tmp_path, target, more):
    words = [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in more.items()]
    metrics = project.compress(f"target={target}", *words)
    rows = project.config().data.model_dump(
        include={"samples", "length", "search_samples", "report_samples"}
    )
    more = {"data": rows} | more
    data = more.pop("data.path", project.text)
    result = pipeline.compress(project.model, data, target=target, options=more)
    saved = result.save(tmp_path / "api")
    files = [saved] if saved.is_file() else saved.glob("*.safetensors")
    assert {file.name: file_digest(file) for file in files} == metrics["sha256"]
    assert result.metrics["kl"] == pytest.approx(metrics["kl"], rel=1e-4)
    assert result.metrics.keys() == metrics.keys() - {"file", "notes"}


def test_the_metrics_are_those_of_the_reloaded_file(monkeypatch):
    def write(export, path, write=Export.write):
        def halved(layer):
            encoded = export.weights.encoded(layer)
            return replace(encoded, codes=encoded.codes // 2)

        write(replace(export, weights=SimpleNamespace(encoded=halved, tensor=export.tensor)), path)

    model, data = mlp(), noise()
    sound = pipeline.compress(model, data, schemes="int8-channel-sym").metrics["kl"]
    monkeypatch.setattr(Export, "write", write)
    assert pipeline.compress(model, data, schemes="int8-channel-sym").metrics["kl"] > 100 * sound


def test_several_sizes_a_frontier_and_a_missed_limit():
    model, data = mlp(), noise()
    result = pipeline.compress(model, data, bits=[7, 5], options={"search.frontier": 2})
    small, large = result.sizes
    assert large is result and small.metrics["bits"] <= 5 < large.metrics["bits"] <= 7
    assert result.frontier[0].layers.keys() == result.plan.layers.keys()
    # Held out for the report, these are unlike the rest.
    data[4::5] = [30 * batch for batch in data[4::5]]
    with pytest.raises(pipeline.GateError, match="max_kl") as failure:
        pipeline.compress(model, data, options={"objective.max_kl": small.metrics["kl"]})
    assert failure.value.result.metrics["kl"] > small.metrics["kl"]


def test_adjusting_a_streamed_model_spills_and_the_caller_keeps_its_threads(monkeypatch):
    def mapped(placement, *arguments, real=Placement._mapped):
        spilled.append(arguments)
        return real(placement, *arguments)

    threads, spilled = torch.get_num_threads(), []
    result = pipeline.compress(mlp(), noise(), memory_limit=1, options={"threads": 1})
    monkeypatch.setattr(Placement, "_mapped", mapped)
    pipeline.compress(mlp(), noise())
    assert not spilled
    pipeline.adjust(result, noise())
    assert spilled
    assert torch.get_num_threads() == threads


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(64, 128, bias=False), nn.Linear(64, 128, bias=False)
        self.last = nn.Linear(128, 8)

    def forward(self, x):
        return self.last(self.left(x[:, :64]) + self.right(x[:, 64:]))


def test_adjust_moves_bits_to_where_they_are_now_needed():
    def leaning(left, right):
        return [torch.cat([left * a, right * b], 1) for a, b in zip(noise(), noise(), strict=True)]

    first = pipeline.compress(Routed(), leaning(1, 0.05), bits=6, pins={"last": "int8-g8-sym"})
    second = pipeline.adjust(first, leaning(0.05, 1))
    assert second.metrics["kl"] < 0.1 * second.metrics["before"]["kl"]
    assert second.metrics["bytes"] <= first.metrics["budget_bytes"]
    assert second.changed == ["left", "right"]
    assert torch.equal(second.model.last.weight, first.model.last.weight)

    def bits(result):
        return result.plan.layers["right"].bits

    assert bits(pipeline.adjust(first, errors={"right": 50.0})) > bits(first)
    assert bits(pipeline.adjust(second, latencies={"right": 9, "left": 1})) < bits(second)
    with pytest.raises(UserError, match="Did you mean right"):
        pipeline.adjust(first, errors={"rihgt": 1})


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (nn.ReLU(), [torch.ones(1)], {}, "nothing to quantize"),
        (None, [], {}, "no batches"),
        (None, ["text"], {}, "Tokenize"),
        (None, None, {"bits": 0.5}, "smallest possible file"),
        (None, None, {"bits": 1e308}, "out of range"),
        (None, None, {"target": "onyx"}, "Input should be|Unknown target"),
        (None, None, {"target": "llamacpp"}, "Use target=native"),
        (None, None, {"skip": "7"}, "matches no layer"),
        (None, None, {"activations": "yes"}, "'none', 'dynamic' or 'static'"),
        (None, None, {"options": {"quantize.corection": True}}, "mean quantize.correction"),
        (None, None, {"options": {"output": "here"}}, "result.save"),
        (None, None, {"options": {"data.length": 8}}, "applies to files"),
        (None, [torch.full((2, 64), torch.nan)], {}, "inf or NaN"),
    ],
)
def test_mistakes_are_explained(model, data, options, message):
    with pytest.raises(UserError, match=message):
        pipeline.compress(model or mlp(), noise(1) if data is None else data, **options)


def test_the_api_needs_neither_hydra_nor_mlflow():
    script = """
import sys, torch
torch.manual_seed(1); expected = torch.rand(1); torch.manual_seed(1)
import pipeline
pipeline.compress, pipeline.load, pipeline.Observer, pipeline.gradients
assert torch.rand(1) == expected
assert not {"hydra", "mlflow", "dvc", "omegaconf"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
