"""Every family that both mlx-lm and transformers have: it agrees in both, or it is refused."""

import gc
import itertools
import shutil

import pytest
import torch
from support.exports import open_model, rounded
from support.mlx import (
    IDS,
    YARN,
    error,
    logits_in_mlx,
    longrope,
    shared_families,
    tiny_model,
    variations,
)
from support.tiers import quick

import pipeline
from pipeline.support.errors import UserError
from pipeline.targets.mlx.families import FAMILIES
from pipeline.targets.mlx.target import Mlx
from pipeline.targets.serving import Serving

pytest.importorskip("mlx.core")
pytest.importorskip("mlx_lm")

TOLERANCE = 3e-3
# Why each of the others is refused.
REFUSED = {
    "bailing_hybrid": "mlx-lm reads keys that transformers lacks",
    "bitnet": "mlx-lm takes only ternary weights",
    "dbrx": "other logits",
    "ernie4_5_moe": "mlx-lm drops the router's bias",
    "exaone": "mlx-lm cannot run it",
    "falcon_h1": "mlx-lm multiplies the packed codes by the config's factors",
    "gemma3n": "not proved, since its tower needs timm",
    "jamba": "other logits",
    "kimi_linear": "mlx-lm reads keys that transformers lacks",
    "llama4": "its experts are stored transposed",
    "llama4_text": "mlx-lm's is another architecture",
    "mimo_v2_flash": "mlx-lm reads keys that transformers lacks",
    "minimax": "mlx-lm's is another architecture",
    "minimax_m3_vl": "mlx-lm has other tensors",
    "muse_spark": "mlx-lm fuses and reorders its tensors",
    "nanochat": "mlx-lm has other tensors",
    "olmo": "mlx-lm's is another architecture",
    "olmo_hybrid": "mlx-lm has other tensors",
}
HUNYUAN_ROPE = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 1e4}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
# What published models have, and no change of a single key reaches.
PUBLISHED = [
    ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    ("gemma", {"hidden_act": "gelu"}),
    ("gemma4", GEMMA4_EXPERTS | {"use_bidirectional_attention": "vision"}),
    ("gemma4_text", GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0}),
    ("granitemoehybrid", {"position_embedding_type": "rope", "layer_types": ["attention"] * 2}),
    ("hunyuan_v1_dense", {"rope_parameters": HUNYUAN_ROPE}),
    ("laguna", {"gating": "per-head"}),
    ("llama", {"rope_parameters": YARN | {"factor": None, "beta_fast": None}}),
    ("llama", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
    ("llama", {"rope_traditional": True, "model_file": "model.py"}),
    ("llava", {"model_type": "mistral", "sliding_window": None}),
    ("mistral3", {"model_type": "ministral3", "tie_word_embeddings": False}),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}),
]


def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def exported(model, folder):
    """The target, once it has written the layers in its schemes by turns."""
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "source")
    target = Mlx(source := open_model(folder / "source"))
    turns, encoded = itertools.cycle(target.defaults()), {}
    for unit in target.units():
        offered = [*itertools.islice(turns, len(target.defaults()) + 1), unit[0].original]
        scheme = next(s for s in offered if all(target.allows(layer, s) for layer in unit))
        encoded |= {layer: rounded(source, layer, scheme) for layer in unit}
    target.write(folder / "model", {x.name: e.scheme for x, e in encoded.items()}, encoded.get)
    return target


def error_in_mlx(target, folder):
    """Against the source's own module, so that a key which the export changed would show."""
    ours = target.source.rebuilt(target.read(folder / "model"), torch.float32)
    return error(logits_in_mlx(folder / "model"), logits(ours))


