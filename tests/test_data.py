import csv
import gzip
import hashlib
import io
import json
import logging
import re
import shutil
import tracemalloc
from itertools import islice

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import tiny
from tokenizers import processors
from transformers import AutoModelForCausalLM

from pipeline.data.documents import documents
from pipeline.data.places import data_digest, data_files
from pipeline.data.prompts import prompts
from pipeline.data.sources import open_source
from pipeline.data.splits import DataSpec, read_report_split, read_splits
from pipeline.data.text import text_rows
from pipeline.engine import steps
from pipeline.support.errors import UserError
from pipeline.support.files import digest, file_digest
from pipeline.support.kinds import ANSWERED_TEXTS, LABELLED_IMAGES, LABELLED_TEXTS, RUNNING_TEXT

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
    "padded.csv": "My texts,\nExported:,2024\n" + separated(","),
    "tabs.tsv": separated("\t"),
}


def texts_in(place, column=None, tokenizer=TOKENIZER):
    source = open_source(str(place), column)
    return [document.text for document in documents(source, RUNNING_TEXT, tokenizer)]


def save_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read(path, report_path=None, kind=RUNNING_TEXT, preprocessor=TOKENIZER, report_samples=4):
    paths = [place and str(place) for place in (path, report_path)]
    options = DataSpec(*paths, None, 6, 2, report_samples, length=48, seed=0)
    return read_splits(options, kind, preprocessor, transformers.BertConfig())


def pair_tokenizer():
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.model_input_names = (
        "<|end|>",
        ["input_ids", "token_type_ids", "attention_mask"],
    )
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A", pair="$A </s> $B:1", special_tokens=[("</s>", 1)]
    )
    return tokenizer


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


def test_parquet_folders_and_data_sets(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "train.parquet")
    (tmp_path / "README.md").write_text("not data")
    assert texts_in(tmp_path) == TEXTS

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
        ("a.csv", "id,text\n1,a b\n2,a, b\n", "line 3.*must be quoted"),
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


def test_a_large_wrapped_list_is_read_a_row_at_a_time(tmp_path):
    head = '{"about": {"items": [1]}, "data": ['
    rows = "".join(f'{{"text": "row {n} \\udc00", "score": NaN}},' for n in range(50_000))
    with (tmp_path / "big.json").open("w") as file:
        file.writelines([head, *[rows] * 40, '"last"], "version": 1}'])  # 80 MB
    assert TOKENIZER.decode(text_rows(tmp_path / "big.json", TOKENIZER, 6, 16)[0]).startswith(
        "row 0 ?"
    )
    (tmp_path / "big.json").write_text(f'{head}{rows}"last"], "version": 1}}')
    assert texts_in(tmp_path / "big.json")[49_999:] == ["row 49999 ?", "last"]


@pytest.mark.parametrize("name", ["rows.arrow", "rows.feather"])
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_both_arrow_formats_are_read(tmp_path, name, writer):
    table = pa.Table.from_pylist(ROWS)
    with writer(tmp_path / name, table.schema) as file:
        file.write_table(table, max_chunksize=2)
    assert texts_in(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    "header", ["id,kind,body", "id,target,body", "id,kind,body,", "Title\nid,kind,review body"]
)
def test_a_cell_is_not_taken_for_the_header(tmp_path, header):
    (tmp_path / "a.csv").write_text(f'{header}\na,code,first row\nb,text,"second, row"\n')
    assert texts_in(tmp_path / "a.csv") == ["first row", "second, row"]


@pytest.mark.parametrize("manifest", ["file,about\na.txt,the first one\n", "id,words\n1,2\n"])
def test_a_manifest_does_not_hide_the_texts(tmp_path, manifest):
    (tmp_path / "manifest.csv").write_text(manifest)
    (tmp_path / "a.txt").write_text(tiny.text(), "utf-8")
    save_rows(tmp_path / "b.jsonl", ["a row"])
    assert "".join(texts_in(tmp_path)) == tiny.text() + "a row"
    assert read(tmp_path).notes == ["The data: files not read: 1."]
    assert f"files not read: {tmp_path / 'manifest.csv'}" in read(tmp_path).description


USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, "user: Q|assistant: A"),
        ({"instruction": "Q", "input": "I", "output": "A"}, "user: Q\n\nI|assistant: A"),
        ({"instruction": "Q", "context": "I", "response": "A"}, "user: Q\n\nI|assistant: A"),
        ({"prompt": "Q", "completion": "A"}, "user: Q|assistant: A"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, "user: Q|assistant: A"),
        ({"Question": "Q", "Answer": 0}, "user: Q|assistant: 0"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "user: Q|assistant: A"),
        ({"prompt": "Q", "chosen": [USER, ASSISTANT]}, "user: Q|assistant: A"),
        ({"chosen": [USER, ASSISTANT]}, "user: Q|assistant: A"),
        ({"system": "S", "messages": [USER]}, "system: S|user: Q"),
        ({"messages": [{"role": "user", "content": ["a", {"text": "\ud83d"}]}]}, "user: a?"),
        (
            {"system": "S", "history": [["q", "a"]], "query": "Q", "response": "A"},
            "system: S|user: q|assistant: a|user: Q|assistant: A",
        ),
    ],
)
def test_a_row_is_read_whole_as_a_chat(tmp_path, row, turns):
    expected = "".join(f"<s>{turn}</s>" for turn in turns.split("|"))
    assert texts_in(save_rows(tmp_path / "a.jsonl", [row])) == [expected]


def test_without_a_template_the_fields_are_joined_and_that_is_said(tmp_path):
    rows = [{"instruction": f"Q{n}", "input": "I", "output": "A", "x\ud83d": 1} for n in range(200)]
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = None
    splits = read(save_rows(tmp_path / "a.jsonl", rows), preprocessor=tokenizer)
    assert tokenizer.decode(splits.rows["fit"]["input_ids"][0]).startswith("Q0\n\nI\n\nA\n\nQ1")
    assert "no chat template" in splits.notes[0]
    assert splits.notes[1].endswith("fields not used: 1.")


