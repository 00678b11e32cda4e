"""What people have on disk. peft and transformers say what each source computes."""

import dataclasses
import gc
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import families, tiny
from support.checkpoints import edit_json, edit_tensors, save_mxfp4
from support.sources import in_blocks, save_gguf, save_pickles, to_fp8, train
from support.tiers import slow

from pipeline.engine.job import model_key
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.models.model import Model
from pipeline.models.plain import plain_folder
from pipeline.models.pretrained import open_checkpoint
from pipeline.models.sources.float_gguf import GgufSource
from pipeline.models.sources.lora import OPTIONS
from pipeline.models.tasks import task_of
from pipeline.support.errors import UserError
from pipeline.support.files import digest, file_digest
from pipeline.targets.registry import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BATCH = {"input_ids": torch.arange(3, 378, 11)[None]}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
TIED = {"ensure_weight_tying": True}
UNMERGEABLE = {
    "alora_invocation_tokens": [5],
    "arrow_config": {"top_k": 2},
    "layer_replication": [[0, 2]],
    "megatron_config": {"tensor_model_parallel_size": 2},
    "use_qalora": True,
}
BLOCK_DIAGONAL = {
    "target_modules_bd_a": ["q_proj"],
    "target_modules_bd_b": ["v_proj"],
    "nblocks": 2,
}


def opened(path):
    return open_checkpoint(find_checkpoint(str(path)))


@torch.no_grad()
def assert_computes(path, expected, scratch, batch=BATCH):
    """As we read it, and as stock transformers reads our plain copy."""
    model = opened(path)
    logits = expected.eval()(**batch).logits
    close = {"atol": 2e-4 * logits.abs().max().item(), "rtol": 0}
    torch.testing.assert_close(model.rebuilt(model, torch.float32)(**batch).logits, logits, **close)
    with plain_folder(model, scratch) as folder:
        torch.testing.assert_close(families.stock(folder)(**batch).logits, logits, **close)
    assert not folder.exists()
    return model


