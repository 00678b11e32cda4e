"""Tiny models of the families that llama.cpp's converter takes."""

import torch
import transformers

from support import families, tiny

# llama.cpp needs these sizes to be multiples of its blocks, or takes for granted what all of a
# family's real models have in common.
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
DELTA_NET["rope_parameters"] = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
SETTINGS = {
    "gpt_neox": {"rope_parameters": {"partial_rotary_factor": 0.25}},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": {"global_head_dim": 32, "vocab_size": 378, "vocab_size_per_layer_input": 378},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
# Further ones, which only this test runs. Their configs hold an infinite number.
OTHERS = {
    "falcon_h1": families.SHALLOW | MAMBA2 | {"mamba_d_ssm": 128},
    "granitemoehybrid": families.SHALLOW
    | MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
}
SHAPES = families.DECODERS | OTHERS
SENTENCEPIECE = ("gemma3_text", "gemma4_text", "phi3")
GLM_TOKENS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]


def save(folder, family, **settings):
    """In bf16, with norms and biases that are not trivial, so that losing one shows."""
    shape = families.DECODER | SHAPES[family] | SETTINGS.get(family, {}) | settings
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter += (0.2 if parameter.dim() == 1 else 0.02) * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    if family in SENTENCEPIECE:
        tiny.save_sentencepiece(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    else:
        tokenizer = tiny.byte_level_tokenizer()
    if family == "glm4_moe":
        tokenizer.add_tokens(GLM_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder
