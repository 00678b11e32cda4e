"""Chats with pictures: the forms that they are stored in, their rows, and whole runs."""

import base64
import shutil

import pytest
import torch
import transformers
from support import families, tiny
from support.project import Project
from support.tiers import slow
from support.vision import (
    FAMILIES,
    PLACEHOLDER,
    chat,
    path,
    png,
    reply,
    save_model,
    save_rows,
    shown,
)

import pipeline
from pipeline.cli.run import find_model
from pipeline.data.places import data_digest
from pipeline.data.splits import DataSpec, read_splits
from pipeline.engine import steps
from pipeline.engine.chain import run_chain
from pipeline.engine.file_data import FileData, read_data
from pipeline.engine.options import options_from
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.stages.unchanged import Memo
from pipeline.support.errors import UserError
from pipeline.support.files import file_digest, read_json
from pipeline.support.kinds import RUNNING_TEXT
from pipeline.support.placement import IN_MEMORY
from pipeline.support.tensorfiles import tensors_digest


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return {family: save_model(folder / family, family) for family in FAMILIES}


@pytest.fixture(scope="module")
def llava(models):
    return opened(models["llava"])


def opened(folder):
    return open_checkpoint(find_checkpoint(str(folder)))


def uri(number):
    return f"data:image/png;base64,{base64.b64encode(png(number)).decode()}"


def spoken(number, question):
    return [{"from": "human", "value": question}, {"from": "gpt", "value": reply(number)}]


def read(model, place, **changes):
    rows = {"samples": 4, "gradient_samples": 2, "search_samples": 2, "report_samples": 2}
    keys = rows | {"path": str(place), "length": 48} | changes
    data = FileData(model, options_from({"target.name": "native", "data": keys}))
    return data.splits, data.batches(model, IN_MEMORY, {})


def every(batches):
    return [*batches.fit, *batches.search, *batches.report]


