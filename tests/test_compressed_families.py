"""Each family's compressed-tensors export, judged by stock transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import families
from support.compressed import (
    FAMILIES,
    LLAVA,
    REFUSED,
    REFUSED_BY_VLLM,
    assert_same_logits,
    read_back,
    schemes,
    stock_export,
)
from support.exports import open_model, write
from support.tiers import quick

import pipeline
from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.registry import TARGETS
from pipeline.targets.vllm.options import VllmOptions

MIXED = ("int8-g16-sym", "int4-g32-asym", "int5-g32-sym", "fp8-channel", "int3-g16-sym", "F32")
RECENT = VllmOptions(version="0.35")


@pytest.mark.parametrize("family", quick(FAMILIES, "mixtral", "granitemoe"))
def test_stock_transformers_agrees_with_our_reading(tmp_path, family):
    source = open_model(families.save(tmp_path / "source", family))
    if family in REFUSED:
        with pytest.raises(UserError, match=REFUSED[family]):
            TARGETS["transformers"](source)
        return
    target, folder = TARGETS["transformers"](source), tmp_path / "written"
    written = write(target, folder, schemes(*MIXED[:-1]) * 9 + schemes("F32"))
    assert all(encoded.scheme.is_float for x, encoded in written.items() if x.router)
    packed = sum(x.parameters for x, encoded in written.items() if not encoded.scheme.is_float)
    assert packed > 0.6 * source.parameters
    ours = read_back(target, folder, written)
    # transformers decodes experts in the type of their scales, which is bf16.
    tolerance = 1e-2 if any(layer.expert for layer in source.layers) else 1e-4
    assert_same_logits(family, ours, stock_export(source, folder), tolerance)
    assert_same_logits(family, ours, target.load(folder), tolerance)
    assert_same_logits(family, ours, pipeline.load(folder, activations="float"), 1e-3)


@pytest.mark.parametrize(
    "scheme", quick(["F32", "fp8-channel", "int2-channel-sym", "int7-tensor-sym"], "F32")
)
def test_experts_load_in_any_scheme_that_they_may_have(tmp_path, scheme):
    source = open_model(families.save(tmp_path / "source", "qwen3_moe"))
    target, folder = TARGETS["transformers"](source), tmp_path / "written"
    *others, experts = target.units()
    assert set(experts) == {layer for layer in source.layers if layer.expert is not None}
    assert not target.allows(experts[0], parse_scheme("int4-g32-asym"))
    turns = ["F32" if layer.router else "int8-channel-sym" for (layer,) in others]
    written = write(target, folder, schemes(*turns, scheme))
    assert written[experts[0]].scheme.name == scheme
    ours = read_back(target, folder, written)
    assert_same_logits("qwen3_moe", ours, stock_export(source, folder), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [VllmOptions(), RECENT])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_for_vllm_reads_back(tmp_path, family, options):
    source = open_model(families.save(tmp_path / "source", family))
    if family in REFUSED_BY_VLLM:
        with pytest.raises(UserError, match=REFUSED_BY_VLLM[family]):
            TARGETS["vllm"](source, options)
        return
    target, folder = TARGETS["vllm"](source, options), tmp_path / "written"
    written = write(target, folder, target.defaults() * 9 + schemes("F32"))
    ours, stock = read_back(target, folder, written), target.load(folder)
    if stock is None:
        assert any("transformers does not" in note for note in target.notes)
    else:
        assert_same_logits(family, ours, stock, 1e-2)


def test_prediction_heads_are_carried_and_stale_buffers_are_not(tmp_path):
    folder = families.save(tmp_path / "source", "llama")
    heads = {
        "mtp.fc.weight": torch.randn(64, 128).bfloat16(),
        "mtp.layers.0.mlp.experts.down_proj": torch.randn(4, 64, 32),
        "model.layers.2.eh_proj.weight": torch.randn(64, 128),
        "model.layers.2.mlp.gate.e_score_correction_bias": torch.randn(4),
    }
    stale = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.randn(8),
        "model.layers.0.self_attn.bias": torch.ones(1, 1, 16, 16),
        "model.position_ids": torch.arange(16)[None],
    }
    file = folder / "model.safetensors"
    save_file(load_file(file) | heads | stale, file, {"format": "pt"})
    target = TARGETS["transformers"](open_model(folder))
    assert target.carried == set(heads)
    assert any("mtp.fc.weight" in note for note in target.notes)
    written = write(target, tmp_path / "written", schemes(*MIXED))
    stored = load_file(tmp_path / "written/model.safetensors")
    assert all(torch.equal(stored[key], tensor) for key, tensor in heads.items())
    assert not stale.keys() & stored.keys()
    config = json.loads((tmp_path / "written/config.json").read_text())["quantization_config"]
    assert {"mtp.fc", "model.layers.2.eh_proj"} <= set(config["ignore"])
    ours = read_back(target, tmp_path / "written", written)
    assert_same_logits("llama", ours, target.load(tmp_path / "written"))


def test_a_processors_files_are_carried(tmp_path):
    folder = families.save(tmp_path / "source", LLAVA)
    names = [f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")]
    for name in names:
        (folder / name).write_text(json.dumps({"file": name}))
    write(TARGETS["transformers"](open_model(folder)), tmp_path / "written", schemes(*MIXED))
    for name in names:
        assert (tmp_path / "written" / name).read_bytes() == (folder / name).read_bytes()


def kinds_together(target):
    units = [{layer.name.rpartition(".")[2] for layer in unit} for unit in target.units()]
    return {frozenset(names) for names in units if len(names) > 1}


FUSED = {
    "lfm2": ["q_proj k_proj v_proj", "w1 w3"],
    "qwen3_5_text": [
        "q_proj k_proj v_proj",
        "gate_proj up_proj",
        "in_proj_qkv in_proj_z in_proj_b in_proj_a",
    ],
    "deepseek_v3": ["q_a_proj kv_a_proj_with_mqa", "gate_proj up_proj", "0 1 2 3"],
    LLAVA: ["q_proj k_proj v_proj", "gate_proj up_proj", "q_proj k_proj v_proj out_proj"],
}


@pytest.mark.parametrize("family", quick(FUSED, "lfm2"))
def test_vllm_makes_the_layers_of_one_input_agree(tmp_path, family):
    source = open_model(families.save(tmp_path, family))
    source.tensor = None  # no weight may be read
    expected = {frozenset(names.split()) for names in FUSED[family]}
    assert kinds_together(TARGETS["vllm"](source)) == expected


def test_vllm_splits_the_side_that_the_models_plan_names(tmp_path):
    source = open_model(families.save(tmp_path, "lfm2"))
    target = TARGETS["vllm"](source, VllmOptions(tensor_parallel=2))
    widest = {}
    for layer in source.layers:
        groups = [n for n in (32, 64, 128) if target.allows(layer, parse_scheme(f"int4-g{n}-sym"))]
        widest[layer.kind] = max(groups, default=None)
    assert widest["self_attn.q_proj"] == widest["feed_forward.w1"] == widest["conv.in_proj"] == 64
    assert widest["self_attn.out_proj"] == widest["conv.out_proj"] == 32
    assert widest["feed_forward.w2"] == 64
