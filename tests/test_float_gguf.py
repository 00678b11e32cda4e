"""A float GGUF as the source. Real llama.cpp says what it computes, and how it tokenizes."""

import json
import os
import random

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from support import families, llamacpp, tiny
from support.llamacpp import edited, kl, log_probabilities, second_half
from support.tiers import quick, slow
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import pipeline
from pipeline.engine.job import model_key
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.plain import plain_folder
from pipeline.models.pretrained import open_checkpoint
from pipeline.models.sources.gguf_config import ARCHITECTURES
from pipeline.models.sources.gguf_splits import RULES
from pipeline.support.errors import UserError
from pipeline.targets.registry import TARGETS

AWKWARD = (
    "  It's  1984427, we'LL see\n\n   x=y+1\tcafé Über 東京 🙂 the  42 <b>bold</b> a/\n/b camelCase"
    " ÉCOLE's `a`|$5 (x)… 한국어 かな\r\n<s>the</s>  the<|end|>\n a.b "
)
ROPE = {"rope_theta": 500.0, "factor": 4.0}
SHORT = {"original_max_position_embeddings": 32}
LINEAR, YARN = {"rope_type": "linear", **ROPE}, {"rope_type": "yarn", **ROPE, **SHORT}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE, **SHORT}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5, **SHORT}
LONG |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 2.0, 3.0, 5.0]}
PARTIAL = {"rope_theta": 500.0, "partial_rotary_factor": 0.75}
ONES = np.ones(64, np.float32)


def opened(path, task="auto"):
    return open_checkpoint(find_checkpoint(str(path)), task)


def built_in(folder, path):
    """The float GGUF that our own writer makes, which is quicker than the converter."""
    source = opened(folder)
    originals = {layer.name: layer.original for layer in source.layers}
    TARGETS["llamacpp"](source).write(path, originals, source.encoded)
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.save_model(folder / "source", dtype=torch.float32, head_dim=32, initializer_range=0.15)
    return built_in(folder / "source", folder / "llama.gguf")


@torch.no_grad()
def assert_llama_cpp_agrees(path, tmp_path):
    """With our reading, and with stock transformers' reading of our plain copy."""
    model = opened(path)
    ids, theirs = log_probabilities(
        path, tiny.text(), 128, 1, tmp_path, "-ctk", "f32", "-ctv", "f32"
    )
    assert ids[0].tolist() == model.tokenizer(tiny.text()).input_ids[:128]
    with plain_folder(model, tmp_path) as folder:
        for module in (model.rebuilt(model, torch.float32), families.stock(folder)):
            ours = second_half(module(ids).logits)
            stored = ours > ours.amax(-1, keepdim=True) - 15  # llama.cpp clips the rest
            assert (theirs - ours)[stored].abs().max() < 0.02
    assert model.tokenizer(AWKWARD).input_ids == llamacpp.tokenize(path, AWKWARD, tmp_path)
    return model


# Architectures

