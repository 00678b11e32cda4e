import csv
import gzip
import io
import json
import shutil
import tracemalloc

import huggingface_hub
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
from safetensors.torch import save_file

from pipeline.data.documents import documents
from pipeline.data.places import locate
from pipeline.data.text import text_rows
from pipeline.errors import UserError
from pipeline.stages import calibrate
from pipeline.tensorfiles import load_tensors

TOKENIZER = tiny.byte_level_tokenizer()


def rows_of(tmp_path, content, rows=6, length=16, tokenizer=TOKENIZER):
    (tmp_path / "text.txt").write_bytes(content)
    return text_rows(tmp_path / "text.txt", tokenizer, rows, length)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_uneven_lines_all_count_however_the_file_is_saved(tmp_path, encoding, newline):
    found = rows_of(tmp_path, tiny.text().replace("\n", newline).encode(encoding))
    assert found.flatten().tolist() == TOKENIZER(tiny.text()).input_ids[:96]


def test_each_row_has_exactly_one_start_token(tmp_path):
    content = "".join(f"<s>{line}\n" for line in tiny.text().splitlines()).encode()
    found = rows_of(tmp_path, content, tokenizer=tiny.byte_level_tokenizer(bos=True))
    assert found[:, 0].eq(0).all()
    assert found[:, 1:].ne(0).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds 0 tokens"),
        (b"a\nb\n", "holds 4 tokens.*need 96"),
        (tiny.text().encode("utf-16-le"), "UTF-8"),
        ("café ".encode("cp1252") * 99, "UTF-8"),
    ],
)
def test_unusable_text_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, content)


def test_a_stray_nul_is_no_reason_to_refuse(tmp_path):
    assert rows_of(tmp_path, b"a\0" + tiny.text().encode()).shape == (6, 16)


def test_only_the_start_of_a_long_file_is_read(tmp_path):
    assert rows_of(tmp_path, tiny.text(4000).encode() + b"\xff\xfe").shape == (6, 16)


TEXTS = ['She said "café, 東京"; no more', "two\nlines\there", "plain words"]
ROWS = [{"id": number, "Text": text} for number, text in enumerate(TEXTS)]


def separated(delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(
        [ROWS[0], *(row.values() for row in ROWS)]
    )
    return buffer.getvalue()


SAVED = {
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "array.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "strings.json": json.dumps(TEXTS),
    "comma.csv": separated(","),
    "semicolon.csv": "\n" + separated(";") + ";\n",
    "titled.csv": "My texts\n\n" + separated(","),
    "tabs.tsv": separated("\t"),
}


def texts_in(place, column=None, tokenizer=TOKENIZER):
    return [document.text for document in documents(place, tokenizer, column)]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_gives_its_texts_however_it_is_saved(tmp_path, name):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        content = SAVED[name].replace("\n", newline).encode(encoding)
        (tmp_path / name).write_bytes(content)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(content))
        assert texts_in(tmp_path / name) == texts_in(tmp_path / f"{name}.gz") == TEXTS


def test_a_stray_quote_in_tsv_is_a_character(tmp_path):
    texts = ['"Hello," he said', '"unclosed and', "plain words", 'a 5" nail']
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert texts_in(tmp_path / "a.tsv") == texts


def test_parquet_folders_and_data_sets(tmp_path, monkeypatch):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "train.parquet")
    (tmp_path / "README.md").write_text("not data")
    assert texts_in(tmp_path) == TEXTS

    files = ["README.md", "en/test.parquet", "en/train.parquet", "de/train.parquet"]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    served = {"en/train.parquet": tmp_path / "train.parquet"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **__: served[file])
    assert texts_in(locate("owner/set:en")) == TEXTS
    with pytest.raises(UserError, match="does not serve it"):
        locate("owner/set:fr")

    saved, table = tmp_path / "saved", pa.Table.from_pylist(ROWS)
    for split, rows in (("test", table[:1]), ("train", table)):
        (saved / split).mkdir(parents=True)
        (saved / split / "state.json").write_text("{}")
        with pa.ipc.new_stream(saved / split / "data-00000-of-00001.arrow", table.schema) as file:
            file.write(rows)
    (saved / "dataset_dict.json").write_text("{}")
    assert texts_in(saved) == TEXTS


