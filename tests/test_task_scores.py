"""lm-eval in each runtime, held to plain transformers and to lm-eval's own model."""

import json
import random
from types import SimpleNamespace

import pytest
import torch
import yaml
from support import tiny
from support.tiers import program
from transformers import AutoModelForCausalLM

from pipeline.engine import harness
from pipeline.engine.chain import run_chain
from pipeline.engine.served import ServedNetwork
from pipeline.models.network import Network
from pipeline.support.errors import UserError

pytestmark = pytest.mark.slow

KINDS = {
    "own_prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
    "own_choice": {"output_type": "multiple_choice", "doc_to_choice": "words", "doc_to_target": 0},
    "own_writing": {
        "output_type": "generate_until",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
    },
}
METRICS = {"own_prose": "bits_per_byte", "own_choice": "acc", "own_writing": "exact_match"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("tasks"), random.Random(0)
    rows = [{"text": tiny.text(1, n), "words": generator.sample(tiny.WORDS, 3)} for n in range(8)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "../c")}
    for name, kind in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task |= {"doc_to_text": "text", "metric_list": [{"metric": METRICS[name]}]} | kind
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    (folder / "twin.yaml").write_text("include: own_choice.yaml\ntask: own_twin\ndoc_to_target: 1")
    group = {"group": "own_group", "task": ["own_choice", "own_twin"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (folder / "group.yaml").write_text(yaml.safe_dump(group))
    return f"evaluate.task_folder={folder}", f"evaluate.tasks=[{','.join(KINDS)}]"


def test_equal_scores_can_hide_flipped_answers():
    before, after = (
        {"t/acc,none": {"score": 0.5, "items": x}} for x in ([1, 1, 0, 0], [1, 0, 1, 0])
    )
    figures = harness.paired(before, after)["t/acc,none"]
    assert (figures["difference"], figures["lost"], figures["gained"]) == (0, 1, 1)
    assert figures["stderr"] == pytest.approx((2 / 3 / 4) ** 0.5)
    assert harness.paired(before, before)["t/acc,none"]["stderr"] == 0
    after["t/acc,none"]["score"] = 0.6  # so it is no mean of these
    assert "stderr" not in harness.paired(before, after)["t/acc,none"]


def test_both_models_score_what_lm_evals_own_model_does_streamed_or_not(project, tasks, capsys):
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    with pytest.raises(UserError, match="Did you mean own_prose"):
        project.compress(tasks[0], "evaluate.tasks=[own_prse]")
    metrics = project.compress(*tasks)
    assert "The tasks ran in transformers" in capsys.readouterr().out
    assert "own_choice/acc,none" in (project.output / "report.html").read_text("utf-8")
    manager = harness._manager(project.config(*tasks).evaluate.task_folder)
    for side, folder in {"original": project.model, "compressed": project.output / "model"}.items():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = HFLM(model, tokenizer=tiny.byte_level_tokenizer())
        results = lm_eval.simple_evaluate(theirs, tasks=list(KINDS), task_manager=manager)[
            "results"
        ]
        for task, metric in METRICS.items():
            expected = results[task][f"{metric},none"]
            assert metrics["tasks"][f"{task}/{metric},none"][side] == pytest.approx(expected, 1e-4)
    prose = metrics["tasks"]["own_prose/bits_per_byte,none"]
    assert prose["examples"] == 8
    assert 0 < prose["stderr"] < 0.02 * prose["original"]
    assert "lost" in metrics["tasks"]["own_choice/acc,none"]

    streamed = run_chain(project.open(*tasks, project.streaming_limit()))[0].metrics()
    assert streamed["tasks_runtime"] == "our reading of the file"
    assert streamed["tasks"]["own_prose/bits_per_byte,none"] == pytest.approx(prose, abs=1e-4)


def test_groups_have_their_tasks_examples_and_answers_stop_as_lm_evals_do(project, tasks):
    from lm_eval.models.huggingface import HFLM

    from pipeline.engine.harness_model import HarnessModel

    job = project.open(tasks[0], "evaluate.tasks=[own_group]")
    served, tokenizer = ServedNetwork("", Network(job.model, job.placement)), job.model.tokenizer
    state = random.getstate()
    scores, cut = harness.scores(job.options.evaluate, served, tokenizer, 8)
    assert random.getstate() == state
    assert cut > 0
    figures = harness.paired(scores, scores)["own_group/acc,none"]
    assert (figures["examples"], figures["stderr"]) == (16, 0)

    model = AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float32)
    theirs, ours = (
        HFLM(model, tokenizer=tiny.byte_level_tokenizer()),
        HarnessModel(served, tokenizer, 99),
    )
    written = []
    for until in (["never"], ["^", "/"]):
        settings = {"until": until, "max_gen_toks": 12}
        asked = [SimpleNamespace(args=(tiny.text(1, n), dict(settings))) for n in range(4)]
        written.append(ours.generate_until(asked))
        assert written[-1] == theirs.generate_until(asked)
    assert written[0] != written[1]


@pytest.mark.parametrize(("target", "runtime"), [("llamacpp", "llama.cpp"), ("mlx", "mlx-lm")])
def test_a_runtime_answers_as_our_reading_does(project, tasks, target, runtime):
    program("llama-server") if target == "llamacpp" else pytest.importorskip("mlx_lm")
    job = project.open(
        f"target={target}", tasks[0], "evaluate.tasks=[own_choice]", "objective.bits=9"
    )
    (results,) = run_chain(job, details=False)
    assert results.metrics()["tasks_runtime"].startswith(runtime)
    stored = job.target.read(results.folders["quantize"] / job.target.file)
    ours = ServedNetwork("", Network(results.calibrated.original, job.placement, stored))
    tokenizer = job.model.tokenizer
    prompts = [tokenizer(tiny.text(1, seed)).input_ids for seed in range(6)]
    greedy = ours.continued(prompts, 3, ())
    # Parts of a character, a stop token and nothing at all.
    sequels = [tokenizer(" the ☃").input_ids, [1], [], *greedy[3:]]
    pairs = list(zip(prompts, sequels, strict=True))
    with stored.serve(64, "float", tokenizer) as served:
        found, written = served.log_likelihoods(pairs), served.continued(prompts, 3, ())
    expected = ours.log_likelihoods(pairs)
    assert [x for x, _ in found] == pytest.approx([x for x, _ in expected], rel=0.02)
    assert [is_top for _, is_top in expected] == [False, False, True, True, True, True]
    assert [is_top for _, is_top in found[:3]] == [False, False, True]
    assert sum(is_top for _, is_top in found[3:]) >= 2  # rounding may tip a near tie
    assert sum(a == b for a, b in zip(written, greedy, strict=True)) >= 4
