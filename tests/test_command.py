"""The real command, in processes of its own."""

import os
import signal
import subprocess
import time

import pytest
from support.tracking import runs_in

from pipeline import __version__
from pipeline.support import machine


@pytest.mark.parametrize(
    ("override", "message"),
    [("objective.bitz=4", "objective.bits"), ("model.path=./no/such/folder", "no such folder")],
)
def test_a_mistake_gives_a_message_and_no_traceback(project, override, message):
    done = project.command(override)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_bytes_of_an_unbroken_one(project, tmp_path):
    """Also: relative paths under `chdir`, another hash seed, and no library noise."""
    overrides = ("data.path=null", "search.trials=3")
    unbroken = project.compress(*overrides)
    launch = tmp_path / "launch é"
    launch.mkdir()
    moved = ("store=store", "output=out", "hydra.job.chdir=true", "hydra.run.dir=elsewhere")
    with subprocess.Popen(project.argv(*overrides, *moved), cwd=launch) as process:
        while not list(launch.glob("store/trials/*/*")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert not (launch / "out").exists()

    done = project.command(*overrides, *moved, cwd=launch, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert done.returncode == 0, done.stderr
    assert "sensitivity: reused" in done.stderr
    stages = ("calibrate", "sensitivity", "search", "quantize", "evaluate")
    ours = (*stages, "Data:", "rounding", "running the original")
    assert [line for line in done.stderr.splitlines() if not line.startswith(ours)] == []
    plan = project.read("plan.json")
    project.output = launch / "out"
    assert project.read("plan.json") == plan
    assert project.read("metrics.json")["sha256"] == unbroken["sha256"]
    assert len(runs_in(launch / "store")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_a_sweep_shares_stages_and_nests_its_runs(project, tmp_path, parallel):
    project.store = tmp_path / "store"
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"] * parallel
    done = project.command("objective.bits=5,1,6", *launcher, flags=["-m"])
    assert done.returncode == 2, done.stderr
    assert "1 of 3 jobs failed: job 1." in done.stderr
    assert "Traceback" not in done.stderr
    assert len([path for path in (project.store / "calibrate").iterdir() if path.is_dir()]) == 1
    assert project.read("0/metrics.json")["bytes"] < project.read("2/metrics.json")["bytes"]
    page = (project.output / "comparison.html").read_text()
    assert "objective.bits=5" in page and 'href="2/report.html"' in page
    runs = runs_in(project.store)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [
        run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    ]
    (failed,) = [run for run in children if run.info.status == "FAILED"]
    assert failed.data.params["objective.bits"] == "1"
    assert failed.data.tags["mlflow.note.content"] in done.stderr
    children.remove(failed)
    assert len(children) == 2
    cores = machine.cores()
    assert {run.data.params["threads"] for run in children} == {
        str(max(1, cores // (1 + parallel)))
    }


@pytest.mark.slow
def test_a_sweep_whose_jobs_all_fail_is_logged(project, tmp_path):
    project.store = tmp_path / "store"
    assert project.command("objective.bits=1,-1", flags=["-m"]).returncode == 2
    runs = {run.info.run_name: run for run in runs_in(project.store)}
    assert [run.info.status for run in runs.values()] == ["FAILED"] * 3
    assert "greater than 0" in runs["job 1"].data.tags["mlflow.note.content"]


def test_the_version_is_ours(project):
    assert project.command(flags=["--version"]).stdout == f"bitbudget {__version__}\n"


@pytest.mark.slow
def test_four_first_runs_on_one_store_lose_nothing(project, tmp_path):
    project.store = tmp_path / "store"
    commands = [
        project.argv("search.trials=4", "search.stop_early=false", f"output={tmp_path / str(i)}")
        for i in range(4)
    ]
    assert [process.wait() for process in [*map(subprocess.Popen, commands)]] == [0] * 4
    assert len({(tmp_path / str(i) / "plan.json").read_text() for i in range(4)}) == 1
    assert len(runs_in(project.store)) == 4
    (journal,) = (project.store / "studies").glob("*.log")
    assert journal.read_text().count('"slot"') == 6
