"""The cache's size, judged by what transformers holds after a forward pass."""

import pytest
import torch
from support import families
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from pipeline.models.cache import cache_bytes
from pipeline.models.generation import cache_argument
from pipeline.models.model import Model
from pipeline.models.tasks import task_of

QUICK = ("gemma4_text", "qwen3_5_text", "deepseek_v3")
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
SHAPES = families.DECODERS | {
    # Its full layers have fewer and wider heads than its sliding ones.
    "gemma4_text": families.DECODERS["gemma4_text"]
    | {"global_head_dim": 48, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "gpt2": {},
    "gpt_bigcode": {"multi_query": True},
    "llama4_text": {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA2 | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
}


def held_values(module, context):
    """Those of attention, and those of recurrent and convolution states."""
    cache = DynamicCache(config=module.config)
    with torch.no_grad():
        module(torch.full((1, context), 5), use_cache=True, **{cache_argument(module): cache})
    attention = states = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            tokens = layer.keys.shape[2]
            # Of a full window, transformers drops the oldest token ahead of the next step.
            slots = min(context, tokens + 1)
            attention += (layer.keys.numel() + layer.values.numel()) // tokens * slots
        for name in ("conv_states", "recurrent_states"):
            states += sum(s.numel() for s in getattr(layer, name, {}).values() if s is not None)
    return attention, states


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SHAPES],
)
def test_the_cache_is_as_large_as_the_one_that_transformers_fills(family):
    config = AutoConfig.for_model(family, **families.DECODER | SHAPES[family])
    module = AutoModelForCausalLM.from_config(config).eval()
    model = Model.from_module(module, task_of(module, "causal-lm"))
    for context in (5, 20):  # within the window of 8, and past it
        attention, states = held_values(module, context)
        assert cache_bytes(model, context, 2) == 2 * attention + 4 * states > 0


def test_a_vision_tower_has_no_cache(tmp_path):
    module = families.stock(families.save(tmp_path, "LlavaForConditionalGeneration"))
    model = Model.from_module(module, task_of(module, "causal-lm"))
    assert cache_bytes(model, 20, 1) == held_values(module, 20)[0]
