"""The loss in parts, held to plain transformers."""

from itertools import islice

import pytest
import torch
from support import tiny
from transformers import AutoModelForCausalLM

from pipeline.cli.compare import run_compare
from pipeline.data.answers import call_parses, loops
from pipeline.data.probes import questions
from pipeline.data.prompts import prompts
from pipeline.engine import breakdown
from pipeline.engine.chain import run_chain
from pipeline.report.figures import size_caveat

CALL = '{"name": "start_timer", "arguments": {"minutes": 7, "label": "eggs"}}'
TAGS = "<function=start_timer><parameter=minutes>\n7\n</parameter><parameter=label>a</parameter>"


@pytest.mark.parametrize(
    ("answer", "parses"),
    [
        (f"<think>{{ start_timer</think><tool_call>\n{CALL}\n</tool_call>", True),
        (f"[{CALL.replace('arguments', 'parameters')}]", True),
        ('[TOOL_CALLS]start_timer[ARGS]{"minutes": 7, "label": "a"}', True),
        ('{"function": "start_timer", "arguments": "{\\"minutes\\": 7, \\"label\\": 1}"}', True),
        ('[start_timer(minutes=7, label="a (b)")]', True),
        (TAGS, True),
        (TAGS.removesuffix("</parameter>"), False),
        (CALL[:-1], False),
        (CALL + "}", False),
        (CALL.replace("label", "title"), False),
        ('start_timer(minutes=7, label="a)', False),
        ("Your eggs need seven minutes.", None),
        ("<think>I might use start_timer", None),
    ],
)
def test_a_tool_call_is_parsed_in_each_familys_way(answer, parses):
    assert call_parses(answer, "start_timer", ("minutes", "label")) is parses


def test_a_loop_goes_round_three_times_and_is_long():
    start = list(range(100, 140))
    assert loops(start + [1] * 32)
    assert loops(start + list(range(20)) * 3 + [0, 1])
    assert not loops(start + [1] * 31)
    assert not loops(start + list(range(20)) * 2)
    assert not loops([1] * 99 + start)


def test_a_baseline_of_another_size_is_not_like_for_like():
    assert size_caveat(1000, 995) == ", at the same size."
    assert "12% smaller, so the two are not like for like" in size_caveat(1000, 880)


def test_no_probe_is_a_request_of_any_split():
    tokenizer = tiny.byte_level_tokenizer()
    probes = {tuple(question.ids) for question in questions(tokenizer)}
    assert len(probes) == 60
    for split in ("fit", "search", "report"):
        assert not probes & set(map(tuple, islice(prompts(tokenizer, split, 0), 500)))


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def kls(original, exported, ids):
    p, q = (model(ids).logits[:, :-1].log_softmax(-1) for model in (original, exported))
    return (p.exp() * (p - q)).sum(-1)


def test_by_default_the_loss_is_given_by_position_with_no_further_pass(project, monkeypatch):
    monkeypatch.delattr(breakdown, "_Probes")
    (results,) = run_chain(job := project.open())
    tables = results.metrics()["breakdown"]
    ids = torch.cat([batch["input_ids"] for batch in results.calibrated.batches.report])
    kl = kls(stock(project.model), stock(job.target.export(results.folders["quantize"])), ids)
    assert list(tables) == ["position"]
    for band, own in {"1-31": kl[:, :31], "32-47": kl[:, 31:]}.items():
        expected = {"value": float(own.mean()), "stderr": float(own.mean(1).std() / 2)}
        assert tables["position"][band] == pytest.approx(expected, rel=1e-2)


@pytest.mark.slow
def test_the_full_set_is_what_greedy_answers_show(project, monkeypatch, capsys):
    monkeypatch.setattr(breakdown, "_ANSWER_TOKENS", 12)
    asked = questions(tiny.byte_level_tokenizer())[::4]
    monkeypatch.setattr(breakdown, "questions", lambda _: asked)
    full = ("evaluate.full=true", "objective.context=200")
    tables = project.compress(*full)["breakdown"]
    models = stock(project.model), stock(project.output / "model")
    code, alike, ends = [], [], []
    for question in asked:
        ids, start = torch.tensor([question.ids]), len(question.ids)
        old, new = (model.generate(ids, max_new_tokens=12, do_sample=False) for model in models)
        alike.append(old[0, : start + 8].tolist() == new[0, : start + 8].tolist())
        ends.append([int(row[0, -1]) in (1, 2) for row in (new, old)])
        if question.kind == "code":
            code.append(kls(*models, old)[0, start - 1 :])
    assert tables["kind"]["code"]["value"] == pytest.approx(float(torch.cat(code).mean()), rel=1e-2)
    assert list(tables["kind"])[-2:] == ["tool calls", "your data"]
    assert 0 < tables["same_for"]["8"]["value"] == sum(alike) / len(alike) < 1
    ended = tables["answers"]["ends"]
    shares = torch.tensor(ends).float().mean(0).tolist()
    assert [ended["value"], ended["original"]["value"]] == pytest.approx(shares)
    assert list(tables["long_position"]) == ["1-31", "32-127", "128-199"]
    assert all(row["stderr"] > 0 for table in tables.values() for row in table.values())
    assert "tool calls that do not parse" in (project.output / "report.html").read_text("utf-8")

    capsys.readouterr()
    run_compare(project.config(*full), [str(project.output / "model")])
    figure = f"{tables['kind']['code']['value']:.3g} ±"
    assert figure in capsys.readouterr().out
    assert figure in (project.output / "compare.html").read_text("utf-8")


@pytest.mark.slow
def test_a_streamed_base_model_continues_openings(project, tmp_path, monkeypatch):
    monkeypatch.setattr(breakdown, "_ANSWER_TOKENS", 4)
    project.model = tiny.save_model(tmp_path / "base")
    (project.model / "chat_template.jinja").unlink()
    full = ("target=llamacpp", "evaluate.full=true", "objective.context=16")
    job = project.open(*full, project.streaming_limit(*full))
    tables = run_chain(job)[0].metrics()["breakdown"]
    assert job.placement.streamed
    assert list(tables) == ["position", "long_position", "kind", "same_for"]
    assert tables["same_for"]["1"]["count"] == 32
