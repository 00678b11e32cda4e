"""What we measure for a GGUF is what llama.cpp computes, and costly outliers are smoothed."""

import gguf
import pytest
import torch
from support import families, tiny
from support.checkpoints import edit_tensors
from support.exports import rounded
from support.llamacpp import kl, log_probabilities, logits, second_half
from support.tiers import slow

import pipeline
from pipeline.allocate.table import Table
from pipeline.engine.reference import Reference
from pipeline.formats.registry import parse_scheme
from pipeline.support.files import read_json
from pipeline.support.placement import IN_MEMORY
from pipeline.targets.llamacpp.arithmetic import input_rounding

LENGTH = 64
GGUF = ("target=llamacpp", "evaluate.uniform=false")
ONLY_THE_HEAD = (*GGUF, "search.skip=[layers]", "objective.bits=17")


def in_llamacpp(path, tmp_path, chunks=8):
    """Larger batches go to BLAS, in float, where llama.cpp was built with it."""
    return log_probabilities(path, tiny.text(), LENGTH, chunks, tmp_path, "-ub", 16)


def both_kls(project, path, tmp_path):
    """Ours and llama.cpp's, on the same predictions."""
    ids, theirs = in_llamacpp(path, tmp_path)
    job = project.open(*GGUF)
    reference = Reference.measure(job.model, job.placement, [{"input_ids": ids}])
    ours = reference.compare(job.target.read(path), "").kl.view(len(ids), -1)[:, LENGTH // 2 :]
    return float(ours.mean()), kl(logits(project.model, ids), theirs)


def with_an_outlier(folder, tied):
    """One input of the head is 300 times the others, and its column is constant, as in GPT-2."""
    tiny.save_model(folder, hidden_size=256, num_hidden_layers=1, tie_word_embeddings=tied)

    def add_outlier(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0.25 if tied else 3
        tensors["model.norm.weight"][0] = 1000 if tied else 100
        if not tied:
            tensors["lm_head.weight"][:, 0] = 0

    edit_tensors(folder / "model.safetensors", add_outlier)
    return folder


def test_inputs_are_rounded_to_the_values_of_ggml_blocks():
    x = torch.randn(5, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 2, 256)
    kind = gguf.GGMLQuantizationType.Q8_0
    expected = torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))
    torch.testing.assert_close(input_rounding(None, parse_scheme("IQ4_NL"))(x), expected)
    step = x.abs().amax(1, keepdim=True) / 127
    codes = input_rounding(None, parse_scheme("Q4_K"))(x) / step
    torch.testing.assert_close(codes, (x / step).round())
    assert input_rounding(None, parse_scheme("BF16"))(x).equal(x.bfloat16().float())
    assert input_rounding(None, parse_scheme("F32")) is None


@pytest.mark.parametrize(
    ("family", "scheme", "only"),
    [
        ("llama", "Q8_0", ""),
        slow("llama", "Q6_K", ""),
        slow("llama", "Q5_1", ""),
        slow("llama", "BF16", ""),
        slow("granitemoe", "Q8_0", "experts"),
    ],
)
def test_our_kl_is_that_of_llama_cpp(project, tmp_path, family, scheme, only):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    if only:  # every expert is chosen, or a few tokens that change theirs would decide the mean
        shape |= {"num_experts_per_tok": 4, "initializer_range": 0.06}
    project.model = families.save(tmp_path / "source", family, **shape)
    target, path = project.open(*GGUF).target, tmp_path / "model.gguf"
    plan = {
        x.name: parse_scheme(scheme) if only in x.parameter else x.original
        for x in target.source.layers
    }
    target.write(path, plan, lambda x: rounded(target.source, x, plan[x.name]))
    ours, theirs = both_kls(project, path, tmp_path)
    assert ours == pytest.approx(theirs, rel=0.1)


