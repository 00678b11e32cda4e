"""vLLM 0.35's own config reader, kernel choice and weight loaders judge the `vllm` exports."""

import itertools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from support import families
from support.compressed import FAMILIES, LLAVA, REFUSED_BY_VLLM, schemes
from support.exports import SCHEMES, open_model, rounded, write

from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.registry import TARGETS
from pipeline.targets.vllm.options import VllmOptions

VERSION = "0.35.0"
# What vLLM imports on the way to its loaders, besides the project's own packages.
NEEDS = (
    "blake3 cbor2 einops jiter lark llguidance msgspec openai oss-harmony partial-json-parser "
    "prometheus_client py-cpuinfo pybase64 python-json-logger pyzmq setproctitle sniffio tiktoken "
    "uvloop"
)
# Shapes that vLLM's attention and its kernels take.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 16}
SETTINGS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
    "gemma4_text": {"global_head_dim": 64},
    "lfm2": {"conv_dim": 256, "block_dim": 256},
    "deepseek_v3": {"kv_lora_rank": 512, "q_lora_rank": 128, "topk_method": "noaux_tc"}
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
}


@pytest.fixture(scope="module")
def vllm():
    """A folder with vLLM's Python files. Its pins do not fit the project's environment."""
    folder = Path(__file__).parents[1] / ".tools" / f"vllm-{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            download = ["download", "--no-deps", "--only-binary=:all:", "--dest", folder]
            subprocess.run([*pip, *download, f"vllm=={VERSION}"], check=True)
            wheel = next(folder.glob("*.whl"))
            with zipfile.ZipFile(wheel) as archive:
                wanted = (".py", ".json", ".jinja", "METADATA")
                archive.extractall(folder, [x for x in archive.namelist() if x.endswith(wanted)])
            wheel.unlink()
            install = ["install", "--no-deps", "--upgrade", "--target", folder]
            subprocess.run([*pip, *install, *NEEDS.split()], check=True)
            (folder / "done").touch()
    return folder


