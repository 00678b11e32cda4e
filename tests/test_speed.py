"""Speed in the user's runtime: timing it, profiling it, and keeping it by default."""

import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import tiny
from support.encoders import save_encoder
from support.exports import open_model, write
from support.tiers import program, quick, slow

from pipeline.allocate.hardware import Hardware
from pipeline.allocate.plan import Plan
from pipeline.allocate.problem import Problem
from pipeline.engine.fitting import Fitter
from pipeline.engine.speeds import speeds
from pipeline.formats.registry import parse_scheme
from pipeline.runtime.profiling import measure_machine
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp import programs
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.registry import TARGETS

RUNTIMES = {
    "llamacpp": "llama.cpp",
    "native": "the packed runtime",
    "transformers": "transformers",
    "mlx": "mlx-lm",
}


def needs(target):
    if target == "llamacpp":
        program("llama-bench")
    if target in ("mlx", "onnx"):
        pytest.importorskip(target)


@pytest.mark.parametrize("target", quick(list(RUNTIMES), "llamacpp"))
def test_the_report_times_the_users_runtime_beside_the_original(project, target):
    needs(target)
    metrics = project.compress(f"target={target}", "objective.bits=12", "evaluate.speed=true")
    for own in (metrics["runtime"], metrics["runtime"]["original"]):
        assert own["name"].startswith(RUNTIMES[target])
        assert own["tokens_per_second"] > 0 < own["prompt_tokens_per_second"]
    page = (project.output / "report.html").read_text()
    assert f"On this machine, in {RUNTIMES[target]}" in page
    if target != "transformers":
        saved = (metrics["original"]["bytes"] - metrics["bytes"]) / 1e6
        assert metrics["original"]["memory_mb"] - metrics["memory_mb"] == pytest.approx(saved, 0.3)


@pytest.mark.slow
def test_an_encoder_is_timed_in_rows(project, tmp_path):
    needs("onnx")
    project.model = save_encoder(tmp_path / "source", "token-classification")
    timed = project.compress("target=onnx", "objective.bits=32", "evaluate.speed=true")["runtime"]
    assert timed["rows_per_second"] > 0 < timed["original"]["rows_per_second"]
    assert timed["tokens_per_second"] is None


def test_a_runtime_that_is_absent_or_fails_is_named(tmp_path, monkeypatch):
    target = LlamaCpp(open_model(tiny.save_model(tmp_path / "source")))
    write(target, tmp_path / "model.gguf", [parse_scheme("Q8_0")])
    batch = {"input_ids": target.source.tokenizer(["a river"], return_tensors="pt").input_ids}
    with monkeypatch.context() as patch:
        patch.setattr(programs, "TIMES", "no-such-program")
        figures, (note,) = speeds(target, tmp_path, batch, tmp_path)
    assert figures is None and "Put llama-bench on the PATH" in note
    program("llama-bench")
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    figures, (note,) = speeds(target, tmp_path, batch, tmp_path)
    assert figures is None and "not measured" in note


@pytest.mark.parametrize(
    ("target", "scheme"),
    [
        ("llamacpp", "Q4_K"),
        slow("native", "Q4_0"),
        slow("onnx", "W7A8"),
        slow("mlx", "affine4-g64"),
    ],
)
def test_each_runtime_is_profiled_with_the_float_types(target, scheme):
    needs(target)
    profile = measure_machine("here", TARGETS[target], [parse_scheme(scheme)], width=256)
    slower = ["Q5_K"] if scheme == "Q4_K" else []
    assert list(profile.ns_per_weight) == ["BF16", "F16", "F32", parse_scheme(scheme).name, *slower]
    assert profile.runtime == target
    with pytest.raises(UserError, match="cannot store"):
        measure_machine("here", TARGETS[target], [parse_scheme("int4-g48-sym")], width=256)


@pytest.mark.slow
def test_a_measured_profile_holds_a_speed_in_its_own_runtime_alone(project, tmp_path):
    folder = tmp_path / "my conf"
    command = [sys.executable, "-m", "pipeline", "profile", "--folder", folder, "--name", "here"]
    subprocess.run([*command, "--schemes", "Q5_1", "Q8_0"], check=True)
    job, flags = ("+hardware=here", "search.schemes=[Q5_1,Q8_0]"), ["--config-dir", str(folder)]
    done = project.command(*job, "target=llamacpp", "objective.cost_weight=0.2", flags=flags)
    assert done.returncode == 0, done.stderr
    assert project.read("metrics.json")["predicted_latency_ms"] > 0
    done = project.command(*job, "target=llamacpp", "objective.min_tokens_per_s=1", flags=flags)
    assert done.returncode and "bitbudget profile --runtime llamacpp" in done.stderr


def searched(project, *overrides):
    folder = project.stages("search", *overrides)["search"]
    return Plan.load(folder / "plan.json").layers, json.loads((folder / "summary.json").read_text())


