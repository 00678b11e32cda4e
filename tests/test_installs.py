"""DVC in a fresh clone, the wheel outside the checkout, and the lm-eval extra."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from omegaconf import OmegaConf

from pipeline.errors import UserError
from pipeline.overrides import composed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
STAGES = ["calibrate", "sensitivity", "search", "quantize", "evaluate"]


def shell(folder, *command, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    names = {
        f"GIT_{who}_{part}": "test" for who in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
    }
    environment = os.environ | names | {"PATH": path} | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    shell(tmp_path, "git", "clone", "--quiet", ROOT, "clone")
    return tmp_path / "clone"


def test_dvc_reruns_only_what_a_change_reaches(project, clone):
    def stages_run(*command):
        found = re.findall(r"Running stage '(\w+)'", shell(clone, "dvc", *command))
        return [stage for stage in found if stage != "inputs"]

    project.text = shutil.copy(project.text, clone / "text.txt")
    overrides = project.overrides("store=.bitbudget", "output=output")
    OmegaConf.save(composed(overrides), clone / "params.yaml")
    assert stages_run("repro") == STAGES
    first = json.loads((clone / "output/metrics.json").read_text())
    assert first["sha256"] == project.compress()["sha256"]
    assert str(round(first["ratio"], 3))[:4] in shell(clone, "dvc", "metrics", "show")

    settings = [
        word for o in ("+model=llama", *overrides, "objective.bits=5") for word in ("-S", o)
    ]
    assert stages_run("exp", "run", *settings) == STAGES[2:]
    assert json.loads((clone / "output/metrics.json").read_text())["bits"] <= 5
    assert (clone / ".bitbudget/mlflow.db").exists()

    project.text.write_text(tiny.text(seed=2), "utf-8")
    assert stages_run("repro", "calibrate") == ["calibrate"]


def test_the_wheel_runs_from_any_folder(project, clone, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    shell(clone, sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ".")
    shutil.rmtree(clone)
    where = "import bitkernels, pipeline.config as c; print(bitkernels.__file__); print(c.CONF)"
    found = shell(elsewhere, sys.executable, "-c", where, PYTHONPATH=str(site))
    assert all(line.startswith(str(site)) for line in found.splitlines())
    shell(elsewhere, *project.argv("+hardware=laptop"), PYTHONPATH=str(site))
    assert "Where the bits went" in (project.output / "report.html").read_text()


@pytest.mark.parametrize("target", ["transformers", "llamacpp"])
def test_lm_eval_scores_both_models(project, tmp_path, target):
    folder = tmp_path / "tasks"
    folder.mkdir()
    (folder / "rows.jsonl").write_text(
        "\n".join(json.dumps({"text": tiny.text(3, s)}) for s in range(4))
    )
    task = {
        "task": "own_prose",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    }
    OmegaConf.save(task, folder / "own.yaml")
    overrides = (f"target={target}", f"evaluate.task_folder={folder}")
    scores = project.compress(*overrides, "evaluate.tasks=[own_prose]")["tasks"][
        "own_prose/bits_per_byte,none"
    ]
    assert 0 < abs(scores["compressed"] / scores["original"] - 1) < 0.02
    with pytest.raises(UserError, match="Did you mean own_prose"):
        project.compress(*overrides, "evaluate.tasks=[own_prse]")
