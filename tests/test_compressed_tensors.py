"""Stock transformers judges the `transformers` and `vllm` exports."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.exports import open_model, write
from transformers import AutoModelForCausalLM

from pipeline.allocate.choices import Constraints, find_choices
from pipeline.allocate.plan import Plan
from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import MismatchError, UserError
from pipeline.targets.registry import TARGETS
from pipeline.targets.vllm.options import VllmOptions

IDS = torch.arange(3, 43)[None]
GRIDS = [
    IntScheme(*parts)
    for parts in itertools.product(range(2, 9), (8, "channel", "tensor"), (True, False))
]


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    with torch.no_grad():
        return model, model(IDS).logits


@pytest.mark.parametrize(
    ("dtype", "tied", "table"),
    [
        (torch.bfloat16, True, "int8-channel-sym"),
        (torch.float16, True, "int8-g8-sym"),
        (torch.float32, False, "int8-tensor-sym"),
        (torch.float32, True, "BF16"),
    ],
)
def test_the_stock_loader_decodes_every_grid_as_we_do(tmp_path, dtype, tied, table):
    settings = {"num_hidden_layers": 6, "intermediate_size": 104, "tie_word_embeddings": tied}
    source = open_model(tiny.save_model(tmp_path / "source", dtype=dtype, **settings))
    target, folder = TARGETS["transformers"](source), tmp_path / "written"
    written = write(target, folder, [parse_scheme(table), *GRIDS])

    model, logits = load(folder, dtype=torch.float32)
    original = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
    for layer, encoded in written.items():
        weight = model.get_submodule(layer.name).weight
        assert torch.equal(weight, encoded.decode()), encoded.scheme.name
        original.get_parameter(layer.parameter).data = encoded.decode()
    expected = original(IDS).logits.detach()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    native = load(folder)[1]
    assert native.dtype == dtype
    assert (native.float() - expected).norm() < 0.05 * expected.norm()

    stored = load_file(folder / "model.safetensors")
    for layer, encoded in written.items():
        own = [t.nbytes for name, t in stored.items() if name.rpartition(".")[0] in layer.modules]
        assert sum(own) == target.tensor_bytes(layer, encoded.scheme)
    if tied:
        assert "lm_head.weight" not in stored
        assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


def test_the_main_job(project):
    metrics = project.compress("objective.bits=5.5")
    folder = project.output / "model"
    size = (folder / "model.safetensors").stat().st_size
    budget = 5.5 * metrics["original"]["parameters"] // 8
    assert metrics["bytes"] == size
    assert 0.99 * budget < size <= budget
    assert metrics["ratio"] == (project.model / "model.safetensors").stat().st_size / size
    assert metrics["kl"] < metrics["uniform"]["kl"]
    assert metrics["uniform"]["bytes"] <= budget
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "chat_template.jinja",
    ):
        assert (folder / name).read_bytes() == (project.model / name).read_bytes()
    assert Plan.load(folder / "bitbudget_plan.json") == Plan.load(project.output / "plan.json")
    assert f"{size / 1e3:,.1f} kB" in (folder / "README.md").read_text()

    ids = torch.cat([batch["input_ids"] for batch in project.calibrated().batches.report])
    with torch.no_grad():
        p, q = (
            load(path, dtype=torch.float32)[0](ids).logits[:, :-1].log_softmax(-1)
            for path in (project.model, folder)
        )
    kl = (p.exp() * (p - q)).sum(-1)
    assert metrics["kl"] == pytest.approx(float(kl.mean()), rel=1e-2)
    assert metrics["kl_p99"] == pytest.approx(float(kl.quantile(0.99)), rel=1e-2)
    assert metrics["kl_stderr"] == pytest.approx(float(kl.mean(1).std() / 2), rel=2e-2)
    assert metrics["top1"] == pytest.approx(
        float(p.argmax(-1).eq(q.argmax(-1)).float().mean()), abs=0.01
    )
    loss = -q.gather(2, ids[:, 1:, None]).mean()
    assert metrics["perplexity"] == pytest.approx(float(loss.exp()), rel=1e-3)


def test_a_budget_that_the_original_meets_changes_nothing(project):
    metrics = project.compress("objective.bits=17")
    assert metrics["kl"] < 1e-6
    assert "quantization_config" not in project.read("model/config.json")


def test_vllm_gets_legal_schemes_and_fused_layers_that_agree(project):
    notes = project.compress(
        "target=vllm", "objective.bits=8.5", "search.skip=[layers.0.*.k_proj]"
    )["notes"]
    config = project.read("model/config.json")["quantization_config"]
    group_of = dict.fromkeys(config["ignore"], "ignored")
    for name, group in config["config_groups"].items():
        weights = group["weights"]
        assert group["format"] == "pack-quantized"
        assert (weights["num_bits"], weights["symmetric"]) in {(4, True), (4, False), (8, True)}
        assert weights["group_size"] in (None, 32, 64, 128)
        group_of |= dict.fromkeys(group["targets"], name)
    assert len(config["config_groups"]) > 1
    for block, fused in itertools.product((0, 1), ("[qkv]_proj", "(gate|up)_proj")):
        names = [name for name in group_of if re.search(rf"\.{block}\..*\.{fused}", name)]
        assert len(names) > 1
        assert len({group_of[name] for name in names}) == 1
    for name in ("model.embed_tokens", "lm_head", "model.layers.0.self_attn.q_proj"):
        assert group_of[name] == "ignored"
    assert any("fuses" in note for note in notes)
    assert "g_idx" not in json.dumps(list(load_file(project.output / "model/model.safetensors")))


def test_vllm_groups_do_not_straddle_ranks(project):
    def groups(kind, **options):
        target = TARGETS["vllm"](open_model(project.model), VllmOptions(**options))
        units = find_choices(target, Constraints()).units
        unit = next(unit for unit in units if unit.layers[0].name.endswith(kind))
        return {(s.bits, s.group) for s in unit.schemes if isinstance(s, IntScheme)}

    assert (4, 128) in groups("mlp.down_proj", tensor_parallel=2)
    assert (4, 128) not in groups("mlp.down_proj", tensor_parallel=4)
    assert (4, 64) in groups("mlp.gate_proj", tensor_parallel=4)
    assert {bits for bits, _ in groups("mlp.down_proj", device="cpu")} == {4}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target.tensor_parallel=3", "cannot split 8 heads"),
        ("search.schemes=[int8-g32-asym]", "no layer"),
        ("search.schemes=[int3-g32-sym]", "no layer"),
        ("search.pins={q_proj:int8-channel-sym,k_proj:int4-g32-asym}", "fuses"),
        ("search.pins={lm_head:int8-channel-sym}", "cannot be pinned"),
    ],
)
def test_what_vllm_cannot_load_is_refused(project, override, message):
    with pytest.raises(UserError, match=message):
        project.compress("target=vllm", "objective.bits=9", override)


@pytest.mark.parametrize("name", ["int3-g32-asym", "int8-channel-sym", "fp8-channel", "nvfp4-g16"])
def test_the_formats_library_proves_our_reading(project, tmp_path, monkeypatch, name):
    target = TARGETS["transformers"](open_model(project.model))
    write(target, tmp_path / "export", [parse_scheme(name), parse_scheme("BF16")])
    stored = target.read(tmp_path / "export")
    assert stored.prove(None, []).startswith("compressed-tensors 0.")
    read = stored._part
    monkeypatch.setattr(stored, "_part", lambda *args: flipped(read(*args)))
    with pytest.raises(MismatchError, match="other weights"):
        stored.prove(None, [])


def flipped(encoded):
    return replace(encoded, codes=encoded.codes.flip(1))