def peak_in_mlx(folder, serving):
    """The bytes of the cache after a full context, and the most that MLX held on the way."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    gc.collect()
    before = mx.get_active_memory()
    model, _ = load_model(folder)
    mx.reset_peak_memory()
    cache, prompt = make_prompt_cache(model), mx.arange(serving.context - 4) % 64
    options = {"max_tokens": 2, "prompt_cache": cache, "prefill_step_size": serving.batch}
    list(generate_step(prompt, model, **options))
    mx.synchronize()
    return sum(own.nbytes for own in cache), mx.get_peak_memory() - before


@pytest.mark.parametrize("family", quick(list(FAMILIES), "gemma2"))
def test_the_memory_that_is_reckoned_covers_the_peak_of_mlx(tmp_path, family):
    target, serving = exported(tiny_model(family), tmp_path / "run"), Serving(512, 64)
    stored = target.read(tmp_path / "run/model")
    plan = {layer.name: stored.encoded(layer).scheme for layer in target.source.layers}
    ours = target.memory(plan)(serving).device
    cache, peak = peak_in_mlx(tmp_path / "run/model", serving)
    assert ours.cache >= cache and peak <= ours.total - ours.program
    # So the sum is within a twentieth of the peak wherever the buffers are kept to that share.
    assert ours.weights + ours.cache <= peak
    if family in ("gemma2", "deepseek_v2", "deepseek_v3"):  # no window, no latent, and a latent
        assert ours.cache == cache


def test_each_family_is_proved_or_refused_for_a_reason():
    assert sorted([*FAMILIES, *REFUSED]) == shared_families()


@pytest.mark.parametrize("family", quick(list(FAMILIES), "nemotron_h", "qwen3_next"))
def test_each_family_has_its_logits_in_mlx(tmp_path, family):
    target = exported(model := tiny_model(family), tmp_path / "run")
    assert error_in_mlx(target, tmp_path / "run") < TOLERANCE
    source, folder = target.source, tmp_path / "unrounded"
    target.write(folder, schemes := {x.name: x.original for x in source.layers}, source.encoded)
    assert target.file_bytes(schemes) == (folder / "model.safetensors").stat().st_size
    assert error(logits_in_mlx(folder), logits(model)) < TOLERANCE
    assert error(logits(pipeline.load(folder, packed=False)), logits(model)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_is_followed_or_refused(tmp_path, family):
    followed, wrong = 0, []
    for changes in variations(tiny_model(family).config.get_text_config()):
        try:
            is_sound = logits(model := tiny_model(family, **changes)).isfinite().all()
        except Exception:  # transformers has no such model
            continue
        try:
            if is_sound and not error_in_mlx(exported(model, tmp_path), tmp_path) < TOLERANCE:
                wrong.append(changes)
            followed += 1
        except UserError:
            assert not (tmp_path / "model").exists()
        except Exception as failure:
            wrong.append((changes, repr(failure)))
    assert wrong == []
    assert followed >= 5


@pytest.mark.parametrize(("family", "changes"), PUBLISHED)
def test_the_settings_of_published_models_reach_mlx(tmp_path, family, changes):
    target = exported(tiny_model(family, **changes), tmp_path)
    assert error_in_mlx(target, tmp_path) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma2", {"tie_word_embeddings": False}, "no place for this model's own lm_head"),
        ("gemma2", {"sliding_window": 8}, "sliding_window=8"),
        ("qwen3_moe", {"rope_parameters": YARN}, "rope_type=yarn"),
        ("qwen3_moe", {"rope_parameters": YARN | {"factor": None}}, "rope_type=yarn"),
        ("llama", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("llama", {"rope_parameters": YARN | {"mscale": 0.5}}, "mscale"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("llama", {"rope_parameters": longrope(16) | {"short_factor": [1] * 16}}, "short_factor"),
        ("llava", {"model_type": "qwen2"}, "model_type=qwen2"),
        ("falcon_h1", {}, "no falcon_h1 model"),
    ],
)
def test_what_mlx_lm_would_pass_over_is_refused_by_name(tmp_path, family, changes, named):
    tiny_model(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=named):
        Mlx(open_model(tmp_path))


def test_a_long_window_that_mlx_lm_lacks_is_noted(tmp_path):
    target = exported(tiny_model("gemma2", max_position_embeddings=8192), tmp_path)
    assert any("up to 4,096 tokens" in note for note in target.notes)
