"""Whole jobs whose GGUF is made from a template, and the templates that are refused."""

import shutil

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny, vision
from support.checkpoints import edit_json, save_mxfp4
from support.exports import open_model, write
from support.gguf_families import save
from support.llamacpp import call, converter, log_probabilities, second_half

import pipeline
from pipeline.formats.fp4 import MXFP4
from pipeline.formats.registry import parse_scheme
from pipeline.models.checkpoint import Checkpoint
from pipeline.support.errors import UserError
from pipeline.support.files import read_json
from pipeline.targets.gguf_container import FLOAT_TYPES, Container
from pipeline.targets.llamacpp.converter import CACHE_VARIABLE, FETCH, find_converter
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp

GGUF = ("target=llamacpp", "evaluate.uniform=false")


def convert(folder, path):
    settings = {"pre_tokenizer": "gpt-2", "has_heads": False, "implied": {}}
    find_converter(converter()).convert(open_model(folder), folder, path, False, **settings)
    return path


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A model, and its template."""
    folder = save(tmp_path_factory.mktemp("mixture") / "source", "granitemoe")
    return folder, convert(folder, folder.with_name("model-bf16.gguf"))


@pytest.fixture
def no_converter(mixture, tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "empty"))


def assert_llama_cpp_agrees(path, tmp_path, tolerance):
    """On nine tokens of ten, since llama.cpp's rounded inputs may send one to another expert."""
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path)
    ours = second_half(pipeline.load(path, packed=False)(ids).logits)
    assert (ours.exp() * (ours - theirs)).sum(-1).quantile(0.9) < tolerance


@pytest.mark.slow
def test_a_job_needs_only_the_template(project, mixture, no_converter, tmp_path):
    project.model, template = mixture
    metrics = project.compress(*GGUF, f"target.template={template}", "objective.bits=6.5")
    path, plan = project.output / "model.gguf", project.read("plan.json")["layers"]
    assert 0.97 * metrics["budget_bytes"] < path.stat().st_size <= metrics["budget_bytes"]
    ours, theirs = Container(path), Container(template)
    assert ours.shapes == theirs.shapes
    changed = {key for key, value in theirs.records().items() if ours.records()[key] != value}
    assert changed == {"general.file_type"}
    assert ours.types["blk.0.ffn_gate_inp.weight"] == "F32"
    stack = {scheme for name, scheme in plan.items() if "layers.0." in name and "down" in name}
    assert stack == {ours.types["blk.0.ffn_down_exps.weight"]}
    assert_llama_cpp_agrees(path, tmp_path, 0.1 * metrics["kl"])


def test_without_a_converter_the_refusal_gives_the_command(project, mixture, no_converter):
    project.model = mixture[0]
    with pytest.raises(UserError, match=FETCH):
        project.open(*GGUF)
    with pytest.raises(UserError, match=r"holds no convert_hf_to_gguf\.py"):
        project.open(*GGUF, f"target.converter={project.model}")


@pytest.mark.parametrize("changed", ["", "layers.1.self_attn.v_proj", "input_linear", "model.norm"])
def test_a_template_of_other_weights_is_refused(project, mixture, tmp_path, changed):
    """Even a fine-tune of one tensor."""
    project.model = shutil.copytree(mixture[0], tmp_path / "other")
    tensors = load_file(project.model / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if changed in name):
        tensors[name] += 0.01 * torch.randn(tensors[name].shape, generator=generator)
    save_file(tensors, project.model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="a template of other weights"):
        project.open(*GGUF, f"target.template={mixture[1]}")


def test_a_template_must_be_a_whole_float_file(project, mixture, tmp_path):
    project.model, template = mixture
    quantized, cut = tmp_path / "quantized.gguf", tmp_path / "cut.gguf"
    target = LlamaCpp(open_model(project.model), LlamaCppOptions(template=str(template)))
    write(target, quantized, [parse_scheme("Q8_0"), target.source.stored_as])
    cut.write_bytes(template.read_bytes()[:-1000])
    for path, message in (
        (quantized, "already quantized"),
        (cut, "not a whole GGUF"),
        (project.text, "not a whole GGUF"),
        (tmp_path / "absent.gguf", "is not a file"),
    ):
        with pytest.raises(UserError, match=message):
            project.open(*GGUF, f"target.template={path}")


def test_a_dry_run_loads_no_weights_and_makes_no_template(project, mixture, monkeypatch, capsys):
    project.model, project.store = mixture[0], project.output.with_name("store")
    monkeypatch.setattr(Checkpoint, "load", lambda _, keys: pytest.fail(f"{keys} were loaded"))
    project.compress(*GGUF, "dry_run=true", "objective.bits=8")
    assert "Reachable" in capsys.readouterr().out
    assert not list(project.store.rglob("*.gguf"))


