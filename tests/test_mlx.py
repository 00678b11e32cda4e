"""target=mlx, judged by mlx-lm's own loader and MLX's own arithmetic."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support import families, tiny
from support.exports import open_model, write
from support.tiers import quick

import pipeline
from pipeline.support.errors import UserError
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
