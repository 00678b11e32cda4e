"""AutoRound's mixed-bit mode, as integers in groups of 64 or as a GGUF.

This runs in the peers' environment and imports nothing from the project.
"""

import argparse
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output")
    parser.add_argument("--bits", type=float, required=True, help="the mean, scales included")
    parser.add_argument("--steps", type=int, required=True, help="of learning, for each block")
    parser.add_argument("--gguf", action="store_true")
    parser.add_argument("--samples", type=int, default=64)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text("utf-8"), add_special_tokens=False).input_ids
    rows = torch.tensor(ids[: args.samples * 512]).view(args.samples, 1, -1)
    integers = [{"bits": bits, "group_size": 64, "sym": False} for bits in (3, 4, 8)]
    AutoRound(
        args.model,
        schemes=["GGUF:Q4_1", "GGUF:Q5_0", "GGUF:Q8_0"] if args.gguf else integers,
        bits=args.bits,
        iters=args.steps,
        dataset=list(rows),
        nsamples=args.samples,
        seqlen=512,
        device_map="cpu",
        enable_torch_compile=False,
    ).quantize_and_save(args.output, format="gguf:q4_1" if args.gguf else "fake")


if __name__ == "__main__":
    main()
