"""Hold the GPU path to the CPU's on small random models, and time it on Llama-3-8B's shape.

It needs no network, and neither Hydra nor MLflow.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig

import pipeline
from experiments.bench import Record, show
from experiments.random_models import llama, save_model

_DENSE = llama(2, 256, 512, 4, 2, 512)
_EXPERTS = Qwen3MoeConfig(
    num_hidden_layers=2,
    hidden_size=128,
    num_experts=4,
    moe_intermediate_size=128,
    num_experts_per_tok=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=512,
)
CASES = {
    "integers": (_DENSE, "int4-g64-asym"),
    "K-quants": (_DENSE, "Q4_K"),
    "codebooks": (_DENSE, "IQ2_XS"),
    "experts": (_EXPERTS, "int4-g64-asym"),
}
# Other sums tip a few roundings, which the feedback then spreads, so KL cannot be equal.
_TOLERANCE = 0.1


def compressed(config: Any, tokens: tuple[int, int, int], **options: Any) -> Record:
    """`tokens` are the batches, their rows and the rows' length."""
    torch.manual_seed(0)
    batches = [{"input_ids": ids} for ids in torch.randint(config.vocab_size, tokens)]
    with tempfile.TemporaryDirectory() as folder:
        save_model(source := Path(folder, "source"), config)
        started = time.monotonic()
        result = pipeline.compress(source, batches, **options)
        result.save(Path(folder, "output"))
        return {"kl": result.measured["kl"], "seconds": time.monotonic() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--blocks", type=int, default=32, help="to time; 0 for none")
    args = parser.parse_args()
    rows = {}
    for name, (config, scheme) in CASES.items():
        there, here = (
            compressed(config, (10, 2, 64), schemes=scheme, device=device)["kl"]
            for device in (args.device, "cpu")
        )
        rows[name] = {"KL": there, "KL on the CPU": here, "ratio": there / here}
    show(rows)
    if wrong := [name for name, row in rows.items() if not abs(row["ratio"] - 1) < _TOLERANCE]:
        raise SystemExit(f"{args.device} disagrees with the CPU on: {', '.join(wrong)}")
    if args.blocks:  # a fifth of the batches are held out, which leaves 64 rows to calibrate on
        config = llama(args.blocks, 4096, 14336, 32, 8, 128256)
        show([compressed(config, (40, 2, 512), bits=4.5, device=args.device)])


if __name__ == "__main__":
    main()
