"""Chat logs: which conversations a run takes, and which of their tokens count."""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from support import tiny

from pipeline.cli.compare import run_compare
from pipeline.data import documents
from pipeline.data.logs import lengths
from pipeline.data.splits import DataSpec, read_splits
from pipeline.engine import evaluate
from pipeline.engine.chain import run_chain
from pipeline.engine.hessians import inputs_of
from pipeline.models.divergence import Divergence
from pipeline.support.errors import UserError
from pipeline.support.kinds import ROLES, RUNNING_TEXT, Role

TOKENIZER = tiny.byte_level_tokenizer()
SYSTEM = {"role": "system", "content": tiny.text(2, seed=9)}
# It drops earlier reasoning, and takes no tool's result without a call if `strict` is set.
REASONING = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if STRICT and m.role == 'tool' and not loop.previtem.tool_calls %}"
    "{{ raise_exception('no call') }}{% endif %}"
    "{% if m.role == 'assistant' and loop.last %}[{{ m.reasoning_content }}]{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{{ m.content }}</s>\n{% endfor %}"
)


def chat(number, turns=1):
    messages = [SYSTEM]
    for turn in range(turns):
        answer = f"{number} {tiny.text(1, 7 * number + turn).strip()}"
        messages += [
            {"role": "user", "content": f"#{number}# {turn}?"},
            {"role": "assistant", "content": answer},
        ]
    return messages


def save(path, chats):
    path.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))
    return path


def read(path, counts=(6, 4, 4), length=48, tokenizer=TOKENIZER, seed=0):
    return read_splits(
        DataSpec(str(path), None, None, *counts, length, seed), RUNNING_TEXT, tokenizer, None
    )


def texts(rows, role=None):
    chosen = rows[ROLES] != Role.PADDING if role is None else rows[ROLES] == role
    return [TOKENIZER.decode(ids[own]) for ids, own in zip(rows["input_ids"], chosen, strict=True)]


def numbers(rows):
    return [int(re.search(r"#(\d+)#", text)[1]) for text in texts(rows)]


def test_whole_conversations_are_drawn_from_all_the_files(tmp_path, monkeypatch):
    for name, part in (("a", range(1500)), ("b", range(1500, 3000))):
        save(tmp_path / f"{name}.jsonl", (chat(n, 1 + n % 2) for n in part))
    splits = read(tmp_path)
    taken = [number for rows in splits.rows.values() for number in numbers(rows)]
    assert len(set(taken)) == len(taken)
    assert min(taken) < 750 < 2250 < max(taken)
    assert splits.notes == []
    for rows in splits.rows.values():
        for number, text, scored in zip(
            numbers(rows), texts(rows), texts(rows, Role.SCORED), strict=True
        ):
            turns = chat(number, 1 + number % 2)
            assert text == TOKENIZER.apply_chat_template(turns, tokenize=False)
            answers = "".join(f"{turn['content']}</s>" for turn in turns[2::2])
            assert scored.replace(" ", "") == answers.replace(" ", "")
    new = [t for rows in splits.rows.values() for t in texts(rows, Role.CONTEXT)]
    assert sum(SYSTEM["content"] in text for text in new) == 1
    assert read(tmp_path, seed=1).digest() != splits.digest()
    monkeypatch.setattr(documents, "_FIRST_DRAW", 2)  # so that it takes several passes
    assert read(tmp_path).digest() == splits.digest()


