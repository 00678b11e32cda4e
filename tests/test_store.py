"""Reuse, staleness, resuming, and writes that fail."""

import errno
import shutil

import pandas as pd
import pytest
from support import tiny

from pipeline.engine import sensitivity
from pipeline.engine.sweep import Sweep
from pipeline.support import files
from pipeline.support.errors import UserError, exit_code_of

AFTER_THE_TABLE = "search quantize evaluate"


def keys(project, *overrides):
    folders = project.stages("evaluate", "evaluate.uniform=false", *overrides)
    return {stage: folder.name for stage, folder in folders.items()}


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("objective.bits=5", AFTER_THE_TABLE),
        ("search.skip=[layers.0.*.k_proj]", AFTER_THE_TABLE),
        ("target=llamacpp", f"sensitivity {AFTER_THE_TABLE}"),
        ("quantize.rounding=nearest", f"sensitivity {AFTER_THE_TABLE}"),
        ("quantize.range=minmax", f"sensitivity {AFTER_THE_TABLE}"),
        ("seed=1", f"calibrate sensitivity {AFTER_THE_TABLE}"),
        ("data.report_samples=3", "evaluate"),
        ("tracking.experiment=other", ""),
        ("store.limit=1GB", ""),
    ],
)
def test_a_setting_reruns_only_what_depends_on_it(project, override, changed):
    before, after = keys(project), keys(project, override)
    assert {name for name in before if before[name] != after[name]} == set(changed.split())


def test_changed_contents_under_the_same_names_are_not_reused(project, tmp_path):
    project.model = shutil.copytree(project.model, tmp_path / "model")
    project.text = shutil.copy(project.text, tmp_path / "text.txt")
    seen = [project.calibrated().folder]
    tiny.save_model(project.model, seed=1)
    seen.append(project.calibrated().folder)
    project.text.write_text(tiny.text(seed=1), "utf-8")
    seen.append(project.calibrated().folder)
    assert len(set(seen)) == 3


@pytest.mark.slow
def test_hessians_are_a_cache_that_is_bounded_and_never_needed(project, tmp_path, monkeypatch):
    overrides, sweeps, start = ("search.trials=1", "quantize.correction=true"), [], Sweep.__init__
    kept = project.compress(*overrides)
    project.store = tmp_path / "store"
    assert project.compress(*overrides, "store.limit=0")["sha256"] == kept["sha256"]
    assert not (project.store / "hessians").exists()

    project.stages("quantize", "seed=1")
    one_run = files.size_bytes(project.store / "hessians")
    project.stages("quantize", "seed=2", f"store.limit={round(1.5 * one_run)}")
    assert 0.9 * one_run < files.size_bytes(project.store / "hessians") < 1.1 * one_run

    def counted(sweep, network, batches, what, *rest):
        sweeps.append(what)
        start(sweep, network, batches, what, *rest)

    monkeypatch.setattr(Sweep, "__init__", counted)
    project.stages("quantize", "seed=2", "objective.bits=5")
    assert "rounding" not in sweeps
    project.stages(
        "quantize", "seed=3", "search.trials=3", "search.stop_early=false", "store.limit=0"
    )
    assert sweeps.count("rounding") == 2  # the probe's plan, then those of all trials
    assert not files.size_bytes(project.store / "hessians")


@pytest.mark.slow
def test_gptq_beats_plain_rounding_on_the_written_file(project):
    plain = project.compress("quantize.rounding=nearest", "quantize.range=minmax")
    assert project.compress()["kl"] < 0.8 * plain["kl"]


def test_an_interrupted_table_resumes_at_its_layer(project, tmp_path, monkeypatch):
    def table():
        folder = project.stages("sensitivity", "store.limit=0", "threads=1")["sensitivity"]
        return pd.read_parquet(folder / "sensitivity.parquet")

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return real(*arguments)

    project.store = tmp_path / "unbroken"
    whole, real, calls = table(), sensitivity.predict_kl, []
    project.store = tmp_path / "store"
    monkeypatch.setattr(sensitivity, "predict_kl", interrupted)
    assert exit_code_of(table) == 130
    assert table().equals(whole)
    assert len(calls) == whole.layer.nunique() + 1


def test_a_failed_write_leaves_the_earlier_output_whole(project, monkeypatch, capsys):
    first = project.compress()
    real = shutil.copyfile

    def full_disk(source, destination, **options):
        if str(destination).endswith("model.safetensors"):
            real(project.text, destination)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(source, destination, **options)

    monkeypatch.setattr(shutil, "copyfile", full_disk)
    assert exit_code_of(lambda: project.compress("objective.bits=5")) == 1
    assert "a write failed" in capsys.readouterr().err
    assert project.read("metrics.json") == first
    assert files.file_digest(project.output / "model/model.safetensors") in first["sha256"].values()
    assert not list(project.output.glob(".*.tmp"))


def test_neither_the_source_nor_a_users_folder_is_overwritten(project, tmp_path):
    project.model = shutil.copytree(project.model, tmp_path / "model")
    for output in (project.model, tmp_path):
        with pytest.raises(UserError, match="would overwrite"):
            project.compress(f"output={output}")
    (project.output / "model").mkdir(parents=True)
    (project.output / "model" / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="not written by bitbudget"):
        project.compress()
