"""target=transformers beside llm-compressor: quality at its size, time and memory."""

import sys
from functools import partial

from experiments.bench import PEERS, Bench, Record, answer, arguments, best_seconds, show
from pipeline.support import console

SHAPES = ((576, 1536), (4096, 4096))


def solvers(peer_python: str) -> Record:
    """Factorization and rounding. The peer is handed its scales, and ours also finds them."""
    console.configure()  # as the command does, before the heavy imports
    import torch

    from pipeline.algorithms.solver import Solver, SolverOptions
    from pipeline.formats.registry import parse_scheme

    seconds = {}
    for rows, cols in SHAPES:
        weight, x = torch.randn(rows, cols), torch.randn(2 * cols, cols)
        hessian, scheme = x.T @ x / len(x), parse_scheme("int4-g64-asym")
        own = seconds[f"{rows} x {cols}"] = answer(
            peer_python, PEERS / "gptq_solver.py", rows, cols
        )
        for kind in ("minmax", "search"):
            solve = partial(
                lambda h, o, *given: Solver(h, o).solve(*given), hessian, SolverOptions(range=kind)
            )
            own[f"ours, {kind}"] = best_seconds(partial(solve, weight, scheme), 3)
    return seconds


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    args = parser.parse_args()
    bench, rows = Bench(args, "llm-compressor"), {}
    folder = bench.folder

    def peer(name: str, *options: str) -> None:
        given = (args.model, args.calibration, folder / name, *options)
        command = [args.peer_python, PEERS / "llm_compressor.py", *given]
        if timed := bench.step(name, partial(bench.timed, command)):
            rows[name] = timed | bench.score(name, folder / name)

    def ours(name: str, *overrides: str, store: str = "store", scored: bool = True) -> None:
        if timed := bench.step(name, partial(bench.compress, name, *overrides, store=store)):
            rows[name] = timed | (bench.score(name, folder / name / "model") if scored else {})

    def size_of(name: str) -> str:
        return f"objective.max_bytes={rows.get(name, {}).get('bytes')}"

    peer("peer")
    budget, skip = size_of("peer"), "search.skip=[model.embed_tokens]"
    ours("cold", bench.text, budget, store="cold-store")
    for name in ("second-budget", "rerun"):  # the same command twice
        again = partial(
            bench.compress, "second-budget", bench.text, "objective.bits=5.5", store="cold-store"
        )
        rows[name] = bench.step(name, again)
    rows["help"] = bench.step(
        "help", partial(bench.timed, [sys.executable, "-m", "pipeline", "--help"])
    )
    ours("bare", store="bare-store", scored=False)

    untimed = (bench.text, skip, "search.trials=0", "stop_after=quantize")
    ours("skipped", *untimed, budget)
    best = ("+experiment=best", "quantize.train_steps=0")
    ours("skipped-best", *untimed, budget, *best)
    peer("peer-w8a8", "--w8a8")
    ours("w8a8", *untimed, "search.schemes=[W8A8]", "objective.bits=16")
    peer("peer-nvfp4", "--nvfp4")
    nvfp4 = ("search.schemes=[NVFP4A16]", "sensitivity.rows=16")  # there is nothing to choose
    for name, overrides in (("nvfp4", ()), ("nvfp4-best", best)):
        ours(name, *untimed, *nvfp4, size_of("peer-nvfp4"), *overrides)
    show(rows)
    show(bench.step("solvers", partial(solvers, args.peer_python)))


if __name__ == "__main__":
    main()