def test_chat_rows_go_through_the_models_template(tmp_path):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    share_gpt = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]
    path, tokenizer = tmp_path / "chat.jsonl", tiny.byte_level_tokenizer(bos=True)
    for row in ({"messages": turns}, {"id": "a b", "conversations": share_gpt}, turns):
        path.write_text(f"{json.dumps(row)}\n" * 20)
        assert texts_in(path) == ["<s>user: hi</s><s>assistant: yes</s>"] * 20
    assert text_rows(path, tokenizer, 2, 16)[:, :2].eq(0).tolist() == [[True, False]] * 2
    tokenizer.chat_template = None
    with pytest.raises(UserError, match="no chat template"):
        texts_in(path, tokenizer=tokenizer)


def test_token_ids_are_read_from_arrays_and_pickles_are_not(tmp_path):
    ids = torch.arange(96).view(4, 24)
    np.save(tmp_path / "ids.npy", ids.numpy().astype(">u2"))
    save_file({"input_ids": ids}, tmp_path / "ids.safetensors")
    for name in ("ids.npy", "ids.safetensors"):
        assert torch.equal(text_rows(tmp_path / name, TOKENIZER, 6, 16), ids.view(6, 16))
    np.save(tmp_path / "ids.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(UserError, match="not an array of numbers"):
        text_rows(tmp_path / "ids.npy", TOKENIZER, 6, 16)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "left,right\na b,c d\n", "columns are: left, right"),
        ("a.csv", "id,text\n1,a b\n2,a, b\n", "row 2.*must be quoted"),
        ("a.jsonl", '{"text": "a b"}\n{"text": ', "Row 2"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '[{"text": "a b"}, {"text": "c d"}', "ends before"),
        ("a.parquet", "PAR1 half", "damaged"),
        ("a.pkl", "anything", "not text"),
    ],
    ids=range(7),
)
def test_a_broken_table_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        texts_in(tmp_path / name)


@pytest.mark.parametrize("name", ["big.json", "big.csv", "big.txt"])
def test_a_large_file_costs_only_what_is_taken(tmp_path, name):
    row = {"big.json": '"some plain words",', "big.csv": "some plain words\n"}.get(name, "words ")
    head = {"big.json": "[", "big.csv": "text\n"}.get(name, "")
    (tmp_path / name).write_text(head + row * 2_000_000)
    tracemalloc.start()
    text_rows(tmp_path / name, TOKENIZER, 6, 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


def test_the_report_split_can_have_data_of_its_own(project, tmp_path):
    project.text = shutil.copy(project.text, tmp_path / "mes données.txt")
    (tmp_path / "other.txt").write_text(tiny.text(seed=5), "utf-8")
    found = calibrate.reference(
        project.open(f"data.report_path={tmp_path / 'other.txt'}"), "report"
    )
    assert found.ids.flatten().tolist() == TOKENIZER(tiny.text(seed=5)).input_ids[: 4 * 48]


@pytest.mark.parametrize("sampled", [True, False])
def test_the_three_splits_share_no_row(project, sampled):
    run = project.open(*["data.path=null"] * sampled)
    splits = load_tensors(calibrate.execute(run) / calibrate.TOKENS)
    assert {k: len(v) for k, v in splits.items()} == {"fit": 12, "search": 4, "report": 4}
    assert len(torch.cat(list(splits.values())).unique(dim=0)) == 20


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sampled_text_follows_the_models_own_distribution(project, precision):
    run = project.open(
        "data.path=null", "data.report_samples=40", f"calibrate.precision={precision}"
    )
    reference = calibrate.reference(run, "report")
    logs = torch.stack([reference.log_probabilities(row, slice(0, -1)) for row in range(40)])
    surprise = -logs.gather(2, reference.ids[:, 1:, None]).mean()
    entropy = -(logs.exp() * logs).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.06)
