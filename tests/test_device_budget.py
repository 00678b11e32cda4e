"""The device as the budget: its memories, its attention cache and its speed."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import tiny
from support.project import Project
from support.tiers import program

from pipeline.allocate.plan import Plan
from pipeline.cli.overrides import config_from
from pipeline.engine import breakdown
from pipeline.engine.job import check_reach
from pipeline.support import machine
from pipeline.support.errors import UserError
from pipeline.targets.serving import Offload

CONTEXT = 512
JOB = ("target=llamacpp", f"objective.context={CONTEXT}", "search.schemes=[Q4_0,Q5_0,Q8_0]")


@pytest.fixture(scope="module")
def wide_heads(shared):
    return tiny.save_model(shared / "wide-heads", head_dim=64, num_attention_heads=2)


@pytest.fixture
def device(project, wide_heads):
    project.model = wide_heads
    return project


def memory_for(project, bits, cache="float", job=JOB):
    """The megabytes in which a file of so many bits a weight just fits."""
    opened = project.open(*job, "hardware.memory_mb=1")
    smallest = opened.choices.smallest_plan()
    needed = opened.limits.memory.usual(opened.target, smallest, cache).device
    return (needed.total - needed.weights + bits * opened.model.parameters // 8) / 1e6


def searched(project, *overrides):
    folder = project.stages("search", *JOB, *overrides)["search"]
    return Plan.load(folder / "plan.json"), json.loads((folder / "summary.json").read_text())


def serving_of(project, plan, *overrides):
    job = project.open(*JOB, *overrides)
    serving = job.limits.memory.serving(job.target, plan.layers, plan.cache)
    return serving, job.target.memory(plan.layers)(serving), job.target.launch(serving)


def test_a_memory_alone_is_filled_and_the_run_says_how_to_use_it(device, capsys):
    memory_mb = memory_for(device, 8)
    metrics = device.compress(*JOB, f"hardware.memory_mb={memory_mb}", "search.cache=float")
    assert 7.5 < metrics["bits"] <= 8
    parts = metrics["memory"]["device"]
    assert parts["weights"] == metrics["bytes"]
    assert parts["cache"] == CONTEXT * 2 * 2 * 2 * 64 * 2  # keys and values, blocks, heads, bytes
    assert metrics["memory_mb"] == sum(parts.values()) / 1e6 <= memory_mb
    options = f"-c {CONTEXT} -fa on -ctk f16 -ctv f16 -ub {metrics['serving']['batch']} "
    assert f"Run it: llama-cli -m {device.output}/model.gguf {options}" in capsys.readouterr().out
    for name in ("report.html", "README.md", "Modelfile"):
        assert f"llama-cli -m model.gguf {options}" in (device.output / name).read_text("utf-8")
    assert "Where the memory goes" in (device.output / "report.html").read_text("utf-8")
    assert device.read("plan.json")["version"] == 1


def test_the_cache_is_chosen_by_its_loss_and_stored_in_the_plan(device, tmp_path):
    plan, summary = searched(device, f"objective.memory_mb={memory_for(device, 5.5)}")
    assert (plan.cache, plan.to_json()["version"]) == ("q8_0", 2)
    chosen, plain = summary["caches"]
    assert chosen["bytes"] > plain["bytes"] and chosen["cache_kl"] > plain["cache_kl"] == 0
    assert chosen["cache_kl"] + chosen["weights_kl"] < plain["weights_kl"]
    assert any(f"measured on {CONTEXT} tokens." in note["text"] for note in summary["notes"])
    plan.save(tmp_path / "plan.json")
    assert searched(device, f"search.plan={tmp_path / 'plan.json'}")[0] == plan


@pytest.mark.slow
def test_the_file_is_measured_with_its_cache(device, tmp_path):
    limit = f"objective.memory_mb={memory_for(device, 5.5)}"
    metrics = device.compress(*JOB, limit)
    assert metrics["kl"] < 0.5 * device.compress(*JOB, limit, "search.cache=float")["kl"]
    plan, _ = searched(device, limit)
    plan.save(tmp_path / "plan.json")
    saved = (*JOB, f"search.plan={tmp_path / 'plan.json'}")
    again, coarse = device.compress(*saved), device.compress(*saved, "search.cache=q4_0")
    assert (again["serving"]["cache"], again["kl"]) == ("q8_0", metrics["kl"])
    assert coarse["sha256"] == again["sha256"] and coarse["kl"] > 2 * again["kl"]


@pytest.mark.slow
def test_the_breakdown_is_measured_with_the_cache_too(device, monkeypatch):
    monkeypatch.setattr(breakdown, "_ANSWER_TOKENS", 8)
    full = (*JOB, "evaluate.full=true", "objective.bits=12")
    plain, coarse = (device.compress(*full, f"search.cache={x}") for x in ("float", "q4_0"))
    for table in ("long_position", "kind"):
        rows = zip(*(own["breakdown"][table].values() for own in (plain, coarse)), strict=True)
        assert all(narrow["value"] > 2 * wide["value"] for wide, narrow in rows)


def test_a_roomy_device_keeps_the_float_cache_unmeasured(device):
    plan, summary = searched(device, "hardware.memory_mb=12GB")
    assert (plan.cache, summary["caches"]) == ("float", [])
    assert {scheme.name for scheme in plan.layers.values()} == {"Q8_0"}


def test_each_remedy_for_too_little_memory_works(device):
    limit = f"hardware.memory_mb={memory_for(device, 3, 'q4_0')}"
    with pytest.raises(UserError, match=r"of weights, .* of cache for 512 tokens") as refusal:
        check_reach(device.open(*JOB, limit))
    more, shorter = re.search(r"to ([\d.]+), or set (\S+), or", str(refusal.value)).groups()
    assert searched(device, f"hardware.memory_mb={more}")[0].cache == "q4_0"
    check_reach(device.open(*JOB, limit, shorter))
    with pytest.raises(UserError, match="short of"):
        check_reach(device.open(*JOB, f"hardware.memory_mb={float(more) - 0.011}"))


def test_the_dry_run_shows_the_shares_for_each_cache(device, capsys):
    device.compress(*JOB, f"hardware.memory_mb={memory_for(device, 6)}", "dry_run=true")
    table = capsys.readouterr().out.partition("What fits in")[2]
    assert re.search(r"weights +cache +buffers +program +bits a weight", table)
    bits = dict(re.findall(r"^ *(float|q8_0|q4_0) .* ([\d.]+)$", table, re.MULTILINE))
    assert float(bits["float"]) == 6 < float(bits["q8_0"]) <= float(bits["q4_0"])


def card_for(project, share):
    """A card that holds this share of the smallest file's blocks, with a roomy host."""
    job = project.open(*JOB, "hardware.memory_mb=1", "hardware.host_memory_mb=1GB")
    smallest = job.choices.smallest_plan()
    card = job.limits.memory.usual(job.target, smallest, "float").device
    blocks = sum(job.target.cost(x, smallest[x.name]) for x in job.model.layers if not x.lookup)
    size = (card.total - (1 - share) * blocks) / 1e6
    return f"hardware.memory_mb={size}", "hardware.host_memory_mb=1GB", "search.cache=float"