@pytest.mark.slow
def test_a_limit_on_kl_holds_in_llama_cpp(project, tmp_path):
    rows = (f"data.length={LENGTH}", "data.search_samples=12", "data.report_samples=12")
    metrics = project.compress(*GGUF, *rows, "objective.max_kl=0.0003")
    ours, theirs = both_kls(project, project.output / "model.gguf", tmp_path)
    assert ours == pytest.approx(theirs, rel=0.1)
    assert metrics["kl"] == pytest.approx(theirs, rel=0.25)  # on other rows
    assert theirs < 1.1 * 0.0003


def test_the_search_knows_what_llama_cpp_does_to_an_input_with_an_outlier(project, tmp_path):
    project.model, path = with_an_outlier(tmp_path / "source", False), project.output / "model.gguf"
    rough = (*ONLY_THE_HEAD, "search.skip=[layers,embed_tokens]", "quantize.smoothing=false")
    metrics = project.compress(*rough, "search.schemes=[Q6_K]", "search.trials=1")
    ids, theirs = in_llamacpp(path, tmp_path, 4)
    added = kl(second_half(pipeline.load(path, packed=False)(ids).logits), theirs)
    predicted = Table.load(project.output / "sensitivity.parquet").predicted("runtime_kl")
    assert 0.5 < predicted["lm_head", "Q6_K"] / added < 2
    assert metrics["kl"] == pytest.approx(added, rel=0.25)
    searched = project.stages("search", *rough, "search.schemes=[Q6_K]", "search.trials=1")
    trial = read_json(searched["search"] / "summary.json")["trials"][0]
    job, rows = project.open(*rough), project.calibrated(*rough).batches.search
    reference = Reference.measure(job.model, job.placement, rows)
    of_the_file = float(reference.compare(job.target.read(path), "").kl.mean())
    assert trial["kl"] == pytest.approx(of_the_file, rel=0.01)  # with no prediction on top
    project.compress(*rough, "search.schemes=[Q6_K,Q5_0]", "stop_after=search")
    assert project.read("plan.json")["layers"]["lm_head"] == "Q5_0"


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_a_heads_outlier_is_smoothed_into_the_file(project, tmp_path, tied):
    project.model, path = with_an_outlier(tmp_path / "source", tied), project.output / "model.gguf"
    rough = project.compress(*ONLY_THE_HEAD, "search.schemes=[Q6_K]", "quantize.smoothing=false")
    smooth = project.compress(*ONLY_THE_HEAD, "search.schemes=[Q6_K]")
    assert any("Outliers are smoothed" in note for note in smooth["notes"])
    ours, theirs = both_kls(project, path, tmp_path)
    assert ours == pytest.approx(theirs, rel=0.1)
    assert theirs < 0.1 * rough["kl"]


def test_a_norms_bias_is_smoothed_with_its_weight(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", "gpt2", num_hidden_layers=1)

    def add_outlier(tensors):
        tensors["transformer.wte.weight"][:, 0] = 0.25
        tensors["transformer.ln_f.bias"][0] = 300

    edit_tensors(project.model / "model.safetensors", add_outlier)
    calibrated = project.calibrated(*GGUF)
    assert calibrated.rounder.model.tensor("transformer.ln_f.bias")[0] <= 300 / 4
    reference = Reference.measure(calibrated.original, IN_MEMORY, calibrated.batches.report)
    assert reference.compare(calibrated.rounder.model, "").kl.mean() < 1e-5


@pytest.mark.slow
def test_a_blocks_outliers_are_smoothed_into_the_file(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source")

    def add_outliers(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[5] *= 64
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                tensor[:, 5] /= 64

    edit_tensors(project.model / "model.safetensors", add_outliers)
    settings = (*GGUF, "search.schemes=[Q8_0]", "objective.bits=12")
    rough = project.compress(*settings, "quantize.smoothing=false")
    project.compress(*settings)
    assert both_kls(project, project.output / "model.gguf", tmp_path)[1] < 0.1 * rough["kl"]


def test_a_model_without_outliers_is_left_as_it_is(project):
    assert project.calibrated(*GGUF).folder == project.calibrated().folder
