"""Random Llamas past the memory limit: measured time, memory and disk beside the dry run's."""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from accelerate import init_empty_weights
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from experiments.bench import Bench, Record, arguments, show
from pipeline import console, files
from pipeline.overrides import config_from
from pipeline.stages import estimates
from pipeline.stages.job import open_run
from pipeline.tensorfiles import file_head, file_size, stream_tensors

# Blocks, width, inner width, heads, key-value heads, vocabulary; then the memory limit.
MEASURED = {
    "12 blocks": ((12, 1024, 2816, 16, 4, 49152), "2GB"),
    "48 blocks": ((48, 1024, 2816, 16, 4, 49152), "2GB"),
    "1.3B": ((24, 2048, 5504, 16, 4, 49152), "3GB"),
    "one block of 8B": ((1, 4096, 14336, 32, 8, 49152), "7GB"),
}
ESTIMATED = {
    "Llama-3-8B": ((32, 4096, 14336, 32, 8, 128256), "12GB"),
    "Llama-3-70B": ((80, 8192, 28672, 64, 8, 128256), "32GB"),
}
# Few tokens, since what is tested is the weights.
SHORT = ["data.samples=2", "data.length=256", "data.search_samples=2", "data.report_samples=2"]
SHORT += ["search.trials=0", "search.bits=[4,8]", "evaluate.uniform=false", "objective.bits=7"]


def save_llama(folder: Path, shape: tuple[int, ...], tokenizer: str, filled: bool) -> int:
    """Returns its parameters. Unless `filled`, the weights are a hole in the file."""
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    keys += ("num_key_value_heads", "vocab_size")  # type: ignore[assignment]
    config = LlamaConfig(**dict(zip(keys, shape, strict=True)), architectures=["LlamaForCausalLM"])
    with init_empty_weights():
        model = LlamaForCausalLM(config)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    slots = {name: ("BF16", tuple(p.shape)) for name, p in model.named_parameters()}
    if filled:
        values = ((k, torch.randn(s) * 0.02 + (len(s) == 1)) for k, (_, s) in slots.items())
        stream_tensors(folder / "model.safetensors", slots, ((k, v.bfloat16()) for k, v in values))
    else:
        with (folder / "model.safetensors").open("wb") as file:
            file.write(file_head(slots, None)[0])
            file.truncate(file_size(slots))
    return model.num_parameters()


def peak_bytes(command: list[str]) -> int:
    """Of resident memory that no file backs, sampled 50 times a second. Linux only."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        found = process.memory_info()
        peak = max(peak, found.rss - found.shared)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak


def case(bench: Bench, shape: tuple[int, ...], limit: str, measured: bool) -> Record:
    folder = bench.folder / "scratch"
    files.remove(folder)
    found: Record = {"parameters": save_llama(folder / "source", shape, bench.args.model, measured)}
    places = [
        f"model.path={folder / 'source'}",
        f"store={folder / 'store'}",
        f"output={folder / 'out'}",
    ]
    overrides = [*places, bench.text, f"memory.limit={limit}", *SHORT * measured]
    run = open_run(config_from(overrides))
    found |= {"streamed": run.streamed, "estimated s": estimates.seconds(run)}
    found["estimated GB"] = estimates.memory_bytes(run, run.streamed) / 1e9
    found["estimated GB of disk"] = estimates.disk_bytes(run) / 1e9
    if measured:
        started = time.monotonic()
        found["GB"] = peak_bytes([sys.executable, "-m", "pipeline", *overrides]) / 1e9
        found["s"] = time.monotonic() - started
        found["GB of disk"] = (
            sum(files.size_bytes(folder / name) for name in ("store", "out")) / 1e9
        )
    shutil.rmtree(folder)
    return found


def main() -> None:
    bench = Bench(arguments(__doc__, scored=False).parse_args(), "large-models")
    console.configure()
    for cases in (MEASURED, ESTIMATED):
        show(
            {
                k: bench.step(k, partial(case, bench, *v, cases is MEASURED))
                for k, v in cases.items()
            }
        )


if __name__ == "__main__":
    main()
