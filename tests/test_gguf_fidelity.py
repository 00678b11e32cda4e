"""A GGUF behaves in llama.cpp as its source does, or a note says how it differs."""

import json
import re
import shutil
import subprocess

import gguf
import pytest
from support import tiny
from support.logs import log_until
from support.tiers import program
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp.architecture import Architecture
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.llamacpp.vocabulary import PRE_TOKENIZERS, Vocabulary

CARD = "---\nlicense: apache-2.0\nbase_model: [acme/Tiny-1M, /home/me/run, ../run]\n---\n# Tiny\n"


class Header:
    """A GGUF with no tensors, which is all that llama.cpp's tokenizer reads."""

    def __init__(self, folder):
        source = open_checkpoint(find_checkpoint(str(folder)))
        architecture, vocabulary = Architecture(source), Vocabulary(source)
        self.folder, self.path = folder, folder.with_suffix(".gguf")
        self.notes = " ".join(architecture.notes + vocabulary.notes)
        writer = gguf.GGUFWriter(self.path, architecture.name)
        architecture.describe(writer)
        vocabulary.describe(writer)
        self.fields = {key: field.value for key, field in writer.kv_data[0].items()}
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()

    def tokenize(self, text):
        command = [program("llama-tokenize"), "-m", self.path, "--stdin", "--ids", "--no-escape"]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=True)

    def agrees_on(self, text):
        source = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return json.loads(self.tokenize(text).stdout) == source.encode(text).ids

    def stop_tokens(self):
        log = log_until("max token length", "llama-tokenize", self.path, "--stdin")
        return {int(i) for i in re.findall(r"EOG token += (\d+)", log)}


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared / "llama", tmp_path / "model")


def update(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | settings))


def change_tokenizer(folder, added=(), **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))


def change_model(folder, tokens=(), merges=(), **options):
    """Gives the tokenizer's BPE model more tokens, merges that come first, or other options."""
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"] | options
    for token in [*tokens, *("".join(pair) for pair in merges)]:
        model["vocab"].setdefault(token, len(model["vocab"]))
    update(folder / "tokenizer.json", model=model | {"merges": [*merges, *model["merges"]]})


def use_sentencepiece(folder, **parts):
    (folder / "tokenizer.json").unlink()
    tiny.save_sentencepiece(folder)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    change_tokenizer(folder, **parts)


def legacy_spaces():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return {"normalizer": normalizers.Sequence(steps), "pre_tokenizer": None}


def test_a_plain_model_gets_no_note(folder):
    header = Header(folder)
    assert header.notes == ""
    assert header.agrees_on("the  river</s> 1984\n")
    assert not any(key.startswith("general.sampling") for key in header.fields)