def test_a_family_that_llama_cpp_lacks_is_refused(project, tmp_path):
    project.model = tiny.save_model(tmp_path / "source", "opt", ffn_dim=64, word_embed_proj_dim=64)
    with pytest.raises(UserError, match=r"so llama\.cpp cannot load it"):
        project.open(*GGUF, f"target.converter={converter()}")


@pytest.mark.slow
def test_experts_in_mxfp4_pass_through(project, tmp_path):
    project.model = save_mxfp4(tmp_path / "source")
    inputs = project.open(*GGUF)
    experts = [layer for layer in inputs.model.layers if layer.expert is not None]
    project.compress(*GGUF, "objective.bits=6.5")
    stored = inputs.target.read(project.output / "model.gguf")
    for layer in experts:
        assert stored.encoded(layer).scheme == MXFP4
        assert torch.equal(stored.encoded(layer).decode(), inputs.model.weight(layer))
    assert_llama_cpp_agrees(project.output / "model.gguf", tmp_path, 0.01)


@pytest.mark.slow
def test_a_float_gguf_is_its_own_template(project, tmp_path):
    project.model = convert(tiny.save_model(tmp_path / "source"), tmp_path / "float.gguf")
    metrics = project.compress(*GGUF, "objective.bits=6.5")
    assert_llama_cpp_agrees(project.output / "model.gguf", tmp_path, 0.1 * metrics["kl"])


@pytest.mark.slow
def test_a_module_in_memory_is_converted(mixture, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(mixture[0])
    module.model.norm.weight.data *= 2
    ids = torch.randint(3, 378, (4, 32), generator=torch.Generator().manual_seed(0))
    pipeline.compress(module, [ids], bits=6.5, target="llamacpp").save(tmp_path / "saved")
    [path] = (tmp_path / "saved").glob("*.gguf")
    assert torch.equal(Container(path).data("output_norm.weight"), module.model.norm.weight.float())
    assert_llama_cpp_agrees(path, tmp_path, 0.01)


@pytest.mark.slow
def test_a_prediction_head_reaches_the_file(tmp_path):
    """GLM's is one more block, which transformers does not load."""
    folder = save(tmp_path / "source", "glm4_moe", num_nextn_predict_layers=1)
    tensors = load_file(folder / "model.safetensors")
    head = {k.replace("layers.1.", "layers.2."): 2 * v for k, v in tensors.items() if "s.1." in k}
    head["model.layers.2.eh_proj.weight"] = torch.randn(64, 128).bfloat16()
    for name in ("enorm", "hnorm", "shared_head.norm"):
        head[f"model.layers.2.{name}.weight"] = torch.rand(64).bfloat16()
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    target = LlamaCpp(open_model(folder), LlamaCppOptions(converter=converter()))
    write(target, tmp_path / "model.gguf", [parse_scheme("Q8_0"), target.source.stored_as])
    blocks = Container(tmp_path / "model.gguf").data("blk.2.nextn.eh_proj.weight").numpy()
    decoded = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))
    expected = head["model.layers.2.eh_proj.weight"].float().flatten()
    torch.testing.assert_close(decoded, expected, atol=0.03, rtol=0)
    assert not any("lacks" in note for note in target.notes)
    assert_llama_cpp_agrees(tmp_path / "model.gguf", tmp_path, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("searched", [False, True])
def test_a_vision_tower_gets_a_file_of_its_own(project, tmp_path, searched):
    project.model = vision.save_model(tmp_path / "source", "idefics3")
    # What llama.cpp looks for in SmolVLM's own files.
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.model)
    tokenizer.add_tokens(["\n\n"])
    tokenizer.save_pretrained(project.model)
    text = read_json(project.model / "config.json")["text_config"]
    text["architectures"] = ["VLlama3ForCausalLM"]
    edit_json(project.model / "config.json", text_config=text)
    shades = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    edit_json(project.model / "preprocessor_config.json", **shades)
    project.text = vision.save_rows(tmp_path, list(map(vision.shown, range(24))))
    model, tower = (project.output / name for name in ("model.gguf", "mmproj.gguf"))
    settings = (*GGUF, "objective.bits=8", f"search.vision={searched}")
    project.output.mkdir()
    tower.write_text("the user's own")
    with pytest.raises(UserError, match=r"mmproj\.gguf"):
        project.stages("quantize", *settings)
    tower.unlink()
    metrics = project.compress(*settings)
    assert metrics["bytes"] == model.stat().st_size + tower.stat().st_size
    assert metrics["bytes"] <= metrics["budget_bytes"]
    assert (set(Container(tower).types.values()) <= FLOAT_TYPES.keys()) != searched
    assert "--mmproj mmproj.gguf" in (project.output / "model-card.md").read_text("utf-8")
    assert 0 < metrics["kl_pictures"] < 0.1
    picture = tmp_path / vision.path(0)
    options = ("--image", picture, "-p", "what", "-n", 4, "--chat-template", "chatml", "-t", 1)
    assert call("llama-mtmd-cli", model, "--mmproj", tower, *options).strip()
