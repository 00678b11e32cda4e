"""llama.cpp's own log judges the memory that we reckon for it, and its outputs our caches."""

import re
import subprocess

import pytest
import torch
from support import gguf_enumeration, hollow, tiny
from support.exports import open_model
from support.llamacpp import converter, kl, log_probabilities, second_half
from support.tiers import program, quick
from transformers import AutoModelForCausalLM

from pipeline.models.arithmetic import RoundedCache
from pipeline.targets.llamacpp.converted import Conversion
from pipeline.targets.llamacpp.families import PROVED
from pipeline.targets.llamacpp.memory import FileShares, LlamaCppMemory, launch_options
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.serving import Serving

MIB = 2**20
WRITERS = [family for family in PROVED if " " not in family]
PUBLISHED = ["gemma2", "gemma3_text", "glm4_moe_lite", "gpt_oss", "llama", "mamba", "minicpm3"]
PUBLISHED += ["mistral", "mixtral", "olmo3", "phi3", "qwen3", "qwen3_5_text", "qwen3_moe"]


def logged(path, serving):
    """The bytes of the caches and of the compute buffer. This program allocates neither."""
    options = launch_options(serving, 0)
    options = options[: options.index("--fit")]
    command = [program("llama-fit-params"), "-m", path, *options, "-dev", "none", "-v"]
    text = subprocess.run(list(map(str, command)), capture_output=True, errors="replace").stderr
    caches = re.findall(r"llama_(?:kv_cache|memory_recurrent): size = +([\d.]+)", text)
    compute = re.findall(r"compute buffer size = +([\d.]+)", text)[0]
    return MIB * sum(map(float, caches)), MIB * float(compute)


def excess(source, path, serving, weights):
    """The bytes that we reckon past llama.cpp's, and its own with so many of weights."""
    cache, compute = logged(path, serving)
    ours = LlamaCppMemory(source).footprints(FileShares.of(weights, {}), serving).device
    assert ours.cache == pytest.approx(cache, abs=0.011 * MIB)  # the log has two decimals
    assert ours.buffers >= compute - 0.005 * MIB
    return ours.buffers - compute, weights + cache + compute


def float_file(folder, **settings):
    source = open_model(tiny.save_model(folder / "source", dtype=torch.float32, **settings))
    plan = {layer.name: layer.original for layer in source.layers}
    (target := LlamaCpp(source)).write(folder / "model.gguf", plan, source.encoded)
    return target, folder / "model.gguf"


@pytest.mark.parametrize("cache", ["float", "q8_0", "q4_0"])
def test_each_type_of_cache_is_as_large_as_llama_cpp_says(tmp_path, cache):
    target, path = float_file(tmp_path, head_dim=64)
    serving = Serving(20_000, 128, cache, limit=1)
    more, total = excess(target.source, path, serving, path.stat().st_size)
    assert more <= 0.05 * total


@pytest.mark.parametrize("width", quick([32, 64, 128], 128))
def test_a_cache_is_rounded_as_llama_cpp_rounds_it(tmp_path, width):
    target, path = float_file(tmp_path, kind="qwen3", head_dim=width, num_hidden_layers=1)
    options = ("-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0")
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path, *options)
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    with RoundedCache(target.narrow_caches()["q4_0"]):
        ours = second_half(module(ids).logits)
    assert kl(ours, theirs) < 0.05 * kl(second_half(module(ids).logits), theirs)


@pytest.mark.slow
class TestEveryFamily:
    @pytest.fixture(scope="class")
    def classes(self):
        with gguf_enumeration.quick_conversions(converter()):
            yield gguf_enumeration.known_to_both(converter())

    @pytest.mark.parametrize("family", WRITERS)
    def test_a_tiny_model_is_reckoned_at_or_just_above_the_log(self, tmp_path, classes, family):
        source = open_model(gguf_enumeration.save(tmp_path / "source", family, classes[family]))
        options = LlamaCppOptions(converter=converter(), cache=tmp_path / "cache")
        path = Conversion(source, options).templates()[0].path
        for serving in (Serving(512, 64, limit=1), Serving(32768, 512, limit=1)):
            more, total = excess(source, path, serving, path.stat().st_size)
            # In so narrow a model, the bound on a window's masks can be a large share.
            assert more <= max(0.05 * total, 32_000 * serving.batch)


@pytest.mark.slow
class TestPublishedSizes:
    @pytest.fixture(scope="class")
    def classes(self):
        with gguf_enumeration.quick_conversions(converter(), hollow.LAUNCHER):
            yield gguf_enumeration.known_to_both(converter())

    @pytest.mark.parametrize("family", PUBLISHED)
    def test_it_is_reckoned_within_a_twentieth_above_the_log(self, tmp_path, classes, family):
        source = open_model(hollow.save(tmp_path / "source", family, classes[family]))
        path = hollow.convert(source, tmp_path / "model.gguf")
        for context in (4096, 32768):
            serving = Serving(context, 512, limit=1)
            more, total = excess(source, path, serving, int(4.5 / 8 * source.parameters))
            assert more <= 0.05 * total
