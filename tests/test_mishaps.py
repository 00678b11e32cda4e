"""Damage, signals and full disks end in the right file or a clear message."""

import errno
import shutil
import signal
import subprocess
import time

import huggingface_hub
import pytest

from pipeline.engine import chain
from pipeline.support import tensorfiles
from pipeline.support.errors import UserError, exit_code_of


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_model_is_refused_before_any_work(project, tmp_path, name):
    project.model, project.store = (
        shutil.copytree(project.model, tmp_path / "m"),
        tmp_path / "store",
    )
    truncate(project.model / name)
    with pytest.raises(UserError):
        project.compress()
    assert not (project.store / "calibrate").exists()


def test_a_gated_model_names_the_login(project, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("401 Client Error: Cannot access gated repo")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(UserError, match=r"gated repo.*hf auth login"):
        project.compress("model.path=owner/gated")


@pytest.mark.slow
def test_damage_anywhere_in_the_store_is_named_or_harmless(project, tmp_path):
    project.store, options = tmp_path / "store", ("evaluate.uniform=false",)
    first, named = project.compress(*options), 0
    patterns = ("calibrate/*/*.json", "sensitivity/*/*.parquet", "search/*/plan.json", "digests/*")
    for pattern in (
        *patterns,
        "quantize/*/model/*.safetensors",
        "quantize/*/model/config.json",
        "finished/*",
    ):
        kept = {path: path.read_bytes() for path in project.store.glob(pattern)}
        for path in kept:
            truncate(path)
        shutil.rmtree(project.output, ignore_errors=True)
        try:
            assert project.compress(*options)["sha256"] == first["sha256"]
            project.read("model/config.json")
        except UserError as error:
            assert str(project.store) in str(error)
            named += 1
        for path, content in kept.items():
            path.write_bytes(content)
    assert named == 5


@pytest.mark.slow
def test_a_disk_that_fills_in_any_stage_loses_nothing(project, tmp_path, monkeypatch, capsys):
    expected, real, tried = project.compress(), tensorfiles.save_file, set()
    project.store = tmp_path / "store"

    def sometimes_full(tensors, path, **options):
        """At the first try of every eleventh file."""
        real(tensors, path, **options)
        file = path.with_name(path.name.rsplit(".", 2)[0])  # without the random part of its name
        is_new = file not in tried
        tried.add(file)
        if is_new and len(tried) % 11 == 0:
            truncate(path)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensorfiles, "save_file", sometimes_full)
    codes = []
    while not codes or (codes[-1] and len(codes) < 20):
        codes.append(exit_code_of(project.compress))
    assert codes == [1] * (len(codes) - 1) + [0]
    assert capsys.readouterr().err.count("No space left") == len(codes) - 1 > 3
    assert project.read("metrics.json")["sha256"] == expected["sha256"]


def test_an_unchanged_rerun_does_no_work_unless_its_output_was_touched(
    project, monkeypatch, capsys
):
    first, printed = project.compress(), capsys.readouterr().out
    with monkeypatch.context() as patched:
        patched.delattr(chain, "run_chain")
        assert (project.compress(), capsys.readouterr().out) == (first, printed)
    (project.output / "model/config.json").unlink()
    project.compress()
    assert (project.output / "model/config.json").exists()


def test_an_interrupt_that_a_library_disguises_is_still_one():
    def work():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ValueError("could not determine the shape") from None

    assert exit_code_of(work) == 130


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_in_each_stage_loses_nothing(project, tmp_path, stop):
    expected = project.compress("search.trials=2")
    project.store, project.output = tmp_path / "le dépôt", tmp_path / "la sortie é"
    signs = ("calibrate/*.lock", "sensitivity/*.lock", "trials/*/*", "quantize/*.lock")
    for sign in (*signs, "evaluate/*.lock"):
        with subprocess.Popen(
            project.argv("search.trials=2"), stderr=subprocess.PIPE, text=True
        ) as run:
            while not list(project.store.glob(sign)) and run.poll() is None:
                time.sleep(0.002)
            run.send_signal(stop)
            said = run.communicate()[1]
        assert run.returncode == (130 if stop == signal.SIGINT else -stop), said
        assert "Traceback" not in said
        assert not project.output.exists()
    assert project.compress("search.trials=2")["sha256"] == expected["sha256"]