def test_a_conversation_that_was_logged_as_it_grew_is_taken_once(tmp_path):
    splits = read(save(tmp_path / "a.jsonl", (chat(n // 3, 1 + n % 3) for n in range(48))))
    taken = [number for rows in splits.rows.values() for number in numbers(rows)]
    assert len(set(taken)) == len(taken) >= 12
    assert any("starts with another" in note for note in splits.notes)


@pytest.mark.parametrize("strict", ["false", "true"])
def test_reasoning_and_tool_calls_are_the_assistants(tmp_path, strict):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = REASONING.replace("STRICT", strict)
    call = {"function": {"name": "add", "arguments": {"x": 7}}}
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "R"},
        {"role": "assistant", "reasoning_content": "T", "content": "A"},
    ]
    splits = read(save(tmp_path / "a.jsonl", [turns]), (1, 0, 0), 16, tokenizer)
    assert texts(splits.rows["fit"], Role.SCORED) == ['add{"x": 7}</s>T]A</s>']


def test_what_is_cut_short_or_not_weighted_is_said(tmp_path):
    path = tmp_path / "a.jsonl"
    long = read(save(path, (chat(n, 9) for n in range(20))), length=16)
    assert long.notes == ["The data: conversations are cut after 128 tokens."]
    assert lengths(long.rows["fit"]).tolist() == [128] * 4
    assert "no turn of the assistant" in read(save(path, (chat(n)[:2] for n in range(99)))).notes[0]
    short = read(save(path, map(chat, range(14))), length=80)
    assert "every split is smaller" in short.notes[0]
    assert [len(rows[ROLES]) for rows in short.rows.values()] == [6, 4, 4]
    with pytest.raises(UserError, match="in 5 conversations, and 672 in at least 6"):
        read(save(path, map(chat, range(5))))
    save(path, map(chat, range(40)))
    (tmp_path / "b.txt").write_text(tiny.text(), "utf-8")
    assert "read as text" in read(tmp_path).notes[0]


def test_the_error_of_uneven_rows_is_that_of_the_mean_over_tokens():
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor([1] * 20 + [50] * 20)
    row = torch.arange(40).repeat_interleave(sizes)
    draws = [torch.randn(40, generator=generator)[row] for _ in range(400)]
    errors = torch.tensor([Divergence(*[kl] * 6, row).standard_error(kl) for kl in draws])
    assert float(errors.mean()) == pytest.approx(float(torch.stack(draws).mean(1).std()), rel=0.1)


def test_a_job_measures_the_assistant_and_counts_the_system_prompt_once(project, tmp_path):
    project.text = save(tmp_path / "log.jsonl", (chat(n, 1 + n % 2) for n in range(99)))
    job = project.open("search.trials=1", "evaluate.quote=true")
    (results,) = run_chain(job)
    metrics, calibrated = results.metrics(), results.calibrated
    load = transformers.AutoModelForCausalLM.from_pretrained
    original = load(project.model, dtype=torch.float32)
    exported = load(job.target.export(results.folders["quantize"]), dtype=torch.float32)
    rows, kls = job.data.splits.rows["report"], []
    for ids, roles, size in zip(rows["input_ids"], rows[ROLES], lengths(rows), strict=True):
        p, q = (m(ids[None, :size]).logits[0, :-1].log_softmax(-1) for m in (original, exported))
        kls.append((p.exp() * (p - q)).sum(-1).detach()[roles[1:size] == Role.SCORED])
    assert metrics["assistant_tokens"] == len(torch.cat(kls))
    assert metrics["kl"] == pytest.approx(float(torch.cat(kls).mean()), rel=1e-3)
    worst = results.summary("evaluate")["worst_tokens"]
    assert all(token["next"] in "".join(texts(rows, Role.SCORED)) for token in worst)

    # The first block's inputs depend on their own token alone, so repeats may hold any.
    def hessian(role):
        batches = [
            batch | {"input_ids": batch["input_ids"].masked_fill(batch[ROLES] == role, 5)}
            for batch in calibrated.batches.fit
        ]
        calibration = replace(calibrated.rounder.calibration, batches=batches, hessians=None)
        layers = calibrated.original.blocks[0].layers[:1]
        found = inputs_of(calibrated.original, job.placement, calibration, layers, "", mix=0)
        return next(found)[0][0].hessian

    assert torch.allclose(hessian(-1), hessian(Role.REPEATED))
    assert not torch.allclose(hessian(-1), hessian(Role.CONTEXT))


@pytest.mark.slow
def test_the_report_and_compare_say_whose_tokens_were_scored(project, tmp_path):
    project.text = save(tmp_path / "log.jsonl", map(chat, range(99)))
    count = project.compress("target=native", "quantize.activations=static")["assistant_tokens"]
    run_compare(project.config(), [str(project.output / "model")])
    report, page = (
        (project.output / f"{x}.html").read_text("utf-8") for x in ("report", "compare")
    )
    assert "On the assistant&#39;s tokens it has KL" in report
    assert f"the assistant&#39;s {count} tokens" in page


@pytest.mark.slow
def test_the_users_prompts_are_answered_only_where_quoting_is_allowed(
    project, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluate, "_ASKED_TOKENS", 8)
    (lines := tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfzq one\r\n\r\n<b>zq two\r\n")
    with pytest.raises(UserError, match=r"evaluate\.quote=true"):
        project.compress(f"evaluate.prompts={lines}")
    with pytest.raises(UserError, match="names no file"):
        project.compress("evaluate.prompts=absent.txt", "evaluate.quote=true")
    project.compress(f"evaluate.prompts={lines}", "evaluate.quote=true")
    report = (project.output / "report.html").read_text("utf-8")
    assert "<td>zq one</td>" in report
    assert "<td>&lt;b&gt;zq two</td>" in report
    files = [file for file in project.output.rglob("*") if file.is_file()]
    assert [file.name for file in files if b"zq one" in file.read_bytes()] == ["report.html"]
    assert str(lines) not in report

    log = save(tmp_path / "log.jsonl", [chat(3, 2)])
    asked = (f"evaluate.prompts={log}", "evaluate.quote=true", project.streaming_limit())
    (sample,) = run_chain(project.open(*asked))[0].summary("evaluate")["generations"]
    assert sample["prompt"] == TOKENIZER.apply_chat_template(chat(3, 2)[:-1], tokenize=False)
    stock = transformers.AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float32)
    ids = TOKENIZER(sample["prompt"], return_tensors="pt").input_ids
    written = stock.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert sample["original"].startswith(TOKENIZER.decode(written).rstrip("\ufffd"))
