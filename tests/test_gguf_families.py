"""Real llama.cpp judges the GGUF of each family that is made from a template."""

import json
import os

import families
import pytest
import tiny
import torch
import transformers
from test_llamacpp import kl, log_probabilities, logits, second_half
from test_targets import open_model, write

import pipeline
from pipeline.errors import UserError
from pipeline.formats.registry import parse_scheme
from pipeline.targets.base import TargetOptions
from pipeline.targets.gguf_converter import FETCH, fetched_folder, find_converter
from pipeline.targets.llamacpp import LlamaCpp

# The families that are refused before calibration, and why.
REFUSED: dict[str, str] = {}
QUICK = ("granitemoe",)
# llama.cpp needs these sizes to be multiples of its blocks, or works them out for itself.
SETTINGS = {
    "gemma3_text": {"query_pre_attn_scalar": 16, "sliding_window_pattern": 2},
    "qwen3_5_text": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "qwen3_5_moe_text": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
SENTENCEPIECE = ("gemma3_text", "phi3")


def converter():
    """The pinned converter's folder. CI must have it."""
    if find_converter(None):
        return str(fetched_folder())
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"run `{FETCH}` first")


def save(folder, family, **settings):
    """In bf16, with norms and biases that are not trivial, so that losing one shows."""
    shape = families.DECODER | families.DECODERS[family] | SETTINGS.get(family, {}) | settings
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter += (0.2 if parameter.dim() == 1 else 0.02) * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    if family in SENTENCEPIECE:
        tiny.save_sentencepiece(folder)
    else:
        tiny.byte_level_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f in QUICK else pytest.mark.slow) for f in families.DECODERS],
)
def test_llama_cpp_computes_what_we_read_from_the_file(tmp_path, family):
    source = open_model(save(tmp_path / "source", family))
    options = TargetOptions(converter=converter(), cache=tmp_path / "cache")
    if family in REFUSED:
        with pytest.raises(UserError, match="llama.cpp"):
            LlamaCpp(source, options)
        return
    target, path = LlamaCpp(source, options), tmp_path / "model.gguf"
    print(target.notes)
    schemes = [*map(parse_scheme, ["Q4_0", "IQ4_NL", "Q4_1"]), source.stored_as]
    written = write(target, path, schemes)
    loaded, stored = pipeline.load(path, packed=False), target.read(path)
    for layer, encoded in written.items():
        assert torch.equal(stored.encoded(layer).decode(), encoded.decode()), layer.name
    for name in source.untouched:
        assert torch.allclose(loaded.state_dict()[name], source.tensor(name).float(), atol=1e-6)
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path)
    ours, original = second_half(loaded(ids).logits), logits(tmp_path / "source", ids)
    print(kl(ours, theirs), kl(original, ours))
    # llama.cpp also rounds activations to 8 bits.
    assert kl(ours, theirs) < 0.1 * kl(original, ours)
