"""AutoRound's mixed-bit mode and its GGUF export, at sizes that `learning` also measures.

The mixed integers are scored unpacked. Their mean width is that of llm-compressor's 4-bit file.
"""

import argparse
from functools import partial

from experiments.bench import PEERS, Bench, arguments, show

# AutoRound advises no steps of learning for a GGUF.
RUNS = {
    "gguf": ["--gguf", "--bits", 5.35, "--steps", 0],
    "mixed": ["--bits", 4 + (16 + 4) / 64, "--steps", 200],
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has auto-round")
    parser.add_argument("--options", nargs=argparse.REMAINDER, default=[], help="for the peer")
    args = parser.parse_args()
    bench, rows = Bench(args, "autoround"), {}
    for name, options in RUNS.items():
        given = (args.model, args.calibration, bench.folder / name, *options, *args.options)
        command = [args.peer_python, PEERS / "autoround.py", *given]
        if timed := bench.step(name, partial(bench.timed, command)):
            file = next((bench.folder / name).rglob("*.gguf" if name == "gguf" else "config.json"))
            rows[name] = timed | bench.score(name, file if name == "gguf" else file.parent)
    show(rows)


if __name__ == "__main__":
    main()
