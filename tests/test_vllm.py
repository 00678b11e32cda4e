"""vLLM's and SGLang's own config readers, kernel choice and loaders judge the `vllm` exports."""

import itertools
import json
import re
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from support import families, servers
from support.compressed import FAMILIES, LLAVA, REFUSED_BY_VLLM, schemes
from support.exports import SCHEMES, open_model, rounded, write

from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.registry import TARGETS
from pipeline.targets.vllm.families import FAMILIES as RULES
from pipeline.targets.vllm.families import Demands
from pipeline.targets.vllm.layers import tower_patterns
from pipeline.targets.vllm.options import VllmOptions

VERSION = servers.RELEASES["vllm"]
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


def judge(server, home, folders, capability, ranks=1):
    with servers.judge(server, home, capability) as ask:
        return {folder: ask(folder, ranks) for folder in folders}


def assert_loaded(verdicts):
    errors = [f"{folder}: {own['error']}" for folder, own in verdicts.items() if "error" in own]
    assert verdicts and not errors, "\n".join(errors)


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
def test_vllm_loads_each_family(models, tmp_path, ranks):
    folders = []
    for family, version in itertools.product(FAMILIES, (None, VERSION)):
        if family not in REFUSED_BY_VLLM:
            options = VllmOptions(tensor_parallel=ranks, version=version)
            target = TARGETS["vllm"](models[family], options)
            folders.append(tmp_path / f"{family}-{version}")
            write(target, folders[-1], target.defaults()[-2::-1] * 9 + schemes("F32"))
            if family == LLAVA:
                assert target.load(folders[-1])
    assert_loaded(judge("vllm", tmp_path, folders, 8.0, ranks))


def export_each_scheme(target, home):
    source, folders = target.source, []
    for scheme in dict.fromkeys([*SCHEMES, *target.defaults(), *target.on_request()]):
        plan = {}
        for unit in target.units():
            legal = all(target.allows(layer, scheme) for layer in unit)
            plan |= {layer.name: scheme if legal else layer.original for layer in unit}
        if not scheme.is_float and scheme in plan.values():
            folders.append(home / scheme.name)
            encoded = {x: rounded(source, x, plan[x.name]) for x in source.layers}
            target.write(folders[-1], plan, encoded.get)
    return folders


@pytest.mark.slow
def test_sglang_loads_each_integer_scheme_on_offer(models, tmp_path):
    target = TARGETS["vllm"](models["qwen3_moe"], VllmOptions(capability=8.9))
    folders = [x for x in export_each_scheme(target, tmp_path) if x.name.startswith("int")]
    assert {"int4-g64-asym", "int8-channel-sym"} <= {folder.name for folder in folders}
    assert_loaded(judge("sglang", tmp_path, folders, 8.9))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [7.5, 8.9, 10.0])
def test_vllm_has_a_kernel_for_each_scheme_on_offer(models, tmp_path, capability):
    options = VllmOptions(capability=capability, version=VERSION)
    folders = export_each_scheme(TARGETS["vllm"](models["mixtral"], options), tmp_path)
    verdicts = judge("vllm", tmp_path, folders, capability)
    assert_loaded(verdicts)
    for name in ("int4-g64-asym", "nvfp4-g16"):
        assert "MarlinExperts" in verdicts[tmp_path / name]["kernels"]
    assert "HummingLinearKernel" in verdicts[tmp_path / "int3-g64-asym"]["kernels"]
    assert {"nvfp4-g16", "fp8-block"} <= {folder.name for folder in verdicts}


@pytest.mark.slow
def test_vllm_refuses_what_its_target_does(models, tmp_path):
    """These exports are written under the looser rules of target=transformers."""
    reasons = {"lfm2": "w13", "mamba": "MambaModel"}
    for family in reasons:
        target = TARGETS["transformers"](models[family])
        plan = {layer.name: layer.original for layer in target.source.layers}
        plan |= {name: parse_scheme("int4-g32-sym") for name in plan if name.endswith(".w1")}
        encoded = {x: rounded(target.source, x, plan[x.name]) for x in target.source.layers}
        target.write(tmp_path / family, plan, encoded.get)
    verdicts = judge("vllm", tmp_path, [tmp_path / family for family in reasons], 8.0)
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
        ({"capability": 8.6, "fp8_cache": True}, "FP8 attention cache needs"),
    ],
)
def test_a_gpu_or_a_version_that_vllm_lacks_is_refused(untied, options, message):
    with pytest.raises(UserError, match=message):
        TARGETS["vllm"](untied, VllmOptions(**options))


