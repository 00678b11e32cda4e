"""Who vouches for a file, what `compare` takes from it, and an original that is broken."""

import os
import shutil

import pytest
import torch
from support import tiny
from support.checkpoints import edit_json, edit_tensors
from support.llamacpp import converter, edited, quantized_by_llamacpp

from pipeline.cli.compare import run_compare
from pipeline.support.errors import MismatchError, UserError
from pipeline.targets.gguf_container import Container
from pipeline.targets.llamacpp.reader import GgufFile

GGUF = ("target=llamacpp", "objective.bits=9", "evaluate.uniform=false")


@pytest.fixture
def runtime(project, tmp_path, monkeypatch):
    """A stand-in for llama.cpp that says whatever its program holds. It is absent until written."""
    project.store, program = tmp_path / "store", tmp_path / "bin" / "llama-perplexity"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    def prove(self, ours, batches):
        if not program.exists():
            return None
        if program.read_text() == "differs":
            raise MismatchError("It differs.")
        assert ours(batches[0]).isfinite().all()
        return program.read_text()

    def install(text):
        program.write_text(text)
        program.chmod(0o755)

    monkeypatch.setattr(GgufFile, "prove", prove)
    return install


def said(project, capsys, card="model-card.md"):
    files = [(project.output / name).read_text() for name in ("report.html", card)]
    return [capsys.readouterr().out, *files]


@pytest.mark.slow
def test_a_runtime_that_is_installed_later_vouches_for_the_same_run(project, runtime, capsys):
    assert project.compress(*GGUF)["proved_by"] is None
    texts = said(project, capsys)
    assert all("No runtime has vouched" in text and "is broken" not in text for text in texts)
    assert ["conda-forge llama.cpp" in text for text in texts] == [True, True, False]
    runtime("differs")
    before = (project.output / "model.gguf").read_bytes()
    with pytest.raises(MismatchError):
        project.compress(*GGUF, "objective.bits=12")
    assert (project.output / "model.gguf").read_bytes() == before
    runtime("llama.cpp 7")
    assert project.compress(*GGUF)["proved_by"] == "llama.cpp 7"
    assert all("Proved in llama.cpp 7" in text for text in said(project, capsys))


@pytest.mark.slow
def test_anyones_file_is_proved_like_our_own(project, runtime, tmp_path, capsys):
    theirs = str(quantized_by_llamacpp(project, tmp_path / "theirs.gguf"))
    run_compare(project.config(), [theirs])
    assert "No runtime has vouched" in capsys.readouterr().out
    runtime("differs")
    with pytest.raises(MismatchError):
        run_compare(project.config(), [theirs])
    runtime("llama.cpp 7")
    run_compare(project.config(), [theirs])
    assert "Proved in llama.cpp 7" in (project.output / "compare.html").read_text()
    metrics = project.compress("target=llamacpp", f"objective.like={theirs}")
    assert metrics["like"]["proved_by"] == "llama.cpp 7"


def test_a_file_is_scored_alone_or_refused(project, runtime, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", dtype=torch.float32)
    job, whole = project.open("target=llamacpp"), tmp_path / "whole.gguf"
    job.target.write(whole, {x.name: x.original for x in job.model.layers}, job.model.encoded)
    second = dict.fromkeys(name for name in Container(whole).types if name.startswith("blk.1."))
    for message, keys, tensors in (
        ("lacks", {"llama.block_count": 1}, second),
        ("lacks", {}, {"output_norm.weight": None}),
        ("another llama.rope.freq_base", {"llama.rope.freq_base": 50.0}, {}),
    ):
        changed = edited(whole, tmp_path / "changed.gguf", keys, tensors)
        with pytest.raises(UserError, match=message):
            run_compare(project.config(), [str(changed)])


@pytest.mark.slow
def test_a_traced_file_of_the_first_blocks_is_refused(project, runtime, tmp_path):
    converter()
    project.model = tiny.save_model(tmp_path / "two", "gpt2")
    project.compress(*GGUF)
    project.model = tiny.save_model(tmp_path / "four", "gpt2", num_hidden_layers=4)
    with pytest.raises(UserError, match=r"lacks transformer\.h\.3"):
        run_compare(project.config(), [str(project.output / "model.gguf")])


@pytest.mark.slow
def test_transformers_vouches_only_for_what_it_is_the_runtime_of(project, tmp_path, capsys):
    assert project.compress("objective.bits=9")["proved_by"].startswith("transformers ")
    theirs = shutil.copytree(project.output / "model", tmp_path / "theirs")
    capsys.readouterr()
    run_compare(project.config(), [str(theirs)])
    assert "Proved in transformers" in capsys.readouterr().out
    edit_json(theirs / "config.json", hidden_act="relu")
    with pytest.raises(UserError, match="another hidden_act"):
        run_compare(project.config(), [str(theirs)])
    metrics = project.compress("target=vllm", "objective.bits=12")
    assert metrics["proved_by"].startswith("compressed-tensors ")
    assert "No runtime was run" in capsys.readouterr().out


def test_a_broken_original_is_said_first(project, tmp_path, capsys):
    def sharpen(tensors):
        tensors["model.norm.weight"] *= 12

    project.model = tiny.save_model(tmp_path / "source")
    edit_tensors(project.model / "model.safetensors", sharpen)
    assert project.compress(*GGUF)["original"]["perplexity"] > 1e8
    printed, report, card = said(project, capsys)
    assert printed.strip().startswith("The original is broken")
    assert report.index("The original is broken") < report.index('id="verdict"')
    assert card.index("The original is broken") < card.index("times smaller")
    assert "close to the original" not in printed + report
