import shlex
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from pipeline.cli.overrides import command_for, composed, config_from
from pipeline.stages.config import Config, choices
from pipeline.support.errors import UserError
from pipeline.support.settings import keys
from pipeline.targets.registry import TARGETS

ROOT = Path(__file__).parent.parent


def config(*overrides, folder=ROOT):
    return config_from(list(overrides), folder)


@pytest.mark.parametrize("group", ["model", "data", "target", "hardware", "experiment"])
def test_every_choice_composes(group):
    plain = config("model.path=x")
    found = [config(*["model.path=x"] * (group != "model"), f"{group}={c}") for c in choices(group)]
    assert len({c.model_dump_json() for c in (plain, *found)}) >= len(found) > 1


def test_params_yaml_is_what_hydra_composes():
    """Regenerate it with `python -m pipeline +model=llama --cfg job > params.yaml`."""
    assert OmegaConf.to_container(OmegaConf.load(ROOT / "params.yaml")) == composed(
        ["+model=llama"]
    )


def test_every_key_is_documented():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    every = list(keys(Config))
    every += [
        f"target.{key}" for kind in TARGETS.values() for key in kind.options_type.own_defaults()
    ]
    leaves = [key for key in every if not any(other.startswith(f"{key}.") for other in every)]
    assert [key for key in leaves if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("written", "size"),
    [("91726592", 91726592), ("90MB", 90e6), ("1.5gib", 1.5 * 2**30), ("9e7", 9e7)],
)
def test_sizes(written, size):
    assert config("+model=llama", f"objective.max_bytes={written}").objective.max_bytes == size


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("objective.memory_mb=12GB", "objective.memory_mb=12000"),
        ("objective.memory_mb=1.5 g", "objective.memory_mb=1500"),
        ("hardware.memory_mb=2GiB", "hardware.memory_mb=2147.483648"),
        ("objective.context=8k", "objective.context=8192"),
        ("data.length=2K", "data.length=2048"),
        ("objective.ratio=3.5x", "objective.ratio=3.5"),
        ("objective.bits=[4bit,4.5bpw]", "objective.bits=[4,4.5]"),
        ("objective.max_perplexity_rise=2%", "objective.max_perplexity_rise=0.02"),
        ("target=gguf", "target=llamacpp"),
        ("target=llama.cpp", "target=llamacpp"),
        ("target=vLLM", "target=vllm"),
    ],
)
def test_values_are_taken_as_people_type_them(typed, plain):
    assert config("+model=llama", typed) == config("+model=llama", plain)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.bitz=5", r"Did you mean objective\.bits\?.*objective\.max_bytes"),
        ("+serach.trials=5", r"Did you mean search\.trials"),
        ("+model=lama", "Did you mean llama.*gpt2, llama"),
        ("target=tflite", "llamacpp, mlx, native, onnx, transformers, vllm"),
        ("bits=4", r"Did you mean objective\.bits"),
        ("objective.memory=12GB", r"Did you mean objective\.memory_mb"),
        ("memory=12GB", r"memory\.limit"),
        ("data=my.txt", r"data\.path"),
        ("objective.memory_mb=12XB", "such as 90MB"),
        ("objective.context=8q", r"objective\.context=8q.*integer"),
        ("objective.bits=-1", "greater than 0"),
        ("objective.bits=nan", "finite"),
        ("objective.max_bytes=big", "such as 90MB"),
        ("quantize.rounding=awq", "'gptq' or 'nearest'"),
        ("search.skip=[a", "Cannot read"),
        ("output=${nowhere}", "output: .*nowhere"),
        ("seed=0", "No model is given"),
    ],
)
def test_mistakes_name_what_is_valid(override, message):
    with pytest.raises(UserError, match=message):
        config(override)


@pytest.mark.parametrize("name", ["step=100", "mon modèle (v2)", "2024", "1e5", "it's"])
def test_odd_folder_names_survive_the_command_line_both_ways(tmp_path, name):
    (tmp_path / name).mkdir()
    rest = ("target=vllm", "target.device=cpu", "+hardware=phone", "search.skip=[*.q_proj]")
    first = config(f"model.path={name}", "search.pins={layers.0:BF16}", *rest, folder=tmp_path)
    assert first.model.path == str(tmp_path / name)
    assert config(*shlex.split(command_for(first))[3:], folder=tmp_path) == first


def test_a_choice_is_found_on_hydras_search_path(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/few.yaml").write_text("samples: 3")
    found = config("model.path=x", "+data=few", f"hydra.searchpath=['{tmp_path}']")
    assert found.data.samples == 3
