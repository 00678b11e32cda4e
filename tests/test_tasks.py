"""The command on models that are not dense decoders."""

import csv

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import families, tiny
from support.tiers import quick

import pipeline
from pipeline.support.errors import UserError

NAMES = [name for name in families.OTHERS if "Llava" not in name]


def labelled(folder, name):
    classes, rng = ["negative", "positive"] * 10, np.random.default_rng(0)
    if "Image" not in name:
        with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            rows = zip(tiny.text(20).splitlines(), classes, strict=True)
            csv.writer(file).writerows([("Sentence", "Label"), *rows])
        return folder / "rows.csv"
    for number, label in enumerate(classes):
        (folder / "images" / label).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(20, 24, 3), dtype=np.uint8))
        image.save(folder / "images" / label / f"{number}.PNG")
    return folder / "images"


@pytest.mark.parametrize("name", quick(NAMES, "BertForSequenceClassification"))
def test_each_task_runs_with_labels_and_without(project, tmp_path, name):
    project.model, project.text = families.save(tmp_path / "source", name), labelled(tmp_path, name)
    metrics = project.compress("target=native", "objective.bits=8", "search.trials=1")
    assert ("perplexity" if "T5" in name else "accuracy") in metrics
    assert metrics["bits"] <= 8
    assert 0 < metrics["kl"] < 0.05
    images = torch.randn(16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    x = images if "Image" in name else torch.arange(3, 9)[None]
    more = {"decoder_input_ids": x} if "T5" in name else {}
    original = getattr(transformers, name).from_pretrained(project.model)(x, **more).logits
    found = pipeline.load(project.output)(x, **more).logits
    assert 0 < (found - original).norm() < 0.2 * original.norm()

    metrics = project.compress("target=native", "objective.bits=8", "data.path=null")
    assert "accuracy" not in metrics
    assert metrics["top1"] >= 0.75
    assert any("stand-in" in note for note in metrics["notes"])
    with pytest.raises(UserError, match="Use target=native"):
        project.open()


@pytest.mark.slow
def test_fused_experts_go_to_the_native_target(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", "mixtral", num_local_experts=2)
    assert project.compress("target=native")["bits"] <= 6
    assert sum("experts" in name for name in project.read("plan.json")["layers"]) == 8
