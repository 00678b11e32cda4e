"""Models past the memory limit, shards, the disk check, and pruning the store."""

import os
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import families, tiny
from support.tiers import quick, slow

import pipeline
from pipeline.engine import estimates, steps
from pipeline.engine.probe import Costs, measure_costs
from pipeline.formats.registry import parse_scheme
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.network import Network
from pipeline.stages import checks
from pipeline.stages.store import Store
from pipeline.support import placement
from pipeline.support.errors import UserError
from pipeline.support.files import size_bytes
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TYPES, stream_tensors
from pipeline.targets import sharded
from pipeline.targets.compressed import target as compressed


@pytest.fixture
def tight(project, monkeypatch):
    """A limit just below what the tiny model needs whole, under which every tensor is mapped."""
    monkeypatch.setattr(placement, "_MAPPED_SHARE", 10**12)
    return project.streaming_limit


@pytest.mark.parametrize(
    "overrides",
    [
        ["search.trials=1", "quantize.correction=true"],
        slow(["target=llamacpp"]),
        slow(["target=native", "quantize.activations=static", "objective.bits=9"]),
    ],
)
def test_a_streamed_run_writes_the_same_file(project, tmp_path, monkeypatch, tight, overrides):
    project.model = tiny.save_model(
        tmp_path / "m", tie_word_embeddings=False, max_shard_size="50KB"
    )
    whole, limit = project.compress(*overrides), tight(*overrides)
    project.store = tmp_path / "store"
    monkeypatch.delattr(Network, "hold_all")  # nothing may gather all the weights
    monkeypatch.delattr(compressed.Transformers, "load")
    streamed = project.compress(*overrides, limit)
    assert streamed["sha256"] == whole["sha256"]
    assert streamed["kl"] == pytest.approx(whole["kl"], rel=1e-3)
    assert any("streamed" in note for note in streamed["notes"])
    assert not any("streamed" in note for note in whole["notes"])


