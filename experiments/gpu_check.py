"""Hold the GPU path to the CPU's on small random models, and time it on two real shapes.

It needs no network, and neither Hydra nor MLflow. Each shape is timed with a few blocks and with
twice as many, from which the whole model's time follows. Nothing starts after `--minutes`.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

import pipeline
from experiments.bench import PEERS, Record, show
from experiments.random_models import llama, save_model


def mixture(blocks: int, width: int, inner: int, experts: int, chosen: int, vocabulary: int) -> Any:
    return Qwen3MoeConfig(
        num_hidden_layers=blocks,
        hidden_size=width,
        moe_intermediate_size=inner,
        num_experts=experts,
        num_experts_per_tok=chosen,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 512),
        head_dim=128,
        vocab_size=vocabulary,
    )


_DENSE = llama(2, 256, 512, 4, 2, 512)
CASES = {
    "integers": (_DENSE, "int4-g64-asym"),
    "K-quants": (_DENSE, "Q4_K"),
    "codebooks": (_DENSE, "IQ2_XS"),
    "experts": (mixture(2, 128, 128, 4, 2, 512), "int4-g64-asym"),
}
# From a number of blocks, the config; and the real model's number.
SHAPES: dict[str, tuple[Callable[[int], Any], int]] = {
    "Llama-3-8B": (lambda blocks: llama(blocks, 4096, 14336, 32, 8, 128256), 32),
    "Qwen3-30B-A3B": (lambda blocks: mixture(blocks, 2048, 768, 128, 8, 151936), 48),
}
# Other sums tip a few roundings, which the feedback then spreads, so KL cannot be equal.
_TOLERANCE = 0.1
_TOKENS = (40, 2, 512)  # a fifth of the batches are held out, which leaves 64 rows to calibrate on


def random_ids(config: Any, shape: tuple[int, int, int]) -> torch.Tensor:
    """[batches, rows, length]."""
    return torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def compressed(source: Path, ids: torch.Tensor, device: str, **options: Any) -> Record:
    started, on_gpu = time.monotonic(), device.startswith("cuda")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    result = pipeline.compress(source, [{"input_ids": x} for x in ids], device=device, **options)
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "output"))
    record = {"kl": result.metrics["kl"], "seconds": time.monotonic() - started}
    return record | ({"GPU GB": torch.cuda.max_memory_allocated(device) / 1e9} if on_gpu else {})


def check(device: str) -> None:
    rows = {}
    for name, (config, scheme) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            save_model(Path(folder), config)
            run = partial(compressed, Path(folder), random_ids(config, (10, 2, 64)), schemes=scheme)
            there, here = run(device)["kl"], run("cpu")["kl"]
        rows[name] = {"KL": there, "KL on the CPU": here, "ratio": there / here}
    show(rows)
    if wrong := [name for name, row in rows.items() if not abs(row["ratio"] - 1) < _TOLERANCE]:
        raise SystemExit(f"{device} disagrees with the CPU on: {', '.join(wrong)}")


def peer_seconds(python: str, source: Path, config: Any, limit: float) -> Record:
    """llm-compressor on the same ids, which it reads as words. It is stopped at the `limit`."""
    words = Tokenizer(models.WordLevel({str(n): n for n in range(config.vocab_size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained(source)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(" ".join(map(str, random_ids(config, _TOKENS).flatten().tolist())), "utf-8")
        command = [python, PEERS / "llm_compressor.py", source, text, Path(folder, "output")]
        started = time.monotonic()
        try:
            subprocess.run(list(map(str, command)), check=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return {"peer, stopped after": limit}
    return {"peer": time.monotonic() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--blocks", type=int, default=1, help="in the shorter run; 0 times nothing")
    parser.add_argument("--device-limit", help="such as 12GB")
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--minutes", type=float, default=7)
    args = parser.parse_args()
    deadline, options = (
        time.monotonic() + 60 * args.minutes,
        {"memory.device_limit": args.device_limit},
    )
    torch.manual_seed(0)
    check(args.device)
    rows: dict[tuple[str, int], Record] = {}
    # The longer runs come last, so that a slow machine still times both shapes.
    for blocks in (args.blocks, 2 * args.blocks) if args.blocks else ():
        for name, (config_of, _) in SHAPES.items():
            if time.monotonic() > deadline:
                print(f"No time is left for {name} with {blocks} blocks. Raise --minutes.")
                continue
            with tempfile.TemporaryDirectory() as folder:
                save_model(source := Path(folder), config := config_of(blocks))
                ids = random_ids(config, _TOKENS)
                row = rows[name, blocks] = compressed(
                    source, ids, args.device, bits=4.5, options=options
                )
                if args.peer_python:
                    torch.cuda.empty_cache()
                    share = (deadline - time.monotonic()) / (2 * len(SHAPES) + 1 - len(rows)) / 2
                    row |= peer_seconds(args.peer_python, source, config, max(share, 1))
    for name, (_, depth) in SHAPES.items():
        if (long := rows.get((name, 2 * args.blocks))) and depth != 2 * args.blocks:
            short, times = rows[name, args.blocks], depth / args.blocks - 1
            timed = {"seconds", "peer"} & short.keys() & long.keys()
            rows[f"{name}, extrapolated", depth] = {
                k: short[k] + times * (long[k] - short[k]) for k in timed
            }
    show({f"{name}, {blocks} blocks": row for (name, blocks), row in rows.items()})


if __name__ == "__main__":
    main()
