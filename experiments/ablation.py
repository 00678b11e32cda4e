"""What each refinement is worth: one plan, rounded with one idea at a time taken out or put in.

Measured on the pipeline's report split, and on any further texts.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from experiments.bench import Bench, Record, arguments, job_with, show
from pipeline.allocate.plan import Assignment, Plan
from pipeline.data.text import text_rows
from pipeline.engine import steps
from pipeline.engine.chain import run_chain
from pipeline.engine.hessians import curvatures
from pipeline.engine.reference import Reference
from pipeline.engine.refine import Refinement, refine_blocks
from pipeline.engine.rounder import Rounder, entry, entry_name
from pipeline.support import console

_TEXT_TOKENS = 2048
# Overrides, and the parts of the solver that are taken out.
VARIANTS: dict[str, tuple[list[str], list[str]]] = {
    "nearest": (["quantize.rounding=nearest"], []),
    "GPTQ": ([], ["outputs", "clusters"]),
    "and feedback between rows": ([], ["clusters"]),
    "and head clusters (the default)": ([], []),
    "and dynamic groups": (["quantize.groups=dynamic"], []),
    "and correction": (["quantize.groups=dynamic", "quantize.correction=true"], []),
}


def rounder_without(rounder: Rounder, plan: Assignment, parts: list[str]) -> Rounder:
    """One whose cache holds the plan's layers, as a solver that lacks these parts rounds them."""
    calibration, model = replace(rounder.calibration, hessians=None), rounder.model
    if "outputs" in parts:
        fisher = {name: dict(factors) for name, factors in calibration.fisher.items()}
        for factors in fisher.values():
            factors.pop("correlations", None)
        calibration = replace(calibration, fisher=fisher)
    lesser = replace(rounder, calibration=calibration, cache={})
    if "clusters" in parts:
        heads = [x for x in model.layers if x.head and not plan[x.name].is_float]
        given = model, rounder.placement, calibration, heads, "rounding", rounder.options.mix
        for layer, curvature in curvatures(*given):
            weight = model.weight(layer).to(rounder.placement.device)
            encoded = curvature.solve(weight, plan[layer.name], rounder.options)
            lesser.cache[entry_name(layer, encoded.scheme)] = entry(
                encoded.scheme.pack(encoded), ""
            )
    lesser.round(plan)
    return lesser


def measure(
    overrides: list[str], plan: Assignment, without: list[str], texts: dict[str, Reference]
) -> Record:
    job = job_with(overrides)
    rounder = steps.calibrate_step(job).rounder
    if without:
        rounder = rounder_without(rounder, plan, without)
    weights = rounder.weights(plan)
    if job.options.quantize.correction:
        weights, _ = refine_blocks(rounder, weights, Refinement(correction=True), {})
    return {name: float(text.compare(weights, name).kl.mean()) for name, text in texts.items()}


def main() -> None:
    parser = arguments(__doc__, scored=False)
    parser.add_argument(
        "--overrides", nargs="*", default=["target=llamacpp", "objective.bits=5.45"]
    )
    parser.add_argument("--texts", nargs="*", default=[], help="each FILE, or FILE@ROW_LENGTH")
    args = parser.parse_args()
    console.configure()
    bench = Bench(args, f"ablation-{Path(args.model).name}")
    base = [
        f"model.path={args.model}",
        bench.text,
        f"store={bench.work / 'store'}",
        *args.overrides,
    ]
    job = job_with([*base, "search.trials=0"])
    plan = Plan.load(run_chain(job, "search")[0].folders["search"] / steps.PLAN).layers
    calibrated = steps.calibrate_step(job)
    model, report = calibrated.original, calibrated.batches.report
    texts = {"report split": Reference.measure(model, job.placement, report)}
    for text in args.texts:
        path, _, asked = text.partition("@")
        length = int(asked or 512)
        ids = text_rows(Path(path), model.tokenizer, max(1, _TEXT_TOKENS // length), length)
        batches = [{"input_ids": row} for row in ids.split(1)]
        texts[Path(text).name] = Reference.measure(model, job.placement, batches)
    rows = {
        name: bench.step(name, partial(measure, [*base, *overrides], plan, without, texts))
        for name, (overrides, without) in VARIANTS.items()
    }
    show(rows)


if __name__ == "__main__":
    main()