@pytest.mark.parametrize("capability", [None, 7.5, 9.0, 10.0, 12.0])
def test_int8_products_are_for_gpus_that_vllm_has_them_on(untied, capability):
    target, layer = TARGETS["vllm"](untied, VllmOptions(capability=capability)), untied.layers[1]
    for scheme in schemes("W8A8", "int8-channel-sym+int8-static"):
        assert target.allows(layer, scheme) == ("use FP8" not in target.advice(scheme))
        assert target.allows(layer, scheme) == (capability not in (10.0, 12.0))
        notes = target.caveats({layer.name: scheme})
        assert any("cannot run W8A8" in note for note in notes) == (capability is None)


def test_humming_gets_rows_that_divide_by_eight(tmp_path):
    source = open_model(families.save(tmp_path, "llama", **WIDE | {"intermediate_size": 132}))
    target = TARGETS["vllm"](source, VllmOptions(version=VERSION))
    layers = {layer.kind: layer for layer in source.layers}
    for scheme in schemes("int3-g32-sym", "fp8-channel", "W4A8"):
        assert target.allows(layers["self_attn.q_proj"], scheme)
        assert not target.allows(layers["mlp.up_proj"], scheme)
    assert target.allows(layers["mlp.up_proj"], parse_scheme("int4-g32-sym"))  # Marlin pads


@pytest.mark.parametrize("version", [None, VERSION])
def test_sglang_gets_fused_names_and_shared_experts_like_the_routed(tmp_path, version):
    source = open_model(families.save(tmp_path / "source", "glm4_moe"))
    target = TARGETS["vllm"](source, VllmOptions(version=version))
    unit = next(unit for unit in target.units() if "shared_experts" in unit[-1].name)
    assert any(layer.expert is not None for layer in unit) == (version is None)
    write(target, tmp_path / "export", schemes("int4-g32-sym", "F32"))
    config = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
    targets = [x for group in config["config_groups"].values() for x in group["targets"]]
    patterns = [x[3:] for x in (*targets, *config["ignore"]) if x.startswith("re:")]

    def matches(name):
        return sum(bool(re.match(pattern, name)) for pattern in patterns)

    for prefix in ("", "model.", "model.language_model.", "language_model.model."):
        assert matches(f"{prefix}layers.0.self_attn.qkv_proj") == 1
        assert matches(f"{prefix}layers.0.mlp.gate_up_proj") == 1
    assert not matches("vision_tower.encoder.layers.0.self_attn.qkv_proj")


def test_a_towers_pattern_spares_the_blocks_that_text_reaches():
    tower = ["model.visual.blocks.0.attn.qkv", "model.language_model.layers.3.cross_attn.q_proj"]
    (pattern,) = tower_patterns(tower, ["model.language_model.layers.0.mlp.up_proj"])
    assert re.match(pattern[3:], "visual.blocks.0.attn.qkv_proj")
    assert not re.match(pattern[3:], "model.layers.0.mlp.up_proj")


def test_every_family_of_the_other_tests_is_proved_or_known_to_fail():
    assert set(families.DECODERS) - RULES.keys() == REFUSED_BY_VLLM.keys()


def test_a_familys_rules_are_kept(tmp_path):
    source = open_model(families.save(tmp_path / "a", "llama", **WIDE))
    options, scheme = VllmOptions(version=VERSION), parse_scheme("int4-g32-sym")

    def under(family):
        with mock.patch.dict(RULES, {"llama": family} if family else {}, clear=True):
            return TARGETS["vllm"](source, options)

    target = under(Demands(floats="head mlp.down_proj", fixed="mlp_bias", tied=False))
    packed = {layer.kind for layer in source.layers if target.allows(layer, scheme)}
    assert "mlp.up_proj" in packed and not packed & {"mlp.down_proj", "lm_head"}
    assert any("mlp.down_proj" in note for note in target.notes)
    with pytest.raises(UserError, match=r"not known to load a quantized llama.*target=native"):
        under(None)
    with pytest.raises(UserError, match="no place for this model's own lm_head"):
        under(Demands(tied=True))
    with pytest.raises(UserError, match="hidden_size=256"):
        under(Demands(fixed="hidden_size"))
    options = VllmOptions()
    for only, noted in ((False, False), (True, True)):
        notes = under(Demands(sglang="", sglang_tied=only)).notes
        assert any("SGLang is not known" in note for note in notes) == noted


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return open_model(families.save(tmp_path_factory.mktemp("untied"), "llama", **WIDE))
