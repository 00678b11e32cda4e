"""What gets published holds nothing of the user's machine or data, and tells its true origin.

Every private name holds a mark, and every byte that is written is searched for it.
"""

import csv
import shutil

import gguf
import huggingface_hub
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from support import families, tiny
from support.checkpoints import edit_json
from support.tiers import quick, slow

import pipeline
from pipeline.cli.compare import run_compare
from pipeline.targets.llamacpp.converter import CACHE_VARIABLE, fetched_folder, find_converter
from pipeline.targets.publishing import public_settings

PLACE, TEXT = "zqplace", "zqtext"  # in the names of folders, files and columns; in the rows
BRIEF = ("evaluate.uniform=false", "quantize.rounding=nearest", "objective.bits=9")
CARD = f"""---
license: apache-2.0
license_link: /home/{PLACE}/LICENSE
description: Tuned on /home/{PLACE}/patients.jsonl
tags: [small, /home/{PLACE}/tag]
base_model: [acme/Parent-1M, /home/{PLACE}/parent]
datasets: [/home/{PLACE}/patients.jsonl, {PLACE}-patients]
---
"""
LEFT_BEHIND = (
    *("tokenizer_training.log", "tokenizer_corpus.json", "tokenizer.json.bak", "tokenizer.py"),
    *("vocab.log", "chat_template.jinja.orig", "wordpiece_trial.model"),
    "trial_processor_config.json",
)
ENCODER = "BertForSequenceClassification"


def contents(path):
    """The bytes, and any text that they hold compressed."""
    if path.suffix != ".parquet":
        return path.read_bytes()
    table = pq.read_table(path)
    return path.read_bytes() + f"{table.to_pydict()} {table.schema.metadata}".encode()


def holding(folder, *marks):
    files = [path for path in folder.rglob("*") if path.is_file()] if folder.is_dir() else [folder]
    assert files
    return [
        (path.name, mark)
        for path in files
        for mark in marks
        if mark.lower().encode() in path.name.lower().encode() + contents(path).lower()
    ]


def assert_public(*places):
    """Nor do they name this checkout or the installed libraries, as a stack trace would."""
    libraries = (pipeline.__path__[0], "site-packages", "pytest-of-")
    assert [found for place in places for found in holding(place, PLACE, TEXT, *libraries)] == []


def fields_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def marked(folder):
    """As training scripts and older releases of transformers leave a model's files."""
    nested = {"_name_or_path": f"{PLACE}/tower", "weights": f"C:\\Users\\{PLACE}\\tower"}
    edit_json(folder / "config.json", _name_or_path=f"{PLACE}/run", train_file=f"{PLACE}.csv")
    edit_json(folder / "config.json", notes=nested)
    files = {"name_or_path": str(folder), "special_tokens_map_file": f"/home/{PLACE}/map.json"}
    edit_json(folder / "tokenizer_config.json", **files)
    (folder / "README.md").write_text(CARD)
    for name in LEFT_BEHIND:
        (folder / name).write_text(f"Read {TEXT} from /home/{PLACE}")
    return folder


def adapter_of(base, folder, card="", names=None):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peft.get_peft_model(families.stock(base), config).save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=names or str(base))
    if card:
        (folder / "README.md").write_text(card, "utf-8")
    return folder


def converter():
    if not find_converter(None):
        pytest.skip("llama.cpp's converter has not been fetched")
    return f"target.converter={fetched_folder()}"


@pytest.fixture
def home(tmp_path):
    (tmp_path / PLACE / "data").mkdir(parents=True)
    return tmp_path / PLACE


@pytest.fixture
def private(project, home):
    """A table with an unused column, beside a file that is not read."""
    project.model = marked(shutil.copytree(project.model, home / "tuned"))
    project.text, project.output = home / "data", home / "output"
    with (project.text / f"{PLACE}.csv").open("w", encoding="utf-8", newline="") as file:
        rows = [(f"{TEXT} {line}", f"{TEXT}{n}") for n, line in enumerate(tiny.text().splitlines())]
        csv.writer(file).writerows([(f"{PLACE}_notes", f"{PLACE}_id"), *rows])
    (project.text / f"{PLACE}.xlsx").write_bytes(b"\0")
    return project


