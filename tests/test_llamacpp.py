"""Real llama.cpp judges the GGUF export."""

import json

import gguf
import pytest
import torch
from support import tiny
from support.exports import open_model
from support.exports import write as write_target
from support.llamacpp import AWKWARD, call, kl, log_probabilities, logits, second_half
from support.tiers import quick
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from pipeline.allocate.choices import Constraints, find_choices
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp.converter import CACHE_VARIABLE
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.llamacpp.vocabulary import PRE_TOKENIZERS

ROPE = {"rope_theta": 500.0, "factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SPLIT_OF = {name: (patterns[-1], whole) for (patterns, whole), name in PRE_TOKENIZERS.items()}


def write(model, path, names):
    """A file in which the layers take turns through the schemes `names`."""
    write_target(LlamaCpp(open_model(model)), path, list(map(parse_scheme, names)))
    return path


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("llama", {"rope_parameters": {"rope_type": "linear", **ROPE}}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", **ROPE, **SHORT}, "head_dim": 32}),
        ("llama", {"rope_parameters": {**LLAMA3, **ROPE, **SHORT}, "head_dim": 32}),
        ("mistral", {"tie_word_embeddings": False, "sliding_window": 256}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", **ROPE, **SHORT}}),
        ("gpt2", {}),
    ],
)
def test_llama_cpp_computes_what_the_source_does(project, tmp_path, kind, settings):
    settings = {"initializer_range": 0.15, **settings}
    project.model = tiny.save_model(tmp_path / "source", kind, dtype=torch.float32, **settings)
    path = write(project.model, tmp_path / "model.gguf", ["F32"])
    ids, theirs = log_probabilities(path, tiny.text(), 128, 1, tmp_path)
    source = logits(project.model, ids)
    assert (theirs - source).abs().max() < 0.03


def test_llama_cpp_runs_every_type_as_we_decode_it(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", hidden_size=256, initializer_range=0.04)
    path = write(project.model, tmp_path / "model.gguf", [*GGML_SCHEMES, "F16", "BF16"])
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path)
    ours = second_half(pipeline.load(path, packed=False)(ids).logits)
    source = logits(project.model, ids)
    # llama.cpp also rounds activations to 8 bits.
    assert kl(ours, theirs) < 0.05 * kl(source, ours)


@pytest.mark.parametrize("kind", quick(["llama", "mistral", "qwen2", "qwen3", "gpt2"], "llama"))
def test_llama_cpp_agrees_with_the_evaluate_stage(project, tmp_path, kind):
    project.model = tiny.save_model(tmp_path / "source", kind, head_dim=8)
    # A tight budget, so that our error outweighs llama.cpp's rounding of activations to 8 bits.
    target = LlamaCpp(open_model(project.model))
    smallest = find_choices(target, Constraints()).reach()[0]
    budget = smallest + sum(layer.parameters for layer in target.source.layers) // 20
    overrides = ("target=llamacpp", f"objective.max_bytes={budget}", "data.report_samples=16")
    metrics = project.compress(*overrides)
    path = project.output / "model.gguf"
    assert metrics["bytes"] == path.stat().st_size <= metrics["budget_bytes"]
    assert metrics["bytes"] > 0.995 * metrics["budget_bytes"]
    stored = {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert stored >= set(project.read("plan.json")["layers"].values())
    ids, theirs = log_probabilities(path, tiny.text(), 48, 16, tmp_path)
    source = logits(project.model, ids)
    loaded = pipeline.load(path, packed=False)
    ours = kl(source, second_half(loaded(ids).logits))
    assert kl(source, theirs) == pytest.approx(ours, rel=0.1)
    rows = torch.cat([b["input_ids"] for b in project.calibrated(*overrides).batches.report])
    stock = AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float32)
    p, q = (model(rows).logits[:, :-1].detach().log_softmax(-1) for model in (stock, loaded))
    assert 0.96 < metrics["kl"] / kl(p, q) < 1.1  # it counts the inputs' rounding too
    assert "model.gguf" in (project.output / "model-card.md").read_text()


@pytest.mark.parametrize("name", [*SPLIT_OF, "sentencepiece"])
def test_llama_cpp_tokenizes_as_the_source_does(project, tmp_path, name):
    tokenizer = name
    if name in SPLIT_OF:
        split, whole = SPLIT_OF[name]
        split = None if name in ("gpt-2", "smollm") else split
        tokenizer = tiny.byte_level_tokenizer(split, name == "smollm", whole, bos=whole)
    project.model = tiny.save_model(tmp_path / "source", tokenizer=tokenizer)
    path = write(project.model, tmp_path / "model.gguf", ["Q8_0"])
    written = gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents()
    assert written == (name if name in SPLIT_OF else "default")
    text = AWKWARD + tiny.text(30, seed=1) + "end</s>"
    (tmp_path / "sample.txt").write_text(text, "utf-8")
    ids = call("llama-tokenize", path, "-f", tmp_path / "sample.txt", "--ids", "--log-disable")
    assert json.loads(ids) == AutoTokenizer.from_pretrained(project.model)(text).input_ids


def test_template_special_tokens_and_padding_are_carried_over(project, tmp_path):
    path = write(project.model, tmp_path / "model.gguf", ["Q8_0"])
    fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    assert fields["tokenizer.chat_template"] == tiny.TEMPLATE
    assert [fields[f"tokenizer.ggml.{k}_token_id"] for k in ("bos", "eos", "eot")] == [0, 1, 2]
    assert len(fields["tokenizer.ggml.tokens"]) == 384
    types = fields["tokenizer.ggml.token_type"]
    assert (types[2], types[100], types[-1]) == (3, 1, 5)  # control, normal, unused


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"hidden_act": "relu2"}, "hidden_act=relu2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", **ROPE}}, "rope_type=dynamic"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "yarn", "beta_fast": 8.0, **ROPE, **SHORT}},
            "beta_fast",
        ),
        ("llama", {"vocab_size": 320}, "has 320 rows"),
        ("llama", {"tokenizer": tiny.byte_level_tokenizer(r"\w\w|.")}, "pre-tokenizer.*llama-bpe"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_up_front(
    project, tmp_path, monkeypatch, kind, settings, message
):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "no converter"))
    project.model = tiny.save_model(tmp_path / "source", kind, **settings)
    project.store = tmp_path / "store"
    with pytest.raises(UserError, match=message):
        project.compress("target=llamacpp")
    assert not (project.store / "calibrate").exists()


def test_a_width_that_does_not_fit_the_block_gets_a_reported_stand_in(project):
    metrics = project.compress("target=llamacpp", "search.schemes=[q4_k]", "objective.bits=8")
    layers = project.read("plan.json")["layers"]
    assert {name for name, scheme in layers.items() if scheme == "Q4_K"} == {
        f"model.layers.{block}.mlp.down_proj" for block in (0, 1)
    }
    assert any("mlp.up_proj" in note and "IQ4_NL" in note for note in metrics["notes"])
