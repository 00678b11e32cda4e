"""What learning gains over one-shot rounding, under the same plan and the same calibration."""

from functools import partial
from pathlib import Path

from experiments.bench import Bench, arguments, show

SIZES = {
    "gguf-78": ["target=llamacpp", "objective.max_bytes=77570816"],
    "gguf-92": ["target=llamacpp", "objective.max_bytes=91726592"],
    "skipped-114": ["objective.max_bytes=114029456", "search.skip=[model.embed_tokens]"],
    "gguf-3-bits": ["target=llamacpp", "objective.bits=3"],
}
STAGES = {"learnt": [], "one-shot": ["quantize.train_steps=0", "quantize.correction=false"]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES)[:3])
    parser.add_argument("--overrides", nargs="*", default=["+experiment=best"])
    parser.add_argument("--runtime", choices=["transformers", "llamacpp"], default="transformers")
    parser.add_argument("--texts", nargs="*", type=Path, default=[], help="others to score on")
    args = parser.parse_args()
    bench, rows = Bench(args, f"learning-{Path(args.model).name}"), {}
    for size in args.sizes:
        for stage, settings in STAGES.items():
            name = f"{size}-{stage}"
            overrides = [
                bench.text,
                *SIZES[size],
                *args.overrides,
                *settings,
                "stop_after=quantize",
            ]
            if not (timed := bench.step(name, partial(bench.compress, name, *overrides))):
                continue
            export = next((bench.folder / name).glob("model*"))
            rows[name] = timed | bench.score(name, export, "--runtime", args.runtime)
            for text in args.texts:
                scores = bench.score(f"{name}-{text.stem}", export, "--text", text, "--windows", 4)
                rows[name][text.stem] = scores.get("kl")
    show(rows)


if __name__ == "__main__":
    main()
