"""The manual's Python examples and `sh` commands run, on the tiny model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import families, family_table

import pipeline
from pipeline.cli.command import SUBCOMMANDS
from pipeline.cli.overrides import config_from, tidy
from pipeline.stages.config import Config
from pipeline.support.settings import keys
from pipeline.targets.registry import TARGETS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def commands(page):
    """The arguments of Python in each `bitbudget` or `python -m pipeline`."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"^bitbudget ", "python -m pipeline ", line) for line in lines]
    found = (re.search(r"python (-m pipeline.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def examples(tmp_path, monkeypatch, seeded):
    """Runs a page's Python blocks in order, and gives the variables that they leave."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        exec("\n".join(blocks(ROOT / "docs" / f"{name}.md", "python")), variables := {})
        return SimpleNamespace(**variables)

    return run


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def test_the_examples_of_the_api_do_what_they_say(examples):
    ran = examples("python-api")
    x, metrics = ran.data[0], ran.result.metrics
    assert Path("small/native.safetensors").stat().st_size == metrics["bytes"]
    assert 5.5 < metrics["bits"] <= 6
    assert 0 < error(ran.loaded(x), ran.model(x)) < 0.1
    assert 0 < ran.adjusted.metrics["kl"] <= ran.adjusted.metrics["before"]["kl"]
    untrained = pipeline.simulate(ran.model, "int2-channel-asym")
    trained = pipeline.load("trained", model=ran.build())
    assert error(trained(x), ran.model(x)) < 0.9 * error(untrained(x), ran.model(x))
    assert 0 < error(ran.restored, x) < 0.03


@pytest.mark.slow
def test_the_examples_of_the_runtime_do_what_they_say(project, examples):
    project.compress("target=llamacpp")
    ran, ids = examples("runtime"), torch.tensor([[5, 6, 7]])
    assert 0 < error(ran.model(ids).logits, families.stock(project.model)(ids).logits) < 0.4
    assert error(ran.logits, ran.trained(ran.images)) < 1e-3
    assert sum(verdict.taken for verdict in ran.backend.explain(ran.trained, ran.images)) >= 2


@pytest.mark.slow
def test_the_examples_of_gradients_do_what_they_say(examples):
    ran = examples("gradients")
    assert ran.state.statistics.ratio == pytest.approx(50, rel=0.05)  # the bias is sent whole
    sent = ran.codec.decompress(ran.packet)
    assert sent.count_nonzero() == pytest.approx(0.01 * sent.numel(), abs=1)
    assert ran.gradient[sent != 0].abs().min() >= ran.gradient[sent == 0].abs().max()
    assert ran.packet.nbytes < 0.03 * ran.gradient.nbytes


def test_no_page_has_examples_that_are_not_run():
    fetches_data = "benchmarks"
    pages = {page.stem for page in PAGES if blocks(page, "python")}
    assert pages == {"python-api", "runtime", "gradients", fetches_data}


def test_every_command_is_valid():
    every = [words[2:] for page in PAGES for words in commands(page) if words[1] == "pipeline"]
    assert len(every) > 20
    for arguments in every:
        if arguments[0].startswith(("-", *SUBCOMMANDS)):
            tidy(arguments)  # which knows the keys and the choices
        else:
            config_from(arguments)


def test_every_key_that_a_sentence_sets_exists():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.stem != "gradients")
    named = set(re.findall(r"`([a-z]+\.[a-z_.]+)=", text))
    assert len(named) > 20
    targets = [target.options_type.own_defaults() for target in TARGETS.values()]
    known = {*keys(Config), *(f"target.{key}" for own in targets for key in own)}
    assert named - known <= {"store.limit"}  # which is read as store_limit


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}

    pattern = re.compile(r"\]\((?!https?:)([^#)]*)#?([^)]*)\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text("utf-8"))]
    assert len(links) > 20
    for page, file, anchor in links:
        assert anchor in anchors(page.parent / file if file else page), (page.name, file)


def test_the_table_of_families_is_what_the_tests_of_families_find():
    text = family_table.PAGE.read_text("utf-8")
    assert text == family_table.with_table(text), "in tests/, run python -m support.family_table"


@pytest.mark.slow
def test_the_recipes_run_in_order(project, tmp_path):
    """The model, the text and the sizes are the tiny ones."""
    small = [
        word for word in project.overrides() if word.startswith(("data.", "model.", "evaluate."))
    ]
    sizes = {"max_bytes=90MB": "max_bytes=120kB", "memory_mb=250": "memory_mb=66"}
    sizes |= {"4.5,5,6": "5,6"}
    run_id = None
    for words in commands(ROOT / "docs/recipes.md"):
        line = shlex.join(words).replace("RUN_ID", str(run_id))
        for usual, tiny in sizes.items():
            line = line.replace(usual, tiny)
        argv = [sys.executable, *shlex.split(line), *small * ("repeat=" not in line)]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, line + done.stderr
        run_id = [run_id, *re.findall(r"MLflow run (\w+)", done.stdout)][-1]
    assert (tmp_path / "again/model").is_dir()