def test_tools_and_their_calls_reach_the_template(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 7}'}}
    row = {"messages": [USER, {"role": "assistant", "tool_calls": [call]}]}
    row["tools"] = json.dumps([{"name": "adder"}])
    rows = [row | {"system": f"{number}"} for number in range(99)]
    path, tokenizer = save_rows(tmp_path / "a.jsonl", rows), tiny.byte_level_tokenizer()
    assert "template ignores: tool_calls, tools" in read(path).description
    tokenizer.chat_template = (
        "{{ tools[0].name }} {% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        " {{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}{% endfor %}"
    )
    assert texts_in(path, tokenizer=tokenizer)[0] == "adder 0Q add(7)"


@pytest.mark.parametrize(
    "names",
    [
        "query document",
        "premise hypothesis",
        "sentence1 sentence2",
        "question passage",
        "question answer",
    ],
)
def test_two_texts_are_tokenized_as_a_pair(tmp_path, names):
    (first, second), tokenizer = names.split(), pair_tokenizer()
    rows = [{second: f"the river {n}\ud83d", first: "a stone", "label": n % 2} for n in range(12)]
    splits = read(save_rows(tmp_path / "a.jsonl", rows), None, LABELLED_TEXTS, tokenizer)
    expected = tokenizer("a stone", "the river 0?")
    assert 1 in expected["token_type_ids"]
    for name, ids in expected.items():
        assert splits.rows["fit"][name][0, : len(ids)].tolist() == ids
    assert splits.rows["search"]["labels"].tolist() == [0, 1]


def test_a_seq2seq_row_has_labels_only_if_it_has_an_answer(tmp_path):
    rows, tokenizer = [{"instruction": "Q", "input": f"{n}"} for n in range(12)], pair_tokenizer()
    fit = read(save_rows(tmp_path / "a.jsonl", rows), None, ANSWERED_TEXTS, tokenizer).rows["fit"]
    assert (tokenizer.decode(fit["input_ids"][0]), "labels" in fit) == ("Q\n\n0", False)
    path = save_rows(tmp_path / "a.jsonl", [row | {"output": "A\ud83d"} for row in rows])
    fit = read(path, None, ANSWERED_TEXTS, tokenizer).rows["fit"]
    assert tokenizer.decode(fit["labels"][0]) == "A?"


def test_a_hub_data_set_is_named_by_configuration_split_and_revision(tmp_path, monkeypatch):
    card = "---\nconfigs:\n"
    for language, splits in {"ab": ["dev", "test"], "en": ["test", "train"]}.items():
        card += f"- config_name: {language}\n  data_files:\n"
        for split in splits:
            save_rows(tmp_path / language / f"{split}.jsonl", [{"text": f"{language} {split}"}])
            card += f"  - split: {split}\n    path: {language}/{split}.jsonl\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    load, calls = datasets.load_dataset, []

    def load_local(name, configuration, revision, streaming):
        calls.append((name, revision, streaming))
        return load(
            str(tmp_path), configuration, streaming=True, cache_dir=str(tmp_path / ".cache")
        )

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert texts_in("owner/set:en") == ["en train"]
    assert texts_in("owner/set:ab:test@v2") == ["ab test"]
    assert calls == [("owner/set", None, True), ("owner/set", "v2", True)]
    for name, choices in {"": "'ab', 'en'", ":fr": "'ab', 'en'", ":ab": "dev, test"}.items():
        with pytest.raises(UserError, match=choices):
            texts_in(f"owner/set{name}")


def numbers_in(rows):
    return set(re.findall(r"#(\d+)#", TOKENIZER.decode(rows["input_ids"].flatten())))


@pytest.mark.parametrize("ending", ["txt", "jsonl"])
@pytest.mark.parametrize("way", ["inside", "copy", "link", "same", "overlapping", "other format"])
def test_the_report_shares_no_text_however_it_is_named(tmp_path, ending, way):
    def save(name, numbers):
        lines = [f"#{n}# the river and the stone in the garden" for n in numbers]
        if name.endswith("jsonl"):
            return save_rows(tmp_path / name, lines)
        (tmp_path / name).write_text("\n\n".join(lines))
        return tmp_path / name

    (tmp_path / "set").mkdir()
    path = train = save(f"set/train.{ending}", range(60))
    report = test = save(f"set/test.{ending}", range(100, 115))
    if way in ("inside", "copy", "link"):
        path = tmp_path / "set"
    if way == "copy":
        report = shutil.copy(test, tmp_path)
    elif way == "link":
        (report := tmp_path / test.name).symlink_to(test)
    elif way == "same":
        report = train
    elif way == "overlapping":
        report = save(f"other.{ending}", [7, 3, 200, 5, *range(201, 230)])
    elif way == "other format":
        report = save("other.txt" if ending == "jsonl" else "other.jsonl", range(2, 70))
    splits, alone = read(path, report), read(train, report_samples=2)
    for split in ("fit", "search"):
        assert torch.equal(splits.rows[split]["input_ids"], alone.rows[split]["input_ids"])
        assert not numbers_in(splits.rows[split]) & numbers_in(splits.rows["report"])
    assert numbers_in(splits.rows["report"])
    assert re.search("report split|search split also", splits.notes[0])


def test_rewrapped_text_is_known_and_a_report_with_nothing_new_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text(text := tiny.text(20), "utf-8")
    (tmp_path / "b.txt").write_text(" ".join(text[30:600].split()), "utf-8")
    with pytest.raises(UserError, match=r"(?s)holds 0 tokens.*fit or search split also holds"):
        read(tmp_path / "a.txt", tmp_path / "b.txt")


def test_images_and_arrays_are_shared_by_no_two_splits(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 48, 3), dtype=np.uint8)
    for name, ending in (("a", "png"), ("b", "bmp")):
        (tmp_path / name).mkdir()
        np.save(tmp_path / f"{name}.npy", pixels[..., 0])
        for number, image in enumerate(pixels):
            Image.fromarray(image.reshape(6, 8, 3)).save(tmp_path / name / f"{number}.{ending}")
    for kind, preprocessor, ending in (
        (LABELLED_IMAGES, transformers.ViTImageProcessorPil(size=8), ""),
        (LABELLED_TEXTS, pair_tokenizer(), ".npy"),
        (RUNNING_TEXT, TOKENIZER, ".npy"),
    ):
        splits = read(tmp_path / f"a{ending}", tmp_path / f"b{ending}", kind, preprocessor)
        rows = torch.cat([next(iter(fields.values())) for fields in splits.rows.values()])
        assert len(rows.unique(dim=0)) == 12