# Adapters


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return tiny.save_model(folder, dtype=torch.float32, attention_bias=True)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, train(families.stock(base), folder, **ATTENTION)


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True, "use_dora": True, "bias": "all"}
        | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20}},
        {"target_modules": ["embed_tokens", "q_proj"]},
        slow({"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        slow({"target_modules": ["lm_head"]}),
        slow({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        slow(ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        slow(ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
        slow(ATTENTION | {"bias": "lora_only", "lora_bias": True}),
        slow(ATTENTION | {"trainable_token_indices": [3, 25]}),
        slow(ATTENTION | {"trainable_token_indices": {"embed_tokens": [14]}}),
        slow({"target_modules": [], "target_parameters": ["up_proj.weight"]}),
        ATTENTION | {"init_lora_weights": "pissa"},
        *(
            slow(ATTENTION | {"init_lora_weights": start})
            for start in (False, "gaussian", "eva", "orthogonal", "mica", "nora", "olora")
        ),
        slow(ATTENTION | {"init_lora_weights": "pissa", "use_dora": True, "use_rslora": True}),
        slow({"target_modules": ["embed_tokens"], "init_lora_weights": "mica"}),
        slow(ATTENTION | {"kasa_config": {"beta": 0.1}}),
        slow(ATTENTION | {"velora_config": {"num_groups": 4}}),
        slow(ATTENTION | {"monteclora_config": {"num_samples": 2}}),
        slow(ATTENTION | {"use_bdlora": BLOCK_DIAGONAL}),
        slow(ATTENTION | {"layers_to_transform": [1], "layers_pattern": "layers"}),
        slow(ATTENTION | {"exclude_modules": ["layers.0.self_attn.q_proj"], "lora_dropout": 0.5}),
        slow({"target_modules": r".*\.1\..*_proj", "fan_in_fan_out": True}),
        slow({"target_modules": ["embed_tokens"], "ensure_weight_tying": True, "use_dora": True}),
        slow(TIED | {"target_modules": ["embed_tokens"], "alpha_pattern": {"lm_head": 1}}),
        slow(TIED | {"target_modules": ["lm_head"]}),
        slow(TIED | ATTENTION | {"modules_to_save": ["lm_head"]}),
        slow(TIED | ATTENTION | {"trainable_token_indices": [3, 25]}),
        slow(ATTENTION | {"modules_to_save": ["embed_tokens"]}),
        slow(ATTENTION | {"modules_to_save": ["mlp"], "bias": "all"}),
        slow({"target_modules": ["lm_head"], "trainable_token_indices": [3, 25]}),
        slow({"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
    ],
)
def test_an_adapter_computes_what_it_does_in_peft(base, tmp_path, options):
    adapted = train(families.stock(base), tmp_path / "adapter", **options)
    assert not assert_computes(tmp_path / "adapter", adapted, tmp_path).unloaded


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", EXPERTS),
        *(slow(family, EXPERTS) for family in ("gpt_oss", "qwen3_moe", "granitemoe")),
        slow("qwen3_5_moe_text", EXPERTS | {"alpha_pattern": {"down_proj": 1}}),
        slow("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        slow("gemma3_text", {"target_modules": ["embed_tokens", "q_proj"]}),
        slow("gemma3_text", {"target_modules": ["embed_tokens"], "use_dora": True}),
        slow("gemma3_text", ATTENTION | {"trainable_token_indices": list(range(3, 200))}),
        slow("mixtral", {"target_modules": "all-linear"}),
        slow("deepseek_v3", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        slow("gpt_oss", {"target_modules": [], "target_parameters": ["down_proj"]}),
        slow("qwen3_moe", {"target_modules": [], "target_parameters": ["down_proj"]}),
        *(
            slow(family, {"target_modules": "all-linear"})
            for family in ("phi3", "gpt_neox", "lfm2")
        ),
        slow("LlavaForConditionalGeneration", ATTENTION | {"modules_to_save": ["linear_1"]}),
        slow("T5ForConditionalGeneration", {"target_modules": ["q"], "task_type": "SEQ_2_SEQ_LM"}),
        slow("ViTForImageClassification", {"target_modules": ["projection"], "use_dora": True}),
    ],
)
def test_adapters_of_other_families(tmp_path, family, options):
    stock = families.stock(families.save(tmp_path / "base", family))
    adapted = train(stock, tmp_path / "adapter", **options)
    assert_computes(tmp_path / "adapter", adapted, tmp_path, families.batches(family)[1])


def test_each_option_of_peft_is_followed_or_refused():
    import peft

    unknown = {field.name for field in dataclasses.fields(peft.LoraConfig)} - OPTIONS
    assert unknown == UNMERGEABLE.keys()


@pytest.mark.parametrize(
    ("version", "targets"),
    [
        ("0.18.1", ["gate_up_proj"]),
        slow("0.18.1", ["gate_up_proj", "down_proj"]),
        slow(None, ["gate_up_proj"]),
        slow("0.19.0", ["gate_up_proj"]),
        slow("0.18.2.dev0@UNKNOWN", ["gate_up_proj", "down_proj"]),
    ],
)
def test_fused_experts_of_an_older_peft(adapter, tmp_path, version, targets):
    """These releases add `einsum("ore,eri->eio", B, A)`, though gate_up_proj is [e, out, in]."""
    base = families.save(tmp_path / "base", "qwen3_moe", moe_intermediate_size=32)
    expected, factors = families.stock(base), {}
    generator = torch.Generator().manual_seed(0)
    for depth, target in enumerate(reversed(targets)):
        weight = getattr(expected.model.layers[1].mlp.experts, target)
        experts, inputs, outputs = weight.shape
        a = 0.1 * torch.randn(experts, 4, inputs, generator=generator)
        b = 0.1 * torch.randn(outputs, 4, experts, generator=generator)
        weight += 1.5 * torch.einsum("ore,eri->eio", b, a)
        path = "base_model.model.model.layers.1.mlp.experts" + ".base_layer" * depth
        factors |= {f"{path}.lora_A.weight": a.flatten(0, 1), f"{path}.lora_B.weight": b.flatten(1)}
    save_file(factors, adapter / "adapter_model.safetensors")
    options = {"target_parameters": targets, "peft_version": version}
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base), **options)
    assert_computes(adapter, expected, tmp_path)


@pytest.mark.slow
def test_an_older_peft_tied_no_updates(base, tmp_path):
    adapted = train(families.stock(base), tmp_path / "a", target_modules=["embed_tokens"])
    edit_json(tmp_path / "a" / "adapter_config.json", peft_version="0.18.1", **TIED)
    assert_computes(tmp_path / "a", adapted, tmp_path)


@pytest.mark.parametrize(
    ("family", "task_type", "head", "labels"),
    [
        ("BertForPreTraining", "TOKEN_CLS", "ForTokenClassification", 7),
        slow("llama", "TOKEN_CLS", "ForTokenClassification", 2),
        slow("BertForPreTraining", "SEQ_CLS", "ForSequenceClassification", 1),
        slow("BertForPreTraining", "QUESTION_ANS", "ForQuestionAnswering", 2),
        ("BertForPreTraining", "FEATURE_EXTRACTION", "", 2),
        slow("llama", "FEATURE_EXTRACTION", "", 2),
    ],
)
@torch.no_grad()
def test_each_task_type_gets_its_head(tmp_path, family, task_type, head, labels):
    base = families.save(tmp_path / "base", family)
    stock = getattr(transformers, f"AutoModel{head}").from_pretrained(base, num_labels=labels)
    adapted = train(stock, tmp_path / "a", task_type=task_type, target_modules=".*(query|q_proj)")
    model = opened(tmp_path / "a")
    assert model.task.embeds == any("their mean" in note for note in model.notes) == (not head)
    assert type(model.module) is type(stock)
    ours, theirs = model.rebuilt(model, torch.float32)(**BATCH), adapted.eval()(**BATCH)
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_adapter_of_transposed_layers(tmp_path):
    stock = families.stock(tiny.save_model(tmp_path / "base", "gpt2", dtype=torch.float32))
    options = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}
    assert_computes(tmp_path / "a", train(stock, tmp_path / "a", **options), tmp_path)


@pytest.mark.slow
def test_a_merged_weight_has_the_bits_that_peft_gives_it(shared, tmp_path):
    stock = transformers.AutoModelForCausalLM.from_pretrained(shared / "llama")
    merged = train(stock, tmp_path, **ATTENTION).merge_and_unload()
    model = opened(tmp_path)
    for name, expected in merged.state_dict().items():
        assert expected.dtype == torch.bfloat16 and torch.equal(model.tensor(name), expected)


@pytest.mark.slow
def test_an_adapter_from_before_experts_were_fused(adapter, tmp_path):
    base = families.save(tmp_path / "base", "mixtral")
    expert = "model.layers.1.block_sparse_moe.experts.2.w3"
    a, b = torch.randn(4, 64), torch.randn(128, 4)
    factors = {f"base_model.model.{expert}.lora_{k}.weight": t for k, t in (("A", a), ("B", b))}
    save_file(factors, adapter / "adapter_model.safetensors")
    options = {"base_model_name_or_path": str(base), "target_modules": ["w3"]}
    edit_json(adapter / "adapter_config.json", **options)
    expected = families.stock(base)
    expected.model.layers[1].mlp.experts.gate_up_proj[2, 128:] += 1.5 * b @ a
    assert_computes(adapter, expected, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]},
        slow(ATTENTION | {"modules_to_save": ["lm_head"]}),
        slow(ATTENTION),
        slow({"target_modules": ["embed_tokens"]}),
        slow(ATTENTION | {"trainable_token_indices": [385]}),
    ],
)
def test_an_adapter_brings_its_vocabulary_and_chat_template(base, tmp_path, options):
    stock, tokenizer = families.stock(base), tiny.byte_level_tokenizer()
    tokenizer.add_tokens([f"<tool{number}>" for number in range(12)])
    tokenizer.chat_template = "{{ messages[0].content }}!"
    stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = train(stock, tmp_path / "adapter", **options)
    tokenizer.save_pretrained(tmp_path / "adapter")
    batch = {"input_ids": torch.tensor([[5, 385, 389, 7]])}
    model = assert_computes(tmp_path / "adapter", adapted, tmp_path, batch)
    assert len(model.tokenizer) == model.checkpoint.settings["vocab_size"] == 390
    assert model.tokenizer.chat_template == tokenizer.chat_template
    assert model.stop_tokens == [1, 2]  # the base's


