"""Features together: each pair of a source, a target, a kind of job and a placement is run."""

import itertools
import random
import shutil

import pytest
import torch
import transformers
from support import families, sources, tiny
from support.llamacpp import kl, log_probabilities, second_half
from support.tiers import quick

import pipeline
from pipeline.support.files import file_digest

JOBS = {
    "one size": ["objective.bits=10"],
    "sizes": ["objective.bits=[10,11.5]"],
    "quality": ["objective.max_kl=0.002"],
    "trials": ["objective.bits=10", "search.trials=1", "search.frontier=1"],
    "refined": ["objective.bits=10", "quantize.correction=true", "quantize.train_steps=1"],
    "own text": ["objective.bits=10", "data.path=null"],
}
AXES = (
    ("plain", "adapter", "fp8", "pickle", "gguf"),
    ("transformers", "vllm", "llamacpp", "mlx", "native"),
    tuple(JOBS),
    ("held", "streamed"),
)
CHOSEN = (("adapter", "llamacpp", "sizes", "held"), ("plain", "transformers", "sizes", "streamed"))
LENGTH, MOST_KL = 64, 0.01


def pairs(case):
    return set(itertools.combinations(case, 2))


def covering(axes, chosen, seed=0):
    """Few cases that hold every pair of values: each next one holds the most that are missing."""
    candidates, cases = list(itertools.product(*axes)), list(chosen)
    random.Random(seed).shuffle(candidates)
    missing = set().union(*map(pairs, candidates)).difference(*map(pairs, cases))
    while missing:
        cases.append(max(candidates, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(cases[-1])
    return cases


def token_ids():
    return torch.tensor([tiny.byte_level_tokenizer()(tiny.text(seed=9)).input_ids[:LENGTH]])


@torch.no_grad()
def predicted(module):
    return second_half(module(token_ids()).logits.float())


def predicted_by_llamacpp(file, scratch):
    ids, predictions = log_probabilities(file, tiny.text(seed=9), LENGTH, 1, scratch)
    assert torch.equal(ids, token_ids())
    return predictions


def made(kind, plain, folder):
    """A source of this kind, and what the library that it belongs to predicts with it."""
    if kind == "adapter":
        options = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
        expected = predicted(sources.train(families.stock(plain), folder, **options).eval())
        assert kl(expected, predicted(families.stock(plain))) > 5 * MOST_KL  # so its loss shows
        return folder, expected
    if kind == "fp8":
        sources.to_fp8(shutil.copytree(plain, folder), *sources.in_blocks(16, 16))
        settings = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)
        return folder, predicted(stock.float())
    if kind == "gguf":
        file = sources.save_gguf(plain, folder.with_suffix(".gguf"))
        return file, predicted_by_llamacpp(file, folder.parent)
    folder = sources.save_pickles(plain, folder) if kind == "pickle" else plain
    return folder, predicted(families.stock(folder))


def predicted_from(file, target, scratch):
    """In the target's own runtime, where that one runs wherever the tests do."""
    if target == "llamacpp":
        return predicted_by_llamacpp(file, scratch)
    if target in ("transformers", "vllm"):
        return predicted(families.stock(file.parent))
    return predicted(pipeline.load(file.parent, packed=False))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", quick(covering(AXES, CHOSEN), *CHOSEN), ids="-".join)
def test_the_written_files_follow_the_source(project, tmp_path, case):
    source, target, job, placement = case
    project.model, expected = made(source, project.model, tmp_path / "source")
    overrides = [f"target={target}", "evaluate.uniform=false", *JOBS[job]]
    if placement == "streamed":
        project.store = tmp_path / "store"  # which holds nothing that the whole model gave
        overrides.append(project.streaming_limit(*overrides))
    project.compress(*overrides)

    files = {file_digest(path): path for path in project.output.rglob("*") if path.is_file()}
    reports = [project.read(path) for path in project.output.rglob("metrics.json")]
    assert len({metrics["bytes"] for metrics in reports}) == (2 if job == "sizes" else 1)
    for metrics in reports:
        assert any("streamed" in note for note in metrics["notes"]) == (placement == "streamed")
        (digest,) = metrics["sha256"].values()
        assert files[digest].stat().st_size == metrics["bytes"]
        assert 0 < kl(expected, predicted_from(files[digest], target, tmp_path)) < MOST_KL