def compress(project, *overrides):
    return project.compress(*BRIEF, f"data.column={PLACE}_notes", *overrides)


TARGETS = ["transformers", "vllm", "llamacpp", "mlx", "native", "onnx"]


@pytest.mark.parametrize("target", quick(TARGETS, "transformers"))
def test_an_output_folder_is_public_and_no_text_is_logged(private, home, target, capfd, caplog):
    if target == "onnx":
        private.model = marked(families.save(home / "encoder", ENCODER))
    sizes = ["objective.bits=32"] if target == "onnx" else []
    compress(private, f"target={target}", "tracking.log_model=true", *sizes)
    assert_public(private.output)
    assert TEXT not in "".join(capfd.readouterr()) + caplog.text
    assert holding(private.store / "mlflow.db", TEXT) == []
    assert holding(private.store / "mlflow-artifacts", TEXT) == []
    assert holding(private.store / "mlflow-artifacts", str(private.text))  # to repeat the run


@pytest.mark.parametrize("target", quick(TARGETS[:5], "llamacpp"))
def test_a_family_and_a_comparison_in_its_folder_are_public(private, home, target):
    compress(private, f"target={target}", "objective.bits=[8,9]")
    own = min(private.output.glob("tuned-*"))
    twin = (shutil.copytree if own.is_dir() else shutil.copyfile)(own, home / own.name)
    run_compare(private.config(f"data.column={PLACE}_notes"), [str(own), str(twin)])
    assert f"{own.name} (2)" in (private.output / "compare.html").read_text()
    assert_public(private.output)


@pytest.mark.slow
def test_a_gguf_from_the_converter_or_a_template_is_public(private, home):
    compress(private, "target=llamacpp", converter())
    assert_public(private.output)
    fields = fields_of(private.output / "model.gguf")
    assert fields["general.license"] == "apache-2.0"
    assert fields["general.base_model.count"] == 1
    assert fields["general.base_model.0.repo_url"].endswith("/acme/Parent-1M")

    made = max(private.store.glob("targets/*/*/model.gguf"), key=lambda p: p.stat().st_mtime)
    template = shutil.copyfile(made, home / "float.gguf")
    assert holding(template, PLACE)
    for source in (f"target.template={template}", f"model.path={template}"):
        compress(private, "target=llamacpp", source)
        assert_public(private.output)
        assert fields_of(private.output / "model.gguf")["general.base_model.count"] == 1
        assert ModelCard.load(private.output / "model-card.md").data.license == "apache-2.0"


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["9", "[8,9]"])
@pytest.mark.parametrize("target", ["transformers", "llamacpp"])
def test_an_adapter_of_a_local_base_is_public(private, home, target, bits):
    base = private.model.rename(home / f"{PLACE}-base")
    private.model = adapter_of(base, home / "adapter")
    compress(private, f"target={target}", f"objective.bits={bits}")
    assert_public(private.output)
    licences = {ModelCard.load(card).data.license for card in private.output.rglob("*.md")}
    assert licences == {"apache-2.0"}


@pytest.mark.parametrize("loaded", [False, slow(True)])
@pytest.mark.parametrize("target", quick(TARGETS[:5], "native"))
def test_a_result_of_the_api_is_public(private, home, monkeypatch, target, loaded):
    monkeypatch.chdir(home.parent)
    model = f"{PLACE}/tuned"  # which could be a name on the hub
    model = transformers.AutoModelForCausalLM.from_pretrained(model) if loaded else model
    result = pipeline.compress(model, [torch.arange(32)[None]], bits=9, target=target)
    saved = result.save(home / "saved")
    assert_public(home / "saved")
    weights = [*saved.glob("*.safetensors")] if saved.is_dir() else [saved]
    assert sum(path.stat().st_size for path in weights) == result.metrics["bytes"]
    result.plan.save(home / "plan.json")
    assert_public(home / "plan.json")


