"""target=llamacpp beside llama.cpp's presets with an importance matrix, at each preset's size."""

from functools import partial
from pathlib import Path

import pandas as pd

from experiments.bench import Bench, Record, arguments
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.support.files import write_json
from pipeline.targets.llamacpp.target import LlamaCpp


def convert(model: str, path: Path) -> Record:
    """The unquantized GGUF that llama.cpp's tools start from."""
    source = open_checkpoint(find_checkpoint(model))
    originals = {layer.name: layer.original for layer in source.layers}
    LlamaCpp(source).write(path, originals, source.encoded)
    return {"bytes": path.stat().st_size}


def importance_matrix(bench: Bench) -> tuple[Path, Path]:
    """The float GGUF, and llama.cpp's statistics of it."""
    args, original, matrix = (
        bench.args,
        bench.folder / "original.gguf",
        bench.folder / "imatrix.gguf",
    )
    bench.step("convert", lambda: convert(args.model, original))
    text = ["-f", args.calibration, "-c", 512, "--chunks", 64, "--no-ppl"]
    command = [args.llama_cpp / "llama-imatrix", "-m", original, "-o", matrix, *text]
    bench.step("imatrix", partial(bench.timed, command))
    return original, matrix


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="folder of its programs")
    parser.add_argument(
        "--presets", nargs="+", default=["pure-IQ4_NL", "IQ4_NL", "Q4_K_M", "Q5_K_M"]
    )
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    parser.add_argument("--runtime", choices=["transformers", "llamacpp"], default="transformers")
    args = parser.parse_args()
    bench = Bench(args, f"llamacpp-{Path(args.model).name}")
    original, matrix = importance_matrix(bench)
    rows, runtime = [], ("--runtime", args.runtime)
    for preset in args.presets:
        theirs, kind = bench.folder / f"{preset}.gguf", preset.removeprefix("pure-")
        options = ["--imatrix", matrix, *(["--pure"] if kind != preset else [])]
        command = [args.llama_cpp / "llama-quantize", *options, original, theirs, kind]
        if not bench.step(preset, partial(bench.timed, command)):
            continue
        rows.append({"tool": "llama.cpp", "preset": preset} | bench.score(preset, theirs, *runtime))
        ours, budget = f"ours-{preset}", f"objective.max_bytes={theirs.stat().st_size}"
        overrides = [bench.text, "target=llamacpp", budget, "stop_after=quantize", *args.overrides]
        if bench.step(ours, partial(bench.compress, ours, *overrides)):
            scores = bench.score(ours, bench.folder / ours / "model.gguf", *runtime)
            rows.append({"tool": "bitbudget", "preset": preset} | scores)
    write_json(bench.folder / "results.json", {"model": args.model, "rows": rows})
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
