"""target=llamacpp beside llama.cpp's presets with an importance matrix, at each preset's size.

Its speeds mean something only if llama.cpp is compiled for the processor.
"""

import os
import statistics
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.bench import Bench, Record, arguments
from pipeline.allocate.plan import Plan
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.runtime.profiling import measure_machine
from pipeline.support.files import write_json
from pipeline.targets.llamacpp.bench import bench_speed
from pipeline.targets.llamacpp.target import LlamaCpp

_ROUNDS, _RUNS = 7, 3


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


def speeds(files: dict[str, Path]) -> Record:
    """Tokens a second in decoding: the median of several rounds, in which the files take turns."""
    rates: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(_ROUNDS):
        for name, path in files.items():
            speed = bench_speed(path, 16, True, _RUNS)
            assert speed and speed.tokens_per_second, "llama-bench is not in --llama-cpp"
            rates[name].append(speed.tokens_per_second)
    return {name: statistics.median(own) for name, own in rates.items()}


def predicted_speeds(model: str, files: dict[str, Path]) -> Record:
    """Of our files, by a profile as `bitbudget profile --runtime llamacpp` measures it."""
    beside = {name: path.with_name("plan.json") for name, path in files.items()}
    plans = {name: Plan.load(path).layers for name, path in beside.items() if path.exists()}
    used = list({scheme for plan in plans.values() for scheme in plan.values()})
    profile = measure_machine("here", LlamaCpp, used)
    layers = open_checkpoint(find_checkpoint(model)).layers
    return {
        name: 1000 / sum(profile.latency_ms(x, plan[x.name], len(x.modules)) or 0 for x in layers)
        for name, plan in plans.items()
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="folder of its programs")
    parser.add_argument(
        "--presets", nargs="+", default=["pure-IQ4_NL", "IQ4_NL", "Q4_K_M", "Q5_K_M"]
    )
    parser.add_argument("--closest", nargs="*", default=[], help="presets to meet at any speed too")
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    parser.add_argument("--runtime", choices=["transformers", "llamacpp"], default="transformers")
    parser.add_argument("--timed", action="store_true", help="also time the files")
    args = parser.parse_args()
    bench = Bench(args, f"llamacpp-{Path(args.model).name}")
    original, matrix = importance_matrix(bench)
    os.environ["PATH"] = f"{args.llama_cpp.resolve()}{os.pathsep}{os.environ['PATH']}"
    rows, files = {}, {}

    def add(name: str, tool: str, preset: str, path: Path) -> None:
        scores = bench.score(name, path, "--runtime", args.runtime)
        rows[name], files[name] = {"tool": tool, "preset": preset} | scores, path

    for preset in args.presets:
        theirs, kind = bench.folder / f"{preset}.gguf", preset.removeprefix("pure-")
        options = ["--imatrix", matrix, *(["--pure"] if kind != preset else [])]
        command = [args.llama_cpp / "llama-quantize", *options, original, theirs, kind]
        if not bench.step(preset, partial(bench.timed, command)):
            continue
        add(preset, "llama.cpp", preset, theirs)
        job = [bench.text, "target=llamacpp", f"objective.max_bytes={theirs.stat().st_size}"]
        job += ["stop_after=quantize", *args.overrides]
        ways = {"bitbudget": job, "closest": [*job, "search.keep_speed=false"]}
        for tool in ways if preset in args.closest else ["bitbudget"]:
            if bench.step(name := f"{tool}-{preset}", partial(bench.compress, name, *ways[tool])):
                add(name, tool, preset, bench.folder / name / "model.gguf")
    write_json(bench.folder / "results.json", {"model": args.model, "rows": list(rows.values())})
    if args.timed:
        measured = bench.step("speeds", partial(speeds, files))
        predicted = bench.step("profile", partial(predicted_speeds, args.model, files))
        for name, row in rows.items():
            row |= {"tokens a second": measured.get(name), "predicted": predicted.get(name)}
    print(pd.DataFrame(rows.values()).to_string(index=False))


if __name__ == "__main__":
    main()