WINDOW, HEAD = {"sliding_window": 8}, {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 3}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}
TWO_ROPES = {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 70.0}}
DELTA_NET = families.DELTA_NET | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA_NET |= {"linear_num_value_heads": 6, "full_attention_interval": 2}
DELTA_NET["rope_parameters"] = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
GEMMA4 = families.SLIDING | {"global_head_dim": 32, "num_hidden_layers": 4, "vocab_size": 378}
GEMMA4 |= {"final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0}
# Each is named by its architecture in llama.cpp, and has its model type and settings.
CASES = {
    "bloom": ("bloom", {"layer_norm_epsilon": 0.01}),
    "falcon": ("falcon", {"num_kv_heads": 1, "rope_parameters": {"rope_theta": 500.0}}),
    "falcon two norms": ("falcon", {"num_kv_heads": 2, "new_decoder_architecture": True}),
    "gemma2": ("gemma2", WINDOW | CAPS | HEAD | {"query_pre_attn_scalar": 64}),
    "gemma2 27b": ("gemma2", HEAD | {"num_hidden_layers": 46, "initializer_range": 0.03}),
    "gemma3": ("gemma3_text", WINDOW | {"num_hidden_layers": 6, "rope_parameters": TWO_ROPES}),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 378},
    ),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | WINDOW | {"rope_parameters": YARN}),
    "gpt2": ("gpt2", {"layer_norm_epsilon": 0.01, "n_ctx": 256}),
    "lfm2": ("lfm2", families.DECODERS["lfm2"] | {"conv_L_cache": 4, "norm_eps": 0.01}),
    "llama": (
        "llama",
        HEAD | {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    ),
    "llama mistral": ("mistral", WINDOW),
    "llama mixtral": ("mixtral", LOCAL_EXPERTS),
    "mamba": ("mamba", {"state_size": 8, "conv_kernel": 3, "layer_norm_epsilon": 0.01}),
    "mamba falcon": ("falcon_mamba", {"state_size": 8, "time_step_rank": 8}),
    "minimax-m2": ("minimax_m2", LOCAL_EXPERTS | {"rotary_dim": 8, "scoring_func": "sigmoid"}),
    "nemotron": ("nemotron", {"rope_parameters": PARTIAL, "norm_eps": 0.01, "mlp_bias": True}),
    "phi3": ("phi3", WINDOW | {"rope_parameters": PARTIAL}),
    "phi3 long": ("phi3", SHORT | {"rope_parameters": LONG}),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0}}),
    "qwen2moe": ("qwen2_moe", SHARED | {"norm_topk_prob": True}),
    "qwen3": ("qwen3", HEAD | {"rope_parameters": LINEAR, "tie_word_embeddings": True}),
    "qwen35": ("qwen3_5_text", DELTA_NET),
    "qwen35moe": ("qwen3_5_moe_text", DELTA_NET | SHARED),
    "qwen3moe": ("qwen3_moe", EXPERTS | HEAD | {"rope_parameters": YARN}),
    "stablelm": ("stablelm", {"rope_parameters": PARTIAL, "use_qkv_bias": True}),
    "stablelm parallel": ("stablelm", {"use_parallel_residual": True}),
    "starcoder2": ("starcoder2", WINDOW | {"rope_parameters": {"rope_theta": 500.0}}),
}
SENTENCEPIECE = ("gemma2", "gemma3_text", "gemma4_text", "phi3", "nemotron")
AS_PUBLISHED = {
    "gemma4_text": {"tokenizer.ggml.metaspace.prepend_scheme": None},
}


def save_randomized(model, folder):
    """With norms, biases and scales that are not trivial, so that losing one shows."""
    for tensor in model.state_dict().values():
        tensor += (0.2 if tensor.dim() == 1 else 0.02) * torch.randn_like(tensor)
    model.save_pretrained(folder)


def converted(case, tmp_path, *options):
    kind, settings = CASES[case]
    shape = families.DECODER | families.SHALLOW | {"rms_norm_eps": 0.01} | settings
    if kind in ("bloom", "falcon", "gpt2", "mamba", "falcon_mamba"):
        for key in ("head_dim", "num_key_value_heads", "intermediate_size", "rms_norm_eps"):
            del shape[key]
    folder = tmp_path / "source"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(shape)))
        save_randomized(transformers.AutoModelForCausalLM.from_config(config), folder)
    if kind in SENTENCEPIECE:
        tiny.save_sentencepiece(folder)
        transformers.LlamaTokenizer.from_pretrained(folder).save_pretrained(folder)
    else:
        tiny.byte_level_tokenizer().save_pretrained(folder)
    path = llamacpp.convert_to_f32(folder, tmp_path / "converted.gguf", *options)
    return edited(path, tmp_path / "model.gguf", AS_PUBLISHED.get(kind))


def test_every_architecture_has_a_case():
    assert {case.split()[0] for case in CASES} | {"t5", "t5encoder"} == set(ARCHITECTURES)


@pytest.mark.parametrize("case", quick(CASES, "gemma2"))
def test_each_architecture_is_read_as_llama_cpp_reads_it(tmp_path, case):
    assert_llama_cpp_agrees(converted(case, tmp_path), tmp_path)


@pytest.mark.slow
def test_stablelms_norm_for_each_head_is_read(tmp_path):
    """The pinned converter fails on these, and older ones wrote them."""
    random = np.random.default_rng(0)
    norms = {
        f"blk.{block}.attn_{letter}_norm.weight": 1 + random.random((heads, 16), np.float32)
        for block in (0, 1)
        for letter, heads in (("q", 4), ("k", 2))
    }
    path = edited(converted("stablelm", tmp_path), tmp_path / "normed.gguf", {}, norms)
    assert_llama_cpp_agrees(path, tmp_path)