@pytest.mark.slow
def test_an_adapter_brings_a_classifier(base, tmp_path):
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    adapted = train(stock, tmp_path / "adapter", task_type="SEQ_CLS", **ATTENTION)
    assert assert_computes(tmp_path / "adapter", adapted, tmp_path).task.name == "classification"


def test_a_pickled_adapter_beside_pickled_weights(base, trained, adapter, tmp_path):
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    for old, new in (("model", "pytorch_model"), ("adapter_model", "adapter_model")):
        torch.save(load_file(adapter / f"{old}.safetensors"), adapter / f"{new}.bin")
        (adapter / f"{old}.safetensors").unlink()
    assert "beside it" in assert_computes(adapter, trained[1], tmp_path).notes[0]


def with_options(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def with_tensors(edit):
    return lambda folder: edit_tensors(folder / "adapter_model.safetensors", edit)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_options(peft_type="IA3"), "peft_type is IA3"),
        *(
            (with_options(init_lora_weights=start), f"init_lora_weights={start}")
            for start in ("pissa_niter_4", "corda", "astra", "loftq", "lora_ga")
        ),
        *((with_options(**{key: value}), key) for key, value in UNMERGEABLE.items()),
        (with_options(task_type="SPEECH"), "task_type=SPEECH"),
        (with_options(target_modules=["q_proj"]), "v_proj, which its config does not target"),
        (with_options(layers_to_transform=[1]), "which its config does not target"),
        (with_options(a_later_option=True), "a_later_option"),
        (with_options(use_dora=True), "not those that its config asks for"),
        (with_options(r=8), r"it has .*\(4, 64\).* needs .*\(8, 64\)"),
        (with_options(lora_alpha="much"), "peft rejects its config"),
        (with_options(base_model_name_or_path=None), "names no base"),
        (with_options(base_model_name_or_path="/no/base"), "no such folder.*base_model_name"),
        (with_tensors(lambda t: t.update({"model.lora_E": torch.ones(2)})), "no place for"),
        (with_tensors(lambda t: t.popitem()), "not those that its config asks for"),
        (with_tensors(lambda t: t.clear()), "holds no tensors"),
    ],
)
def test_an_adapter_that_would_not_be_merged_whole_is_refused(adapter, damage, message):
    damage(adapter)
    with pytest.raises(UserError, match=message):
        opened(adapter)


