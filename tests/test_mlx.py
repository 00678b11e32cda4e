"""target=mlx, judged by mlx-lm's own loader and MLX's own arithmetic."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import families, tiny
from support.exports import open_model, write
from support.tiers import quick, slow

import pipeline
from pipeline.support.errors import MismatchError, UserError
from pipeline.targets.mlx.target import Mlx

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

IDS = torch.arange(3, 40, 3)[None]
PUBLISHED = {"gpt_neox": {"intermediate_size": 256}}  # what mlx-lm takes for granted


def logits_in_mlx(folder):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return torch.tensor(np.array(model(mx.array(IDS.tolist()))))


def assert_agrees(folder):
    ours = pipeline.load(folder, packed=False)(IDS).logits
    assert (logits_in_mlx(folder) - ours).norm() < 2e-3 * ours.norm()


@pytest.mark.parametrize("family", quick(list(families.DECODERS), "qwen3_moe"))
def test_each_family_runs_in_mlx_as_we_read_it(tmp_path, family):
    source = open_model(families.save(tmp_path / "source", family, **PUBLISHED.get(family, {})))
    if family in families.REFUSED_BY_MLX:
        with pytest.raises(UserError, match=r"mlx-lm 0\.32 has no"):
            Mlx(source)
        return
    target = Mlx(source)
    written = write(target, tmp_path / "model", [*target.defaults(), source.stored_as])
    stored = target.read(tmp_path / "model")
    assert all(torch.equal(stored.encoded(x).decode(), e.decode()) for x, e in written.items())
    assert_agrees(tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"hidden_size": 128, "num_hidden_layers": 3, "rope_theta": 50.0}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "dtype": torch.float16}),
        ("gpt2", {}),
    ],
)
def test_every_width_and_the_settings_reach_mlx(tmp_path, kind, settings):
    target = Mlx(open_model(tiny.save_model(tmp_path / "source", kind, **settings)))
    write(target, tmp_path / "model", target.defaults())
    assert_agrees(tmp_path / "model")


def test_the_command_writes_a_folder_as_mlx_lm_would(project):
    metrics = project.compress("target=mlx", "objective.bits=5")
    folder, plan = project.output / "model", project.read("plan.json")["layers"]
    assert metrics["bits"] <= 5
    assert len(set(plan.values())) > 2
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "mlx"}
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    for layer, scheme in plan.items():
        own = settings.get(layer, settings)
        assert scheme == f"affine{own['bits']}-g{own['group_size']}"
    assert pipeline.quantization_info(folder)["layers"] == plan
    assert_agrees(folder)


@pytest.fixture
def export(shared, tmp_path):
    """A folder, and a way to prove it against what was written."""
    target, folder = Mlx(open_model(shared / "llama")), tmp_path / "model"
    write(target, folder, target.defaults())
    module = target.source.rebuilt(target.read(folder), torch.float32)

    def prove(**changes):
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return target.read(folder).prove(lambda batch: module(**batch).logits, [{"input_ids": IDS}])

    return folder, prove


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"rope_theta": 2.0}, "logits differ by"), slow({"hidden_size": 32}, "cannot run the folder")],
)
def test_a_folder_that_mlx_lm_reads_otherwise_fails_its_proof(export, changes, message):
    with pytest.raises(MismatchError, match=message):
        export[1](**changes)


@pytest.mark.slow
def test_a_proof_runs_no_code_from_the_folder(export, monkeypatch):
    folder, prove = export
    for name in ("model.py", "mlx_lm.py"):
        (folder / name).write_text(f"open({str(folder / 'ran')!r}, 'w')")
    monkeypatch.chdir(folder)
    assert prove(model_file="model.py") == f"mlx-lm {mlx_lm.__version__}"
    assert not (folder / "ran").exists()


def test_nothing_vouches_for_a_folder_without_mlx_lm(export, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert export[1]() is None