def converted_t5(name, tmp_path, **settings):
    kind, folder = getattr(transformers, name), tmp_path / "source"
    shape = families.OTHERS["T5ForConditionalGeneration"] | {"layer_norm_epsilon": 0.01}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**shape | settings))
        if hasattr(model, "lm_head"):  # a tied one would repeat its input
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
        save_randomized(model, folder)
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.text().splitlines()),
            model_writer=file,
            vocab_size=100,
            minloglevel=2,
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        )
    return llamacpp.convert_to_f32(folder, tmp_path / "model.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("T5ForConditionalGeneration", {"num_decoder_layers": 1}),
        ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
        ("UMT5ForConditionalGeneration", {"num_decoder_layers": 2}),
    ],
)
def test_t5_generates_what_llama_cpp_does(tmp_path, name, settings):
    """llama.cpp has no program that saves an encoder-decoder's logits."""
    path = converted_t5(name, tmp_path, **settings)
    words = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    model, prompt = opened(path), "the river stone is light"
    # llama-tokenize adds a last token only where it adds a first.
    assert model.tokenizer(AWKWARD).input_ids == [*llamacpp.tokenize(path, AWKWARD, tmp_path), 1]
    # Every token is made printable.
    shown = [1 if i > 2 else 3 for i in range(len(words))]
    path = edited(path, tmp_path / "shown.gguf", {"tokenizer.ggml.token_type": shown})
    options = ("-p", prompt, "-n", 24, "--temp", 0, "-no-cnv", "--special", "--ignore-eos")
    theirs = llamacpp.call("llama-completion", path, *options, "-t", 1, "-fa", "off")
    with plain_folder(model, tmp_path) as folder:
        for module in (model.rebuilt(model, torch.float32), families.stock(folder)):
            batch = model.tokenizer(prompt, return_tensors="pt")
            ids = module.generate(**batch, min_new_tokens=24, max_new_tokens=24)[0, 1:].tolist()
            assert len(set(ids)) > 2
            assert "".join(words[i] for i in ids).replace("▁", " ").strip() in theirs


@pytest.mark.slow
@torch.no_grad()
def test_t5s_encoder_embeds_as_llama_cpp_does(tmp_path):
    path = converted_t5("T5EncoderModel", tmp_path, feed_forward_proj="gated-gelu")
    model, prompt = opened(path), "the river stone is light"
    options = ("--pooling", "mean", "--embd-normalize", -1, "--attention", "non-causal")
    theirs = llamacpp.embeddings(path, prompt, *options, "-fa", "off")
    batch = model.tokenizer(prompt, return_tensors="pt")
    ours = model.rebuilt(model, torch.float32)(**batch).last_hidden_state.mean(1)
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


UNEVEN = np.linspace(1, 5, 16, dtype=np.float32)
SCALING = "llama.rope.scaling."
AS_YARN = {f"{SCALING}type": "yarn", f"{SCALING}original_context_length": 32}


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({f"{SCALING}factor": 2.0}, {"rope_freqs.weight": UNEVEN}),
        slow({"llama.rope.scale_linear": 3.0, "llama.rope.freq_base": None}, {}),
        slow({f"{SCALING}type": "none", f"{SCALING}factor": 3.0}, {}),
        slow(AS_YARN | {f"{SCALING}factor": 3.0, f"{SCALING}attn_factor": 0.8}, {}),
        slow(
            AS_YARN | {f"{SCALING}type": "longrope", f"{SCALING}attn_factor": 1.1},
            {"rope_factors_long.weight": UNEVEN, "rope_factors_short.weight": ONES[:16]},
        ),
    ],
)
def test_rope_is_scaled_as_in_llama_cpp(llama, tmp_path, keys, tensors):
    assert_llama_cpp_agrees(edited(llama, tmp_path / "model.gguf", keys, tensors), tmp_path)


