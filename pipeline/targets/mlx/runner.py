"""A script: `runner.py FOLDER OUTPUT.npy TOKEN...` saves the logits that mlx-lm computes.

It has a process of its own, since importing mlx-lm lowers the limit on open files for good.
"""

import sys
from pathlib import Path

UNAVAILABLE = 69  # the exit status where MLX cannot start, as on Linux without its CPU build


def main(folder: str, output: str, *tokens: str) -> None:
    try:
        import mlx.core as mx
        from mlx_lm.utils import load_model
    except (ImportError, OSError, ValueError):
        sys.exit(UNAVAILABLE)
    # A config may name a Python file in its folder, which some releases would run unasked.
    model, _ = load_model(Path(folder), lazy=True, model_config={"model_file": None})
    model.set_dtype(mx.float32)
    mx.save(output, model(mx.array([list(map(int, tokens))])).astype(mx.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
