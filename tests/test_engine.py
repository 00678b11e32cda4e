"""The engine's contract, for every family: the stock model's outputs, and a file that reloads."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import families
from support.tiers import quick

import pipeline
from pipeline.algorithms.linalg import using_threads
from pipeline.algorithms.solver import Solver
from pipeline.engine.sweep import Sweep, backward
from pipeline.engine.verify import verified
from pipeline.formats.registry import parse_scheme
from pipeline.models import tasks
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.model import Model
from pipeline.models.network import Network
from pipeline.models.pretrained import open_checkpoint
from pipeline.support import machine
from pipeline.support.placement import IN_MEMORY, Placement

NATIVE = ("target=native", "objective.bits=9", "evaluate.uniform=false", "search.bits=[4,8]")
QUICK = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "LlavaForConditionalGeneration")


@pytest.fixture(scope="module", params=families.FAMILIES)
def saved(request, tmp_path_factory):
    return request.param, families.save(tmp_path_factory.mktemp("family"), request.param)


@pytest.fixture(params=["held", "streamed"])
def placement(request, tmp_path):
    """With a budget of 0, every tensor that can be is mapped."""
    return Placement(memory_bytes=0, spill_folder=tmp_path if request.param == "streamed" else None)


def swept(model, placement, batches):
    network = Network(model, placement)
    sweep = Sweep(network, batches, "")
    visited = Counter(block.name for block in sweep)
    return [network.logits(batch.values) for batch in sweep.finish()], visited


def test_a_sweep_computes_what_the_stock_model_does(saved, placement):
    family, folder = saved
    model, batches = open_checkpoint(find_checkpoint(str(folder))), families.batches(family)
    opened, model = model, verified(model, placement, batches)
    assert opened.tail is None  # a second job finds the model as the first did
    logits, visited = swept(model, placement, batches)
    stock = families.stock(folder)
    for batch, ours in zip(batches, logits, strict=True):
        expected = tasks.predict(stock, model.task, batch)[0].values
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert list(visited.values()) == [1] * len(model.blocks)
    assert len(model.blocks) >= (0 if "ResNet" in family else 2)
    assert bool(model.tail) == model.task.continues_text


def test_gradients_do_not_depend_on_streaming(saved, tmp_path):
    """A streamed block is run again for its gradient, whatever state it shares with others."""
    family, folder = saved
    model, batch = open_checkpoint(find_checkpoint(str(folder))), families.batches(family)[1]

    def gradients(placement):
        seen = {}

        def visit(product):
            seen[product.layer.name, product.call] = product.gradient.clone()

        backward(Network(model, placement), batch, 0, visit, lambda logits, span: logits.sin())
        return seen

    held = gradients(IN_MEMORY)
    torch.testing.assert_close(gradients(Placement(spill_folder=tmp_path)), held, atol=0, rtol=0)
    dense = {x.name for x in model.layers if x.expert is None}
    assert dense - {name for name, _ in held} == set()


@pytest.mark.parametrize(
    "family", quick(families.FAMILIES, "gpt_oss", "LlavaForConditionalGeneration")
)
def test_a_whole_run_writes_a_file_that_reloads(project, tmp_path, family):
    project.model = families.save(tmp_path / "source", family)
    if "Image" in family:
        project.text = "null"
    metrics = project.compress(*NATIVE)
    batch = families.batches(family)[1]
    original = families.stock(project.model)(**batch).logits
    reloaded = pipeline.load(project.output, activations="float")(**batch).logits
    assert 0 < ((reloaded - original).norm(dim=-1) / original.norm(dim=-1)).median() < 0.1
    assert 0 < metrics["kl"] < 0.02
    assert metrics["bytes"] <= metrics["budget_bytes"]
    assert metrics["bits"] <= 9 or "Llava" in family  # whose tower is left out of the budget


def test_a_plain_module_is_one_block(placement, tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module, batches = families.cnn(), [torch.randn(n, 3, 9, 9) for n in (4, 7, 2)]
    model = Model.from_module(module, tasks.Classification())
    logits, visited = swept(model, placement, batches)
    torch.testing.assert_close(logits, [module(batch) for batch in batches])
    assert not visited
    result = pipeline.compress(
        module, batches, bits=9, memory_limit=1 if placement.streamed else None
    )
    reloaded = pipeline.load(result.save(tmp_path / "cnn"), model=families.cnn())
    assert 0 < (reloaded(batches[0]) - logits[0]).norm() < 0.05 * logits[0].norm()


@pytest.mark.skipif(machine.cores() < 2, reason="there is one core")
def test_layers_side_by_side_give_what_one_core_gives(project, monkeypatch):
    def rounded(count):
        own = replace(rounder, placement=Placement(threads=count), cache={})
        with using_threads(count):
            own.round(dict.fromkeys(rounder.calibration.statistics, parse_scheme("Q4_0")))
            assert torch.get_num_threads() == count
        return {name: entry["packed"].tolist() for name, entry in own.cache.items()}

    def watched(solver, *arguments, solve=Solver.solve, **options):
        threads.add(threading.current_thread())
        return solve(solver, *arguments, **options)

    rounder, threads = project.calibrated().rounder, set()
    rounded(1)  # so that both take the same Hessians
    monkeypatch.setattr(Solver, "solve", watched)
    assert rounded(1) == rounded(2)
    assert len(threads) > 1
