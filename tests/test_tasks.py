"""The command on models that are not dense decoders."""

import csv
import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

import pipeline
from pipeline.errors import UserError

ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 128, "initializer_range": 0.2}
LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
SHAPES = {
    "BertForSequenceClassification": {"vocab_size": 384, **ENCODER, **LABELS},
    "T5ForConditionalGeneration": {"vocab_size": 384, "d_model": 64, "d_ff": 128, "d_kv": 16}
    | {"num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0},
    "ViTForImageClassification": {"image_size": 16, "patch_size": 8, **ENCODER, **LABELS},
    "ResNetForImageClassification": {"hidden_sizes": [64, 256], "depths": [1, 1], **LABELS},
}


def save(folder, name):
    kind = getattr(transformers, name)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind(kind.config_class(**SHAPES[name])).save_pretrained(folder)
    if "Image" in name:
        settings = {"image_processor_type": "ViTImageProcessor", "size": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    else:
        tokenizer = tiny.byte_level_tokenizer()
        tokenizer.pad_token = "<|end|>"
        tokenizer.save_pretrained(folder)
    return folder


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


@pytest.mark.parametrize("name", SHAPES)
def test_each_task_runs_with_labels_and_without(project, tmp_path, name):
    project.model, project.text = save(tmp_path / "source", name), labelled(tmp_path, name)
    metrics = project.compress("target=native", "objective.bits=8", "search.trials=1")
    assert ("perplexity" if "T5" in name else "accuracy") in metrics
    assert metrics["bits"] <= 8
    assert 0 < metrics["kl"] < 0.05
    x = torch.ones(1, 3, 16, 16) if "Image" in name else torch.arange(3, 9)[None]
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


def test_fused_experts_go_to_the_native_target(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", "mixtral", num_local_experts=2)
    assert project.compress("target=native")["bits"] <= 6
    assert sum("experts" in name for name in project.read("plan.json")["layers"]) == 8
