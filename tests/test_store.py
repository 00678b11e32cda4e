"""Reuse, staleness, resuming, and writes that fail."""

import errno
import shutil

import pytest
import tiny

from pipeline import files
from pipeline.errors import UserError, exit_code_of
from pipeline.models.network import Network
from pipeline.stages import calibrate, chain, curvature, rounder, sensitivity


def keys(run):
    stages = {"curvature": curvature, "rounder": rounder, **chain.STAGES}
    return {name: stage.key(run) for name, stage in stages.items()}


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("objective.bits=5", "search quantize evaluate"),
        ("search.skip=[layers.0.*.k_proj]", "search quantize evaluate"),
        ("target=llamacpp", "sensitivity search quantize evaluate"),
        ("quantize.rounding=nearest", "rounder sensitivity search quantize evaluate"),
        ("quantize.range=minmax", "rounder sensitivity search quantize evaluate"),
        ("seed=1", "curvature rounder sensitivity search quantize evaluate"),
        ("tracking.experiment=other", ""),
    ],
)
def test_a_setting_reruns_only_what_depends_on_it(project, override, changed):
    before, after = keys(project.open()), keys(project.open(override))
    assert {name for name in before if before[name] != after[name]} == set(changed.split())


def test_changed_contents_under_the_same_names_are_not_reused(project, tmp_path):
    project.model = shutil.copytree(project.model, tmp_path / "model")
    project.text = shutil.copy(project.text, tmp_path / "text.txt")
    seen = [calibrate.key(project.open())]
    tiny.save_model(project.model, seed=1)
    seen.append(calibrate.key(project.open()))
    project.text.write_text(tiny.text(seed=1), "utf-8")
    seen.append(calibrate.key(project.open()))
    assert len(set(seen)) == 3


def test_gptq_beats_plain_rounding_on_the_written_file(project):
    plain = project.compress("quantize.rounding=nearest", "quantize.range=minmax")
    assert project.compress()["kl"] < 0.8 * plain["kl"]


@pytest.mark.parametrize(
    ("method", "dies_at", "redone"), [("advance", 1, [1]), ("retreat", 0, [0])]
)
def test_an_interrupted_pass_resumes_at_its_block(
    project, tmp_path, monkeypatch, method, dies_at, redone
):
    whole = sensitivity.table(project.open()).frame
    project.store = tmp_path / "store"
    run, real, calls = project.open(), getattr(Network, method), []

    def interrupted(network, index, *arguments):
        calls.append(index)
        if index == dies_at and calls.count(index) == 1 and len(calls) > 1:
            raise KeyboardInterrupt
        return real(network, index, *arguments)

    monkeypatch.setattr(Network, method, interrupted)
    assert exit_code_of(lambda: sensitivity.execute(run)) == 130
    before = len(calls)
    assert sensitivity.table(run).frame.equals(whole)
    assert calls[before:] == redone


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
    assert "No space left" in capsys.readouterr().err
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