def test_the_rules_are_tokenizer_json_s_and_not_the_class_s(folder):
    tiny.byte_level_tokenizer(digits=True).save_pretrained(folder)
    change_model(folder, merges=[["Ċ", "Ċ"]])
    update(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    header = Header(folder)
    assert header.fields["tokenizer.ggml.pre"] == "smollm"
    assert header.agrees_on("Steps:\n\n1.")


def test_a_token_that_only_tokenizer_config_adds_is_kept(folder):
    update(folder / "tokenizer_config.json", pad_token="<filler>")
    expected = AutoTokenizer.from_pretrained(folder)("a<filler>").input_ids
    assert len(expected) == 2
    assert json.loads(Header(folder).tokenize("a<filler>").stdout) == expected


@pytest.mark.parametrize(
    ("template", "agrees", "note"),
    [
        ("<s> $A </s>", True, "^$"),
        ("<|end|> $A", True, "bos_token.*end"),
        ("<s> $A <s>", True, "eos_token.*<s>"),
        ("<s> <|end|> $A", False, "leaves out.*end"),
    ],
)
def test_the_post_processor_s_tokens_are_added(folder, template, agrees, note):
    special = [("<s>", 0), ("</s>", 1), ("<|end|>", 2)]
    change_tokenizer(folder, post_processor=processors.TemplateProcessing(template, None, special))
    header = Header(folder)
    assert header.agrees_on("the river") == agrees
    assert re.search(note, header.notes)
    assert header.stop_tokens() >= {1, 2}


@pytest.mark.parametrize(
    ("scheme", "text"), [("first", "a</s>the"), ("always", " the"), ("never", None)]
)
def test_a_space_that_llama_cpp_adds_is_noted(folder, scheme, text):
    use_sentencepiece(folder, pre_tokenizer=pre_tokenizers.Metaspace("▁", scheme, split=False))
    header = Header(folder)
    assert header.agrees_on("the river  stone")
    if text:
        assert not header.agrees_on(text)
        assert f"prepend_scheme={scheme}" in header.notes
    else:
        assert header.agrees_on(" a</s>the")
        assert header.notes == ""


def test_legacy_sentencepiece_agrees_everywhere(folder):
    use_sentencepiece(folder, **legacy_spaces())
    header = Header(folder)
    assert header.agrees_on(" a</s>the</s> river")
    assert header.notes == ""


def test_merges_that_sentencepiece_would_not_make_are_noted(folder):
    use_sentencepiece(folder, pre_tokenizer=pre_tokenizers.Metaspace("▁", "never", split=True))
    change_model(folder, tokens=["xx"], merges=[["▁", "▁"]])
    header = Header(folder)
    assert not header.agrees_on("a   a")
    assert "across spaces" in header.notes
    assert not header.agrees_on("xx")
    assert "list of merges" in header.notes


def test_tekken_s_combining_marks_are_noted(folder):
    split = next(key[0][0] for key, name in PRE_TOKENIZERS.items() if name == "tekken")
    tiny.byte_level_tokenizer(split, whole_words=True).save_pretrained(folder)
    change_model(folder, merges=[["e", "Ì"]])  # Ì is the first byte of U+0301
    header = Header(folder)
    assert not header.agrees_on("e\u0301")
    assert "combining marks" in header.notes


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_an_added_token_s_options_are_noted(folder, option):
    token = AddedToken("zq", **{"normalized": False, option: True})
    use_sentencepiece(folder, added=[token], **legacy_spaces())
    header = Header(folder)
    assert not header.agrees_on("a zq a azqa")
    assert re.fullmatch(f"[^=]*{option}=true[^=]*'zq'.", header.notes)


@pytest.mark.parametrize("option", [{"dropout": 0.1}, {"end_of_word_suffix": "</w>"}])
def test_other_kinds_of_bpe_are_refused(folder, option):
    change_model(folder, **option)
    with pytest.raises(UserError, match=next(iter(option))):
        Header(folder)


@pytest.mark.parametrize(
    ("stops", "heeded", "note"),
    [
        ([1, 2, 300, 301, 302], {1, 2, 300, 301, 302}, "^$"),
        ([1, 2, 300, 301, 302, 40], {1, 2, 300, 301, 302}, "runs on past 'F'"),
        ([1], {1, 2}, "ends a generation at.*end"),
    ],
)
def test_llama_cpp_stops_where_the_source_does(folder, stops, heeded, note):
    update(folder / "generation_config.json", eos_token_id=stops)
    header = Header(folder)
    assert header.stop_tokens() == heeded
    assert re.search(note, header.notes)


def test_tokens_that_llama_cpp_stops_at_by_their_text_are_noted(folder):
    texts = ["<|im_end|>", "<reponame>", "<fim_pad>", "<eos>"]
    change_tokenizer(folder, added=[*texts, "<|im_start|>"])
    header = Header(folder)
    tokens = header.fields["tokenizer.ggml.tokens"]
    assert {tokens[i] for i in header.stop_tokens() - {1, 2}} == set(texts)
    assert re.findall("'(.*?)'", header.notes) == texts


def test_attention_both_ways_is_carried(folder):
    update(folder / "config.json", is_causal=False)
    assert Header(folder).fields["llama.attention.causal"] is False


@pytest.mark.parametrize(
    ("kind", "settings", "context"),
    [
        ("mistral", {}, 64),
        ("llama", {}, 512),
        ("qwen2", {"use_sliding_window": False, "max_window_layers": 1}, 512),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}, 512),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, 64),
        ("qwen3", {"use_sliding_window": True, "layer_types": ["full_attention"] * 2}, 512),
    ],
)
def test_only_a_window_in_use_cuts_the_context(tmp_path, kind, settings, context):
    header = Header(tiny.save_model(tmp_path / "model", kind, sliding_window=64, **settings))
    assert header.fields[header.fields["general.architecture"] + ".context_length"] == context
    assert ("sliding window" in header.notes) == (context == 64)


