"""Notes are published, and the description is logged. Only `example` quotes the data."""

import json

import pytest
import transformers
from support import tiny

from pipeline.data.splits import DataSpec, read_splits
from pipeline.support.errors import UserError
from pipeline.support.kinds import LABELLED_TEXTS, RUNNING_TEXT

TOKENIZER = tiny.byte_level_tokenizer()
TOKENIZER.pad_token = "<|end|>"
LINES = [line for line in tiny.text(80).splitlines() if line.count(" ") > 4]


def read(path, kind=RUNNING_TEXT, column=None, tokenizer=TOKENIZER):
    options = DataSpec(str(path), None, column, 6, 2, 4, length=48, seed=0)
    return read_splits(options, kind, tokenizer, transformers.BertConfig())


def said(path, **options):
    try:
        splits = read(path, **options)
    except UserError as error:
        return str(error).lower()
    return " ".join([splits.description, *splits.notes]).lower()


def test_names_are_logged_and_counted_and_only_the_example_quotes(tmp_path):
    rows = "".join(f"secret {line},7,secretlabel\n" for line in LINES)
    (tmp_path / "patients.csv").write_text(f"text,diagnosis,label\n{rows}", "utf-8")
    (tmp_path / "scans.zip").touch()
    splits = read(tmp_path, LABELLED_TEXTS)
    assert splits.notes[:2] == ["The data: files not read: 1.", "The data: fields not used: 1."]
    for name in ("patients.csv", "scans.zip", "diagnosis", str(tmp_path)):
        assert name in splits.description
        assert name not in " ".join(splits.notes)
    assert "secret" not in " ".join([splits.description, *splits.notes])
    assert f"secret {LINES[0][:9]}" in splits.example
    assert "secretlabel" in splits.example


@pytest.mark.parametrize("column", [None, "secrets"])
@pytest.mark.parametrize(
    "first",
    [
        "secret@example.com,4111,Secret help",
        "secret,secret2,secret3",
        "Secret Smith,x,Secret help",
        "secret@example.com,question,Secret help",
        "x,y,A secret that is a whole sentence.",
    ],
)
def test_a_first_row_is_not_quoted_as_a_header(tmp_path, first, column):
    rows = "".join(f"someone,other,{line}\n" for line in LINES)
    (tmp_path / "a.csv").write_text(f"{first}\n{rows}", "utf-8")
    assert "secret" not in said(tmp_path / "a.csv", column=column).replace("'secrets'", "")


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"secret@example.com": "one text", "Secret Smith": "another text"}),
        json.dumps({"messages": [{"role": "secret", "content": "secret"}]}),
        '{"text": secret}',
    ],
)
def test_a_refusal_does_not_quote_the_row(tmp_path, content):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Unknown role ' + messages[0].role) }}"
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError) as refusal:
        read(tmp_path / "a.json", tokenizer=tokenizer)
    assert "secret" not in str(refusal.value).lower()
