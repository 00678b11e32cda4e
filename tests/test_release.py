"""From a run to a release: other tools' files, a family, parts, the MLflow model and `init`."""

import re
import subprocess
import sys
from dataclasses import replace

import mlflow
import pandas as pd
import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from support import families, tiny
from support.llamacpp import call, quantized_by_llamacpp
from support.tiers import program, quick
from transformers import AutoModelForCausalLM

import pipeline
from pipeline.cli.compare import run_compare
from pipeline.cli.init import init
from pipeline.cli.overrides import command_for, composed
from pipeline.engine.chain import run_chain
from pipeline.report import page
from pipeline.report.tracking import Tracker
from pipeline.stages.findings import gather_findings
from pipeline.support.errors import GateError, UserError
from pipeline.support.notes import Note


def compared(project, *paths, settings=()):
    run_compare(project.config(*settings), list(map(str, paths)))
    client = mlflow.MlflowClient(Tracker(project.store, "bitbudget").uri)
    run = client.search_runs([client.get_experiment_by_name("bitbudget").experiment_id])[0]
    return [point.value for point in client.get_metric_history(run.info.run_id, "kl")]


def test_compare_agrees_with_a_run_and_with_transformers(project, tmp_path, capsys):
    theirs = quantized_by_llamacpp(project, tmp_path / "<their>=.gguf")
    metrics = project.compress("target=llamacpp", f"objective.like='{theirs}'")
    assert 0.95 * theirs.stat().st_size < metrics["bytes"] <= metrics["like"]["bytes"]
    assert metrics["like"]["bytes"] == theirs.stat().st_size
    assert metrics["kl"] < metrics["like"]["kl"]
    assert "like &lt;their&gt;=.gguf" in (project.output / "report.html").read_text()
    capsys.readouterr()
    scores = compared(project, theirs, project.output)
    assert scores == pytest.approx([metrics["like"]["kl"], metrics["kl"]], rel=1e-4)
    assert f"{theirs.stat().st_size:,}" in capsys.readouterr().out
    assert "<their>" not in (project.output / "compare.html").read_text()

    ids = torch.cat([batch["input_ids"] for batch in project.calibrated().batches.report])
    read = AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=theirs.name, dtype=torch.float32
    )
    p, q = (m(ids).logits[:, :-1].log_softmax(-1) for m in (families.stock(project.model), read))
    assert scores[0] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)


@pytest.mark.slow
def test_compare_reads_another_tools_experts_and_its_second_copy_of_a_tied_head(project, tmp_path):
    project.model = families.save(tmp_path / "source", "granitemoe", tie_word_embeddings=True)
    project.open("target=llamacpp")
    template = max(project.store.glob("targets/*/*/model.gguf"), key=lambda p: p.stat().st_mtime)
    subprocess.run([program("llama-quantize"), template, tmp_path / "q8.gguf", "Q8_0"], check=True)
    exact, rounded = compared(project, template, tmp_path / "q8.gguf")
    assert exact < 1e-6 < rounded < 0.02

    project.model = tiny.save_model(tmp_path / "tied")
    untied = families.stock(project.model)
    untied.config.tie_word_embeddings = False
    untied.lm_head.weight = torch.nn.Parameter(2 * untied.lm_head.weight)
    other = tiny.save_model(tmp_path / "untied")
    untied.save_pretrained(other)
    result = pipeline.compress(other, [torch.arange(9)[None]], target="llamacpp", schemes="F16")
    assert compared(project, result.save(tmp_path / "head.gguf"))[0] > 0.05