def test_repeated_rows_are_passed_over(tmp_path):
    rows = [f"#{n // 3}# the river and the stone in the garden" for n in range(300)]
    splits = read(save_rows(tmp_path / "a.jsonl", rows + rows))
    assert TOKENIZER.decode(splits.rows["fit"]["input_ids"].flatten()).count("#1#") == 1
    with pytest.raises(UserError, match=r"(?s)holds \d\d tokens.*repeats are passed over"):
        read(save_rows(tmp_path / "a.jsonl", rows[:3] * 99))


def test_the_report_split_can_have_data_of_its_own(project, tmp_path):
    (other := tmp_path / "mes données.txt").write_text(tiny.text(seed=5), "utf-8")
    options = DataSpec(None, str(other), None, 6, 2, 4, length=48, seed=0)
    alone = read_report_split(options, RUNNING_TEXT, TOKENIZER, None)
    assert list(alone.rows) == ["report"]
    for splits in (alone, read(project.text, other), read(None, other)):
        ids = splits.rows["report"]["input_ids"]
        assert ids.flatten().tolist() == TOKENIZER(tiny.text(seed=5)).input_ids[: 4 * 48]


@pytest.mark.slow
def test_what_is_read_is_logged_and_our_own_files_are_not_data(
    project, tmp_path, caplog, monkeypatch
):
    rows = [{"prompt": line, "completion": "A", "id": 1} for line in tiny.text().splitlines()]
    project.text, project.store = tmp_path, tmp_path / "store"
    path = save_rows(tmp_path / "rows.jsonl", rows)
    as_text = project.compress("data.column=prompt")
    assert data_files(tmp_path) == [path]
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    assert data_digest(str(tmp_path), file_digest, ()) == digest({"rows.jsonl": sha256})
    as_chats = project.compress()
    assert as_chats["original"]["perplexity"] != as_text["original"]["perplexity"]
    assert "The data: fields not used: 1." in as_chats["notes"]

    monkeypatch.setattr(logging.getLogger("bitbudget"), "handlers", [caplog.handler])
    project.compress("dry_run=true")
    for line in (f"files: {path}\n", "fields: prompt, completion", "chat template"):
        assert line in caplog.text


def ids_of(batches):
    return torch.cat([batch["input_ids"] for batch in batches])


@pytest.mark.parametrize("overrides", [["data.path=null"], []])
def test_the_three_splits_share_no_row(project, overrides):
    batches = project.calibrated(*overrides).batches
    splits = [ids_of(split) for split in (batches.fit, batches.search, batches.report)]
    assert list(map(len, splits)) == [12, 4, 4]
    assert len(torch.cat(splits).unique(dim=0)) == 20


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sampled_text_follows_the_models_own_distribution(project, tmp_path, precision):
    project.model = tiny.save_model(tmp_path / "base")
    (project.model / "chat_template.jinja").unlink()
    overrides = ("data.path=null", "data.report_samples=40", f"calibrate.precision={precision}")
    ids = ids_of(project.calibrated(*overrides).batches.report)
    stock = AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float32)
    logs = stock(ids).logits[:, :-1].detach().log_softmax(-1)
    surprise = -logs.gather(2, ids[:, 1:, None]).mean()
    entropy = -(logs.exp() * logs).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.06)


@pytest.mark.slow
def test_an_instruct_model_answers_requests_that_no_two_splits_share(project):
    inputs = project.open("data.path=null", "data.length=128", "data.samples=16")
    batches, tokenizer = steps.calibrate_step(inputs).batches, inputs.model.tokenizer
    rows = tokenizer.batch_decode(ids_of(batches.fit))
    assert sum(row.startswith("<s>user: ") for row in rows) == 12
    fit, report = (
        {tokenizer.decode(ids) for ids in islice(prompts(tokenizer, split, 0), 500)}
        for split in ("fit", "report")
    )
    assert not fit & report
    assert all(any(word in text for text in fit) for word in ("Python", "Deutsch", '"parameters"'))
