"""MLflow, the report and repeating a run."""

import json
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.utils.validation import _validate_metric_name
from support import tiny
from support.tiers import quick

from pipeline.cli.overrides import command_for, config_from
from pipeline.cli.run import run_job
from pipeline.engine.chain import run_chain
from pipeline.report import page
from pipeline.report.tracking import Tracker, metric_name
from pipeline.stages.config import choices
from pipeline.stages.findings import gather_findings
from pipeline.support.errors import UserError
from pipeline.support.notes import Note


def logged(project, *overrides):
    receipt = {}
    run_job(project.config(*overrides), receipt=receipt)
    return MlflowClient(Tracker(project.store, "bitbudget").uri), receipt["run_id"]


def test_a_run_is_logged_whole(project, tmp_path, capsys):
    many = ",".join(["layers.0.*.k_proj"] * 500)
    client, run_id = logged(
        project, "search.trials=2", "search.stop_early=false", f"search.skip=[{many}]"
    )
    run, metrics = client.get_run(run_id), project.read("metrics.json")
    assert run.info.status == "FINISHED"
    assert run.data.params["search.trials"] == "2"
    assert run.data.metrics["ratio"] == metrics["ratio"]
    assert run.data.metrics["uniform.kl"] == metrics["uniform"]["kl"]
    assert {"model_revision", "data_sha256", "torch"} <= set(run.data.tags)
    assert len(client.get_metric_history(run_id, "trials/kl")) == 4
    assert len(client.get_metric_history(run_id, "scale_mean_by_block/mlp.up_proj")) == 2
    folder = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert json.loads((folder / "plan.json").read_text()) == project.read("plan.json")
    assert len(json.loads((folder / "run.json").read_text())["config"]["search"]["skip"]) == 500
    assert len(json.loads((folder / "layers.json").read_text())["data"]) == 15
    assert "Where the bits went" in (folder / "report.html").read_text()
    assert f"ui --backend-store-uri sqlite:///{project.store}/mlflow.db" in capsys.readouterr().out


def test_metric_names_are_valid_and_distinct():
    names = ["acc,none", "acc@none", "acc_none", "a/../b", "a//b", "..x", "é" * 300, "é" * 301]
    mapped = [metric_name(name) for name in names]
    assert len(set(mapped)) == len(names)
    for name in mapped:
        _validate_metric_name(name)


def test_names_and_generated_text_stay_text(project):
    inputs = project.open("evaluate.quote=true")
    findings = gather_findings(inputs.options, run_chain(inputs)[0], command_for)
    markup = '"><img src=x>$\\frac$'
    findings.layers.loc[1, ["layer", "kind"]] = markup
    findings.generations[0]["compressed"] = findings.worst_tokens[0]["context"] = markup
    findings.metrics["notes"].append(Note(markup, public=True))
    html = page.render(findings)
    assert "<img src=x>" not in html
    assert html.count("&lt;img src=x&gt;") >= 5
    assert "<script" not in html
    assert "http" not in html.replace("base64,", " ").split("<img")[0]


@pytest.mark.slow
def test_a_run_repeats_from_its_id_to_the_same_bytes(project, tmp_path, monkeypatch):
    project.text = tmp_path / "text.txt"
    project.text.write_bytes((project.store.parent / "text.txt").read_bytes())
    _, run_id = logged(
        project, "target=llamacpp", "objective.bits=5.2", "search.trials=1", "seed=3"
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Tracker(project.store, "bitbudget").uri)

    def repeat(which):
        run_job(config_from([f"repeat={which}", "store=fresh", "output=again"], tmp_path))

    repeat(run_id)
    assert (tmp_path / "again/model.gguf").read_bytes() == (
        project.output / "model.gguf"
    ).read_bytes()
    with pytest.raises(UserError, match="Check the id"):
        repeat("0123")
    project.text.write_text(tiny.text(seed=1))
    with pytest.raises(UserError, match="is not the text"):
        repeat(run_id)


@pytest.mark.parametrize("name", quick(choices("experiment")))
def test_every_experiment_runs(project, name):
    kept = [
        word
        for word in project.overrides()
        if word.split("=")[0] in ("model.path", "store", "output")
    ]
    length = [] if name == "quick" else ["data.samples=8", "data.length=32"]
    run_job(config_from([*kept, f"+experiment={name}", *length]))
    assert project.read("metrics.json")["gate"]["passed"]
    assert (project.output / "frontier").is_dir() == (name == "frontier")


def test_a_dry_run_describes_and_writes_nothing(project, tmp_path, capsys):
    project.store = tmp_path / "store"
    project.compress("dry_run=true", "target=llamacpp")
    assert list(tmp_path.iterdir()) == []
    said = capsys.readouterr().out
    smallest, _ = project.open("target=llamacpp").choices.reach()
    for expected in ("mlp.down_proj", "Q6_K", f"Reachable: {smallest:,}", "minutes", "of disk"):
        assert expected in said


@pytest.mark.slow
def test_a_useless_model_is_called_so(project, capsys):
    words = "too damaged to be of use"
    metrics = project.compress("target=native", "search.schemes=[binary]")
    assert metrics["top1"] < 0.5
    assert words in capsys.readouterr().out.rpartition("Report:")[2]
    for name in ("report.html", "model/README.md"):
        assert words in (project.output / name).read_text()
    project.compress("target=native", "objective.bits=9")
    assert words not in (project.output / "report.html").read_text()
