"""KL against the tokens of learning, under one plan and one calibration. 0 tokens is one-shot."""

from functools import partial
from pathlib import Path

from experiments.bench import Bench, arguments, show

SIZES = {
    "gguf-78": ["target=llamacpp", "objective.max_bytes=77570816"],
    "skipped-114": ["objective.max_bytes=114029456", "search.skip=[model.embed_tokens]"],
    "gguf-3-bits": ["target=llamacpp", "objective.bits=3"],
    "given": [],  # by the overrides
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES)[:2])
    parser.add_argument("--tokens", nargs="+", default=["0", "128k", "512k", "2M", "8M"])
    parser.add_argument("--overrides", nargs="*", default=["+experiment=best"])
    parser.add_argument("--runtime", choices=["transformers", "llamacpp"], default="transformers")
    args = parser.parse_args()
    bench, rows = Bench(args, f"learning-{Path(args.model).name}"), {}
    for size in args.sizes:
        for tokens in args.tokens:
            name, budget = f"{size}-{tokens}", f"quantize.train_tokens={tokens}"
            overrides = [bench.text, *SIZES[size], *args.overrides, "stop_after=quantize"]
            run = partial(bench.compress, name, *overrides, budget, "quantize.train_steps=0")
            if timed := bench.step(name, run):
                export = next((bench.folder / name).glob("model*"))
                rows[name] = timed | bench.score(name, export, "--runtime", args.runtime)
    show(rows)


if __name__ == "__main__":
    main()
