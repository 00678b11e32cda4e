"""target=transformers beside llm-compressor's 4-bit GPTQ: quality at its size, time and memory."""

from functools import partial
from pathlib import Path

import pandas as pd

from experiments.bench import Bench, arguments


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    parser.add_argument("--overrides", nargs="*", default=[], help="for the two scored runs")
    args = parser.parse_args()
    bench = Bench(args, "llm-compressor")
    folder, script = bench.folder, Path(__file__).parent / "peers" / "llm_compressor.py"

    command = [args.peer_python, script, args.model, args.calibration, folder / "peer"]
    rows = {"peer": bench.step("peer", lambda: bench.timed(command))}
    rows["peer"] |= bench.score("peer", folder / "peer")
    budget = f"objective.max_bytes={rows['peer']['bytes']}"
    for name, skip in (("searched", "[]"), ("skipped", "[model.embed_tokens]")):
        overrides = [bench.text, budget, f"search.skip={skip}", "stop_after=quantize"]
        if bench.step(name, partial(bench.compress, name, *overrides, *args.overrides)):
            rows[name] = bench.score(name, folder / name / "model")
    # The bare command in an empty store does all that any cold run does, and samples text too.
    rows["bare, cold"] = bench.step("bare", partial(bench.compress, "bare", store="cold-store"))
    print(pd.DataFrame.from_dict(rows, orient="index").to_string())


if __name__ == "__main__":
    main()
