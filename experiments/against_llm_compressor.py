"""target=transformers beside llm-compressor's 4-bit GPTQ: quality at its size, time and memory."""

from pathlib import Path

import pandas as pd

from experiments.bench import Bench, arguments


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    args = parser.parse_args()
    bench = Bench(args, "llm-compressor")
    folder, script = bench.folder, Path(__file__).parent / "peers" / "llm_compressor.py"

    command = [args.peer_python, script, args.model, args.calibration, folder / "peer"]
    rows = {"peer": bench.step("peer", lambda: bench.timed(command))}
    rows["peer"] |= bench.score("peer", folder / "peer")
    budget = f"objective.max_bytes={rows['peer']['bytes']}"
    runs = {
        # name: overrides, and the store. The first run in a store is cold.
        "searched": ([bench.text, budget], "cold-store"),
        "skipped": ([bench.text, budget, "search.skip=[model.embed_tokens]"], "store"),
        "bare": ([], "bare-store"),
    }
    for name, (overrides, store) in runs.items():
        rows[name] = bench.step(name, lambda: bench.compress(name, *overrides, store=store))  # noqa: B023
        if rows[name]:
            rows[name] |= bench.score(name, folder / name / "model")
    print(pd.DataFrame.from_dict(rows, orient="index").to_string())


if __name__ == "__main__":
    main()
