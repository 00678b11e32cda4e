"""Does the search earn its time? Measured on the report split, which it never sees.

Compares the best uniform plan, the knapsack alone and the knapsack with Optuna at each budget,
and ranks predicted against measured KL for layers quantized one at a time.
"""

import random
from functools import partial
from pathlib import Path

import pandas as pd
from torch import Tensor

from experiments.bench import Bench, Record, arguments
from pipeline.allocate.plan import Assignment
from pipeline.formats.registry import parse_scheme
from pipeline.models.divergence import compare, standard_error
from pipeline.overrides import config_from
from pipeline.stages import calibrate, search, sensitivity
from pipeline.stages.job import open_run
from pipeline.stages.rounder import Rounder
from pipeline.stages.run import Run


def token_kl(run: Run, schemes: Assignment, rows: int | None = None) -> Tensor:
    """Layers that `schemes` leaves out stay as they are."""
    whole = {layer.name: schemes.get(layer.name, layer.original) for layer in run.source.layers}
    network = run.source.network(Rounder(run).weights(whole))
    return compare(calibrate.reference(run, "report").rows(slice(rows)), network, "measuring").kl


def at_budget(overrides: list[str]) -> Record:
    searched, plain = (open_run(config_from([*overrides, *o])) for o in ([], ["search.trials=0"]))
    knapsack, tuned = (token_kl(run, search.plan(run).layers) for run in (plain, searched))
    uniform = search.summary(plain)["uniform"]
    return {
        "uniform scheme": uniform,
        "uniform": uniform
        and token_kl(plain, search.plan(plain, search.UNIFORM).layers).mean().item(),
        "knapsack": knapsack.mean().item(),
        "with Optuna": tuned.mean().item(),
        "gain": 1 - (tuned.mean() / knapsack.mean()).item(),
        "stderr of gain": standard_error(tuned - knapsack) / knapsack.mean().item(),
    }


def ranking(overrides: list[str], scheme: str, count: int, rows: int) -> Record:
    run = open_run(config_from(overrides))
    predicted = sensitivity.table(run).predicted()
    names = [layer for layer, name in predicted if name == scheme]
    pairs = {
        name: (
            predicted[name, scheme],
            token_kl(run, {name: parse_scheme(scheme)}, rows).mean().item(),
        )
        for name in random.Random(0).sample(names, min(count, len(names)))
    }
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
