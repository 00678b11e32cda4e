"""What we save replaces only its own kind, is never taken for data, and names no local path."""

import json
from pathlib import Path

import pytest
from support import tiny

from pipeline import Calibrator, Observer, Plan, UserError
from pipeline.api.result import save_model
from pipeline.data.documents import documents
from pipeline.data.places import data_files
from pipeline.data.sources import open_source
from pipeline.stages import publication
from pipeline.support import manifest
from pipeline.support.kinds import RUNNING_TEXT

SAMPLES = Path(__file__).with_name("samples") / "v1"
FINISHED = {"plan.json": "plan", "model/config.json": "model", "metrics.json": "metrics"}


@pytest.mark.parametrize("kind", [Observer, Calibrator, Plan])
def test_saving_replaces_only_a_file_of_the_same_format(tmp_path, kind):
    sample = SAMPLES / f"{kind.__name__.lower()}.json"
    value = kind.load(sample)
    (tmp_path / "thesis").mkdir()
    users = {"thesis/a.txt": "mine", "notes.txt": "mine", "other.json": '{"format": "other"}'}
    for name, text in users.items():
        (tmp_path / name).write_text(text)
    for name in ("thesis", *users):
        with pytest.raises(UserError, match="choose another path"):
            value.save(tmp_path / name)
    assert {name: (tmp_path / name).read_text() for name in users} == users

    for content in (b"", sample.read_bytes() + b"\n"):
        (tmp_path / "ours.json").write_bytes(content)
        value.save(tmp_path / "ours.json")
        assert (tmp_path / "ours.json").read_bytes() != content


def test_a_comparison_goes_when_one_of_its_jobs_changes(tmp_path):
    comparison = tmp_path / "comparison.html"
    publication.publish(tmp_path / "0", FINISHED, [])
    manifest.write_text(comparison, "ours")
    publication.publish(tmp_path / "0", {"plan.json": "another"}, [])
    assert comparison.exists()
    publication.publish(tmp_path / "0", {"model/config.json": "another"}, [])
    assert not comparison.exists()

    manifest.write_text(comparison, "ours")
    comparison.write_text("edited")
    publication.publish(tmp_path / "0", FINISHED, [])
    assert comparison.read_text() == "edited"


def test_a_result_is_not_saved_into_the_export_of_a_run(tmp_path):
    export = {"model/config.json": "run", "model/bitbudget_plan.json": "run"}
    publication.publish(tmp_path, export, [])
    with pytest.raises(UserError, match=r"config\.json"):
        save_model(tmp_path / "model", lambda to: (to / "config.json").write_text("saved"))
    assert (tmp_path / "model/config.json").read_text() == "run"


def test_only_the_files_that_we_wrote_are_left_out_of_the_data(tmp_path):
    publication.publish(tmp_path, FINISHED, [])
    manifest.write_text(tmp_path / "sweep/comparison.html", "ours")
    manifest.write_text(tmp_path / "manifests/inputs.json", "{}")
    users = [tmp_path / "model/notes.txt", tmp_path / "report.html"]
    for path in users:
        path.write_text("mine")
    assert data_files(tmp_path) == users


TURNS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize("row", [TURNS, {"messages": json.dumps(TURNS)}])
def test_turns_are_a_chat_as_a_bare_list_and_as_json_text(tmp_path, row):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    source = open_source(str(tmp_path / "a.jsonl"), None)
    read = documents(source, RUNNING_TEXT, tiny.byte_level_tokenizer())
    assert [document.text for document in read] == ["<s>user: Q</s><s>assistant: A</s>"] * 2
