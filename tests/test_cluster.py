"""Two real Ray nodes, PostgreSQL and an MLflow server, all on this machine's loopback."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
import psutil
import pytest
from mlflow import MlflowClient
from support.tiers import program

pytestmark = pytest.mark.slow

RAY_HOST = "127.0.0.2"  # Ray would swap 127.0.0.1 for an outward address
SEARCH = ("search.trials=6", "search.stop_early=false", "threads=1", "objective.bits=5.5")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture
def start():
    started = []

    def start(*command, port=None, host="127.0.0.1", **options):
        def listening():
            assert started[-1].poll() is None, command
            with socket.socket() as client:
                return not client.connect_ex((host, port))

        started.append(psutil.Popen(list(map(str, command)), **options))
        if port:
            wait_for(listening)
        return started[-1]

    yield start
    for process in reversed(started):
        kill(process)


@pytest.fixture
def short():
    """A folder whose path is short enough for sockets, and that PostgreSQL's user can enter."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def postgres(start, folder):
    server, port = Path(program("postgres")).resolve(), free_port()
    user = {"cwd": folder} | ({} if os.geteuid() else {"user": "nobody"})  # it refuses root
    setup = [
        server.with_name("initdb"),
        "-D",
        folder / "pg",
        "-U",
        "study",
        "-A",
        "trust",
        "-E",
        "UTF8",
        "-N",
    ]
    subprocess.run(setup, check=True, capture_output=True, **user)
    start(
        server, "-D", folder / "pg", "-h", "127.0.0.1", "-p", port, "-k", folder, port=port, **user
    )
    return f"postgresql://study@127.0.0.1:{port}/postgres"


def test_a_cluster_survives_a_lost_node_and_gives_the_local_bytes(
    project, short, start, monkeypatch
):
    local = project.compress(*SEARCH, "search.trials=0")
    programs, ports = Path(sys.executable).parent, [free_port() for _ in range(2)]
    tracking, address = f"http://127.0.0.1:{ports[0]}", f"{RAY_HOST}:{ports[1]}"
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    server = ("server", "--port", ports[0], "--workers", 1, "--backend-store-uri", "sqlite:///m.db")
    start(
        programs / "mlflow",
        *server,
        port=ports[0],
        cwd=short,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
    )
    studies = postgres(start, short)
    ray = (programs / "ray", "start", "--block", "--num-cpus=1", "--object-store-memory=100000000")
    ray += (f"--node-ip-address={RAY_HOST}",)
    head = ("--head", f"--port={ports[1]}", "--include-dashboard=false", f"--temp-dir={short}/ray")
    # Without this file the head asks cloud metadata addresses where it runs, whatever its settings.
    (short / "ray_bootstrap_config.yaml").write_text("max_workers: 1")
    start(*ray, *head, port=ports[1], host=RAY_HOST, env=os.environ | {"HOME": str(short)})
    node = start(*ray, f"--address={address}")
    wait_for(lambda: any(child.name() == "raylet" for child in node.children()), 60)

    project.store = short / "store"
    remote = (*SEARCH, f"cluster.address={address}", f"cluster.studies={studies}")
    env = os.environ | {"MLFLOW_TRACKING_URI": tracking}
    driver = start(*project.argv(*remote), env=env, stderr=subprocess.PIPE, text=True)

    def in_a_trial():
        assert driver.poll() is None, driver.stderr.read()
        with contextlib.suppress(psutil.NoSuchProcess):
            held = [file.path for child in node.children(True) for file in child.open_files()]
            return any(
                "/studies/" in path and path.endswith(tuple(f".{n}.lock" for n in range(8)))
                for path in held
            )

    wait_for(in_a_trial)
    kill(node)
    said = driver.communicate(timeout=400)[1]
    assert driver.returncode == 0, said
    storage = studies.replace("://", "+psycopg://")
    (name,) = optuna.get_all_study_names(storage)
    trials = optuna.load_study(study_name=name, storage=storage).trials
    assert sorted(trial.user_attrs["slot"] for trial in trials) == list(range(8))

    # The roundings that this needs were made on the two nodes.
    done = project.command(*remote, "search.trials=0", env=env)
    assert done.returncode == 0, done.stderr
    assert project.read("metrics.json")["sha256"] == local["sha256"]

    done = project.command(
        *remote, "search.trials=0", "objective.bits=7,1,8", flags=["-m"], env=env
    )
    assert (done.returncode, "smallest possible" in done.stderr) == (2, True), done.stderr
    assert project.read("0/metrics.json")["bytes"] < project.read("2/metrics.json")["bytes"]
    client = MlflowClient(tracking)
    runs = client.search_runs([client.get_experiment_by_name("bitbudget").experiment_id])
    assert sorted("mlflow.parentRunId" in run.data.tags for run in runs) == [0, 0, 0, 1, 1]