FORMS = {
    "path.jsonl": shown,
    "image.jsonl": lambda n: chat(n, {"type": "image", "image": path(n)}),
    "uri.jsonl": lambda n: chat(n, {"type": "image", "url": uri(n)}),
    "openai.jsonl": lambda n: chat(n, {"type": "image_url", "image_url": {"url": uri(n)}}),
    "trl.parquet": lambda n: (
        chat(n, {"type": "image", "index": 0}) | {"images": [{"bytes": png(n), "path": None}]}
    ),
    "llava.jsonl": lambda n: {
        "conversations": spoken(n, "<image>\nwhat is this"),
        "image": path(n),
    },
    "unplaced.jsonl": lambda n: {"conversations": spoken(n, "what is this"), "images": [path(n)]},
    "questions.parquet": lambda n: {
        "question": "what is this",
        "answer": reply(n),
        "image": png(n),
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_what_the_stock_processor_makes(llava, tmp_path, name):
    file = save_rows(tmp_path, [FORMS[name](number) for number in range(8)], name)
    splits, batches = read(llava, tmp_path if name == "path.jsonl" else file)
    stock = transformers.AutoProcessor.from_pretrained(llava.checkpoint.folder)
    assert len(every(batches)) == 8
    assert not splits.notes
    for number, batch in enumerate(every(batches)):
        turns = chat(number, {"type": "image", "path": str(tmp_path / path(number))})["messages"]
        made = stock.apply_chat_template(
            turns, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert tensors_digest([batch]) == tensors_digest([made])


def test_rows_of_a_data_set_on_the_hub_embed_their_pictures(llava, monkeypatch):
    def serve(form):
        rows = (("owner/name", FORMS[form](number)) for number in range(8))
        monkeypatch.setattr("pipeline.data.documents.hub_rows", lambda *_, **__: rows)
        return read(llava, "owner/name")[1]

    assert all("pixel_values" in batch for batch in every(serve("trl.parquet")))
    with pytest.raises(UserError, match="never fetched"):
        serve("path.jsonl")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(0, {"type": "image", "url": "https://example.invalid/a.png"}), "never fetched"),
        (chat(0, {"type": "image", "path": "absent.png"}), "does not exist.*row 1 of"),
        (chat(0, {"type": "image", "path": "rows.jsonl"}), "Cannot read an image"),
        (chat(0, {"type": "image", "url": "data:image/png;base64,abcde"}), "damaged"),
        (chat(0, {"type": "image", "image": 7}), "neither a path"),
        (chat(0, {"type": "image"}), "1 places for pictures in its turns, and 0"),
        (shown(0), "fills 1 rows, and 8 are needed"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(llava, tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(llava, save_rows(tmp_path, [row] * 8))


def test_text_is_cut_and_pictures_are_not(llava, tmp_path):
    long = {"type": "text", "text": tiny.text(3)}
    pictures = [{"type": "image", "path": path(number)} for number in range(9)]
    endless = chat(0, {"type": "text", "text": tiny.text(50)}, pictures[8])
    rows = [endless, chat(0, long, pictures[0]), *(chat(0, p, long) for p in pictures[1:8])]
    splits, batches = read(llava, save_rows(tmp_path, rows), length=16)
    late, *others = (batch["input_ids"][0] for batch in every(batches))
    assert late[-5:-1].eq(PLACEHOLDER).all()
    assert {(len(ids), int(ids.eq(PLACEHOLDER).sum())) for ids in others} == {(16 + 4, 4)}
    assert "256 tokens that the model takes" in splits.notes[0]


def test_the_splits_share_no_picture(llava, tmp_path):
    rows = [chat(n, {"type": "image", "path": path(n // 3)}) for n in range(20)]
    copies = [chat(n + 20, {"type": "image", "url": uri(n)}) for n in range(8)]
    file, report = save_rows(tmp_path, rows), save_rows(tmp_path, copies, "report.jsonl")
    for report_path in (None, str(report)):
        batches = read(llava, file, report_path=report_path, length=200)[1]
        fit, search, reported = (
            {batch["pixel_values"].numpy().tobytes() for batch in split}
            for split in (batches.fit, batches.search, batches.report)
        )
        assert len(fit | search | reported) == len(fit) + len(search) + len(reported)


def test_a_changed_picture_is_new_data(llava, tmp_path):
    file = save_rows(tmp_path, [shown(number) for number in range(8)])

    def keys():
        splits, batches = read(llava, file)
        named = data_digest(str(file), file_digest, (), splits.picture_files)
        return {named, splits.digest(), tensors_digest(batches.fit)}

    before = keys()
    (tmp_path / path(0)).write_bytes(png(99))
    assert not before & keys()


def test_chats_with_and_without_pictures_are_mixed(llava, tmp_path):
    rows = [shown(number) if number % 3 == 0 else chat(number) for number in range(24)]
    batches = read(llava, save_rows(tmp_path, rows))[1]
    assert sum(len(batch["input_ids"]) for batch in batches.fit) == 4
    first = batches.fit[: batches.gradient_batches]
    assert ["pixel_values" in batch for batch in first] == [True, False]
    text = llava.tokenizer.decode(first[1]["input_ids"][0])
    assert text.startswith(f"<s>user: what is this</s><s>assistant: {reply(1)}</s>")


def test_text_is_read_as_for_a_model_with_no_tower(models, tmp_path):
    folder = shutil.copytree(models["llava"], tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    model, text = opened(folder), tmp_path / "text.txt"
    text.write_text(tiny.text(), "utf-8")
    for file in (text, save_rows(tmp_path, list(map(chat, range(24))))):
        options = DataSpec(str(file), None, None, 4, 2, 2, length=48, seed=0)
        plain = read_splits(options, RUNNING_TEXT, model.tokenizer, model.config)
        rows = read_data(model, options).rows
        assert tensors_digest([*rows.values()]) == tensors_digest([*plain.rows.values()])


def test_the_image_processor_takes_settings(models, tmp_path):
    model, file = opened(models["idefics3"]), save_rows(tmp_path, list(map(shown, range(8))))
    for settings, tiles in ((None, 5), ({"do_image_splitting": False}, 1)):
        assert read(model, file, processor=settings)[1].fit[0]["pixel_values"].shape[1] == tiles
    with pytest.raises(UserError, match="Did you mean do_image_splitting"):
        read(model, file, processor={"image_splitting": False})


def test_a_model_with_no_processor_takes_only_text(models, tmp_path):
    folder = shutil.copytree(models["llava"], tmp_path / "model")
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    (tmp_path / "text.txt").write_text(tiny.text(), "utf-8")
    assert read(opened(folder), tmp_path / "text.txt")[1].fit
    with pytest.raises(UserError, match=r"holds pictures.*preprocessor_config.json"):
        read(opened(folder), save_rows(tmp_path, [shown(0)]))


@pytest.mark.parametrize(
    ("form", "note"), [("path.jsonl", "takes no pictures"), ("llava.jsonl", "fields not used: 1")]
)
def test_a_text_model_says_that_it_leaves_pictures_out(shared, tmp_path, form, note):
    file = save_rows(tmp_path, [FORMS[form](number) for number in range(24)])
    assert note in " ".join(read(opened(shared / "llama"), file)[0].notes)


def test_a_processor_with_a_part_for_videos_loads_without_torchvision(models, tmp_path):
    batches = read(opened(models["qwen2_vl"]), save_rows(tmp_path, list(map(shown, range(8)))))[1]
    ids, grid = batches.fit[0]["input_ids"], batches.fit[0]["image_grid_thw"]
    assert ids.eq(PLACEHOLDER).sum() == grid.prod() // 4


def text_kl(original, compressed, batch):
    """At each place whose next token is text."""
    with torch.no_grad():
        p, q = (model(**batch).logits[:, :-1].log_softmax(-1) for model in (original, compressed))
    return (p.exp() * (p - q)).sum(-1)[batch["input_ids"][:, 1:] != PLACEHOLDER]


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("idefics3", "search.vision=false"),
        *(slow(family, "search.vision=true") for family in FAMILIES),
        slow("llava", "search.trials=4"),
        slow("llava", "evaluate.speed=true"),
        slow("llava", "quantize.correction=true"),
        slow("llava", "quantize.train_steps=2"),
    ],
)
def test_a_run_reports_the_kl_of_rows_with_pictures(models, tmp_path, family, setting):
    rows = [shown(number) if number % 2 else chat(number) for number in range(24)]
    project = Project(
        models[family], save_rows(tmp_path, rows), tmp_path / "store", tmp_path / "out"
    )
    sizes = (
        "data.samples=4",
        "data.search_samples=2",
        "evaluate.uniform=false",
        "evaluate.quote=true",
    )
    inputs = project.open("target=native", "objective.ratio=2", "search.bits=3", *sizes, setting)
    folders = run_chain(inputs, "evaluate")[0].folders
    summary = read_json(folders["evaluate"] / steps.SUMMARY)
    assert inputs.model.blocks
    assert steps.calibrate_step(inputs).rounder.model.tail

    original = families.stock(models[family])
    compressed = inputs.model.rebuilt(inputs.target.read(folders["quantize"] / "model"))
    report = steps.calibrate_step(inputs).batches.report
    kls = [text_kl(original, compressed, batch) for batch in report]
    pictured = [kl for kl, batch in zip(kls, report, strict=True) if "pixel_values" in batch]
    assert 0 < len(pictured) < len(kls)
    for name, own in (("kl", kls), ("kl_pictures", pictured)):
        assert summary["metrics"][name] == pytest.approx(float(torch.cat(own).mean()), rel=0.01)
    assert summary["metrics"]["kl_pictures_stderr"] > 0

    targets = torch.cat([batch["input_ids"][:, 1:].flatten() for batch in report])
    worst = targets[targets != PLACEHOLDER][torch.cat(kls).argmax()]
    assert summary["worst_tokens"][0]["next"] == inputs.model.tokenizer.decode([worst])
    assert "<image>" in summary["generations"][0]["prompt"]
    assert not summary["notes"]
    plan = pipeline.Plan.load(folders["search"] / steps.PLAN).layers
    tower = [layer for layer in inputs.model.layers if layer.vision]
    if setting == "search.vision=true":
        assert any(plan[x.name] != x.original for x in tower)


@pytest.mark.slow
@pytest.mark.parametrize("data", ["text", "none"])
@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_a_run_needs_no_pictures(models, project, family, data):
    project.model, project.text = models[family], project.text if data == "text" else "null"
    metrics = project.compress("target=native", "objective.ratio=1.5")
    assert 0 < metrics["kl"] < 0.1
    assert "kl_pictures" not in metrics


def test_the_tower_is_not_searched_without_pictures(models, project, tmp_path):
    with pytest.raises(UserError, match="needs a vision-language model"):
        project.open("search.vision=true")
    project.model, report = models["llava"], save_rows(tmp_path, list(map(shown, range(8))))
    for extra in ([], ["data.path=null"], [f"data.report_path={report}"]):
        with pytest.raises(UserError, match="Give chat rows with pictures in data"):
            project.open("search.vision=true", *extra)
    project.text = save_rows(tmp_path, list(map(shown, range(24))))
    assert project.open("search.vision=true").data.splits.pictures["fit"]


def test_settings_that_no_picture_meets_are_noted(project):
    notes = project.open("data.processor={do_image_splitting:false}").notes
    assert any("data.processor is not used" in note for note in notes)


def test_pictures_that_the_tower_cannot_take_are_refused(models, project, tmp_path):
    project.model, project.text = models["llava"], save_rows(tmp_path, list(map(shown, range(24))))
    with pytest.raises(UserError, match="cannot run a row with pictures"):
        project.calibrated("data.processor={crop_size:32}")


@pytest.mark.slow
def test_the_command_shows_the_figure_and_notices_a_new_picture(models, project, tmp_path, capsys):
    project.model, project.text = models["llava"], save_rows(tmp_path, list(map(shown, range(24))))
    settings = ("target=native", "objective.ratio=1.5")
    metrics = project.compress(*settings)
    figure = f"{metrics['kl_pictures']:.4g} ± {metrics['kl_pictures_stderr']:.2g}"
    for text in (capsys.readouterr().out, (project.output / "report.html").read_text("utf-8")):
        assert "KL with pictures" in text
        assert figure in text
    config = project.config(*settings)
    assert Memo(config, find_model(config)).recall()
    (tmp_path / path(19)).write_bytes(png(99))
    assert project.compress(*settings)["kl_pictures"] != metrics["kl_pictures"]
