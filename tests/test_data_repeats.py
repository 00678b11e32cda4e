"""No text of one split recurs in another, and text without repeats is cut as it stands."""

import json
import random
import re
import textwrap

import pytest
import torch
import transformers
from support import tiny

from pipeline.data.splits import DataSpec, read_splits
from pipeline.support.errors import UserError
from pipeline.support.kinds import ANSWERED_TEXTS, LABELLED_TEXTS, QUERIES, RUNNING_TEXT, SENTENCES

TOKENIZER = tiny.byte_level_tokenizer()
TOKENIZER.pad_token = "<|end|>"
NOTES, OTHER = "Notes\n\n" + tiny.text(12, seed=1) + "\nThe end\n", tiny.text(seed=2)
COPIES = {
    "same": NOTES,
    "crlf": "\ufeff" + NOTES.replace("\n", "\r\n"),
    "narrow": textwrap.fill(NOTES, 12),
    "wide": textwrap.fill(NOTES, 200),
    "one line": " ".join(NOTES.split()),
    "retyped": NOTES.upper().replace("'", "’").replace("\n", "  \n\n"),
}


def read(path, report=None, kind=RUNNING_TEXT, counts=(8, 4, 8), **options):
    options = DataSpec(str(path), report and str(report), None, *counts, 48, 0, **options)
    return read_splits(options, kind, TOKENIZER, transformers.BertConfig())


def ids_of(splits):
    return torch.cat([rows["input_ids"].flatten() for rows in splits.rows.values()]).tolist()


def folder(path, *texts):
    path.mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        (path / f"{number}.txt").write_bytes(text.encode())
    return path


@pytest.mark.parametrize("text", [OTHER, " ".join(OTHER.split()), OTHER.replace("\n", "\n\n---\n")])
def test_text_without_repeats_is_cut_as_it_stands(tmp_path, text):
    splits = read(folder(tmp_path, text), counts=(100, 20, 20))
    assert ids_of(splits) == TOKENIZER(text).input_ids[: 140 * 48]
    assert not splits.notes


@pytest.mark.parametrize(
    "kind", [RUNNING_TEXT, LABELLED_TEXTS, QUERIES], ids=lambda kind: kind.name
)
@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_changes_no_row(tmp_path, copy, kind):
    splits = read(folder(tmp_path / "a", NOTES, COPIES[copy], OTHER), kind=kind)
    assert ids_of(splits) == ids_of(read(folder(tmp_path / "b", NOTES, OTHER), kind=kind))
    assert any("repeats are passed over" in note for note in splits.notes)


@pytest.mark.parametrize("text", [NOTES * 9, " ".join(NOTES.split() * 9), "word " * 9999])
def test_text_that_is_long_enough_only_with_its_repeats_is_refused(tmp_path, text):
    with pytest.raises(UserError, match=r"(?s)tokens, and 20 rows.*repeats are passed over"):
        read(folder(tmp_path, text))


@pytest.mark.parametrize("line", ["#{}# the river and the stone", "#{}# 河边的石头在花园里面很亮"])
def test_shuffled_lines_are_known(tmp_path, line):
    lines = [line.format(number) + "\n" for number in range(200)]
    shuffled = random.Random(0).sample(lines[:12], 12)
    splits = read(folder(tmp_path, "".join(lines[:12] + shuffled + lines[12:])))
    numbers = re.findall(r"#(\d+)#", TOKENIZER.decode(ids_of(splits)))
    assert len(set(numbers)) == len(numbers) > 12


def test_a_row_that_is_a_near_copy_is_passed_over_and_a_shared_prompt_is_not(tmp_path):
    path, texts = tmp_path / "a.json", [tiny.text(6, seed) for seed in range(30)]
    path.write_text(json.dumps(texts))
    expected = ids_of(read(path))
    path.write_text(json.dumps([texts[0], f"Re: {textwrap.fill(texts[0])}", *texts[1:]]))
    assert ids_of(read(path)) == expected
    path.write_text(json.dumps([{"system": NOTES, "prompt": "Q", "output": n} for n in range(9)]))
    assert not any("passed over" in note for note in read(path).notes)


def test_a_prompt_does_not_hide_a_repeat_from_the_report_split(tmp_path):
    lines = [f"#{number}# the river and the stone\n" for number in range(100, 130)]
    first, second = (
        folder(tmp_path / "a", "".join(lines)),
        folder(tmp_path / "b", "".join(lines[1:])),
    )
    splits = read(first, second, SENTENCES, prompts=("query: ", "passage: "))
    numbers = re.findall(r"#(\d+)#", TOKENIZER.decode(ids_of(splits)))
    assert len(set(numbers)) == len(numbers) == 20


@pytest.mark.parametrize(
    "text", ["\n" * 5000, " \t\r\n" * 5000, "word\n" + "\n" * 5000, "-\n" * 5000]
)
def test_a_file_without_words_is_refused(tmp_path, text):
    with pytest.raises(UserError, match="holds no words"):
        read(folder(tmp_path, text))


@pytest.mark.parametrize(
    "kind", [LABELLED_TEXTS, QUERIES, ANSWERED_TEXTS, RUNNING_TEXT], ids=lambda kind: kind.name
)
def test_a_long_row_is_cut_before_it_is_tokenized(tmp_path, kind, monkeypatch):
    texts = [tiny.text(4000, seed=3), *OTHER.splitlines()]
    (tmp_path / "a.json").write_text(json.dumps([{"text": t, "summary": t} for t in texts]))
    sizes, encode = [], type(TOKENIZER).__call__

    def measuring(self, *args, **options):
        sizes.append(len(str([args, options])))
        return encode(self, *args, **options)

    monkeypatch.setattr(type(TOKENIZER), "__call__", measuring)
    first = read(tmp_path / "a.json", kind=kind).rows["fit"]["input_ids"][0]
    assert max(sizes) < len(texts[0]) / 10
    assert texts[0][:40] in TOKENIZER.decode(first)
