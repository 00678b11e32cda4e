"""The DDP hook and its experiment, in real Gloo processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient

from pipeline.report.tracking import Tracker


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_hook(ranks, tmp_path):
    done = python(Path(__file__).with_name("ranks.py"), ranks, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("noticed the dead rank") == ranks - 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("ranks", [2, "nccl"])
def test_the_hook_on_a_gpu(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKS_DEVICE", "cuda")
    done = python(Path(__file__).with_name("ranks.py"), ranks, tmp_path)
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
