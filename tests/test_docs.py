"""The manual's Python examples and `sh` commands run, on the tiny model."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import families
from support.compressed import REFUSED, REFUSED_BY_VLLM
from support.tiers import slow

from pipeline.cli.command import SUBCOMMANDS
from pipeline.cli.overrides import config_from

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


@pytest.mark.parametrize("name", ["python-api", slow("runtime"), slow("gradients")])
def test_python_examples_run(project, tmp_path, monkeypatch, capsys, name):
    if name == "runtime":
        project.compress("target=llamacpp")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec("\n".join(blocks(ROOT / "docs" / f"{name}.md", "python")), {})
    assert capsys.readouterr().out


def test_every_command_is_valid_and_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)}

    for page in PAGES:
        for words in commands(page):
            if words[1] == "pipeline" and not words[2].startswith(("-", *SUBCOMMANDS)):
                config_from(words[2:])
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            assert anchor in anchors(page.parent / file if file else page), (page.name, file)


def test_the_table_of_families_is_what_the_tests_of_families_find():
    text = (ROOT / "docs/targets.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| (\w+) \| (\w+) \| (\w+) \| (\w+) \|$", text, re.M)
    refusals = ({}, REFUSED, REFUSED_BY_VLLM, families.REFUSED_BY_MLX)  # llama.cpp runs them all
    assert rows == [
        (family, *("refused" if family in refused else "yes" for refused in refusals))
        for family in families.DECODERS
    ]


@pytest.mark.slow
def test_the_recipes_run_in_order(project, tmp_path):
    """The model, the text and the sizes are the tiny ones."""
    small = [
        word for word in project.overrides() if word.startswith(("data.", "model.", "evaluate."))
    ]
    sizes = {"max_bytes=90MB": "max_bytes=120kB", "memory_mb=200": "memory_mb=0.66"}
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