@pytest.mark.slow
def test_compare_reads_what_mlx_lm_converted(project, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm")
    mlx_lm.convert(str(project.model), str(tmp_path / "theirs"), quantize=True)
    metrics = project.compress("target=mlx", f"objective.like={tmp_path / 'theirs'}")
    assert metrics["kl"] < metrics["like"]["kl"] < 0.1


def test_compare_refuses_what_is_no_file_of_the_model(project, tmp_path):
    with pytest.raises(UserError, match="is no model"):
        compared(project, project.text)
    wider = tiny.save_model(tmp_path / "wider", hidden_size=128)
    with pytest.raises(UserError, match="wider"):
        compared(project, wider)


@pytest.mark.parametrize("target", quick(["llamacpp", "transformers"], "llamacpp"))
@pytest.mark.slow
def test_a_family_is_ready_to_publish(project, tmp_path, target):
    project.model = tiny.save_model(tmp_path / "My Model")
    (project.model / "README.md").write_text("---\nlicense: mit\n---\n")
    project.compress(f"target={target}", "objective.bits=[7,6]", "evaluate.uniform=false")
    names = sorted(path.name for path in project.output.glob("My-Model-*"))
    ending = r"-I?Q\w+\.gguf" if target == "llamacpp" else ""
    assert [re.fullmatch(rf"My-Model-(.*)bpw{ending}", name)[1] for name in names] == ["6.0", "7.0"]
    small, large = (project.read(f"reports/{bits}.0bpw/metrics.json") for bits in (6, 7))
    assert small["bits"] <= 6 < large["bits"] <= 7
    assert pipeline.quantization_info(project.output / names[0])["bytes"] == small["bytes"]
    card = ModelCard.load(project.output / "README.md")
    assert card.data.license == "mit"
    assert all(name in card.text.replace("\\", "") for name in names)
    assert str(tmp_path) not in card.content
    assert "/reports/" in (project.output / ".gitignore").read_text()
    if target == "llamacpp":
        assert f"FROM ./{names[0]}\n" in (project.output / "Modelfile").read_text()
    project.compress(f"target={target}", "objective.bits=6", "evaluate.uniform=false")
    assert project.read("metrics.json")["sha256"] == small["sha256"]
    assert sorted(path.name for path in project.output.glob("My-Model-*")) == names  # they stay


@pytest.mark.slow
def test_a_gguf_in_parts_runs_in_llamacpp(project):
    settings = ("target=llamacpp", "objective.bits=7", "evaluate.uniform=false")
    metrics = project.compress(*settings, "target.split_bytes=50kB", "evaluate.speed=false")
    parts = sorted(project.output.glob("*.gguf"))
    assert [part.name for part in parts] == [f"model-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert max(part.stat().st_size for part in parts) <= 50_000
    assert sum(part.stat().st_size for part in parts) == metrics["bytes"] <= metrics["budget_bytes"]
    assert pipeline.quantization_info(project.output)["bytes"] == metrics["bytes"]
    joined = project.output.parent / "joined.gguf"
    subprocess.run([program("llama-gguf-split"), "--merge", parts[0], joined], check=True)
    prompt = ("-p", "the river", "-n", 8, "--temp", 0, "-c", 64, "-no-cnv")
    assert call("llama-completion", parts[0], *prompt).startswith("the river")
    ids = torch.arange(3, 9)[None]
    assert pipeline.load(joined)(ids).logits.equal(pipeline.load(parts[1])(ids).logits)
    with pytest.raises(UserError, match="too small"):
        project.compress(*settings, "target.split_bytes=2kB")


@pytest.mark.parametrize("target", quick(["llamacpp", "transformers"], "llamacpp"))
@pytest.mark.slow
def test_only_a_model_that_passed_is_registered_and_it_answers(project, target, capsys):
    name, uri = f"small-{target}", Tracker(project.store, "bitbudget").uri
    settings = (f"target={target}", f"tracking.register={name}", "evaluate.uniform=false")
    with pytest.raises(GateError):
        project.compress(*settings, "objective.max_kl=1e-5", "objective.bits=6")
    client = mlflow.MlflowClient(uri)
    assert not client.search_registered_models(f"name='{name}'")
    metrics = project.compress(*settings)
    assert f"models:/{name}/1" in capsys.readouterr().out
    mlflow.set_tracking_uri(uri)
    try:
        model = mlflow.pyfunc.load_model(f"models:/{name}/1")
        run_id = client.get_model_version(name, "1").run_id
        assert mlflow.register_model(f"runs:/{run_id}/model", name).version == 2
    finally:
        mlflow.set_tracking_uri(None)
    assert model.metadata.metadata["kl"] == metrics["kl"]
    short, long = (model.predict(["the river"], {"max_new_tokens": n})[0] for n in (2, 12))
    assert 0 < len(short) < len(long)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / ".gitignore").write_bytes(b"mine\r\n.bitbudget/")
    for _ in range(2):
        init(tmp_path, ["model.path=my/model", "objective.bits=[4,5]"])
    params = yaml.safe_load((tmp_path / "params.yaml").read_text())
    assert params == composed(["model.path=my/model", "objective.bits=[4,5]"])
    assert (tmp_path / ".gitignore").read_bytes() == b"mine\r\n.bitbudget/\n.bitbudget-manifest.*\n"
    (tmp_path / "dvc.yaml").unlink()
    with pytest.raises(UserError, match=r"params\.yaml exists.*subfolder"):
        init(tmp_path, [])
    assert not (tmp_path / "dvc.yaml").exists()


def test_the_help_lists_the_subcommands():
    done = subprocess.run(
        [sys.executable, "-m", "pipeline", "--help"], capture_output=True, text=True
    )
    assert all(word in done.stdout for word in ("compare ORIGINAL", "init [", "objective.like"))


def test_the_report_advises_and_quotes_only_when_asked(project):
    def findings(*settings):
        inputs = project.open(*settings)
        return gather_findings(inputs.options, run_chain(inputs)[0], command_for)

    quiet = findings()
    assert not quiet.worst_tokens
    assert quiet.generations[0]["prompt"].endswith("?")
    assert findings("evaluate.quote=true").worst_tokens
    sizes = [point["bytes"] for point in quiet.anchored_curve()]
    place = int(torch.searchsorted(torch.tensor(sizes), quiet.metrics["bytes"]))
    larger, smaller = (quiet.anchored_curve()[at]["kl"] for at in (place, place - 1))
    assert larger * (1 - 1e-9) <= quiet.metrics["kl"] <= smaller  # the anchor itself is rounded
    quiet.metrics["kl"] = 0.3
    assert re.search(r"clearly worse.*objective\.max_bytes=[\d.]+kB", page.render(quiet), re.S)


@pytest.mark.slow
def test_a_report_of_many_experts_stays_small(project, tmp_path):
    project.model = families.save(tmp_path / "source", "mixtral")
    inputs = project.open("target=native", "evaluate.uniform=false")
    findings = gather_findings(inputs.options, run_chain(inputs)[0], command_for)
    first = findings.layers[findings.layers.block == 0]
    experts = first.dropna(subset="expert")
    block = pd.concat(
        [first, *(experts.assign(expert=experts.expert + 4 * n) for n in range(1, 64))]
    )
    layers = pd.concat([block.assign(block=number) for number in range(100)])
    findings.metrics["notes"] += [Note(f"{name} saw no input.") for name in layers.layer]
    html = page.render(replace(findings, layers=layers.astype({"block": "Int64"})))
    assert len(layers) > 50_000
    assert len(html.encode()) < 2_000_000
