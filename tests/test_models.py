"""Finding a model, running it a block at a time, and what the passes measure."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import spearmanr
from transformers import AutoModelForCausalLM

from pipeline.errors import UserError
from pipeline.formats.registry import parse_scheme
from pipeline.models import products
from pipeline.models.activations import Recorder
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.divergence import attribute, compare
from pipeline.models.generation import continue_rows
from pipeline.models.source import Source
from pipeline.stages import calibrate, sensitivity
from pipeline.stages.rounder import Rounder

IDS = torch.randint(3, 378, (3, 40), generator=torch.Generator().manual_seed(0))


def source_of(folder):
    return Source(find_checkpoint(str(folder)))


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def edited_copy(project, tmp_path, edit):
    folder = shutil.copytree(project.model, tmp_path / "edited")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("numpy_products", [True, False])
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
def test_blockwise_equals_the_stock_model(tmp_path, monkeypatch, kind, settings, numpy_products):
    monkeypatch.setattr(products, "prefers_numpy", lambda: numpy_products)
    folder = tiny.save_model(tmp_path, kind, **settings)
    network, model = source_of(folder).network(), stock(folder)
    logits = torch.stack([network.logits(row) for row in network.final_states(IDS, "")])
    torch.testing.assert_close(logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    greedy = continue_rows(network, IDS[:, :4], 20, None, "")
    assert torch.equal(greedy[:, 4:], model(greedy).logits[:, 3:-1].argmax(-1))


def test_statistics_equal_those_of_the_stock_model(project):
    run = project.open()
    ids = load_file(calibrate.execute(run) / calibrate.TOKENS)["fit"]
    model, seen, name = stock(project.model), [], "model.layers.1.self_attn.v_proj"
    model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(ids)
    x, found = seen[0].flatten(0, 1), calibrate.statistics(run)
    expected = {"min": x.min(), "max": x.max(), "mean": x.mean(), "std": x.std(), "calls": 1}
    for key, value in expected.items():
        assert found[name][key] == pytest.approx(float(value), rel=1e-3, abs=1e-5)
    assert found[name]["hessian"] == "model.layers.1.self_attn.q_proj"
    assert found["model.embed_tokens"]["calls"] == 2
    layer = next(layer for layer in run.source.layers if layer.name == name)
    hessian = Rounder(run).curvature.plain(layer)
    torch.testing.assert_close(hessian, x.T @ x / len(x), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("tied", [True, False])
def test_predictions_and_shares_follow_measured_single_layer_kl(project, tmp_path, tied):
    project.model = tiny.save_model(tmp_path / "model", tie_word_embeddings=tied)
    run, scheme = project.open("target=llamacpp", "data.samples=48"), parse_scheme("Q5_0")
    source, reference = run.source, calibrate.reference(run, "search")
    rounded = Rounder(run).weights({layer.name: scheme for layer in source.layers})

    def measured(*layers):
        network = source.network(lambda x: rounded(x) if x in layers else source.weight(x))
        return float(compare(reference, network, "").kl.mean())

    alone = [measured(layer) for layer in source.layers]
    table = sensitivity.table(run).predicted()
    predicted = [table[layer.name, scheme.name] for layer in source.layers]
    assert spearmanr(predicted, alone).statistic > 0.9
    assert 0.7 < sum(alone) / sum(predicted) < 2
    shares = attribute(source, reference, rounded)
    assert sum(shares.values()) == pytest.approx(measured(*source.layers), rel=0.1)


def test_bf16_passes_give_nearly_the_same_table(project):
    runs = [project.open(f"calibrate.precision={p}") for p in ("fp32", "bf16")]
    exact, fast = (sensitivity.table(run).frame.groupby("layer").predicted_kl.sum() for run in runs)
    assert 0 < (fast / exact - 1).abs().median() < 0.15


def test_sums_do_not_overflow_in_fp16(project):
    recorder, layer = Recorder(), source_of(project.model).layers[1]
    recorder.add(layer, torch.full((4, 64), 300, dtype=torch.float16))
    assert recorder.hessians()[layer.name].eq(90000).all()


def test_an_inf_stops_the_run_and_names_the_layer(project, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    project.model = edited_copy(project, tmp_path, lambda t: t[name][0].fill_(torch.inf))
    with pytest.raises(UserError, match=r"model\.layers\.0\.mlp\..*inf"):
        project.compress()


def test_a_layer_with_no_input_is_rounded_plainly_and_reported(project, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    project.model = edited_copy(project, tmp_path, lambda tensors: tensors[name].zero_())
    notes = project.compress()["notes"]
    assert any("model.layers.1.mlp.down_proj" in note and "plainly" in note for note in notes)


def test_logits_are_only_ever_made_in_chunks(project):
    run, sizes = project.open("data.length=400", "data.samples=2"), []
    run.source.model.lm_head.register_forward_hook(
        lambda *call: sizes.append(call[2].shape[:2].numel())
    )
    calibrate.execute(run)
    assert not sizes
    sensitivity.execute(run)
    reference = calibrate.reference(run, "search")
    compare(reference, reference.network, "")
    assert max(sizes) == 256


def test_the_callers_random_state_is_untouched(project):
    before = torch.get_rng_state()
    sensitivity.execute(project.open("data.path=null", "seed=5"))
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
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never loaded"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not a causal language model"),
        (lambda f: [p.unlink() for p in f.glob("tokenizer*")], "tokenizer"),
        (rewrite_config(num_hidden_layers=3), r"lack model\.layers\.2"),
        (rewrite_config(intermediate_size=128), "has shape"),
        (rewrite_config(quantization_config={"quant_method": "awq"}), "already quantized"),
        (rewrite_config(model_type="own", auto_map={"AutoConfig": "own.Config"}), "remote code"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_work(project, tmp_path, damage, message):
    project.model = shutil.copytree(project.model, tmp_path / "model")
    project.store = tmp_path / "store"
    damage(project.model)
    with pytest.raises(UserError, match=message):
        project.compress()
    assert not (project.store / "calibrate").exists()


def test_fused_experts_are_refused_with_the_target_that_takes_them(tmp_path):
    with pytest.raises(UserError, match=r"fused experts.*target=native"):
        source_of(tiny.save_model(tmp_path, "mixtral", num_local_experts=4))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("model.layers.1", 7), ("layers.*.mlp", 6), ("*_proj", 14), ("lm_head", 1), ("proj", 0)],
)
def test_patterns_match_whole_dotted_parts(project, pattern, count):
    assert sum(layer.matches(pattern) for layer in source_of(project.model).layers) == count
