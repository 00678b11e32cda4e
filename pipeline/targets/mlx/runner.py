"""A script that runs a folder in mlx-lm.

`runner.py logits FOLDER OUTPUT.npy TOKEN...` saves the logits. `runner.py answer FOLDER FILE.json`
replaces the requests in that file with their answers: see `ServedFolder`.

It has a process of its own, since importing mlx-lm lowers the limit on open files for good.
"""

import json
import sys
import time
from itertools import takewhile
from pathlib import Path
from typing import Any

UNAVAILABLE = 69  # the exit status where MLX cannot start, as on Linux without its CPU build
_CPU_TOKENS = 3  # that are timed there, since MLX multiplies slowly on a CPU


def _load(folder: str) -> tuple[Any, Any, dict[str, Any]]:
    """MLX, the model and its config."""
    try:
        import mlx.core as mx
        from mlx_lm.utils import load_model
    except (ImportError, OSError, ValueError):
        sys.exit(UNAVAILABLE)
    # A config may name a Python file in its folder, which some releases would run unasked.
    return mx, *load_model(Path(folder), lazy=True, model_config={"model_file": None})


def logits(folder: str, output: str, *tokens: str) -> None:
    mx, model, _ = _load(folder)
    model.set_dtype(mx.float32)
    mx.save(output, model(mx.array([list(map(int, tokens))])).astype(mx.float32))


def answer(folder: str, file: str) -> None:
    mx, model, config = _load(folder)
    from mlx_lm.generate import generate_step

    requests, answers = json.loads(Path(file).read_bytes()), list[Any]()
    for context, sequel in requests.get("pairs", ()):
        if not sequel:
            answers.append((0.0, True))
            continue
        values = model(mx.array([context + sequel]))[0, len(context) - 1 : -1].astype(mx.float32)
        labels = mx.array(sequel)
        scores = mx.take_along_axis(values, labels[:, None], 1)[:, 0] - mx.logsumexp(values, 1)
        answers.append((scores.sum().item(), (values.argmax(1) == labels).all().item()))
    ends = config.get("eos_token_id")
    stops = ends if isinstance(ends, list) else [ends]
    for prompt in requests.get("prompts", ()):
        steps = generate_step(mx.array(prompt), model, max_tokens=requests["count"])
        answers.append(list(takewhile(lambda x: x not in stops, (int(x) for x, _ in steps))))
    for prompt in requests.get("timed", ()):
        if mx.default_device() == mx.cpu:
            prompt, requests["count"] = prompt[:_CPU_TOKENS], _CPU_TOKENS
        steps = generate_step(mx.array(prompt), model, max_tokens=requests["count"] + 1)
        started, (first, *_, last) = time.perf_counter(), [time.perf_counter() for _ in steps]
        rates = len(prompt) / (first - started), requests["count"] / (last - first)
        answers.append((*rates, mx.get_peak_memory()))
    Path(file).write_text(json.dumps(answers), "utf-8")


if __name__ == "__main__":
    if sys.argv[1] == "logits":
        logits(*sys.argv[2:])
    else:
        answer(*sys.argv[2:])