def judge(vllm, home, folders, capability, ranks=1):
    environment = os.environ | {
        "PYTHONPATH": str(vllm),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": str(home),
        "VLLM_CONFIG_ROOT": str(home),
    }
    script = Path(__file__).parent / "support/scripts/vllm_judge.py"
    command = [sys.executable, script, str(capability), str(ranks), *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {Path(k): v for k, v in json.loads(done.stdout.splitlines()[-1]).items()}


def assert_loaded(verdicts, whole=True):
    """With several ranks, some layers are on each of them."""
    errors = [f"{folder}: {own['error']}" for folder, own in verdicts.items() if "error" in own]
    assert not errors, "\n".join(errors)
    for folder, verdict in verdicts.items():
        tensors = load_file(folder / "model.safetensors")
        packed = [tensor for name, tensor in tensors.items() if name.endswith("weight_packed")]
        codes = sum(int(tensor.view(torch.uint8).sum()) for tensor in packed)
        assert verdict["codes"] == codes if whole else verdict["codes"] >= codes, folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        settings = {} if family == LLAVA else WIDE | SETTINGS.get(family, {})
        families.save(folder / family, family, **settings)
    # Published checkpoints name the tower thus, and vLLM reads no other name.
    file = folder / LLAVA / "model.safetensors"
    tensors = {k.replace("tower.", "tower.vision_model."): v for k, v in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    return {family: open_model(folder / family) for family in FAMILIES}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_vllm_loads_each_family(vllm, models, tmp_path, ranks):
    folders = []
    for family, version in itertools.product(FAMILIES, (None, VERSION)):
        if family not in REFUSED_BY_VLLM:
            options = VllmOptions(tensor_parallel=ranks, version=version)
            target = TARGETS["vllm"](models[family], options)
            folders.append(tmp_path / f"{family}-{version}")
            write(target, folders[-1], target.defaults()[-2::-1] * 9 + schemes("F32"))
            if family == LLAVA:
                assert target.load(folders[-1])
    assert_loaded(judge(vllm, tmp_path, folders, 8.0, ranks), whole=ranks == 1)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [7.5, 8.9, 10.0])
def test_vllm_has_a_kernel_for_each_scheme_on_offer(vllm, models, tmp_path, capability):
    source, folders = models["mixtral"], []
    target = TARGETS["vllm"](source, VllmOptions(capability=capability, version=VERSION))
    for scheme in dict.fromkeys([*SCHEMES, *target.defaults(), *target.on_request()]):
        plan = {}
        for unit in target.units():
            legal = all(target.allows(layer, scheme) for layer in unit)
            plan |= {layer.name: scheme if legal else layer.original for layer in unit}
        if not scheme.is_float and scheme in plan.values():
            folders.append(tmp_path / scheme.name)
            encoded = {x: rounded(source, x, plan[x.name]) for x in source.layers}
            target.write(folders[-1], plan, encoded.get)
    verdicts = judge(vllm, tmp_path, folders, capability)
    assert_loaded(verdicts)
    for name in ("int4-g64-asym", "nvfp4-g16"):
        assert "MarlinExperts" in verdicts[tmp_path / name]["kernels"]
    assert "HummingLinearKernel" in verdicts[tmp_path / "int3-g64-asym"]["kernels"]
    assert {"nvfp4-g16", "fp8-block"} <= {folder.name for folder in verdicts}


@pytest.mark.slow
def test_vllm_refuses_what_its_target_does(vllm, models, tmp_path):
    """These exports are written under the looser rules of target=transformers."""
    reasons = {"lfm2": "w13", "mamba": "MambaModel"}
    for family in reasons:
        target = TARGETS["transformers"](models[family])
        plan = {layer.name: layer.original for layer in target.source.layers}
        plan |= {name: parse_scheme("int4-g32-sym") for name in plan if name.endswith(".w1")}
        encoded = {x: rounded(target.source, x, plan[x.name]) for x in target.source.layers}
        target.write(tmp_path / family, plan, encoded.get)
    verdicts = judge(vllm, tmp_path, [tmp_path / family for family in reasons], 8.0)
    for family, reason in reasons.items():
        assert reason in verdicts[tmp_path / family]["error"]


RECENT = ("int2-g32-asym", "int7-g64-sym", "int8-g32-asym", "fp8-channel", "W4A8")


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({}, {"FP8"}),
        ({"capability": 8.0}, set()),
        ({"version": "0.11.2", "capability": 9.0}, {"FP8"}),
        ({"version": "0.35", "capability": 8.6}, {*RECENT, "head"}),
        ({"version": "v1.0.1rc1"}, {*RECENT, "head", "FP8"}),
        ({"version": "0.35", "device": "cpu"}, set()),
    ],
)
def test_capability_and_version_open_schemes(untied, options, offered):
    target = TARGETS["vllm"](untied, VllmOptions(**options))
    legal = {x for x in (*RECENT, "FP8") if target.allows(untied.layers[1], parse_scheme(x))}
    if target.allows(untied.head, parse_scheme("int8-channel-sym")):
        legal.add("head")
    assert legal == offered
    assert not target.allows(untied.embedding, parse_scheme("int8-channel-sym"))


MICROSCALED = ("NVFP4A16", "NVFP4A4", "MXFP4", "MXFP4A4", "fp8-block", "FP8_BLOCK")


@pytest.mark.parametrize(
    ("options", "offered"),
    [
        ({}, {"NVFP4A16", "MXFP4", "fp8-block", "FP8_BLOCK"}),
        ({"capability": 7.5}, {"NVFP4A16", "fp8-block"}),
        ({"capability": 10.0}, set(MICROSCALED) - {"MXFP4"}),
        ({"version": "0.11"}, set()),
        ({"device": "cpu"}, set()),
    ],
)
def test_a_gpu_gets_the_small_floats_that_it_multiplies(untied, options, offered):
    target = TARGETS["vllm"](untied, VllmOptions(**options))
    assert {x for x in MICROSCALED if target.allows(untied.layers[1], parse_scheme(x))} == offered
    assert not set(target.defaults()) & {parse_scheme(name) for name in MICROSCALED}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capability": 7.0}, "7.5 or more"),
        ({"capability": 89}, "as in 8.9"),
        ({"capability": 8.9, "device": "cpu"}, "describes a GPU"),
        ({"version": "latest"}, "no release"),
    ],
)
def test_a_gpu_or_a_version_that_vllm_lacks_is_refused(untied, options, message):
    with pytest.raises(UserError, match=message):
        TARGETS["vllm"](untied, VllmOptions(**options))


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return open_model(families.save(tmp_path_factory.mktemp("untied"), "llama", **WIDE))
