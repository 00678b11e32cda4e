"""The DDP hook and its experiment, in real Gloo processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from mlflow import MlflowClient

import pipeline
from pipeline.gradients.hook import HookState
from pipeline.report.tracking import Tracker
from pipeline.support.errors import UserError


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_hook(ranks, tmp_path):
    done = python(Path(__file__).parent / "support/scripts/ranks.py", ranks, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("noticed the dead rank") == ranks - 1


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["hook", "result", "folder", "plan", "observer", "calibrator"])
def test_a_save_replaces_only_its_own_file(one_rank, tmp_path, kind):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    result = pipeline.compress(model, [torch.ones(4, 64)], bits=9)
    saved, given, name = {
        "hook": (HookState(model, ratio=2), "", "hook-rank-0.safetensors"),
        "result": (result, "model.safetensors", ""),
        "folder": (result, "", "native.safetensors"),
        "plan": (result.plan, "plan.json", ""),
        "observer": (pipeline.Observer(), "observer.json", ""),
        "calibrator": (pipeline.Calibrator(), "calibrator.json", ""),
    }[kind]
    saved.save(tmp_path / given)
    saved.save(tmp_path / given)
    theirs = safetensors.torch.save({"weight": torch.ones(2)})
    (tmp_path / given / name).write_bytes(theirs)
    with pytest.raises(UserError, match=r"Move (it|them) away"):
        saved.save(tmp_path / given)
    assert (tmp_path / given / name).read_bytes() == theirs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("ranks", [2, "nccl"])
def test_the_hook_on_a_gpu(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKS_DEVICE", "cuda")
    done = python(Path(__file__).parent / "support/scripts/ranks.py", ranks, tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_experiment_learns_and_logs_its_curves(tmp_path):
    done = python("-m", "pipeline.gradients", "steps=150", "points=3", f"store={tmp_path}")
    assert done.returncode == 0, done.stderr
    client = MlflowClient(Tracker(tmp_path, "").uri)
    (run,) = client.search_runs(
        [client.get_experiment_by_name("bitbudget-gradients").experiment_id]
    )
    assert run.data.metrics["accuracy"] > 0.9
    assert run.data.metrics["ratio"] >= 50
    assert [m.step for m in client.get_metric_history(run.info.run_id, "error")] == [50, 100, 150]

    done = python("-m", "pipeline.gradients", "compressor=top", f"store={tmp_path}")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
