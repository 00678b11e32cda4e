"""llama.cpp's programs, where they are installed: run a file in them, and read what it gives."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pipeline.support.errors import MismatchError
from pipeline.targets.gguf_container import Container

INSTALL = "conda install -c conda-forge llama.cpp"
PREDICTS, EMBEDS = "llama-perplexity", "llama-debug"  # both save their outputs in binary files
SERVES, TIMES = "llama-server", "llama-bench"
LOG_RANGE = 16  # the first holds log-probabilities to this far below the greatest


def is_installed(program: str) -> bool:
    return bool(shutil.which(program))


def version(program: str) -> str | None:
    """None if it is not on the PATH."""
    if not is_installed(program):
        return None
    number = re.search(r"version: (.+)", _run(program, "--version").stderr)
    return f"llama.cpp {number[1].strip()}" if number else "llama.cpp"


def environment() -> dict[str, str]:
    """Without the arguments that the user's may hold for a server."""
    return {key: text for key, text in os.environ.items() if not key.startswith("LLAMA_ARG_")}


def cause(printed: str, exit_code: int) -> str:
    errors = re.findall(r"(?:error|GGML_ASSERT|what\(\)|unknown).*", printed)
    return errors[0][:300] if errors else f"exit code {exit_code}"


def _run(*command: object) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=environment(),
    )


def call(program: str, model: Path, *arguments: object) -> str:
    """What it prints."""
    done = _run(program, "-m", model, *arguments)
    if done.returncode:
        said = cause(done.stderr, done.returncode)
        raise MismatchError(
            f"{version(program)} cannot run {model.name} ({said}). If the model's family is newer "
            "than that release, install a later one. Otherwise use target=native."
        )
    return done.stdout


def log_probabilities(
    model: Path, text: str, length: int, chunks: int, *options: object
) -> tuple[Tensor, Tensor]:
    """llama.cpp's tokens [chunks, length], and its predictions in the second half of each chunk.

    The text must fill two chunks at least.
    """
    with tempfile.TemporaryDirectory() as folder:
        given, saved = Path(folder, "text.txt"), Path(folder, "logits.bin")
        given.write_text(text, "utf-8")
        sizes = ("-c", length, "-b", length, "--chunks", chunks)
        no_end = ("--override-kv", "tokenizer.ggml.add_eos_token=bool:false")  # or it aborts
        call(PREDICTS, model, "-f", given, "--save-all-logits", saved, *sizes, *no_end, *options)
        _, vocab, _ = np.fromfile(saved, np.int32, 3, offset=8)
        ids = np.fromfile(saved, np.int32, chunks * length, offset=20).reshape(chunks, length)
        rows = np.fromfile(saved, np.uint16, offset=20 + ids.nbytes)
    # If the text starts with BOS, it runs that in place of each later chunk's first token too.
    if ids[0, 0] == Container(model).field("tokenizer.ggml.bos_token_id"):
        ids[:, 0] = ids[0, 0]
    # Each position: a float32 step, a float32 least value, then a uint16 for each token, in pairs.
    rows = rows.reshape(chunks, -1, 4 + vocab + vocab % 2)
    step, least = np.split(rows[..., :4].copy().view(np.float32), 2, axis=-1)
    return torch.tensor(ids).long(), torch.tensor(least + step * rows[..., 4 : 4 + vocab])


def embeddings(model: Path, text: str, pooling: str, *options: object) -> tuple[Tensor, Tensor]:
    """llama.cpp's tokens [1, length], and what it makes of them, flat and not normalized."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ("--save-logits", "--logits-output-dir", folder, "--embd-normalize", -1)
        given = Path(folder, "text")
        given.write_text(text, "utf-8")
        call(EMBEDS, model, "-f", given, "--embedding", "--pooling", pooling, *saving, *options)
        ids = np.fromfile(next(Path(folder).glob("*-tokens.bin")), np.int32)
        values = np.fromfile(next(Path(folder).glob("*-embeddings.bin")), np.float32)
    return torch.tensor(ids).long()[None], torch.tensor(values)
