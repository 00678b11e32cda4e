"""Files as people and their tools save them give their rows, or a message that names the cause."""

import json

import pandas as pd
import pytest
from support import tiny

from pipeline.data import records
from pipeline.data.documents import documents
from pipeline.data.sources import open_source
from pipeline.data.text import text_rows
from pipeline.support.errors import UserError
from pipeline.support.kinds import RUNNING_TEXT

TOKENIZER = tiny.byte_level_tokenizer()
TEXTS = ['She said "café"; no, more', "two\nlines\there", "plain words"]
CHINESE = ["今天天气很好。", "我们去公园散步吧", "河边有很多石头"]
TURNS = [{"role": "user", "content": 'It\'s "Q"'}, {"role": "assistant", "content": "A"}]
CHAT = '<s>user: It\'s "Q"</s><s>assistant: A</s>'


def texts_in(path, content=None, column=None, tokenizer=TOKENIZER):
    if content is not None:
        path.write_bytes(content.encode())
    source = open_source(str(path), column)
    return [document.text for document in documents(source, RUNNING_TEXT, tokenizer)]


@pytest.mark.parametrize("name", ["text", "body"])
@pytest.mark.parametrize("index", [[0, 1, 2], ["a", "b", "c"]])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_pandas_json_gives_its_rows(tmp_path, orient, index, name):
    frame = pd.DataFrame({"id": [7, None, 9], name: TEXTS}, index)
    assert texts_in(tmp_path / "a.json", frame.to_json(orient=orient)) == TEXTS


@pytest.mark.parametrize(
    "content",
    [pd.Series(TEXTS).to_json(), json.dumps({"text": TEXTS, "label": [0, 1, 0]})],
)
def test_a_series_or_lists_of_cells_give_their_rows(tmp_path, content):
    assert texts_in(tmp_path / "a.json", content) == TEXTS


@pytest.mark.parametrize("name", ["messages", "chosen", "dialog"])
def test_turns_that_pandas_printed_are_a_chat(tmp_path, name):
    frame = pd.DataFrame({name: [TURNS] * 2})
    assert texts_in(tmp_path / "a.csv", frame.to_csv()) == [CHAT] * 2
    assert texts_in(tmp_path / "a.json", frame.to_json()) == [CHAT] * 2
    frame.to_parquet(tmp_path / "a.parquet")  # after which the turns print as an array
    with pytest.raises(UserError, match=r"turns that cannot be parsed.*JSON Lines"):
        texts_in(tmp_path / "a.csv", pd.read_parquet(tmp_path / "a.parquet").to_csv())


FRAME = pd.DataFrame({"text": TEXTS, "id": range(3)})


@pytest.mark.parametrize("name", ["a.txt", "a", "a.jsonlines", "a.csv"])
@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_json(orient="records", indent=2),
        FRAME.to_csv(),
        FRAME.to_csv(sep="\t", index=False),
    ],
    ids=["lines", "array", "csv", "tsv"],
)
def test_a_table_is_known_under_another_name(tmp_path, name, content):
    assert texts_in(tmp_path / name, content) == TEXTS


@pytest.mark.parametrize(
    "text",
    ['{"a": 1} is an object.\n', '["Sic"] he wrote\n', "[1] A book\n", "Text, context\nand more\n"],
)
def test_prose_that_starts_like_a_table_is_prose(tmp_path, text):
    assert "".join(texts_in(tmp_path / "a.txt", text)) == text


@pytest.mark.parametrize("header", ["", "内容\n", "review\n"])
def test_prose_needs_no_spaces(tmp_path, header):
    assert texts_in(tmp_path / "a.csv", header + "\n".join(CHINESE)) == CHINESE
    rows = "".join(f"{number},好评,{text}\n" for number, text in enumerate(CHINESE))
    assert texts_in(tmp_path / "a.csv", (header and f"id,kind,{header}") + rows) == CHINESE