def test_llama_3s_scaling_keeps_its_name(tmp_path):
    rope = LLAMA3 | {"rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
    settings = {"head_dim": 64, "max_position_embeddings": 131072, "rope_parameters": dict(rope)}
    path = built_in(tiny.save_model(tmp_path / "source", **settings), tmp_path / "model.gguf")
    assert opened(path).config.rope_parameters == pytest.approx(rope)


@pytest.mark.slow
def test_fused_queries_keys_and_values_are_read(llama, tmp_path):
    stored, tensors = {t.name: t.data for t in gguf.GGUFReader(llama).tensors}, {}
    for block in (0, 1):
        names = [f"blk.{block}.attn_{letter}.weight" for letter in "qkv"]
        tensors |= dict.fromkeys(names)
        tensors[f"blk.{block}.attn_qkv.weight"] = np.concatenate([stored[x] for x in names])
    assert_llama_cpp_agrees(edited(llama, tmp_path / "model.gguf", {}, tensors), tmp_path)


@pytest.mark.slow
def test_qwen35s_stacked_matrices_are_read(tmp_path):
    """The stock converter writes these, which only newer releases of llama.cpp load."""
    apart = converted("qwen35", tmp_path)
    stored, tensors = {t.name: t.data for t in gguf.GGUFReader(apart).tensors}, {}
    for stack, members in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
    ):
        names = [f"blk.0.{member}.weight" for member in members]
        tensors |= dict.fromkeys(names)
        tensors[f"blk.0.{stack}.weight"] = np.concatenate([stored[x] for x in names])
    model, expected = opened(edited(apart, tmp_path / "stacked.gguf", {}, tensors)), opened(apart)
    for name, _ in expected.module.named_parameters():
        assert torch.equal(model.tensor(name), expected.tensor(name))


def test_a_float_gguf_is_the_model_that_it_was_made_from(shared, tmp_path):
    path = built_in(shared / "llama", tmp_path / "llama.gguf")
    model, original = opened(path), opened(shared / "llama")
    for name, _ in original.module.named_parameters():
        assert torch.equal(model.tensor(name).float(), original.tensor(name).float())
    assert model.checkpoint.gguf == path and original.checkpoint.gguf is None
    assert model.stored_as == original.stored_as and model.stop_tokens == original.stop_tokens
    assert model.tokenizer(AWKWARD) == original.tokenizer(AWKWARD)
    assert model.tokenizer.chat_template == tiny.TEMPLATE
    assert len(model.tokenizer) == model.embedding.rows
    assert model_key(model) == model_key(opened(path))


# Tokenizers