def test_a_gguf_keeps_the_speed_of_the_preset_of_its_size(project):
    target = project.open("target=llamacpp").target
    layers, usual = target.source.layers, Hardware(ns_per_weight=target.usual_ns)
    preset = {x.name: parse_scheme("Q8_0" if x.lookup else "Q4_K") for x in layers}
    preset |= {x.name: parse_scheme("IQ4_NL") for x in layers if x.cols % 256 and not x.lookup}
    job = ("target=llamacpp", f"objective.max_bytes={target.file_bytes(preset)}")

    def time(plan):
        return sum(usual.latency_ms(x, plan[x.name], 1 + x.lookup) for x in layers)

    plan, summary = searched(project, *job)
    closest, _ = searched(project, *job, "search.keep_speed=false")
    assert time(plan) < time(preset) / 0.95 < time(closest)
    assert "latency_ms" not in summary  # the usual times are no prediction for this machine
    assert any("search.keep_speed=false" in note["text"] for note in summary["notes"])
    on_a_card = ("hardware.memory_mb=8GB", "hardware.host_memory_mb=8GB")
    assert searched(project, *job, *on_a_card)[0] == closest
    assert searched(project, *job, "hardware.memory_mb=8GB")[0] == closest  # nothing is repacked


def test_a_gguf_keeps_the_speed_of_a_preset_that_widens_some_layers(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", "gpt2", hidden_size=256)
    target = project.open("target=llamacpp").target
    layers, usual = target.source.layers, Hardware(ns_per_weight=target.usual_ns)
    widened = ("wte", "h.1.attn.c_attn", "h.1.mlp.c_proj")  # as Q4_K_M does
    preset = {}
    for layer in layers:
        scheme = parse_scheme("Q6_K" if any(map(layer.matches, widened)) else "Q4_K")
        preset[layer.name] = scheme if target.allows(layer, scheme) else layer.original

    def time(plan):
        return sum(usual.latency_ms(x, plan[x.name], 1 + bool(x.head)) for x in layers if x.product)

    plan, _ = searched(
        project, "target=llamacpp", f"objective.max_bytes={target.file_bytes(preset)}"
    )
    assert time(plan) < time(preset) / 0.95


def test_a_speed_under_a_limit_on_memory_does_not_count_on_repacking(project):
    job = ("target=llamacpp", "search.schemes=[IQ4_NL]", "objective.bits=8")
    job += ("hardware.runtime=llamacpp", "hardware.ns_per_weight={IQ4_NL:1,Q5_0:2,*:4}")
    free = searched(project, *job)[1]["latency_ms"]
    limited = (*job, "hardware.memory_mb=8GB")
    assert searched(project, *limited)[1]["latency_ms"] == pytest.approx(2 * free)
    with pytest.raises(UserError, match="cannot be met"):
        searched(project, *limited, f"objective.min_tokens_per_s={900 / free}")


@pytest.mark.slow
def test_an_onnx_file_has_the_fastest_products_by_default(project, tmp_path):
    needs("onnx")
    project.model = save_encoder(tmp_path / "source", "token-classification")
    opened = project.open("target=onnx")
    fast, blocks = parse_scheme("W7A8"), [x for x in opened.model.layers if x.block is not None]
    assert opened.limits.max_bytes == int(8.5 * opened.model.parameters / 8)

    def share(*overrides):
        plan, _ = searched(project, "target=onnx", "objective.bits=24", *overrides)
        weights = sum(x.parameters for x in blocks)
        return sum(x.parameters for x in blocks if plan[x.name] == fast) / weights

    assert share("search.keep_speed=false") < 0.5 < 0.9 < share()


def test_a_large_table_is_not_given_up_for_more_speed_than_is_asked(project):
    """Two small layers gain more for their time, so a price alone would drop the table first."""
    job = project.open("target=llamacpp", "search.schemes=[Q4_0,Q8_0]", "objective.bits=16")
    layers, (fast, slow) = job.model.layers, map(parse_scheme, ("Q4_0", "Q8_0"))
    table = max(layers, key=lambda layer: layer.parameters)
    small = [x for x in layers if x is not table and x.parameters <= table.parameters // 4][:2]
    worth = dict.fromkeys(layers, 0.1) | {table: 1.0} | dict.fromkeys(small, 1.5)
    kls = {(x.name, fast.name): worth[x] * x.parameters / 1e6 for x in layers}
    kls |= {(x.name, slow.name): 0.0 for x in layers}
    measured = SimpleNamespace(
        predicted=lambda column="kl": kls if column == "kl" else dict.fromkeys(kls, 0.0),
        by_layer=lambda column: {x.name: 1 + x.lookup for x in layers},
    )
    hardware = Hardware(ns_per_weight={"Q4_0": 1, "*": 2})
    most_ns = sum(x.parameters for x in layers) + table.parameters + 1
    limits = replace(job.limits, min_tokens_per_s=1e9 / most_ns)
    (fit,) = Fitter(Problem(job.choices, measured), limits, hardware, True).choose(None)
    assert [name for name, scheme in fit.plan.items() if scheme == slow] == [table.name]
