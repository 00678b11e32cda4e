"""Tokens a second of llama-cpp-python, compiled for this processor, on a GGUF file."""

import json
import statistics
import sys
import time

from llama_cpp import Llama

path, threads, prompt, context, count = sys.argv[1], *map(int, sys.argv[2:])
model = Llama(path, n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)


def seconds(tokens: int) -> float:
    started = time.perf_counter()
    model.eval([5 + token % 200 for token in range(tokens)])
    return time.perf_counter() - started


prompts, steps = [], []
for _ in range(3):
    model.reset()
    prompts.append(seconds(prompt))
    model.reset()
    seconds(context)
    steps.append(statistics.median(seconds(1) for _ in range(count)))
print(json.dumps({"decoding": 1 / min(steps), "prompt": prompt / min(prompts)}))