@pytest.fixture(scope="module")
def unsplit(llama, tmp_path_factory):
    """Its merges were learnt with no splitting, so that a wrong place for a split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=899,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
        max_token_length=4,
    )
    tokenizer.train_from_iterator([AWKWARD, shuffled()], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġgarden"]  # no merge makes this
    keys = {"tokens": tokens, "merges": list(map(" ".join, model["merges"]))}
    keys |= {"token_type": [3, 3] + [1] * (len(tokens) - 2), "add_bos_token": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    table = {"token_embd.weight": np.zeros((len(tokens), 64), np.float32)}
    path = tmp_path_factory.mktemp("unsplit") / "model.gguf"
    return edited(llama, path, keys | {"llama.vocab_size": len(tokens)}, table)


def shuffled():
    pieces = [
        "a",
        "B",
        "é",
        "É",
        "'s",
        "'LL",
        "1",
        "23",
        " ",
        "  ",
        "\n",
        "\r",
        ".",
        "/",
        "$",
        "東",
    ]
    return "".join(random.Random(0).choices(pieces, k=2000))


# Older releases of llama.cpp split by another rule under the name pixtral.
@pytest.mark.parametrize("name", quick([*sorted(RULES.keys() - {"pixtral"}), None], "tekken", None))
def test_each_rule_splits_text_as_in_llama_cpp(unsplit, tmp_path, name):
    path = edited(unsplit, tmp_path / "model.gguf", {"tokenizer.ggml.pre": name})
    text, tokenizer = f"{AWKWARD} garden {shuffled()}", opened(path).tokenizer
    assert tokenizer(text).input_ids == llamacpp.tokenize(path, text, tmp_path)
    assert tokenizer.decode(tokenizer(text, add_special_tokens=False).input_ids) == text


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.add_bos_token": None, "tokenizer.ggml.add_space_prefix": None},
        slow({"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_eos_token": True}),
    ],
)
def test_sentencepiece_is_read_as_in_llama_cpp(tmp_path, keys):
    source = tiny.save_model(tmp_path / "source", tokenizer="sentencepiece", dtype=torch.float32)
    path = edited(built_in(source, tmp_path / "plain.gguf"), tmp_path / "model.gguf", keys)
    text = AWKWARD + tiny.text(20)
    assert opened(path).tokenizer(text).input_ids == llamacpp.tokenize(path, text, tmp_path)


# Refusals


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "granite"}, {}, "architecture is granite"),
        ({"llama.residual_scale": 0.5}, {}, "llama.residual_scale=0.5 is not understood"),
        ({"llama.attention.causal": False}, {}, "causal=False"),
        ({"llama.pooling_type": 3}, {}, "pooling_type=3"),
        ({"llama.rope.dimension_count": 16}, {}, "dimension_count=16"),
        ({"llama.rope.scaling.type": "other"}, {}, "scaling.type=other"),
        ({"llama.attention.head_count": [8, 4]}, {}, r"head_count=\[8, 4\]"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "lacks the key .*rms_epsilon"),
        ({"llama.feed_forward_length": 128}, {}, "shape of blk.0.ffn_gate.weight"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, {}, "pre=kimi-k2"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "model=rwkv"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "lowercase=True"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 384}, {}, "one score"),
        ({}, {"blk.0.attn_q.scale": ONES[:1]}, "no place for blk.0.attn_q.scale"),
        ({}, {"blk.2.attn_norm.weight": ONES}, "no place for blk.2.attn_norm.weight"),
        ({}, {"blk.1.ffn_norm.weight": None}, "no tensor for model.layers.1.post_attention"),
        ({}, {"rope_freqs.weight": ONES}, "rope_freqs.weight"),
        ({}, {"output.weight": (np.zeros((384, 68), np.uint8), 8)}, "already quantized"),
    ],
)
def test_what_is_not_understood_is_refused(llama, tmp_path, keys, tensors, message):
    with pytest.raises(UserError, match=message):
        opened(edited(llama, tmp_path / "model.gguf", keys, tensors))


def test_a_key_that_llama_cpp_ignores_is_named_or_passed_over(llama, tmp_path):
    keys = {"llama.attention.sliding_window": 8, "uploader.converted_at": "noon"}
    [_, note] = opened(edited(llama, tmp_path / "model.gguf", keys)).notes
    assert "ignores the GGUF's attention.sliding_window=8" in note


def test_a_file_that_is_cut_short_is_refused(llama, tmp_path):
    path = edited(llama, tmp_path / "model.gguf")
    for size in (path.stat().st_size - 500, 300):
        os.truncate(path, size)
        with pytest.raises(UserError, match="cut short"):
            opened(path)


# Exports


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llamacpp", "transformers"])
@pytest.mark.parametrize("case", ["gemma2", "llama", "llama mixtral", "qwen3moe"])
def test_an_export_is_close_to_llama_cpps_reading_of_the_source(project, tmp_path, case, target):
    project.model = converted(case, tmp_path)
    scheme = {"llamacpp": "Q8_0", "transformers": "int8-g32-sym"}[target]
    project.compress(f"target={target}", f"search.schemes=[{scheme}]", "objective.bits=20")
    ids, source = log_probabilities(project.model, tiny.text(), 128, 1, tmp_path)
    if target == "llamacpp":
        _, export = log_probabilities(project.output / "model.gguf", tiny.text(), 128, 1, tmp_path)
    else:
        folder = project.output / "model"
        export = second_half(families.stock(folder)(ids).logits)
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(AWKWARD).input_ids
        assert tokens == llamacpp.tokenize(project.model, AWKWARD, tmp_path)
    assert kl(source, export) < 0.003


NULLS = dict.fromkeys(("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": YARN | NULLS | {"factor": None}},
        slow({"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": None}}),
        slow({"rope_parameters": None, "num_key_value_heads": None, "head_dim": None}),
    ],
)
def test_a_null_in_a_config_is_written_as_transformers_reads_it(tmp_path, settings):
    settings = HEAD | {"initializer_range": 0.15, "num_key_value_heads": 8} | settings
    folder = tiny.save_model(tmp_path / "source", dtype=torch.float32, **settings)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    path = built_in(folder, tmp_path / "model.gguf")
    ids, theirs = log_probabilities(path, tiny.text(), 128, 1, tmp_path)
    source = second_half(families.stock(folder)(ids).logits)
    assert (theirs - source).abs().max() < 0.03
    assert torch.allclose(
        second_half(pipeline.load(path, packed=False)(ids).logits), source, atol=1e-3
    )


@pytest.mark.slow
def test_a_null_factor_reaches_the_converter_as_transformers_reads_it(tmp_path):
    rope = YARN | {"factor": None}
    folder = families.save(tmp_path / "source", "olmo2", rope_parameters=rope)
    path = llamacpp.convert_to_f32(folder, tmp_path / "model.gguf")
    ids, theirs = log_probabilities(path, tiny.text(), 128, 1, tmp_path)
    assert (theirs - second_half(families.stock(folder)(ids).logits)).abs().max() < 0.03
