"""Real llama.cpp judges every family that both transformers and the converter know."""

import functools
import re
import subprocess

import pytest
from support.exports import open_model, write
from support.gguf_enumeration import (
    config_of,
    known_to_both,
    quick_conversions,
    save,
    variations,
)
from support.llamacpp import converter, original_of
from support.tiers import program

from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.gguf_container import FLOAT_TYPES, Container
from pipeline.targets.llamacpp import proof
from pipeline.targets.llamacpp.accounting import departures
from pipeline.targets.llamacpp.converted import Conversion
from pipeline.targets.llamacpp.families import PROVED
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def classes():
    program("llama-perplexity")
    with quick_conversions(converter()):
        yield known_to_both(converter())


@pytest.fixture
def options(tmp_path):
    return LlamaCppOptions(converter=converter(), cache=tmp_path / "cache")


def proved_template(source, options):
    path = Conversion(source, options).templates()[0].path
    assert proof.prove(path, type(source.module).__name__, original_of(source))
    return path


@pytest.mark.parametrize("family", PROVED)
def test_a_proved_family_is_exported_as_llama_cpp_runs_it(tmp_path, classes, options, family):
    source = open_model(save(tmp_path / "source", family, classes[family]))
    template = proved_template(source, options)
    target, path = LlamaCpp(source, options), tmp_path / "model.gguf"
    assert not any("No test" in note for note in target.notes)
    # An embedding does not use its pooler, and Llama 4's experts stay in floating point.
    untraced = re.findall(r"(\S+) cannot be traced", " ".join(target.notes))
    assert set(untraced) <= {"pooler.dense", "feed_forward.experts.gate_up_proj"}
    write(target, path, [parse_scheme("Q4_1"), source.stored_as])
    assert target.read(path).prove(original_of(source, target.read(path)), [])

    command = [program("llama-quantize"), "--pure", template, tmp_path / "theirs.gguf", "Q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    ours, theirs = (
        {name for name, kind in Container(file).types.items() if kind not in FLOAT_TYPES}
        for file in (path, tmp_path / "theirs.gguf")
    )
    assert set() < ours <= theirs


@pytest.mark.parametrize("family", PROVED)
def test_each_setting_that_is_called_proved_is(tmp_path, classes, options, family, monkeypatch):
    monkeypatch.setattr(proof, "_TOLERANCE", 0.012)  # a tiny model may hardly feel a setting

    def departing(settings):
        return departures(config_of(family, **settings), classes[family])

    def is_claimed(settings):
        try:
            return departing(settings) <= claimed
        except Exception:  # the config's class refuses it
            return False

    claimed, shown = set(PROVED[family].split()), departing({})
    together, alone = variations(family)
    combined = functools.reduce(dict.__or__, filter(is_claimed, together), {})
    for number, settings in enumerate([combined, *filter(is_claimed, alone)]):
        if departing(settings) - shown:
            folder = save(tmp_path / f"source{number}", family, classes[family], **settings)
            proved_template(open_model(folder), options)
            shown |= departing(settings)
    assert shown == claimed


def test_every_other_family_is_refused_before_any_work(tmp_path, classes, options, monkeypatch):
    """If one is not, llama.cpp has learned it: add it to `PROVED`."""
    accepted = []
    for number, family in enumerate(sorted(classes.keys() - PROVED.keys())):
        source = open_model(save(tmp_path / f"source{number}", family, classes[family]))
        with monkeypatch.context() as without_llama_cpp:
            without_llama_cpp.setenv("PATH", "")
            with pytest.raises(UserError, match=r"not proved|one token type"):
                LlamaCpp(source, options)
        try:
            LlamaCpp(source, options).try_out(original_of(source))
        except UserError:
            continue
        accepted.append(family)
    assert not accepted


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma2", {"query_pre_attn_scalar": 64}, "query_pre_attn_scalar"),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}, "layer_t"),
        ("olmo2", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("cohere", {"rope": {"rope_type": "linear", "factor": 4.0}}, "rope_type=linear"),
    ],
)
def test_a_setting_that_llama_cpp_ignores_is_refused(
    tmp_path, classes, options, monkeypatch, family, settings, named
):
    source = open_model(save(tmp_path / "source", family, classes[family], **settings))
    with pytest.raises(UserError, match=f"fails .* in {named}"):
        LlamaCpp(source, options).try_out(original_of(source))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=f"not proved .* in {named}"):
        LlamaCpp(source, options)


def test_the_command_tries_a_model_before_it_calibrates(project, tmp_path, classes):
    project.model = save(tmp_path / "source", "olmo2", classes["olmo2"], hidden_act="gelu")
    with pytest.raises(UserError, match=r"fails .* in hidden_act=gelu"):
        project.compress("target=llamacpp", "stop_after=calibrate")


def test_an_unproved_setting_that_llama_cpp_follows_is_taken(tmp_path, classes, options):
    folder = save(tmp_path / "source", "olmo2", classes["olmo2"], hidden_act="swish")
    source = open_model(folder)
    target = LlamaCpp(source, options)
    target.try_out(original_of(source))
    assert any("hidden_act=swish" in note for note in target.notes)


def test_a_window_that_llama_cpp_lacks_cuts_the_context(tmp_path, classes, options):
    folder = save(tmp_path / "source", "starcoder2", classes["starcoder2"], sliding_window=32)
    source, path = open_model(folder), tmp_path / "model.gguf"
    target = LlamaCpp(source, options)
    write(target, path, [source.stored_as])
    assert Container(path).field("starcoder2.context_length") == 32
    assert any("sliding window" in note for note in target.notes)
    assert target.read(path).prove(original_of(source), [])


def test_a_head_that_llama_cpp_has_no_place_for_is_refused(tmp_path, classes, options):
    folder = save(tmp_path / "source", "gemma2", classes["gemma2"], tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"no place for this model's lm_head\.weight"):
        LlamaCpp(open_model(folder), options)


@pytest.mark.parametrize("family", ["bert embedding", "roberta reranker"])
def test_an_encoder_of_other_weights_fails_its_proof(tmp_path, classes, options, family):
    source, path = open_model(save(tmp_path / "m", family, classes[family])), tmp_path / "m.gguf"
    target = LlamaCpp(source, options)
    write(target, path, [parse_scheme("Q8_0"), source.stored_as])
    other = source.changed(lambda name, tensor: -tensor if "output.dense" in name else tensor)
    with pytest.raises(UserError, match="computes something else"):
        target.read(path).prove(original_of(other), [])
