"""What a run leaves can be uploaded as it is: its names, card and Modelfiles; a sweep's page."""

import base64
import re
import shlex
import shutil
import subprocess

import gguf
import pytest
from huggingface_hub import ModelCard
from support import tiny

import pipeline
from pipeline.report import comparison
from pipeline.support.errors import UserError
from pipeline.targets.gguf_container import record, strings_of
from pipeline.targets.llamacpp.metadata import with_name
from pipeline.targets.llamacpp.ollama import go_template

GGUF = ("target=llamacpp", "evaluate.uniform=false", "quantize.rounding=nearest")


def uploaded(folder, scratch):
    """The hub reads a `.gitignore` as git does."""
    subprocess.run(["git", "init", "--quiet", "--bare", scratch], check=True)
    git = ["git", f"--git-dir={scratch}", f"--work-tree={folder}"]
    listing = [*git, "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    return set(subprocess.check_output(listing, cwd=folder, text=True).split())


def upload_command(capsys):
    return shlex.split(re.findall("To publish it: (.*)", capsys.readouterr().out)[-1])


def name_in(file):
    return gguf.GGUFReader(file).fields["general.name"].contents()


def test_one_gguf_is_a_release_under_its_usual_paths(project, tmp_path, capsys):
    project.model = shutil.copytree(project.model, tmp_path / "checkpoint-500")
    (project.model / "README.md").write_text("---\nbase_model: acme/Base-1M\n---\n")
    (project.model / "LICENSE").write_text("theirs")
    (project.model / "chat_template.jinja").write_text(tiny.TEMPLATE + "<s>assistant: ")
    project.compress(*GGUF, "objective.context=96")
    expected = {"model.gguf", "README.md", "Modelfile", "LICENSE", ".gitignore"}
    assert uploaded(project.output, tmp_path / "git") == expected
    assert upload_command(capsys) == ["hf", "upload", "OWNER/NAME", str(project.output), "."]
    card = (project.output / "README.md").read_text()
    assert card == (project.output / "model-card.md").read_text()
    assert "# Base-1M-finetuned" in card and "ollama create base-1m-finetuned -f Modelfile" in card
    assert name_in(project.output / "model.gguf") == "Base-1M-finetuned"
    lines = (project.output / "Modelfile").read_text().splitlines()
    assert {"FROM ./model.gguf", "PARAMETER num_ctx 96"} <= set(lines)
    assert any(line.startswith("TEMPLATE") for line in lines)

    project.compress(*GGUF, "objective.bits=8", "stop_after=quantize")
    assert uploaded(project.output, tmp_path / "git") == expected - {"README.md"}  # it was stale


@pytest.mark.slow
def test_the_users_own_files_stay_and_no_report_is_uploaded(project, tmp_path, capsys):
    project.model = shutil.copytree(project.model, tmp_path / "tuned")
    (project.model / "LICENSE").write_text("theirs")
    project.output.mkdir()
    users = [project.output / name for name in ("Modelfile", ".gitignore", "README.md", "LICENSE")]
    for file in users:
        file.write_text("mine")
    project.compress(*GGUF)
    assert {file.read_text() for file in users} == {"mine"}
    assert {"--exclude=report.html", "--exclude=reports/*"} <= set(upload_command(capsys))


def test_a_chosen_name_is_the_files_and_the_cards(project, tmp_path, capsys):
    metrics = project.compress(*GGUF, "model.name=acme/Helper-1M")
    (file,) = project.output.glob("*.gguf")
    assert re.fullmatch(r"Helper-1M-[\d.]+bpw-I?Q\w+\.gguf", file.name)
    assert (metrics["file"], name_in(file)) == (file.name, "Helper-1M")
    assert pipeline.quantization_info(project.output)["bytes"] == metrics["bytes"]
    assert upload_command(capsys)[2] == "acme/Helper-1M"
    card = ModelCard.load(project.output / "README.md").text
    assert all(x in card for x in ("# Helper-1M", f"-m {file.name}", "hf download acme/Helper-1M"))
    assert f"FROM ./{file.name}\n" in (project.output / "Modelfile").read_text()


def test_one_folder_is_its_own_release(project, capsys):
    project.compress("target=vllm", "target.capability=8.0", "objective.bits=12", "model.name=a/B")
    assert upload_command(capsys) == ["hf", "upload", "a/B", str(project.output / "model"), "."]
    card = (project.output / "model/README.md").read_text()
    assert "hf download a/B --local-dir model" in card and "vllm serve model" in card
    assert "target.version" not in card and "Install" not in card


@pytest.mark.slow
def test_each_memory_gets_a_file_a_row_and_a_modelfile(project, tmp_path):
    settings = (*GGUF, "objective.context=64")
    tight = (*settings, "objective.memory_mb=65.2")  # so that prompts run in the least batches
    needs = [project.compress(*tight, f"objective.bits={n}")["memory_mb"] for n in (6, 7.5)]
    budgets = [round(need + 0.001, 3) for need in needs]
    project.output = tmp_path / "family"
    project.compress(
        *settings, f"hardware.memory_mb=[{budgets[1]}MB,{budgets[0]}]", "objective.bits=16"
    )
    sizes = [project.read(file) for file in sorted(project.output.glob("reports/*/metrics.json"))]
    assert sizes[0]["memory_mb"] <= budgets[0] < sizes[1]["memory_mb"] <= budgets[1]
    card, files = (project.output / "README.md").read_text(), set()
    for own, budget in zip(sizes, budgets, strict=True):
        name, modelfile = own["file"], "Modelfile." + own["file"].removesuffix(".gguf")
        row = next(line for line in card.splitlines() if line.startswith(f"| {name} |"))
        assert f"| {own['bytes'] / 1e3:.1f} kB |" in row and f"| {budget:g} MB |" in row
        assert f"-m {name}" in card and f"-f {modelfile}" in card
        assert f"FROM ./{name}\n" in (project.output / modelfile).read_text()
        files |= {name, modelfile}
    others = {"README.md", "Modelfile", ".gitignore"}
    assert uploaded(project.output, tmp_path / "git") == files | others


@pytest.mark.slow
def test_close_budgets_get_their_own_names_and_equal_files_one(project, caplog):
    size = project.compress("target=native", "objective.bits=6")["bytes"]
    listed = f"objective.max_bytes=[{size},{size + 400},5MB,6MB]"
    project.compress("target=native", "quantize.rounding=nearest", listed)
    sizes = [project.read(file) for file in project.output.glob("reports/*/metrics.json")]
    assert sorted(own["budget_bytes"] for own in sizes) == [size, size + 400, 5_000_000]
    assert "give the same file" in caplog.text
    for own in sizes:
        assert (project.output / own["file"] / "native.safetensors").stat().st_size == own["bytes"]
        assert f'load("{own["file"]}")' in (project.output / "README.md").read_text()


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("objective.max_bytes=[2GB,90MB,2GB]", [90e6, 2e9]),
        ("objective.ratio=[2x,4]", [4, 2]),
        ("objective.memory_mb=[12GB,8000]", [8000, 12000]),
        ("hardware.memory_mb=[12GB,8GB]", [8000, 12000]),
    ],
)
def test_every_size_takes_a_list(project, setting, expected):
    key = setting.partition("=")[0]
    assert [own.budgets() for own in project.config(setting).sizes()] == [
        {key: x} for x in expected
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective.bits=[4,5]", "objective.ratio=[2,3]"], "both lists"),
        (["objective.max_bytes=[1GB,big]"], "a size such as 90MB"),
        (["objective.memory_mb=[]"], "at least 1 item"),
        (["objective.ratio=[2,3]", "stop_after=search"], "A list in objective.ratio"),
        (["model.name=../up"], "OWNER/NAME"),
    ],
)
def test_a_bad_list_or_name_is_refused(project, settings, message):
    with pytest.raises(UserError, match=message):
        project.config(*settings)


