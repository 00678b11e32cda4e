"""AutoRound's mixed-bit mode, as integers in groups of 64 or as a GGUF.

This runs in the peers' environment and imports nothing from the project.
"""

import argparse
import json
from pathlib import Path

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
    # Its search reads text from a file, and drops any row that then has too few tokens.
    rows = [tokenizer.decode(ids[at : at + 520]) for at in range(0, args.samples * 512, 512)]
    (dataset := Path(f"{args.output}-rows.json")).write_text(json.dumps(rows), "utf-8")
    integers = [
        {"bits": bits, "group_size": 64, "sym": False, "data_type": "int"} for bits in (3, 4, 8)
    ]
    AutoRound(
        args.model,
        schemes=["GGUF:Q4_1", "GGUF:Q5_0", "GGUF:Q8_0"] if args.gguf else integers,
        bits=args.bits,
        iters=args.steps,
        dataset=str(dataset),
        nsamples=args.samples,
        seqlen=512,
        device_map="cpu",
        enable_torch_compile=False,
    ).quantize_and_save(args.output, format="gguf:q4_1" if args.gguf else "fake")


if __name__ == "__main__":
    main()