def test_the_host_takes_blocks_only_if_the_card_is_too_small(device):
    roomy = card_for(device, 1.3)
    serving, _, line = serving_of(device, searched(device, *roomy)[0], *roomy)
    assert serving.offload == Offload() and "-ngl all" in line
    for overrides in (card_for(device, 0.7), (*roomy, "objective.bits=9")):
        plan, _ = searched(device, *overrides)
        serving, (card, host), line = serving_of(device, plan, *overrides)
        assert serving.offload == Offload(blocks=1) and "-ngl 2 " in line
        assert card.cache == host.cache and card.total <= serving.limit


def test_experts_leave_the_card_before_any_block(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "moe", "mixtral", num_hidden_layers=4)
    overrides = ("target=llamacpp", "dry_run=true", "hardware.host_memory_mb=1GB")
    job = project.open(*overrides, "hardware.memory_mb=1")
    plan = job.choices.smallest_plan()
    memory, offloads = job.target.memory(plan), job.target.offloads()
    assert offloads == [*(Offload(0, n) for n in range(5)), *(Offload(n, 4) for n in range(1, 5))]
    whole = job.limits.memory.usual(job.target, plan, "float")
    experts = sum(
        job.target.cost(x, plan[x.name]) for x in job.model.layers if x.expert is not None
    )
    tight = project.open(
        *overrides, f"hardware.memory_mb={(whole.device.total - experts / 2) / 1e6}"
    )
    serving = tight.limits.memory.serving(job.target, plan, "float")
    card, host = memory(serving)
    assert serving.offload.experts and not serving.offload.blocks
    assert host.weights - whole.host.weights == experts * serving.offload.experts // 4
    assert card.weights + host.weights == whole.device.weights + whole.host.weights


def test_a_speed_is_met_by_the_best_plan_that_has_it(device):
    profile = ("hardware.memory_mb=1GB", "hardware.ns_per_weight={Q4_0:1,Q5_0:2,*:4}")
    slowest = searched(device, *profile)[1]["latency_ms"]
    speed = 2 * 1000 / slowest
    _, summary = searched(device, *profile, f"objective.min_tokens_per_s={speed}")
    assert speed <= 1000 / summary["latency_ms"] < 1.25 * speed
    with pytest.raises(UserError, match=f"fastest plan {4000 / slowest:.4g} tokens"):
        searched(device, *profile, f"objective.min_tokens_per_s={5000 / slowest}")


def test_a_speed_keeps_the_model_off_a_slow_host(device):
    card = (
        *card_for(device, 1.3),
        "hardware.bandwidth_gb_s=1",
        "hardware.host_bandwidth_gb_s=0.01",
    )
    for speed, blocks in ((10, 1), (5000, 0)):
        overrides = (*card, f"objective.min_tokens_per_s={speed}")
        plan, summary = searched(device, *overrides)
        assert 1000 / summary["latency_ms"] >= speed
        assert serving_of(device, plan, *overrides)[0].offload.blocks == blocks


def test_of_plans_that_are_equally_good_the_fastest_is_taken(device):
    """IQ4_NL and Q4_0 have one size, and the first loses a little less."""
    base = ("search.schemes=[Q4_0,IQ4_NL]", "objective.bits=8")
    best, _ = searched(device, *base)
    fast, _ = searched(device, *base, "hardware.ns_per_weight={Q4_0:1,*:2}")
    count = [sum(s.name == "Q4_0" for s in plan.layers.values()) for plan in (best, fast)]
    assert count[0] < count[1] < len(fast.layers)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hardware.host_memory_mb=32GB"], "beside a card"),
        (["objective.min_tokens_per_s=20"], "needs the device's speed"),
        (["search.cache=fp8"], "Set search.cache to float or q8_0 or q4_0"),
        (
            ["+hardware=laptop", "hardware.host_memory_mb=1GB", "objective.min_tokens_per_s=1"],
            "host_b",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(device, overrides, message):
    with pytest.raises(UserError, match=message):
        device.open(*JOB, *overrides)


@pytest.mark.parametrize(("card", "expected"), [(0, (24000, None)), (12e9, (11400, 24000))])
def test_this_machine_is_read(monkeypatch, card, expected):
    monkeypatch.setattr(machine, "card_bytes", lambda: card)
    monkeypatch.setattr(machine, "total_bytes", lambda: 32e9)
    hardware = config_from(["+model=llama", "+hardware=this"]).hardware
    assert (hardware.memory_mb, hardware.host_memory_mb) == expected


def test_vllm_is_told_its_cache_and_its_ranks(device, capsys):
    job = ("target=vllm", "target.tensor_parallel=2", f"objective.context={CONTEXT}")
    memory_mb = memory_for(device, 14, "fp8", job)
    metrics = device.compress(*job, f"hardware.memory_mb={memory_mb}")
    line = re.search("Run it: (.*)", capsys.readouterr().out)[1]
    cache = metrics["memory"]["device"]["cache"]
    assert metrics["memory_mb"] <= memory_mb and cache >= CONTEXT * 2 * 2 * 2 * 64
    for option in ("tensor-parallel-size 2", "kv-cache-dtype fp8", f"max-model-len {CONTEXT}"):
        assert f" --{option} " in line
    assert line.endswith(f"--kv-cache-memory-bytes {cache // 2}")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("cache", ["float", "q8_0", "q4_0"])
def test_the_printed_line_survives_a_full_context_within_the_budget(
    shared, tmp_path, capsys, cache
):
    """The cache is a large part of this model's memory. A mapped file escapes the cap."""
    program("llama-cli")
    shape = {"head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 16}
    model = tiny.save_model(tmp_path / "deep", num_hidden_layers=12, **shape)
    project = Project(model, shared / "text.txt", shared / "store", tmp_path / "output")
    budget = round(1e6 * memory_for(project, 6, cache))
    metrics = project.compress(*JOB, f"hardware.memory_mb={budget / 1e6}", f"search.cache={cache}")
    line = shlex.split(re.search("Run it: (.*)", capsys.readouterr().out)[1])
    tokenizer = tiny.byte_level_tokenizer()
    prompt = tokenizer.decode(tokenizer(tiny.text()).input_ids[: CONTEXT - 32])
    script = Path(__file__).with_name("support") / "scripts/capped.py"
    command = [sys.executable, "-I", script, budget - metrics["bytes"], *line, "-p", prompt]
    command += ["--single-turn", "--ignore-eos", "-t", 1, "-v"]
    command += ["--grammar", "root ::= [a-z]+"]  # llama-cli aborts at bytes that are no UTF-8

    def run(*more):
        words = list(map(str, [*command, *more]))
        env = os.environ | {"GGML_NO_BACKTRACE": "1"}
        return subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)

    done = run()
    assert done.returncode == 0, done.stderr[-2000:]
    assert f"n_tokens = {CONTEXT - 1}" in done.stderr
    assert 0.6 * budget < int(done.stdout.split()[-1]) <= budget
    assert run("-c", 16 * CONTEXT).returncode