@pytest.mark.parametrize(
    "content",
    [
        "a@example.com,4111,Please help\nb@example.com,4112,Thanks\nc@example.com,4113,Not yet\n",
        "a@example.com,question,Please help\nb,question,Thanks\nc,praise,Not yet\n",
        "Ann,open,Please help\nBob,open,Thanks\nCy,shut,Not yet\n",
        "when,body\n2024-01-01 10:00,Please help\n2024-01-01 11:00,Thanks\n,Not yet\n",
        "id,text\n1,Please help\nid,text\n2,Thanks\n3\n4,Not yet\n",
    ],
)
def test_no_row_is_taken_for_a_header_nor_a_header_for_a_row(tmp_path, content):
    assert texts_in(tmp_path / "a.csv", content) == ["Please help", "Thanks", "Not yet"]


@pytest.mark.parametrize("top", ["text", "Sales report\n\ntext", "```csv\ntext", "review"])
@pytest.mark.parametrize("cell", ['"One, two"', "One, two"])
def test_a_lone_column_may_have_a_title_and_bare_commas(tmp_path, top, cell):
    content = f"{top}\nplain words\n{cell}\nthe end\n"
    assert texts_in(tmp_path / "a.csv", content) == ["plain words", "One, two", "the end"]


def test_tool_calls_in_parquet_keep_their_own_arguments(tmp_path):
    functions = [{"name": "add", "arguments": {"x": 7}}, {"name": "find", "arguments": {"q": "a"}}]
    calls = [{"role": "assistant", "tool_calls": [{"function": f}]} for f in functions]
    rows = [{"messages": [TURNS[0], call]} for call in calls]
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = (
        "{{ messages[0].content[:2] }}{{ messages[1].tool_calls[0].function.arguments | tojson }}"
    )
    assert texts_in(tmp_path / "a.parquet", tokenizer=tokenizer) == ['It{"x": 7}', 'It{"q": "a"}']


@pytest.mark.parametrize("turn", [{"text": "Q"}, {"content": " "}, {"content": [{"audio": "a"}]}])
def test_chats_that_say_nothing_are_not_text(tmp_path, turn):
    row = {"messages": [{"role": "system", "content": "Be kind."}, {"role": "user"} | turn]}
    assert texts_in(tmp_path / "a.jsonl", f"{json.dumps(row)}\n" * 99) == []
    with pytest.raises(UserError, match="holds 0 tokens"):
        text_rows(tmp_path / "a.jsonl", TOKENIZER, 2, 16)


def test_a_template_that_drops_every_turn_is_refused(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}{{ m.content.text }}{% endfor %}"
    with pytest.raises(UserError, match="leaves out all that the turns"):
        texts_in(tmp_path / "a.jsonl", json.dumps(TURNS), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a b"}\n{"id": 2}', "Row 2 .*which column.*are: id"),
        ("a.csv", "text,Text\na b,c d\n", "two columns named text"),
        ("a.jsonl", '{"id": 1, "text": {"en": "a b"}}', "objects.*where a text should be"),
        ("a.json", '{"conversations": [{"id": 1}, {"id": 2}]}', "objects.*where a text should be"),
        ("a.csv", "text\n" + "a b " * 50_000, "past the limit"),
        ("a.tsv", "text\tid\n" + "a b " * 50_000 + "\t1", "past the limit"),
        ("a.jsonl", json.dumps({"text": "a b " * 50_000}), "past the limit"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 100_000)
    with pytest.raises(UserError, match=message):
        texts_in(tmp_path / name, content)


@pytest.mark.parametrize("chunk", [48, 100, 333, 1000])
@pytest.mark.parametrize("layout", ["lines", "array", "wrapped"])
def test_json_rows_do_not_depend_on_where_reading_pauses(tmp_path, monkeypatch, layout, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    rows = [
        {"text": f"😀 \\ud83d {line}", "n": [1.5, 10**20]} for line in tiny.text(60).split("\n")
    ]
    rows += [TURNS, "last"]
    whole = json.dumps({"data": rows, "version": 1} if layout == "wrapped" else rows)
    content = "\n".join(map(json.dumps, rows)) if layout == "lines" else whole
    (tmp_path / "a.json").write_text(content)
    assert list(records.rows_of(tmp_path / "a.json", ["text"])) == rows
