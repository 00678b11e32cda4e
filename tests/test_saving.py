"""A packed model's state dict, and so `save_pretrained`, holds the whole model."""

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.networks import Mixed, mlp
from torch import nn
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.support.console import log

pytestmark = pytest.mark.usefixtures("seeded")

IDS = torch.arange(3, 43)[None]


def exported(model, path):
    return pipeline.export(pipeline.simulate(model, "Q8_0")).save(path)


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("gpt2", True)])
def test_save_pretrained_writes_a_model_that_gives_the_same_logits(tmp_path, kind, tied):
    source = tiny.save_model(tmp_path / "source", kind, tie_word_embeddings=tied)
    path = exported(AutoModelForCausalLM.from_pretrained(source), tmp_path / "packed")
    packed = pipeline.load(path, activations="float")
    packed.save_pretrained(tmp_path / "saved")
    saved, original = (load_file(tmp_path / x / "model.safetensors") for x in ("saved", "source"))
    assert saved.keys() == original.keys()
    restored = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(restored(IDS).logits, packed(IDS).logits, atol=2e-4, rtol=1e-3)


def reused():
    layer = nn.Linear(32, 32)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Tanh(), layer)


@pytest.mark.parametrize("build", [Mixed, reused])
def test_a_state_dict_restores_the_users_own_class(tmp_path, build):
    path, ids = exported(build(), tmp_path / "packed"), torch.randint(50, (4, 3, 3))
    packed, restored = pipeline.load(path, model=build()), build().eval()
    torch.save(packed.state_dict(), tmp_path / "state.pt")
    restored.load_state_dict(torch.load(tmp_path / "state.pt"))
    expected = pipeline.load(path, model=build(), packed=False)(ids)
    for model in (packed, restored):
        torch.testing.assert_close(model(ids), expected, atol=2e-4, rtol=1e-3)


def test_quantized_activations_are_not_dropped_without_a_word(tmp_path, monkeypatch):
    result, warnings = pipeline.export(pipeline.simulate(mlp(), "W8A8")), []
    packed = pipeline.load(result.save(tmp_path / "packed"), model=mlp())
    monkeypatch.setattr(log, "warning", warnings.append)
    packed.state_dict()
    assert "activations" in warnings[0]
