"""A GGUF is held to llama.cpp, read from its own contents, and named as its consumers expect."""

import pytest
import torch
from support import tiny
from support.checkpoints import edit_json
from support.encoders import save_encoder
from support.exports import open_model, rounded
from support.llamacpp import edited, original_of
from support.tiers import program

import pipeline
from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import MismatchError, UserError
from pipeline.targets.gguf_container import CONFIG_KEY
from pipeline.targets.llamacpp.labels import unlabelled
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import TRACE_KEY, named_piece, trace_text
from pipeline.targets.llamacpp.reader import GgufFile
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.serving import Offload, Serving

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = {"hidden_size": 256, "tie_word_embeddings": False, "rope_parameters": LLAMA3}
    return open_model(tiny.save_model(tmp_path_factory.mktemp("proof") / "tiny-bf16", **settings))


def export(source, path, scheme, **options):
    target = LlamaCpp(source, LlamaCppOptions(**options))
    plan = dict.fromkeys((layer.name for layer in source.layers), parse_scheme(scheme))
    target.write(path, plan, lambda layer: rounded(source, layer, plan[layer.name]))
    return target


@pytest.fixture(scope="module")
def floats(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("floats") / "model.gguf"
    export(source, path, "F32")
    return path


@pytest.mark.parametrize(("scheme", "options"), [("Q2_K", {}), ("Q4_1", {"split_bytes": 300_000})])
def test_llama_cpp_vouches_for_a_sound_file(source, tmp_path, monkeypatch, scheme, options):
    program("llama-perplexity")
    stored = export(source, tmp_path / "model.gguf", scheme, **options).read(
        tmp_path / "model.gguf"
    )
    assert (len(list(tmp_path.iterdir())) > 1) == bool(options)
    assert stored.prove(original_of(source, stored), []).startswith("llama.cpp ")
    monkeypatch.setenv("PATH", "")
    assert stored.prove(original_of(source, stored), []) is None


def test_llama_cpp_vouches_for_a_model_that_attends_both_ways(tmp_path):
    program("llama-perplexity")
    source, path = open_model(tiny.save_model(tmp_path / "m", is_causal=False)), tmp_path / "m.gguf"
    assert export(source, path, "F32").read(path).prove(original_of(source), [])


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {"output.weight": None}, "computes something else"),
        ({}, {"rope_freqs.weight": None}, "computes something else"),
        ({"llama.rope.freq_base": 1000.0}, {}, "computes something else"),
        ({}, {"blk.1.ffn_up.weight": None}, r"cannot run"),
    ],
)
def test_a_lost_tensor_or_a_wrong_setting_is_caught(
    source, floats, tmp_path, keys, tensors, message
):
    program("llama-perplexity")
    path = edited(floats, tmp_path / "edited.gguf", keys, tensors)
    with pytest.raises(MismatchError, match=message):
        GgufFile(path).prove(original_of(source), [])


def test_another_tools_file_is_loaded_with_its_own_settings(source, floats, tmp_path):
    path, ids = edited(floats, tmp_path / "theirs.gguf", {CONFIG_KEY: None}), torch.arange(64)[None]
    loaded = pipeline.load(path, packed=False)
    expected = original_of(source)({"input_ids": ids})
    torch.testing.assert_close(loaded(ids).logits, expected, atol=0.01, rtol=0)
    unknown = edited(path, tmp_path / "unknown.gguf", {"llama.attention.clamp_kqv": 1.0})
    with pytest.raises(UserError, match="clamp_kqv"):
        pipeline.load(unknown)


def test_what_a_traced_file_lacks_is_not_taken_from_the_original(source, floats, tmp_path):
    piece = named_piece("model.norm.weight", "output_norm.weight", (256,), 1)
    keys = {TRACE_KEY: trace_text([piece], partial=[]), "llama.block_count": 1}
    path = edited(floats, tmp_path / "cut.gguf", keys, {"output.weight": None})
    for name in ("model.layers.1.mlp.up_proj.weight", "lm_head.weight"):
        with pytest.raises(UserError, match=f"lacks {name}"):
            GgufFile(path, source.tensor).tensor(name)


def test_a_reranker_with_two_token_types_is_refused(tmp_path):
    with pytest.raises(UserError, match="one token type"):
        LlamaCpp(open_model(save_encoder(tmp_path / "source", "reranking")))


def test_no_default_type_lacks_a_kernel_for_cuda_or_metal(source):
    defaults = {scheme.name for scheme in LlamaCpp(source).defaults()}
    assert "Q4_K" in defaults
    # Those of both ggml-cuda/mmvq.cu and Metal's kernel_mul_mm.
    in_both = "IQ1_M IQ1_S IQ2_S IQ2_XS IQ2_XXS IQ3_S IQ3_XXS IQ4_NL IQ4_XS MXFP4 Q2_K Q3_K Q4_0 "
    in_both += "Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0 F16"
    assert defaults <= set(in_both.split())


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("Llama-8B-bf16-Instruct", "Llama-8B-Instruct"),
        ("F16.model-Q4_K_M", "model"),
        ("gpt-oss-20b-MXFP4", "gpt-oss-20b"),
        ("Qwen3-Q1-imatrix-mtp", "Qwen3-Q1-IMATRIX-MTP"),
    ],
)
def test_a_models_name_labels_no_file(name, stem):
    assert unlabelled(name) == stem


@pytest.mark.parametrize(("scheme", "label"), [("Q4_K", "Q4_K_M"), ("MXFP4", "MXFP4_MOE")])
def test_the_modelfile_names_every_part_and_the_sampling(source, tmp_path, scheme, label):
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    edit_json(source.checkpoint.folder / "generation_config.json", **sampling)
    target = export(source, tmp_path / "model.gguf", scheme, split_bytes=400_000)
    names = tuple(target.release_files(tmp_path, "4.5bpw", own_tower=False))
    assert names == tuple(f"tiny-4.5bpw-{label}-0000{n}-of-00002.gguf" for n in (1, 2))
    bits, serving = {("large.gguf",): 8.5, names: 4.6}, Serving(64, 128, "q8_0", Offload(1), 1)
    lines = target.launch_files(bits, dict.fromkeys(bits, serving))["Modelfile"].splitlines()
    assert any(f"-m {names[0]} -c 64 -fa on -ctk q8_0" in line for line in lines)
    assert {"PARAMETER num_batch 128", f"PARAMETER num_gpu {source.depth}"} <= set(lines)
    assert [line for line in lines if line.startswith("FROM")] == [f"FROM ./{n}" for n in names]
    expected = ["temperature 0.6", "top_k 50", "top_p 0.9", "min_p 0.0", "repeat_penalty 1.0"]
    assert {f"PARAMETER {setting}" for setting in expected} <= set(lines)