def test_sentencepieces_record_of_its_training_files_is_left_out(home):
    import sentencepiece

    folder = tiny.save_model(home / "tuned", tokenizer="sentencepiece")
    (home / "rows.txt").write_text(tiny.text(), "utf-8")
    options = {"model_type": "bpe", "vocab_size": 378, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        input=home / "rows.txt", model_prefix=folder / "tokenizer", **options
    )
    samples = b"\x22\x0a\x0a\x08\x0a\x06" + TEXT.encode()  # self_test_data, as field 4
    (folder / "tokenizer.model").write_bytes((folder / "tokenizer.model").read_bytes() + samples)
    assert holding(folder / "tokenizer.model", PLACE)
    saved = pipeline.compress(folder, [torch.arange(32)[None]], bits=9).save(home / "saved")
    assert_public(saved)
    before, after = (
        sentencepiece.SentencePieceProcessor(str(place / "tokenizer.model")).encode(tiny.text())
        for place in (folder, saved)
    )
    assert before == after


def test_a_models_own_text_is_not_taken_for_a_path():
    settings = {
        "id2label": {"0": "/person/artist"},
        "label2id": {"/person/artist": 0},
        "added_tokens_decoder": {"5": {"content": "/*/"}},
        "chat_template": "Files are in /mnt/data/.",
        "audio_tokenizer_name_or_path": "acme/codec",
        "homepage": "https://example.com/a/b",
        "drop_path": 0.1,
    }
    assert public_settings(settings) == settings


@pytest.mark.parametrize("writer", ["built-in", slow("converter")])
def test_an_adapter_keeps_its_licence_and_names_its_base(private, home, monkeypatch, writer):
    base = private.model
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(base))
    card = "\ufeff---\r\nlicense: cc-by-nc-4.0\r\n---\r\n"
    private.model = adapter_of(base, home / "adapter", card, names="acme/Base-1M")
    options = ["target=llamacpp", *([converter()] if writer == "converter" else [])]
    for licence in ("cc-by-nc-4.0", "mit"):  # an edited card is noticed
        (private.model / "README.md").write_text(card.replace("cc-by-nc-4.0", licence), "utf-8")
        compress(private, *options)
        front = ModelCard.load(private.output / "model-card.md").data
        assert (front.license, front.base_model) == (licence, "acme/Base-1M")
        fields = fields_of(private.output / "model.gguf")
        assert (fields["general.license"], fields["general.base_model.count"]) == (licence, 1)
        assert fields["general.base_model.0.repo_url"].endswith("/acme/Base-1M")


@pytest.mark.slow
@pytest.mark.parametrize("given", [True, False], ids=["target.converter", "fetched"])
def test_an_edited_converter_gives_a_new_file(project, tmp_path, monkeypatch, given):
    converter()
    own = shutil.copytree(fetched_folder(), tmp_path / fetched_folder().name)
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "empty" if given else tmp_path))
    project.model = families.save(tmp_path / "source", "granitemoe")
    options = (*BRIEF, "target=llamacpp", *[f"target.converter={own}"] * given)
    project.compress(*options)
    script = own / "gguf-py/gguf/metadata.py"
    script.write_text(script.read_text().replace("add_name(self.name)", "add_name('edited')"))
    project.compress(*options)
    assert fields_of(project.output / "model.gguf")["general.name"] == "edited"

    made = max(project.store.glob("targets/*/*/model.gguf"), key=lambda p: p.stat().st_mtime)
    template = tmp_path / "template.gguf"
    for name in ("first!", "second"):
        template.write_bytes(made.read_bytes().replace(b"edited", name.encode()))
        project.compress(*BRIEF, "target=llamacpp", f"target.template={template}")
        assert fields_of(project.output / "model.gguf")["general.name"] == name
