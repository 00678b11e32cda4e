"""Real llama.cpp judges the GGUF of each family that is made from a template."""

import os

import families
import pytest
import tiny
import torch
import transformers
from conftest import quick
from test_llamacpp import kl, log_probabilities, logits, second_half
from test_sources import edit_json
from test_targets import open_model, write

import pipeline
from pipeline.formats.registry import parse_scheme
from pipeline.targets.llamacpp.converter import FETCH, fetched_folder, find_converter
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp

# llama.cpp needs these sizes to be multiples of its blocks, or takes for granted what all of a
# family's real models have in common.
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
DELTA_NET["rope_parameters"] = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
SETTINGS = {
    "gpt_neox": {"rope_parameters": {"partial_rotary_factor": 0.25}},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": {"global_head_dim": 32, "vocab_size": 378, "vocab_size_per_layer_input": 378},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
# Further ones, which only this test runs. Their configs hold an infinite number.
OTHERS = {
    "falcon_h1": families.SHALLOW | MAMBA2 | {"mamba_d_ssm": 128},
    "granitemoehybrid": families.SHALLOW
    | MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
}
SHAPES = families.DECODERS | OTHERS
SENTENCEPIECE = ("gemma3_text", "gemma4_text", "phi3")
GLM_TOKENS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]


def converter():
    """The pinned converter's folder. CI must have it."""
    if find_converter(None):
        return str(fetched_folder())
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"run `{FETCH}` first")


def save(folder, family, **settings):
    """In bf16, with norms and biases that are not trivial, so that losing one shows."""
    shape = families.DECODER | SHAPES[family] | SETTINGS.get(family, {}) | settings
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter += (0.2 if parameter.dim() == 1 else 0.02) * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    if family in SENTENCEPIECE:
        tiny.save_sentencepiece(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    else:
        tokenizer = tiny.byte_level_tokenizer()
    if family == "glm4_moe":
        tokenizer.add_tokens(GLM_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    if family == "gpt_neox":  # the converter reads the key that published configs have
        edit_json(folder / "config.json", rotary_pct=0.25)
    return folder


@pytest.mark.parametrize("family", quick(SHAPES, "deepseek_v3"))
def test_llama_cpp_computes_what_we_read_from_the_file(tmp_path, family):
    source = open_model(save(tmp_path / "source", family))
    options = LlamaCppOptions(converter=converter(), cache=tmp_path / "cache")
    target, path = LlamaCpp(source, options), tmp_path / "model.gguf"
    assert not any("cannot be traced" in note for note in target.notes)
    schemes = [*map(parse_scheme, ["Q4_0", "IQ4_NL", "Q4_1"]), source.stored_as]
    written = write(target, path, schemes)
    packed = sum(x.parameters for x, encoded in written.items() if not encoded.scheme.is_float)
    assert packed > 0.5 * source.parameters
    loaded, stored = pipeline.load(path, packed=False), target.read(path)
    for layer, encoded in written.items():
        assert torch.equal(stored.encoded(layer).decode(), encoded.decode()), layer.name
    for name in source.untouched:
        assert torch.allclose(loaded.state_dict()[name], source.tensor(name).float(), atol=1e-6)
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path)
    ours, original = second_half(loaded(ids).logits), logits(tmp_path / "source", ids)
    # llama.cpp also rounds activations to 8 bits.
    assert kl(ours, theirs) < 0.1 * kl(original, ours)
