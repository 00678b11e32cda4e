"""Finding a model, running it a block at a time, and what the passes measure."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import spearmanr
from support import families, tiny
from support.tiers import slow
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import pipeline
from pipeline.allocate.table import Table
from pipeline.engine import hessians
from pipeline.engine.hessians import curvatures
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounded
from pipeline.engine.sweep import Sweep
from pipeline.engine.verify import verified
from pipeline.formats.registry import parse_scheme
from pipeline.models import generation, products
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.generation import whole_network, write_rows
from pipeline.models.network import Network
from pipeline.models.pretrained import open_checkpoint
from pipeline.models.weights import ShardReader
from pipeline.support.errors import UserError
from pipeline.support.placement import IN_MEMORY

IDS = torch.randint(3, 378, (3, 40), generator=torch.Generator().manual_seed(0))
MORE_ROWS = ("data.samples=48", "data.gradient_samples=48", "data.search_samples=16")


def source_of(folder):
    return open_checkpoint(find_checkpoint(str(folder)))


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def edited_copy(project, tmp_path, edit):
    folder = shutil.copytree(project.model, tmp_path / "edited")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("avoids_mkl", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": False, "max_shard_size": "100KB"}),
        ("mistral", {"sliding_window": 8}),
        ("qwen3", {"head_dim": 16}),
        ("gpt2", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0}),
    ],
)
def test_blockwise_equals_the_stock_model(tmp_path, monkeypatch, kind, settings, avoids_mkl):
    monkeypatch.setattr(products, "avoids_mkl", lambda: avoids_mkl)
    folder = tiny.save_model(tmp_path, kind, **settings)
    source, model = source_of(folder), stock(folder)
    source = verified(source, IN_MEMORY, [{"input_ids": IDS[:1, :4]}])
    network = Network(source, IN_MEMORY)
    (predictions,) = Sweep(network, [{"input_ids": IDS}], "").finish()
    expected = model(IDS).logits[:, :-1].flatten(0, 1)
    torch.testing.assert_close(network.logits(predictions.values), expected, atol=1e-4, rtol=1e-4)
    greedy = write_rows(
        whole_network(source, IN_MEMORY), [iter([i]) for i in IDS[:, :4].tolist()], 20, None, ""
    )
    assert torch.equal(greedy[:, 4:], model(greedy).logits[:, 3:-1].argmax(-1))


def table_of(project, *overrides):
    return Table.load(
        project.stages("sensitivity", *overrides)["sensitivity"] / "sensitivity.parquet"
    )


def test_statistics_equal_those_of_the_stock_model(project):
    rounder, name = project.calibrated().rounder, "model.layers.1.self_attn.o_proj"
    ids = torch.cat([batch["input_ids"] for batch in rounder.calibration.batches])
    model, seen = stock(project.model), []
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(ids)
    x, statistics = seen[0][:, :-1].flatten(0, 1), rounder.calibration.statistics
    expected = {"min": x.min(), "max": x.max(), "mean": x.mean(), "std": x.std(), "calls": 1}
    for key, value in expected.items():  # a row's last token moves no prediction
        assert statistics[name][key] == pytest.approx(float(value), rel=1e-3, abs=1e-5)
    assert statistics["model.embed_tokens"]["calls"] == 2
    layers = [layer for layer in rounder.model.layers if layer.name == name]
    ((_, curvature),) = curvatures(
        rounder.model, rounder.placement, rounder.calibration, layers, "", 0.0
    )
    torch.testing.assert_close(curvature.hessian, x.T @ x / len(x), atol=1e-4, rtol=1e-3)


def test_only_layers_that_weight_the_tokens_alike_share_a_hessian(project, monkeypatch):
    def measured():
        given = (
            rounder.model,
            rounder.placement,
            rounder.calibration,
            rounder.model.blocks[0].layers,
        )
        return {x.name.rpartition(".")[2]: own.hessian for x, own in curvatures(*given, "", 0.5)}

    rounder = project.calibrated("data.gradient_samples=4", "store_limit=0").rounder
    usual = measured()
    assert usual["gate_proj"] is usual["up_proj"]
    monkeypatch.setattr(hessians, "_LEAST_OVERLAP", 2)
    found = measured()  # in which only the evenly weighted batches are summed together
    assert found["q_proj"] is not found["v_proj"]
    monkeypatch.setattr(hessians, "_may_share", lambda _: False)
    alone = measured()["v_proj"]
    assert (found["v_proj"] - alone).norm() < 0.01 * alone.norm() < (found["q_proj"] - alone).norm()


@pytest.mark.parametrize("tied", [True, slow(False)])
def test_predictions_and_shares_follow_measured_single_layer_kl(project, tmp_path, tied):
    project.model = tiny.save_model(tmp_path / "model", tie_word_embeddings=tied)
    overrides, scheme = ("target=llamacpp", *MORE_ROWS), parse_scheme("Q5_0")
    calibrated = project.calibrated(*overrides)
    source, rounder = calibrated.rounder.model, calibrated.rounder
    reference = Reference.measure(source, IN_MEMORY, calibrated.batches.search)
    rounded = rounder.weights({layer.name: scheme for layer in source.layers})

    def measured(*layers):
        plan = {x.name: scheme if x in layers else x.original for x in source.layers}
        return float(reference.compare(Rounded(source, plan, rounder.cache, {}), "").kl.mean())

    alone = [measured(layer) for layer in source.layers]
    table = table_of(project, *overrides).predicted()
    predicted = [table[layer.name, scheme.name] for layer in source.layers]
    assert spearmanr(predicted, alone).statistic > 0.9
    assert 0.7 < sum(alone) / sum(predicted) < 2
    shares = reference.attribute(rounded)
    assert sum(shares.values()) == pytest.approx(measured(*source.layers), rel=0.1)


def test_bf16_passes_give_nearly_the_same_table(project):
    tables = [table_of(project, f"calibrate.precision={p}") for p in ("fp32", "bf16")]
    exact, fast = (table.frame.groupby("layer").predicted_kl.sum() for table in tables)
    assert 0 < (fast / exact - 1).abs().median() < 0.15


def test_sums_do_not_overflow_in_fp16():
    model, data = torch.nn.Linear(64, 64).half(), [torch.full((4, 64), 300, dtype=torch.float16)]
    rounder = pipeline.compress(model, data, schemes="int8-channel-sym").made.calibrated.rounder
    ((_, curvature),) = curvatures(
        rounder.model, rounder.placement, rounder.calibration, rounder.model.layers, "", 0.0
    )
    assert torch.allclose(curvature.hessian, torch.tensor(90000.0))


def test_an_inf_stops_the_run_and_names_the_layer(project, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    project.model = edited_copy(project, tmp_path, lambda t: t[name][0].fill_(torch.inf))
    with pytest.raises(UserError, match=r"model\.layers\.0\.mlp\..*inf"):
        project.compress()


@pytest.mark.slow
def test_a_layer_with_no_input_is_rounded_plainly_and_reported(project, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    project.model = edited_copy(project, tmp_path, lambda tensors: tensors[name].zero_())
    notes = project.compress()["notes"]
    assert any("model.layers.1.mlp.down_proj" in note and "plainly" in note for note in notes)


def test_logits_are_only_ever_made_in_chunks(project):
    sizes = []

    def record(module, args, output):
        if getattr(module, "out_features", 0) == 384:
            sizes.append(output.shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_hook(record):
        project.compress("data.length=400", "data.samples=2", "search.trials=1")
    assert max(sizes) == 256


def test_the_callers_random_state_is_untouched(project):
    before = torch.get_rng_state()
    project.stages("sensitivity", "data.path=null", "seed=5")
    assert torch.equal(before, torch.get_rng_state())


def test_a_missing_shard_is_named(tmp_path):
    folder = tiny.save_model(tmp_path, max_shard_size="100KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        find_checkpoint(str(folder))


def rewrite_config(**changes):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").write_bytes(b"\x10" + bytes(20)), "damaged"),
        (lambda f: (f / "model.safetensors").rename(f / "weights.pt"), "no model.safetensors"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read the config"),
        (lambda f: [p.unlink() for p in f.glob("tokenizer*")], "tokenizer"),
        (rewrite_config(num_hidden_layers=3), r"lack model\.layers\.2"),
        (rewrite_config(intermediate_size=128), "has shape"),
        (rewrite_config(quantization_config={"quant_method": "awq"}), "already quantized"),
        (rewrite_config(model_type="own", auto_map={"AutoConfig": "own.Config"}), "remote code"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "no adapter_model"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_work(project, tmp_path, damage, message):
    project.model = shutil.copytree(project.model, tmp_path / "model")
    project.store = tmp_path / "store"
    damage(project.model)
    with pytest.raises(UserError, match=message):
        project.compress()
    assert not (project.store / "calibrate").exists()


def test_a_tensor_that_the_class_does_not_load_is_named(project, tmp_path):
    extra = {"mtp.fc.weight": torch.ones(4, 4)}
    project.model = edited_copy(project, tmp_path, lambda tensors: tensors.update(extra))
    assert any("mtp.fc.weight" in note for note in project.open("target=native").notes)


def test_weights_that_are_read_wrongly_stop_the_run(project, monkeypatch):
    read = ShardReader.read
    monkeypatch.setattr(ShardReader, "read", lambda self, name: read(self, name).flip(0))
    with pytest.raises(UserError, match="does not compute what it does in transformers"):
        project.compress()


def test_a_model_that_uses_a_blocks_weights_outside_it_is_held_whole(shared):
    class Reaching(LlamaForCausalLM):
        def forward(self, input_ids, **kwargs):
            embeddings = self.model.embed_tokens(input_ids)
            mixed = embeddings + embeddings @ self.model.layers[1].self_attn.o_proj.weight[:, :1]
            return super().forward(inputs_embeds=mixed, **kwargs)

    result = pipeline.compress(Reaching.from_pretrained(shared / "llama"), [IDS], bits=8)
    assert any("held whole" in note for note in result.notes)
    assert 0 < result.metrics["kl"] < 0.01


@pytest.mark.parametrize("family", ["gpt_neox", slow("mamba"), slow("gemma4_text")])
@pytest.mark.slow
def test_the_default_command_runs_dense_decoders_of_any_kind(project, tmp_path, family):
    """They write their own text, and stock transformers reloads the file."""
    project.model = families.save(tmp_path / "source", family)
    overrides = ("data.path=null", "objective.bits=12", "evaluate.uniform=false")
    assert 0 < project.compress(*overrides, "evaluate.speed=true")["kl"] < 0.01


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("BertModel", {}),
        slow("BertForTokenClassification", {}),
        slow("BertForMaskedLM", {}),
        slow("BertForSequenceClassification", {"id2label": {0: "score"}}),
    ],
)
def test_the_target_that_a_refusal_names_takes_the_model(project, tmp_path, family, settings):
    project.model = families.save(tmp_path / "source", family, **settings)
    with pytest.raises(UserError, match="Use target=native"):
        project.compress()
    metrics = project.compress("target=native", "objective.bits=10", "search.bits=[4,8]")
    assert 0 < metrics["kl"] < 0.05
    assert any("no mask token" in note for note in metrics["notes"]) == ("Masked" in family)
    has_classes = family != "BertModel" and not settings
    assert ("top1" in metrics) == has_classes
    assert ("top-1" in (project.output / "model/README.md").read_text()) == has_classes


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("model.layers.1", 7), ("layers.*.mlp", 6), ("*_proj", 14), ("lm_head", 1), ("proj", 0)],
)
def test_patterns_match_whole_dotted_parts(project, pattern, count):
    assert sum(layer.matches(pattern) for layer in source_of(project.model).layers) == count


@pytest.mark.parametrize(("tokens", "shared", "scale"), [(5, 1, None), (300, 3, 0.3), (512, 2, 1)])
def test_plain_attention_equals_the_fused_one(tokens, shared, scale):
    generator = torch.Generator().manual_seed(tokens)
    q, k, v = (torch.randn(2, n, tokens, 8, generator=generator) for n in (2 * shared, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scale, enable_gqa=True
    )
    torch.testing.assert_close(products.causal_attention(q, k, v, scale), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_token_at_a_time_in_bf16_gives_the_logits_of_the_whole_row(tmp_path, monkeypatch, kind):
    def recorded(*arguments, real=generation.next_logits):
        logits.append(real(*arguments))
        return logits[-1]

    model, logits = source_of(tiny.save_model(tmp_path, kind)), []
    monkeypatch.setattr(generation, "next_logits", recorded)
    network = whole_network(model, IN_MEMORY, precision="bf16")
    scripts = [iter([[5, 6, 7]]), iter([[8, 9, 10]])]
    rows = write_rows(network, scripts, 70, torch.Generator().manual_seed(0), "")
    expected = model.rebuilt(model, torch.float32)(rows).logits[:, 2:-1]
    assert (torch.stack(logits, 1) - expected).norm() < 0.02 * expected.norm()
