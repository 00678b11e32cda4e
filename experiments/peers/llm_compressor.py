"""One uniform GPTQ pass of llm-compressor: 4 bits in groups of 64, NVFP4, or SmoothQuant and W8A8.

llm-compressor pins its own transformers, so this runs in an environment of its own and imports
nothing from the project.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--w8a8", action="store_true")
    parser.add_argument("--nvfp4", action="store_true", help="of the weights alone")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text("utf-8"), add_special_tokens=False).input_ids
    rows = torch.tensor(ids[: args.samples * args.length]).view(args.samples, -1).tolist()
    model = AutoModelForCausalLM.from_pretrained(args.model)
    stored = model.dtype
    # The peer gets this CPU's faster type: emulated bf16 is four times slower than fp32.
    if not torch.cpu._is_avx512_bf16_supported():
        model.float()
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 64}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    recipe = [GPTQModifier(config_groups=groups, ignore=["lm_head"])]
    if args.w8a8:  # as in its own example
        rounding = GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
        recipe = [SmoothQuantModifier(smoothing_strength=0.8), rounding]
    if args.nvfp4:
        recipe = [GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])]
    oneshot(
        model=model,
        dataset=Dataset.from_dict(
            {"input_ids": rows, "attention_mask": [[1] * args.length] * args.samples}
        ),
        recipe=recipe,
        max_seq_length=args.length,
        num_calibration_samples=args.samples,
    )
    scaled = [module for module in model.modules() if hasattr(module, "weight_global_scale")]
    global_scales = [module.weight_global_scale.detach().clone() for module in scaled]
    model.to(stored)
    for module, scale in zip(scaled, global_scales, strict=True):  # these stay in float32
        module.weight_global_scale = torch.nn.Parameter(scale, requires_grad=False)
    model.save_pretrained(args.output, save_compressed=True)
    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
