"""The report as Chromium shows it inside a real MLflow. Screenshots land in pytest's tmp_path."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright
from support import tiny
from support.tiers import program

from pipeline.cli.run import run_job

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(command, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    quiet = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen([*command, *options], cwd=folder, env=quiet, start_new_session=True)
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 180
    try:
        while True:
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
                break
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        yield url
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def look_at_report(url, run_id, screenshot):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 1100})
        page.route(
            lambda address: not address.startswith((url, "blob:", "data:")), lambda r: r.abort()
        )
        page.goto(f"{url}/#/experiments/1/runs/{run_id}/artifacts/report.html")
        report = page.frame_locator("iframe").first
        expect(report.locator("#verdict")).to_contain_text("times smaller", timeout=120_000)
        expect(report.locator("h1")).to_contain_text("<i>model")
        assert report.locator("i, b").count() == 0
        widths = report.locator("img").evaluate_all("images => images.map(i => i.naturalWidth)")
        assert len(widths) == 3 and all(widths)
        page.screenshot(path=screenshot)
        browser.close()


def logged(project, tmp_path):
    project.model, receipt = tiny.save_model(tmp_path / "<i>model"), {}
    project.store = tmp_path / "my store"
    run_job(project.config("search.trials=2", "search.frontier=4"), receipt=receipt)
    return receipt["run_id"]


def test_the_printed_command_opens_the_report(project, tmp_path, capsys):
    run_id = logged(project, tmp_path)
    printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    with serving(printed, tmp_path) as url:
        look_at_report(url, run_id, tmp_path / "ui.png")


def test_a_run_goes_to_a_tracking_server(project, tmp_path, monkeypatch):
    command = [
        program("mlflow"),
        "server",
        "--backend-store-uri",
        f"sqlite:///{tmp_path}/served.db",
    ]
    with serving(command, tmp_path) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        look_at_report(url, logged(project, tmp_path), tmp_path / "server.png")
    assert not (project.store / "mlflow.db").exists()