@pytest.mark.slow
def test_the_advice_for_an_adapter_of_mlx_lm_works(base, tmp_path, monkeypatch):
    mx = pytest.importorskip("mlx.core")
    import mlx_lm
    from mlx_lm import fuse

    folder, layer = tmp_path / "my adapters", "model.layers.1.self_attn.q_proj"
    folder.mkdir()
    lora = {"rank": 4, "scale": 20.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    options = {"model": str(base), "num_layers": 1, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    factors = {f"{layer}.lora_a": torch.randn(64, 4), f"{layer}.lora_b": torch.randn(4, 64) / 500}
    save_file(factors, folder / "adapters.safetensors")
    with pytest.raises(UserError, match=r"mlx_lm\.fuse") as refusal:
        opened(folder)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", shlex.split(str(refusal.value).split("`")[1]))
    fuse.main()
    model, adapted = opened("./fused"), mlx_lm.load(str(base), adapter_path=str(folder))[0]
    expected = torch.tensor(adapted(mx.array(BATCH["input_ids"].tolist())).tolist())
    logits = model.rebuilt(model, torch.float32)(**BATCH).logits
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_keys_follow_every_file_that_decides_the_weights(base, adapter, tmp_path):
    assert opened(base).weights_id == digest([file_digest(base / "model.safetensors")])
    base = shutil.copytree(base, tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    assert model_key(opened(adapter)) == model_key(opened(adapter))
    ids = {opened(base).weights_id, opened(adapter).weights_id}
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    ids.add(opened(adapter).weights_id)
    files = [adapter / "adapter_model.safetensors", base / "model.safetensors"]
    for file in files:
        edit_tensors(file, lambda tensors: tensors[min(tensors)].add_(1))
        ids.add(opened(adapter).weights_id)
    assert len(ids) == 5
    assert opened(adapter).size_bytes == sum(file.stat().st_size for file in files)


def test_the_temporary_folder_goes_with_the_model(adapter):
    model = opened(adapter)
    folder = model.checkpoint.folder
    gc.collect()
    assert folder.exists()
    del model
    gc.collect()
    assert not folder.exists()


# FP8 and MXFP4


def compressed_tensors(strategy, **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


def assert_same_weights(model, stock):
    for name, expected in stock.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            continue
        assert model.tensor(name).dtype == expected.dtype, name
        assert torch.equal(model.tensor(name), expected), name


@pytest.mark.parametrize("kind", ["llama", slow("qwen3_moe")])
def test_fp8_blocks_are_decoded_as_in_transformers(tmp_path, kind):
    experts = {"num_experts": 4, **families.ROUTED} if kind == "qwen3_moe" else {}
    folder = tiny.save_model(tmp_path, kind, **experts)
    decoded = to_fp8(folder, *in_blocks(16, 32))
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    model = opened(folder)
    assert_same_weights(model, stock)
    assert model.unloaded == ["mtp.fc_proj.weight"]
    assert torch.equal(*model.checkpoint.load(model.unloaded).values(), decoded[model.unloaded[0]])
    assert "quantization_config" not in model.checkpoint.settings
    assert model.size_bytes == (folder / "model.safetensors").stat().st_size
    assert "already rounded to FP8" in model.notes[0]


@pytest.mark.parametrize(
    ("settings", "scale_name", "block"),
    [
        in_blocks(48, 48),  # the last blocks are cut short, and two of them would tile 64 evenly
        ({"quant_method": "fbgemm_fp8"}, "_scale", lambda rows, cols: (1, cols)),
        (compressed_tensors("tensor"), "_scale", lambda rows, cols: (rows, cols)),
        (compressed_tensors("block", block_structure=[48, 48]), "_scale", lambda *_: (48, 48)),
    ],
)
def test_each_fp8_weight_gets_its_own_scale(shared, tmp_path, settings, scale_name, block):
    folder = shutil.copytree(shared / "llama", tmp_path / "model")
    decoded = to_fp8(folder, settings, scale_name, block)
    for_inputs = {"model.layers.0.mlp.up_proj.input_scale": torch.ones(1)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(for_inputs))
    model = opened(folder)
    loaded = model.checkpoint.load(list(decoded))
    assert all(torch.equal(loaded[key], decoded[key]) for key in decoded)
    assert model.unloaded == ["mtp.fc_proj.weight"]


@pytest.mark.slow
def test_fp8_rows_are_decoded_as_in_compressed_tensors(tmp_path):
    folder = tiny.save_model(tmp_path)
    to_fp8(folder, compressed_tensors("channel"), "_scale", lambda rows, cols: (1, cols))
    edit_tensors(
        folder / "model.safetensors",
        lambda t: t.update({key: t[key].bfloat16() for key in t if key.endswith("_scale")}),
    )
    settings = transformers.CompressedTensorsConfig(run_compressed=False)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    assert_same_weights(opened(folder), stock)


def test_mxfp4_is_decoded_as_in_transformers(tmp_path):
    settings = transformers.Mxfp4Config(dequantize=True)
    model = opened(folder := save_mxfp4(tmp_path))
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    assert_same_weights(model, stock)
    assert not model.unloaded and "MXFP4" in model.notes[0]


def to_modelopt(folder, algorithm, in_config):
    """As ModelOpt exports it: each weight divided by its scale, beside scales that we pass over."""

    def round_all(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            weight = tensors[key].float()
            blocks = weight.view(len(weight) // 16, 16, -1, 16)
            grouped, axes = {
                "FP8": (weight, (0, 1)),
                "FP8_PER_CHANNEL_PER_TOKEN": (weight, (1,)),
                "FP8_PB_WO": (blocks, (1, 3)),
            }[algorithm]
            scales = grouped.abs().amax(axes, keepdim=True) / 448
            tensors[key] = (grouped / scales).view_as(weight).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale"] = scales if algorithm == "FP8_PB_WO" else scales.squeeze()
            tensors[key.replace(".weight", ".input_scale")] = torch.tensor(0.1)
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.1)

    edit_tensors(folder / "model.safetensors", round_all)
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    if in_config is not None:
        edit_json(folder / "config.json", quantization_config=settings | in_config)


@pytest.mark.parametrize(
    ("algorithm", "in_config"),
    [
        ("FP8", None),
        ("FP8", {"quant_library": "modelopt"}),
        ("FP8_PER_CHANNEL_PER_TOKEN", {"quant_method": "modelopt"}),
        ("FP8_PB_WO", {"quant_method": "modelopt"}),
    ],
)
def test_modelopt_fp8_is_the_float_model_that_it_was_made_from(tmp_path, algorithm, in_config):
    def spread_magnitudes(tensors):  # so that a scale in the wrong place shows
        for weight in (tensor for tensor in tensors.values() if tensor.dim() == 2):
            weight *= torch.logspace(0, 1, len(weight))[:, None]
            weight *= torch.logspace(1, 0, weight.shape[1])

    folder = tiny.save_model(tmp_path, dtype=torch.float32)
    edit_tensors(folder / "model.safetensors", spread_magnitudes)
    original = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    to_modelopt(folder, algorithm, in_config)
    model = opened(folder)
    for name, weight in original.items():  # E4M3 keeps three bits of the mantissa
        close = {"rtol": 2**-4, "atol": weight.abs().max().item() / 448 * 2**-10}
        torch.testing.assert_close(model.tensor(name), weight, **close)
    assert not model.unloaded and "already rounded to FP8" in model.notes[0]

    for_experts = {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(4, 2, 1, 2, 1)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(for_experts))
    with pytest.raises(UserError, match="layout that cannot be decoded"):
        opened(folder)
    edit_json(folder / "config.json", quantization_config=None)
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(UserError, match="ModelOpt's NVFP4"):
        opened(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        slow({"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}),
        slow({"load_in_8bit": True}),
    ],
)
def test_an_adapter_of_a_bitsandbytes_base(base, trained, adapter, tmp_path, settings):
    """bitsandbytes decodes the base, and peft applies the adapter to it."""
    pytest.importorskip("bitsandbytes")
    import peft

    folder, config = tmp_path / "rounded", transformers.BitsAndBytesConfig(**settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(base, quantization_config=config, device_map="cpu").save_pretrained(folder)
    tiny.byte_level_tokenizer().save_pretrained(folder)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    expected = peft.PeftModel.from_pretrained(load(folder, device_map="cpu").dequantize(), adapter)
    model = assert_computes(adapter, expected, tmp_path)
    assert not model.unloaded and "rounded to bitsandbytes" in model.notes[1]


def test_other_quantized_sources_and_lost_scales_are_refused(shared, tmp_path):
    folder = shutil.copytree(shared / "llama", tmp_path / "model")
    to_fp8(folder, *in_blocks(16, 16))
    edit_tensors(folder / "model.safetensors", lambda t: t.pop("mtp.fc_proj.weight_scale_inv"))
    with pytest.raises(UserError, match=r"lacks mtp\.fc_proj\.weight_scale_inv"):
        opened(folder)
    rotated = compressed_tensors("channel") | {"transform_config": {"config_groups": {}}}
    for settings in (compressed_tensors("channel", type="int"), rotated):
        edit_json(folder / "config.json", quantization_config=settings)
        with pytest.raises(UserError, match="already quantized"):
            opened(folder)


# Tensors that the model has no place for


@pytest.mark.parametrize(
    ("key", "refused"),
    [
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("model.layers.0.mlp.up_proj.pre_quant_scale", True),
        ("model.layers.0.mlp.up_proj.lora_A.weight", True),
        ("model.layers.1.self_attn.q_norm.weight", True),
        ("model.norm.bias", True),
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("model.layers.2.eh_proj.weight", False),
        ("model.embed_tokens._weight", False),
        ("v_head.summary.weight", False),
    ],
)
def test_a_tensor_without_a_place_is_refused_or_named(shared, tmp_path, key, refused):
    folder = shutil.copytree(shared / "llama", tmp_path / "model")
    edit_tensors(
        folder / "model.safetensors", lambda tensors: tensors.update({key: torch.ones(64)})
    )
    if refused:
        with pytest.raises(UserError, match=f"has {key}, for which"):
            opened(folder)
    else:
        assert any(key in note for note in TARGETS["native"](opened(folder)).notes)


@pytest.mark.slow
def test_tensors_that_transformers_knows_to_be_unused_are_left_out(tmp_path):
    folder = families.save(tmp_path, "gemma4_text")  # its last layers share earlier ones' keys
    unused = {"model.layers.3.self_attn.k_proj.weight": torch.ones(32, 64)}
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(unused))
    assert opened(folder).unloaded == list(unused)


@pytest.mark.slow
@torch.no_grad()
def test_an_adapter_for_features_may_be_trained_under_a_head(base, tmp_path):
    adapted = train(families.stock(base), tmp_path, task_type="FEATURE_EXTRACTION", **ATTENTION)
    model = opened(tmp_path)
    assert model.task.embeds
    ours, theirs = model.rebuilt(model, torch.float32), adapted.eval().get_base_model().model
    torch.testing.assert_close(ours(**BATCH)[0], theirs(**BATCH)[0], atol=1e-4, rtol=1e-4)


# Pickles


@pytest.mark.parametrize(("shards", "mapped"), [(3, True), (1, False)])
def test_pickled_weights_are_read(base, tmp_path, shards, mapped):
    folder = save_pickles(base, tmp_path / "model", shards, _use_new_zipfile_serialization=mapped)
    model = assert_computes(folder, families.stock(base), tmp_path)
    assert bool(model.notes) != mapped
    assert model.head is model.embedding


def test_a_module_after_pooling_keeps_one_form_of_its_weights(tmp_path):
    kept = ["2_Dense/pytorch_model.bin", "3_Dense/model.safetensors", "sentence_xlnet_config.json"]
    for name in (*kept, "3_Dense/pytorch_model.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert Checkpoint("m", tmp_path, None, (), {}).companions == [tmp_path / name for name in kept]


def test_a_pickle_that_would_run_code_is_refused(base, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = save_pickles(base, tmp_path / "model") / "pytorch_model.bin"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        opened(file.parent)
    torch.save({"weight": MakesFolder()}, file)
    with pytest.raises(UserError, match="would run code"):
        opened(file.parent)
    assert not (tmp_path / "ran").exists()


# GGUF


@pytest.fixture(scope="module")
def float_gguf(shared, tmp_path_factory):
    return save_gguf(shared / "llama", tmp_path_factory.mktemp("gguf") / "llama.gguf")


# Whole runs


def test_an_ordinary_checkpoint_is_its_own_plain_folder(base, tmp_path):
    with plain_folder(opened(base), tmp_path) as folder:
        assert folder == base
    assert folder.exists()


@pytest.mark.slow
def test_a_loaded_module_gets_a_plain_folder(tmp_path):
    from pipeline.api.inputs import add_companions

    stock = families.stock(families.save(tmp_path / "source", "mixtral"))
    model = Model.from_module(stock, task_of(stock))
    add_companions(model, None)
    with plain_folder(model, tmp_path) as folder:
        written = load_file(folder / "model.safetensors")
        torch.testing.assert_close(written, load_file(tmp_path / "source" / "model.safetensors"))


@pytest.mark.parametrize(
    "source", ["adapter", "pickle", *map(slow, ("fp8", "mxfp4", "old pickle", "gguf"))]
)
def test_a_dry_run_loads_nothing(project, base, adapter, float_gguf, monkeypatch, capsys, source):
    folder = project.model = adapter.with_name("source")
    if source == "fp8":
        to_fp8(shutil.copytree(base, folder), *in_blocks(16, 16))
    elif source == "mxfp4":
        save_mxfp4(folder)
    elif "pickle" in source:
        save_pickles(base, folder, _use_new_zipfile_serialization=source == "pickle")
    else:
        project.model = adapter if source == "adapter" else float_gguf

    def load_nothing(_, keys):
        assert not keys
        return {}

    monkeypatch.setattr(Checkpoint, "load", load_nothing)
    monkeypatch.setattr(GgufSource, "_load", load_nothing)
    project.compress("dry_run=true", "target=native", "objective.bits=8")
    assert "Reachable" in capsys.readouterr().out


def test_sources_are_found_and_stamped_without_torch(base, adapter, float_gguf, tmp_path):
    paths = [str(path) for path in (adapter, float_gguf, save_pickles(base, tmp_path / "old"))]
    code = (
        "import sys; from pipeline.models.checkpoint import find_checkpoint\n"
        f"for path in {paths}: find_checkpoint(path).companions\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