@pytest.mark.parametrize(
    ("old", "chosen", "written"),
    [("a", "My-Phi-3", "My-Phi_3"), ("Phi-3-mini", "Mine", "Mine (Phi-3)"), ("a", "Mine", "Mine")],
)
def test_a_new_name_leaves_llamacpps_tokenizing_alone(old, chosen, written):
    records = with_name({"general.name": record(old), "general.basename": record(old)}, chosen)
    assert {k: list(strings_of(v)) for k, v in records.items()} == {"general.name": [written]}


def test_only_a_plain_chat_template_is_written_in_go():
    tokenizer = tiny.byte_level_tokenizer(bos=True)
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}[assistant]"
    default = "{% if messages[0].role != 'system' %}[system]Help.{% endif %}"
    tokenizer.chat_template = f"<s>{default}{turns}"
    assert go_template(tokenizer) == (
        "{{ if .System }}[system]{{ .System }}.[user]{{ else }}[system]Help.[user]{{ end }}"
        '{{ range $i, $turn := .Messages }}{{ if eq .Role "user" }}{{ .Content }}.[assistant]'
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        "{{ if gt (len (slice $.Messages $i)) 1 }}.[user]{{ end }}{{ end }}{{ end }}"
    )
    for other in (
        turns.replace("m.role", "loop.index"),
        turns + "{{ tools }}",
        "{{ messages[-1].content }}",
        "{{ raise_exception('No.') }}",
    ):
        tokenizer.chat_template = other
        assert go_template(tokenizer) is None


def test_a_sweeps_page_has_values_errors_and_links(tmp_path):
    def receipt(job, bits, code, report=None, error=0.01):
        own = {"job": job, "overrides": ["seed=0", f"objective.bits={bits}"], "exit_code": code}
        metrics = {"bytes": 1000 * bits, "kl": 1 / bits, "kl_stderr": error, "divergence": "KL"}
        return own | ({"metrics": metrics, "report": str(tmp_path / report)} if report else {})

    def page(error):
        last = receipt(2, 6, 3, "2/failed/report.html", error)
        html = comparison.render(
            [receipt(0, 4, 0, "0/report.html"), receipt(1, 1, 2), last], tmp_path
        )
        return html, base64.b64decode(re.search('base64,([^"]*)', html)[1]).decode()

    html, chart = page(0.01)
    assert re.findall('href="(.*?)"', html) == ["0/report.html", "2/failed/report.html"]
    assert re.findall(r"<!-- (\w+=\w+) -->", chart) == ["bits=4", "bits=6"]
    assert chart.count('id="LineCollection') == 2 and chart != page(0.02)[1]
