"""DVC in a fresh clone, and the wheel outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import tiny
from support.llamacpp import quantized_by_llamacpp
from support.tiers import program

from pipeline.cli.overrides import composed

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


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_release_is_made_outside_the_checkout(project, clone, tmp_path, origin):
    site, own = tmp_path / "site", tmp_path / "own"
    pip = (sys.executable, "-m", "pip")
    if origin == "wheel":
        shell(clone, *pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ".")
    package = next(tmp_path.glob("*.whl"), f"git+{clone.as_uri()}")
    shell(tmp_path, *pip, "install", "--no-deps", "--target", site, package)
    shutil.rmtree(clone)

    def run(*command, **environment):
        return shell(own, *command, PYTHONPATH=str(site), DVC_NO_ANALYTICS="1", **environment)

    own.mkdir()
    where = (
        "import bitkernels, pipeline.stages.config as c; print(bitkernels.__file__); print(c.CONF)"
    )
    assert all(line.startswith(str(site)) for line in run(sys.executable, "-c", where).splitlines())
    settings = project.overrides("store=.bitbudget", "output=output", "evaluate.uniform=false")
    run("bitbudget", "init", *settings, "target=llamacpp", "tracking.register=mine")
    for command in ("git init", "dvc init", "dvc repro"):
        run(*command.split())
    run("git", "add", ".")
    assert ".bitbudget/" not in run("git", "status", "--short")
    run("git", "commit", "-m", "first")
    assert "Running stage 'calibrate'" not in run("dvc", "exp", "run", "-S", "objective.bits=[6,7]")
    assert "7.0 bits.kl" in run("dvc", "metrics", "diff")
    run("dvc", "plots", "show")
    assert "Bits a weight by block" in (own / "dvc_plots/index.html").read_text()

    ours = sorted((own / "output").glob("llama-*bpw-*.gguf"))
    theirs = quantized_by_llamacpp(project, own / "theirs.gguf", "Q4_K_M")
    table = run(
        "bitbudget",
        "compare",
        project.model,
        theirs,
        *ours,
        *settings[1:2],
        "output=compared",
        "data.length=48",
    )
    assert len(ours) == 2
    assert all(path.name in table for path in (theirs, *ours))
    load = "import mlflow; print(len(mlflow.pyfunc.load_model('models:/mine/3').predict(['a'])[0]))"
    assert int(
        run(sys.executable, "-c", load, MLFLOW_TRACKING_URI=f"sqlite:///{own}/.bitbudget/mlflow.db")
    )


@pytest.mark.parametrize("like_a_gpu_image", [False, True])
def test_the_lowest_versions_run_the_job_from_a_git_url(project, tmp_path, like_a_gpu_image):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest, python = [re.sub(r">=([\d.]+).*", r"==\1", need) for need in needs], sys.executable
    if like_a_gpu_image:  # an old torch and transformers among new libraries, and no numba-cuda
        old = [need for need in lowest if need.startswith(("torch", "transformers", "hugging"))]
        lowest, python = [*old, "numpy==2.5.*"], program("python3.12")
    programs, alone = tmp_path / "fresh/bin", {"PYTHONPATH": ""}
    shell(tmp_path, python, "-m", "venv", "fresh", **alone)
    shell(
        tmp_path,
        programs / "pip",
        "install",
        "--no-compile",
        f"git+{ROOT.as_uri()}",
        *lowest,
        **alone,
    )
    (tmp_path / "mine/data").mkdir(parents=True)
    (tmp_path / "mine/data/few.yaml").write_text("gradient_samples: 3")
    own = ("--config-dir", "mine", "+data=few", "search.trials=2", "evaluate.speed=true")
    shell(tmp_path, programs / "bitbudget", *own[:2], *project.overrides(*own[2:]), **alone)
    assert "data.gradient_samples=3" in (project.output / "report.html").read_text()
    assert list(tmp_path.glob("fresh/lib/*/site-packages/pipeline/py.typed"))
    command = [programs / "bitbudget", *project.overrides("cluster.address=auto")]
    refused = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (refused.returncode, "bitbudget[ray]" in refused.stderr) == (2, True)
    if like_a_gpu_image:
        shell(
            tmp_path,
            programs / "pip",
            "uninstall",
            "--yes",
            "hydra-core",
            "mlflow-skinny",
            "mlflow",
        )
        check = ("-m", "experiments.gpu_check", "--device", "auto", "--blocks", "0")
        assert "codebooks" in shell(ROOT, programs / "python", *check, **alone, HF_HUB_OFFLINE="1")
