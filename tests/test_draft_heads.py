"""A head that predicts further tokens reaches the file, and the runtimes draft with it."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import decoders, gguf_enumeration, servers
from support.exports import open_model, write
from support.llamacpp import converter
from support.tiers import program, quick
from transformers import Qwen3_5ForCausalLM

from pipeline.formats.registry import parse_scheme
from pipeline.targets.compressed.heads import SCHEME
from pipeline.targets.compressed.layout import module_encoded
from pipeline.targets.gguf_container import Container
from pipeline.targets.llamacpp import server
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp
from pipeline.targets.vllm.families import DRAFTING
from pipeline.targets.vllm.options import VllmOptions
from pipeline.targets.vllm.target import Vllm


def with_head(folder):
    """A copy of the last block with attention, laid out as the family's checkpoints have it."""
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    stored, text = load_file(folder / "model.safetensors"), config.get("text_config", config)
    last = max(key for key in stored if "self_attn.o_proj" in key).partition("self_attn")[0]
    width, is_qwen = text["hidden_size"], "qwen" in text["model_type"]
    block = "mtp.layers.0." if is_qwen else f"model.layers.{text['num_hidden_layers']}."
    if is_qwen:
        text["mtp_num_hidden_layers"] = 1
        joining, norms = "mtp.fc", ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]
    else:
        joining, norms = f"{block}eh_proj", ["enorm", "hnorm", "shared_head.norm"]
        tensors[f"{block}embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        tensors[f"{block}shared_head.head.weight"] = stored["lm_head.weight"].clone()
    text["num_nextn_predict_layers"] = 1
    tensors |= {k.replace(last, block): 2 * x for k, x in stored.items() if k.startswith(last)}
    tensors[f"{joining}.weight"] = (0.1 * torch.randn(width, 2 * width)).bfloat16()
    for name in norms:
        tensors[f"{'mtp.' if is_qwen else block}{name}.weight"] = torch.rand(width).bfloat16()
    if "qwen3_5_moe" in text["model_type"]:  # its head's experts are stacked
        experts = range(text["num_experts"])

        def stack(name):
            return torch.stack(
                [tensors.pop(f"{block}mlp.experts.{n}.{name}.weight") for n in experts]
            )

        if f"{block}mlp.experts.0.up_proj.weight" in tensors:
            tensors[f"{block}mlp.experts.gate_up_proj"] = torch.cat(
                [stack("gate_proj"), stack("up_proj")], 1
            )
            tensors[f"{block}mlp.experts.down_proj"] = stack("down_proj")
    save_file(stored | tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return open_model(folder), tensors


def for_vllm(folder, family):
    decoders.save(folder / "source", family, tied=False)
    source, head = with_head(folder / "source")
    target = Vllm(source, VllmOptions())
    write(target, folder / "model", [parse_scheme("int8-g128-sym"), source.stored_as])
    return target, head


@pytest.mark.parametrize("family", quick(["qwen3_5_moe_text", "glm4_moe"], "qwen3_5_moe_text"))
def test_the_feed_forward_matrices_are_packed_for_vllm(tmp_path, family):
    target, head = for_vllm(tmp_path, family)
    stored = load_file(tmp_path / "model/model.safetensors")
    experts = next(key for key in head if ".experts." in key).partition("experts")[0] + "experts"
    fused = head.get(f"{experts}.gate_up_proj")
    expected = head[f"{experts}.3.up_proj.weight"] if fused is None else fused[3].chunk(2)[1]
    own = {k.rpartition(".")[2]: x for k, x in stored.items() if f"{experts}.3.up_proj." in k}
    decoded = module_encoded(SCHEME, own, *expected.shape).decode()
    assert (decoded - expected).norm() < 0.11 * expected.float().norm()
    assert all(torch.equal(stored[key], head[key]) for key in head if "self_attn" in key)
    assert any("--speculative-config" in note for note in target.notes)
    assert target.load(tmp_path / "model")


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with servers.judge("vllm", tmp_path_factory.mktemp("home")) as ask:
        yield ask


@pytest.mark.slow
@pytest.mark.parametrize("family", DRAFTING)
def test_vllm_loads_the_model_and_its_head(tmp_path, vllm, family):
    for_vllm(tmp_path, family)
    assert "error" not in (verdict := vllm(tmp_path / "model", drafts=True)), verdict["error"]


@pytest.mark.slow
def test_llama_cpp_drafts_with_the_head(tmp_path):
    program("llama-server")
    gguf_enumeration.save(tmp_path / "source", "qwen3_5_text", Qwen3_5ForCausalLM)
    source, head = with_head(tmp_path / "source")
    target, path = LlamaCpp(source, LlamaCppOptions(converter=converter())), tmp_path / "model.gguf"
    write(target, path, [parse_scheme("Q8_0"), source.stored_as])
    file, block = Container(path), f"blk.{source.config.num_hidden_layers}"
    assert file.types[f"{block}.attn_q.weight"] == "Q8_0"
    blocks = file.data(f"{block}.ffn_up.weight").numpy()
    decoded = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ4_NL))
    expected = head["mtp.layers.0.mlp.up_proj.weight"].float().flatten()
    assert (decoded - expected).norm() < 0.1 * expected.norm()
    options = next(note for note in target.notes if "--spec-type" in note).split("`")[1].split()
    with server.serving(path, 64, source.tokenizer, *options) as running:
        forced = {"logit_bias": [[running.whole_token, 1e9]], "n_predict": 8}
        _, reply = running.request("/completion", {"prompt": [5, 6, 7]} | forced)
    assert reply["timings"]["draft_n"] > 0
