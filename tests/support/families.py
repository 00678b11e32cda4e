"""A tiny random model of each family that the engine must run, with batches that suit it."""

import json

import torch
import transformers
from torch import nn

from support import tiny

VOCABULARY = 384
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SHALLOW = {"num_hidden_layers": 2}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, **SHALLOW}
DELTA_NET["layer_types"] = ["linear_attention", "full_attention"]
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 8}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
DECODERS = {
    "llama": SHALLOW,
    "gpt_neox": SHALLOW,
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING
    | {"global_head_dim": 16, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY},
    "phi3": SHALLOW,
    "qwen3_moe": {"num_experts": 4, **ROUTED, **SHALLOW},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": {"num_experts": 4, "shared_expert_intermediate_size": 64}
    | DELTA_NET
    | ROUTED,
    "mixtral": {"num_local_experts": 4, **SHALLOW},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 0.5, **SHALLOW},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8, **SHALLOW},
    "glm4_moe": GROUPED | ROUTED | SHALLOW,
    "deepseek_v3": GROUPED | ROUTED | LATENT | SHALLOW,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    | SHALLOW,
    "olmo2": SHALLOW,
    "mamba": {"state_size": 8, "time_step_rank": 32, **SHALLOW},
}
REFUSED_BY_MLX = ("qwen3_5_text", "qwen3_5_moe_text")  # it knows these only with their towers
ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 128, "initializer_range": 0.2}
PICTURES = {"image_size": 16, "patch_size": 8, **ENCODER}
LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
PICTURE_TOKEN = VOCABULARY - 1
OTHERS = {
    "BertForSequenceClassification": {"vocab_size": VOCABULARY, **ENCODER, **LABELS},
    "T5ForConditionalGeneration": {"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 128, "d_kv": 16}
    | {"num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    "ViTForImageClassification": PICTURES | LABELS,
    "ResNetForImageClassification": {"hidden_sizes": [64, 256], "depths": [1, 1], **LABELS},
    "LlavaForConditionalGeneration": {
        "text_config": {"model_type": "llama", **DECODER, **SHALLOW},
        "vision_config": {"model_type": "clip_vision_model", **PICTURES},
        "image_token_id": PICTURE_TOKEN,
        "vision_feature_layer": -1,
    },
}
FAMILIES = [*DECODERS, *OTHERS]


def save(folder, family, **settings):
    """`family` is a decoder's model type, or the name of any other class."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if family in DECODERS:
            shape = DECODER | DECODERS[family] | settings
            config = transformers.AutoConfig.for_model(family, **shape)
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            kind = getattr(transformers, family)
            usual = OTHERS.get(family, OTHERS["BertForSequenceClassification"])
            model = kind(kind.config_class(**json.loads(json.dumps(usual | settings))))
    model.save_pretrained(folder)
    if "Image" in family:
        processor = {"image_processor_type": "ViTImageProcessor", "size": 16}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    else:
        tokenizer = tiny.byte_level_tokenizer()
        tokenizer.pad_token = "<|end|>"
        tokenizer.save_pretrained(folder)
    return folder


def stock(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False)


def batches(family):
    """Three of different shapes. LLaVA's second has pictures."""
    generator, shapes = torch.Generator().manual_seed(0), ((2, 20), (3, 11), (1, 14))
    if "Image" in family:
        return [{"pixel_values": torch.randn(n, 3, 16, 16, generator=generator)} for n, _ in shapes]
    made = [{"input_ids": torch.randint(3, 378, shape, generator=generator)} for shape in shapes]
    if "T5" in family:
        made = [batch | {"labels": batch["input_ids"][:, :6].contiguous()} for batch in made]
    if "Llava" in family:
        made[1]["input_ids"][:, 1:5] = PICTURE_TOKEN
        made[1]["pixel_values"] = torch.randn(3, 3, 16, 16, generator=generator)
    return made


def cnn():
    convolutions = [nn.Conv2d(3, 32, 3), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3, groups=2)]
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