@pytest.mark.parametrize(
    "family", ["qwen3_moe", pytest.param("BertForSequenceClassification", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_experts_and_encoders_stream_too(project, tmp_path, monkeypatch, tight, family):
    project.model = families.save(tmp_path / "m", family)
    overrides = ("target=native", "search.trials=1", "objective.bits=7", "search.bits=[4,8]")
    whole, limit = project.compress(*overrides), tight(*overrides)
    project.store = tmp_path / "store"
    monkeypatch.delattr(Network, "hold_all")
    assert project.compress(*overrides, limit, "store.limit=0")["sha256"] == whole["sha256"]


@pytest.mark.slow
def test_a_streamed_model_writes_its_own_text_and_learns_as_a_whole_one_does(
    project, tmp_path, monkeypatch, tight
):
    overrides = ("data.path=null", "quantize.train_steps=2", "evaluate.uniform=false")
    whole, limit = project.compress(*overrides), tight(*overrides)
    project.store = tmp_path / "store"
    monkeypatch.delattr(Network, "hold_all")
    assert project.compress(*overrides, limit)["sha256"] == whole["sha256"]


def test_a_dry_run_reads_no_weights(project, monkeypatch, capsys):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("a weight was read"))
    project.compress("dry_run=true")
    assert "Estimates for a cold run" in capsys.readouterr().out


def test_what_streaming_cannot_do_is_refused_up_front(project, tmp_path, tight):
    project.store = tmp_path / "store"
    with pytest.raises(UserError, match="whole"):
        project.compress("quantize.kv_cache=fp8", tight("quantize.kv_cache=fp8"))
    assert not (project.store / "calibrate").exists()


@pytest.mark.slow
def test_shards_load_in_transformers_and_count_towards_the_budget(project, tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "_SHARD_WEIGHTS", 50_000)
    project.store = tmp_path / "store"
    metrics = project.compress("evaluate.uniform=false")
    shards = list(project.output.glob("model/model-*-of-00003.safetensors"))
    assert (
        sum(file.stat().st_size for file in shards) == metrics["bytes"] <= metrics["budget_bytes"]
    )
    assert metrics["kl"] < 0.05
    assert len(pipeline.quantization_info(project.output)["layers"]) == 15


def test_a_streamed_file_is_the_one_that_safetensors_writes(tmp_path):
    tensors = {f"é{name}": torch.arange(6).view(2, 3).to(kind) for name, kind in TYPES.items()}
    slots = {name: (name[1:], (2, 3)) for name in tensors}
    stream_tensors(tmp_path / "ours", slots, reversed(tensors.items()))
    save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_too_little_disk_is_found_before_the_work(project, tmp_path, monkeypatch):
    project.store = tmp_path / "store"
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="more disk"):
        project.compress()
    assert not (project.store / "calibrate").exists()


def test_pruning_spares_what_a_live_run_uses(project, tmp_path):
    def command(*words):
        argv = [sys.executable, "-m", "pipeline", "store", *words, "--store", tmp_path / "store"]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout

    def add(store, key, days):
        folder = store.build("scores", key, [], lambda path: (path / "x").write_bytes(bytes(1000)))
        os.utime(folder, (0, folder.stat().st_mtime - days * 86_400))
        return folder

    project.store = tmp_path / "store"
    inputs, ended = project.open(), Store(project.store)
    used, old, new = (
        steps.calibrate_step(inputs).folder,
        add(ended, "old", 9),
        add(ended, "new", 1),
    )
    del ended
    assert command("list").count("in use") == 1
    command("prune", "--keep", "1GB")
    assert old.exists()
    command("prune", "--days", "7")
    assert (old.exists(), new.exists()) == (False, True)
    command("prune")
    assert (used.exists(), new.exists()) == (True, False)


def test_the_estimate_follows_the_machine_and_the_work(project):
    inputs = project.open()
    model, work = inputs.model, inputs.work
    costs = measure_costs(model, inputs.placement, parse_scheme("Q4_K"))
    assert all(cost > 0 for cost in vars(costs).values())
    slower = Costs(**{name: 2 * cost for name, cost in vars(costs).items()})
    usual = estimates.seconds(model, work, costs, True)
    assert estimates.seconds(model, work, slower, True) == pytest.approx(2 * usual)
    assert estimates.seconds(model, replace(work, sweeps=2), costs, False) > usual
    assert estimates.seconds(model, replace(work, sampled=work.fit), costs, True) > usual


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "overrides",
    quick(
        [
            "search.stop_early=false search.trials=3",
            "quantize.correction=true evaluate.uniform=true",
            "target=llamacpp objective.bits=null objective.max_kl=0.001",
        ],
        "search.stop_early=false search.trials=3",
    ),
)
def test_the_disk_estimate_is_never_short(project, tmp_path, monkeypatch, overrides, streams):
    def mapped(placement, shape, dtype, real=Placement._mapped):
        tensor, key = real(placement, shape, dtype), object()
        live[key] = tensor.nbytes
        peaks.append(sum(live.values()))
        weakref.finalize(tensor.untyped_storage(), live.pop, key)
        return tensor

    project.store = tmp_path / "store"
    live, peaks, overrides = {}, [0], overrides.split()
    overrides += [project.streaming_limit(*overrides)] * streams
    monkeypatch.setattr(Placement, "_mapped", mapped)
    monkeypatch.setattr(estimates, "_RECORD_BYTES", 0)  # which would hide all of a tiny model
    job = project.open(*overrides)
    expected = checks._disk_bytes(job) + estimates.kept_bytes(job.model, job.work)
    folders = project.stages("evaluate", *overrides)
    taken = size_bytes(project.store) + size_bytes(folders["quantize"]) + max(peaks)
    assert bool(max(peaks)) == streams == job.placement.streamed
    assert taken <= expected < 4 * taken


def test_a_block_of_an_8b_model_is_estimated_to_fit_in_6_gb(project):
    inputs = project.open()
    shapes = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
    shapes |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
    like = inputs.model.blocks[0].layers[0]
    layers = [replace(like, name=k, rows=rows, cols=cols) for k, (rows, cols) in shapes.items()]
    block, outside = SimpleNamespace(layers=layers), SimpleNamespace(layers=[])
    model = SimpleNamespace(blocks=[block] * 32, layers=layers, outside=outside)
    static = estimates.memory_bytes(model, inputs.work, True)
    dynamic = estimates.memory_bytes(model, project.open("quantize.groups=dynamic").work, True)
    assert 4.86e9 < static < 6e9  # the lower end is a measured peak
    assert dynamic - static == 4 * 14336**2  # one more factor


def test_a_large_model_is_not_timed_unless_that_is_asked_for(project, monkeypatch):
    monkeypatch.setattr("pipeline.engine.job._LARGE_PARAMETERS", 1000)
    metrics = project.compress("evaluate.speed=auto")
    assert metrics["runtime"] is None
    assert sum("so large a model" in note for note in metrics["notes"]) == 1