def test_greedy_decoding_is_carried_and_beams_are_noted(folder):
    settings = {"do_sample": False, "temperature": 0.7, "num_beams": 4, "typical_p": 1.0}
    update(folder / "generation_config.json", **settings)
    header = Header(folder)
    assert header.fields["general.sampling.temp"] == 0
    assert header.notes == "GGUF has no place for num_beams of generation_config.json."


def test_a_sampling_setting_that_is_no_number_is_refused(folder):
    update(folder / "generation_config.json", top_k="many")
    with pytest.raises(UserError, match=r"generation_config\.json"):
        Header(folder)


@pytest.mark.parametrize(
    ("card", "noted"),
    [
        (b"---\nlicense: [mit\n---\n", True),
        (b"---\nlicense: caf\xe9\n---\n", True),
        (b"---\nlicense: 3\nbase_model: {a: 1}\nlicense_link: /home/me/LICENSE\n---\n", False),
    ],
)
def test_a_malformed_card_is_left_out(folder, card, noted):
    (folder / "README.md").write_bytes(card)
    target = LlamaCpp(open_checkpoint(find_checkpoint(str(folder))))
    notes = " ".join(target.notes)
    assert not any("license" in key or "base_model" in key for key in target.blueprints[0].records)
    assert ("README.md" in notes) == noted
    assert str(folder) not in notes


def test_the_header_is_the_same_from_any_folder(folder, tmp_path):
    (folder / "README.md").write_text(CARD)
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = dict.fromkeys(["default", *"fedcba"], tiny.TEMPLATE)
    tokenizer.save_pretrained(folder)
    first, second = Header(folder), Header(shutil.copytree(folder, tmp_path / "Other-7B-chat"))
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.fields["tokenizer.chat_templates"] == list("abcdef")
    assert first.fields["tokenizer.chat_template"] == tiny.TEMPLATE


def test_a_run_carries_card_and_sampling_and_reports_its_notes(project, folder):
    (folder / "README.md").write_text(CARD)
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.25}
    update(folder / "generation_config.json", suppress_tokens=[5], **settings)
    project.model = folder.rename(folder.with_name("my-Phi3"))  # llama.cpp fails on this name
    metrics = project.compress("target=llamacpp", "search.schemes=[q8_0]", "objective.bits=10")
    path = project.output / "model.gguf"
    assert metrics["bytes"] == path.stat().st_size
    assert any("suppress_tokens" in note for note in metrics["notes"])
    fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    assert fields["general.name"] == "my-Phi_3"
    assert fields["general.license"] == "apache-2.0"
    assert fields["general.size_label"] == "144K"
    assert fields["general.base_model.count"] == 1
    assert fields["general.base_model.0.repo_url"].endswith("/acme/Tiny-1M")
    options = ("-p", "a", "-no-cnv", "-t", "1", "--interactive-first")
    log = log_until("Running in interactive mode", "llama-completion", path, *options)
    for setting in ("temp = 0.600", "top_k = 20", "top_p = 1.000", "min_p = 0.000"):
        assert setting in log
    assert "repeat_last_n = 512, repeat_penalty = 1.250" in log
    assert re.search(r"chain:.*temp.*top-k", log)
