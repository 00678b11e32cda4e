"""What users have stored keeps opening. Never rewrite a sample: add a folder for a new version."""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import tiny
from support.samples import SAMPLES, skeleton
from support.tracking import runs_in
from torch import nn

import pipeline
from pipeline.allocate.journals import Journal
from pipeline.allocate.study import run_study
from pipeline.allocate.table import Table
from pipeline.stages.store import Store


def test_a_native_checkpoint_computes_what_it_did():
    seen = load_file(SAMPLES / "outputs.safetensors")
    model = pipeline.load(SAMPLES / "native.safetensors", model=skeleton(), packed=False)
    found = torch.stack([layer(seen["input"]) for layer in model])
    torch.testing.assert_close(found, seen["outputs"])


def test_a_plan_and_a_table():
    plan, table = (
        pipeline.Plan.load(SAMPLES / "plan.json"),
        Table.load(SAMPLES / "sensitivity.parquet"),
    )
    stored = json.loads((SAMPLES / "plan.json").read_text())["layers"]
    assert {name: scheme.name for name, scheme in plan.layers.items()} == stored
    assert table.weights_id == plan.weights_id
    assert all(table.predicted()[pair] > 0 for pair in stored.items())


def test_calibrators():
    observer = pipeline.Observer.load(SAMPLES / "observer.json")
    assert (observer.count, observer.scale) == (1, 2 / 127)
    assert observer.histogram.sum() == 3
    calibrator = pipeline.Calibrator.load(SAMPLES / "calibrator.json")
    assert calibrator.scales() == {"x": 3 / 127}
    assert calibrator.drift()["x"]["ratio"] == pytest.approx(2)


def test_hook_state():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        state = pipeline.gradients.HookState(nn.Linear(16, 16), "none")
        state.load(SAMPLES)
    finally:
        dist.destroy_process_group()
    assert (state.steps, state.settings["compressor"]) == (2, "powersgd")
    stored = load_file(SAMPLES / "hook-rank-0.safetensors")
    torch.testing.assert_close(state.state_dict()["tensors"], stored)


def test_a_study_needs_no_trial_again(tmp_path):
    journal = Journal(Path(shutil.copy(SAMPLES / "study.log", tmp_path)))
    trials = run_study(journal, 1, {}, [], 3, 0, lambda *_: pytest.fail("a trial was lost"))
    assert [trial.values[0] for trial in trials] == [trial.params["x"] ** 2 for trial in trials]
    assert len(trials) == 3


def test_state_that_lacks_a_field_is_called_damaged(tmp_path):
    text = (SAMPLES / "calibrator.json").read_text()
    (tmp_path / "state.json").write_text(text.replace('"clipped"', '"clapped"'))
    with pytest.raises(pipeline.UserError, match="damaged"):
        pipeline.Calibrator.load(tmp_path / "state.json")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_store_and_an_output_of_the_first_release_carry_on(project, tmp_path, kind):
    release, root = tmp_path / "release", Path(__file__).parent.parent
    archive = subprocess.run(
        ["git", "archive", "2d6c37f"], cwd=root, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")
    project.model, project.store = tiny.save_model(tmp_path / "model", kind), tmp_path / "store"
    settings = (
        "search.trials=1",
        "objective.bits=9",
        f"target={'llamacpp' if kind == 'gpt2' else 'native'}",
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(release), str(release / "kernels")])}
    done = project.command(*settings, cwd=release, env=env)
    assert done.returncode == 0, done.stderr
    (study,) = (project.store / "studies").glob("*.log")
    trials, old = study.read_bytes(), shutil.copytree(project.output, tmp_path / "old")
    (first,) = runs_in(project.store)
    project.output = tmp_path / "new"  # the old one has no manifest

    project.compress(*settings, f"sensitivity.table={old / 'sensitivity.parquet'}")
    project.compress(*settings, f"search.plan={old / 'plan.json'}")
    assert (
        project.read("plan.json")["layers"] == json.loads((old / "plan.json").read_text())["layers"]
    )
    Store(project.store).prune()
    assert not list(project.store.glob("curvature/*/"))
    assert study.read_bytes() == trials
    runs = {run.info.run_id: run.data.metrics for run in runs_in(project.store)}
    assert (len(runs), runs[first.info.run_id]) == (3, first.data.metrics)
    assert pipeline.load(old)(torch.arange(5)[None]).logits.isfinite().all()
