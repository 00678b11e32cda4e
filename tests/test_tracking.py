"""MLflow is tried before the work, and its failures lose nothing."""

import contextlib
import re
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
import time

import pytest
from mlflow import MlflowClient
from mlflow.store.db import utils

from pipeline.report.tracking import Tracker
from pipeline.support.errors import UserError, exit_code_of

CURVE = [{"step": 1, "loss": 0.5}]


def runs(tracker, name):
    client = MlflowClient(tracker.uri)
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


@pytest.fixture
def tracker(project):
    """Of the shared store, whose database exists."""
    tracker = Tracker(project.store, "curves")
    tracker.log_curve("first", {}, CURVE)
    return tracker


def test_a_server_that_is_down_is_refused_in_seconds(project, tmp_path, monkeypatch):
    project.store = tmp_path / "store"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        started = time.monotonic()
        with pytest.raises(UserError, match=r"No work was done.*MLFLOW_TRACKING_URI") as refusal:
            project.compress()
    assert time.monotonic() - started < 20
    assert "secret" not in str(refusal.value)
    assert not (project.store / "calibrate").exists()


@pytest.mark.slow
def test_a_deleted_experiment_is_refused_with_a_command_that_restores_it(project, tracker):
    client = MlflowClient(tracker.uri)
    client.delete_experiment(client.create_experiment("gone", (project.store / "gone").as_uri()))
    with pytest.raises(UserError, match="gone was deleted") as refusal:
        project.compress("tracking.experiment=gone")
    assert not project.output.exists()
    subprocess.run(shlex.split(re.findall("`(.*)`", str(refusal.value))[0]), check=True)
    Tracker(project.store, "gone").check()
    assert runs(tracker, "gone") == []
    assert list((project.store / "gone").iterdir()) == []


def test_an_artifact_store_that_cannot_be_written_is_refused(project, tracker, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)  # so that nothing is ever sent
    MlflowClient(tracker.uri).create_experiment("in s3", "s3://bucket/files")
    with pytest.raises(UserError, match=r"s3://bucket/files.*pip install boto3"):
        project.compress("tracking.experiment=in s3")
    assert runs(tracker, "in s3") == []
    assert not project.output.exists()


@pytest.mark.slow
def test_a_result_that_was_not_logged_is_whole_and_is_logged_later(project, tracker, monkeypatch):
    def fail(*arguments):
        raise ConnectionError("the server went away")

    with monkeypatch.context() as patched:
        patched.setattr(MlflowClient, "log_artifact", fail)
        with pytest.raises(UserError, match="results are whole, but not logged"):
            project.compress("tracking.experiment=late")
    sha256 = project.read("metrics.json")["sha256"]
    assert project.compress("tracking.experiment=late")["sha256"] == sha256
    assert [run.info.status for run in runs(tracker, "late")] == ["FINISHED"]


def test_a_database_whose_making_was_cut_short_is_made_again(tmp_path, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    tracker = Tracker(tmp_path, "curves")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(utils, "_upgrade_db", interrupt)
        tracker.log_curve("first", {}, CURVE)
    assert not (tmp_path / "mlflow.db").exists()

    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as half_made:
        half_made.execute("CREATE TABLE experiments (experiment_id INTEGER)")
    tracker.check()
    tracker.log_curve("first", {}, CURVE)
    tracker.check()
    assert len(runs(tracker, "curves")) == 1


def test_a_damaged_database_is_kept(tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(UserError, match="rename it"):
        Tracker(tmp_path, "curves").check()
    assert (tmp_path / "mlflow.db").read_text() == "not a database" * 100


def test_a_disk_that_fills_up_under_mlflow_is_no_bad_input(tracker, capsys):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        code = exit_code_of(lambda: tracker.log_curve("second", {}, CURVE))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert code == 1
    assert "free space" in capsys.readouterr().err


KILLED_WHILE_LOGGING = """
import os, pathlib, signal, sys
from mlflow import MlflowClient
from pipeline.report.tracking import Tracker

MlflowClient.log_batch = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Tracker(pathlib.Path(sys.argv[1]), "killed").log_curve("ours", {}, [])
"""


@pytest.mark.slow
def test_the_next_run_closes_one_that_was_killed_while_logging(project, tracker):
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_LOGGING, project.store])
    assert done.returncode == -signal.SIGKILL
    (left,) = runs(tracker, "killed")
    MlflowClient(tracker.uri).create_run(left.info.experiment_id, run_name="someone else's")
    tracker.check()
    found = {run.info.run_name: run for run in runs(tracker, "killed")}
    assert (left.info.status, found["ours"].info.status) == ("RUNNING", "KILLED")
    assert "killed" in found["ours"].data.tags["mlflow.note.content"]
    assert found["someone else's"].info.status == "RUNNING"
