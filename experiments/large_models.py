"""Random models past the memory limit: measured time, memory and disk beside the dry run's.

Disk is what the whole file system gains, so nothing else should write to it meanwhile.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer, Qwen3MoeConfig

from experiments.bench import Bench, Record, arguments, job_with, show
from experiments.random_models import llama, save_model
from pipeline.support import console, files

# The shapes of granite-3.1-1b-a400m.
EXPERTS = Qwen3MoeConfig(
    num_hidden_layers=24,
    hidden_size=1024,
    num_experts=32,
    moe_intermediate_size=512,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    num_attention_heads=16,
    num_key_value_heads=8,
    vocab_size=49152,
    tie_word_embeddings=True,
)
# Each one's config, and its overrides.
MEASURED = {
    "12 blocks": (llama(12, 1024, 2816, 16, 4, 49152), ["memory.limit=2GB"]),
    "48 blocks": (llama(48, 1024, 2816, 16, 4, 49152), ["memory.limit=2GB"]),
    "1.3B": (llama(24, 2048, 5504, 16, 4, 49152), ["memory.limit=3GB"]),
    "1.3B experts": (EXPERTS, ["memory.limit=2GB", "target=native"]),
    "one block of 8B": (llama(1, 4096, 14336, 32, 8, 49152), ["memory.limit=7GB"]),
}
ESTIMATED = {
    "Llama-3-8B": (llama(32, 4096, 14336, 32, 8, 128256), ["memory.limit=12GB"]),
    "Llama-3-70B": (llama(80, 8192, 28672, 64, 8, 128256), ["memory.limit=32GB"]),
}
# Few tokens, since what is tested is the weights.
SHORT = ["data.samples=2", "data.length=256", "data.search_samples=2", "data.report_samples=2"]
SHORT += ["search.trials=0", "search.bits=[4,8]", "evaluate.uniform=false", "objective.bits=7"]
_ESTIMATES = re.compile(r"([\d.]+) minutes, ([\d.,]+) MB of memory, ([\d.,]+) MB of disk")


def measure(command: list[str], folder: Path) -> Record:
    """Seconds and peaks, sampled 50 times a second. Linux only.

    Memory is what is resident and backed by no file. Disk is that of the file system which holds
    `folder`, since mapped temporary files have no name to find them by.
    """
    os.sync()
    used_before, started = shutil.disk_usage(folder).used, time.monotonic()
    process, memory_bytes, disk_bytes = psutil.Popen(command, stdout=subprocess.DEVNULL), 0, 0
    while process.poll() is None:
        held = process.memory_info()
        memory_bytes = max(memory_bytes, held.rss - held.shared)
        disk_bytes = max(disk_bytes, shutil.disk_usage(folder).used - used_before)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    seconds = time.monotonic() - started
    return {"s": seconds, "GB": memory_bytes / 1e9, "peak GB of disk": disk_bytes / 1e9}


def dry_run(overrides: list[str]) -> Record:
    job = job_with(overrides)
    # In a process of its own, since the command sets its threads up before it times anything.
    command = [sys.executable, "-m", "pipeline", *overrides, "dry_run=true"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    estimates = _ESTIMATES.findall(printed)[0]
    minutes, memory_mb, disk_mb = (float(number.replace(",", "")) for number in estimates)
    return {
        "parameters": job.model.parameters,
        "source GB": job.model.size_bytes / 1e9,
        "streamed": job.placement.streamed,
        "estimated s": 60 * minutes,
        "estimated GB": memory_mb / 1e3,
        "estimated GB of disk": disk_mb / 1e3,
    }


def case(bench: Bench, config: Any, settings: list[str], measured: bool) -> Record:
    folder = bench.folder / "scratch"
    files.remove(folder)
    source, store, output = folder / "source", folder / "store", folder / "out"
    save_model(source, config, measured)
    AutoTokenizer.from_pretrained(bench.args.model).save_pretrained(source)
    overrides = [f"model.path={source}", f"store={store}", f"output={output}", bench.text]
    overrides += [*settings, *SHORT] if measured else settings
    record = dry_run(overrides)
    if measured:
        record |= measure([sys.executable, "-m", "pipeline", *overrides], folder)
        record["peak disk / source"] = record["peak GB of disk"] / record["source GB"]
    shutil.rmtree(folder)
    return record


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
