"""Does the search earn its time? Measured on the report split, which it never sees.

Compares the best uniform plan, the knapsack alone and the knapsack with Optuna at each budget,
and ranks predicted against measured KL for layers quantized one at a time.
"""

import random
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.bench import Bench, Record, arguments, job_with
from pipeline.allocate.plan import Plan
from pipeline.allocate.table import Table
from pipeline.engine import steps
from pipeline.engine.chain import run_chain
from pipeline.engine.reference import Reference
from pipeline.formats.registry import parse_scheme
from pipeline.models.divergence import Divergence
from pipeline.support.files import read_json


def at_budget(overrides: list[str]) -> Record:
    searched = run_chain(job_with(overrides), "search")[0].folders["search"]
    job = job_with([*overrides, "search.trials=0"])
    plain = run_chain(job, "search")[0].folders["search"]
    calibrated = steps.calibrate_step(job)
    reference = Reference.measure(calibrated.original, job.placement, calibrated.batches.report)

    def measure(plan: Path) -> Divergence:
        return reference.compare(calibrated.rounder.weights(Plan.load(plan).layers), "measuring")

    knapsack, tuned = measure(plain / steps.PLAN), measure(searched / steps.PLAN)
    uniform, knapsack_kl = read_json(plain / steps.SUMMARY)["uniform"], knapsack.kl.mean().item()
    return {
        "uniform scheme": uniform,
        "uniform": uniform and measure(plain / steps.UNIFORM).kl.mean().item(),
        "knapsack": knapsack_kl,
        "with Optuna": tuned.kl.mean().item(),
        "gain": 1 - tuned.kl.mean().item() / knapsack_kl,
        "stderr of gain": tuned.standard_error(tuned.kl - knapsack.kl) / knapsack_kl,
    }


def ranking(overrides: list[str], scheme: str, count: int, rows: int) -> Record:
    job = job_with(overrides)
    calibrated = steps.calibrate_step(job)
    predicted = Table.load(steps.sensitivity_step(job, calibrated) / steps.TABLE).predicted()
    names = [layer for layer, name in predicted if name == scheme]
    drawn = random.Random(0).sample(names, min(count, len(names)))
    calibrated.rounder.round(dict.fromkeys(drawn, parse_scheme(scheme)))  # in one sweep
    report = [row for batch in calibrated.batches.report for row in batch["input_ids"].split(1)]
    reference = Reference.measure(
        calibrated.original, job.placement, [{"input_ids": row} for row in report[:rows]]
    )
    originals, pairs = {layer.name: layer.original for layer in job.model.layers}, {}
    for name in drawn:
        weights = calibrated.rounder.weights({**originals, name: parse_scheme(scheme)})
        pairs[name] = (predicted[name, scheme], reference.compare(weights, name).kl.mean().item())
    spearman = pd.DataFrame(pairs.values()).corr("spearman").iloc[0, 1]
    return {"spearman": float(spearman), "predicted and measured": pairs}


def main() -> None:
    parser = arguments(__doc__, scored=False)
    parser.add_argument(
        "--budgets", nargs="+", required=True, help="overrides, one string a budget"
    )
    parser.add_argument("--scheme", default="int4-g64-asym", help="for the ranking")
    parser.add_argument("--layers", type=int, default=30, help="drawn at random for the ranking")
    parser.add_argument("--rows", type=int, default=2, help="of the report split, for the ranking")
    args = parser.parse_args()
    bench = Bench(args, f"search-{Path(args.model).name}")
    base = [f"model.path={args.model}", bench.text, f"store={bench.work / 'store'}"]
    rows = {
        budget: bench.step(budget, partial(at_budget, [*base, *budget.split()]))
        for budget in args.budgets
    }
    print(pd.DataFrame.from_dict(rows, orient="index").to_string())
    ranked = bench.step("ranking", partial(ranking, base, args.scheme, args.layers, args.rows))
    print(f"Spearman: {ranked.get('spearman')}")


if __name__ == "__main__":
    main()
