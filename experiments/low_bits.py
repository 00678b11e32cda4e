"""GGUF plans of 2 to 4 bits with and without the codebook types, and how well KL is predicted."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from experiments.bench import Bench, Record, arguments, job_with, show
from pipeline.allocate.table import Table
from pipeline.engine import steps
from pipeline.engine.reference import Reference
from pipeline.formats.registry import parse_scheme
from pipeline.report import charts

# The other default candidates of target=llamacpp.
SCALAR_TYPES = "[Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,IQ4_XS,IQ4_NL,Q4_1,Q5_0,Q5_1,Q8_0]"
WITH, WITHOUT = "with IQ1, IQ2 and IQ3", "without"
LEAST_SCALAR_BITS = 2.8  # Q2_K, and what a file holds besides


def predictions(overrides: list[str], schemes: list[str]) -> Record:
    """Predicted KL, and KL on the search split, with one scheme in all the blocks."""
    job = job_with(overrides)
    calibrated = steps.calibrate_step(job)
    predicted = Table.load(steps.sensitivity_step(job, calibrated) / steps.TABLE).predicted()
    reference = Reference.measure(calibrated.original, job.placement, calibrated.batches.search)
    layers, records = job.model.layers, {}
    plans = {
        name: {x.name: x.original if x.block is None else parse_scheme(name) for x in layers}
        for name in schemes
    }
    calibrated.rounder.round(*plans.values())
    for name, plan in plans.items():
        expected = sum(predicted[layer, scheme.name] for layer, scheme in plan.items())
        measured = reference.compare(calibrated.rounder.weights(plan), name).kl.mean().item()
        records[name] = {"predicted": expected, "measured": measured, "ratio": measured / expected}
    return records


def draw(frame: pd.DataFrame, panels: Sequence[Axes]) -> None:
    (axes,) = panels
    for label, style, colour in ((WITHOUT, "s-", charts.OTHER), (WITH, "o-", charts.OURS)):
        rows = frame[frame.types == label].sort_values("bytes")
        axes.plot(rows.bytes / 1e6, rows.kl, style, color=colour, label=label)
    for row in frame[frame.types == WITH].itertuples():
        point = (row.bytes / 1e6, row.kl)
        axes.annotate(f"{row.bits:g} bits", point, (-34, -12), textcoords="offset points")
    axes.margins(x=0.08, y=0.12)
    charts.label_size_and_kl(axes)
    axes.legend()


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(model="openai-community/gpt2")
    parser.add_argument("--bits", type=float, nargs="+", default=[3, 2, 2.5, 3.5, 4])
    parser.add_argument("--schemes", nargs="+", default=["IQ1_M", "IQ2_XS", "IQ3_XXS", "Q4_K"])
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    args = parser.parse_args()
    bench, rows = Bench(args, f"low-bits-{Path(args.model).name}"), []
    base = [bench.text, "target=llamacpp", *args.overrides]

    places = [f"model.path={args.model}", f"store={bench.work / 'store'}"]
    show(bench.step("predictions", partial(predictions, [*base, *places], args.schemes)))
    for bits in args.bits:
        runs = {WITH: (f"{bits:g}", list[str]())}
        if bits >= LEAST_SCALAR_BITS:
            runs[WITHOUT] = (f"{bits:g}-scalar", [f"search.schemes={SCALAR_TYPES}"])
        for types, (name, schemes) in runs.items():
            overrides = [*base, *schemes, f"objective.bits={bits}", "stop_after=quantize"]
            if bench.step(name, partial(bench.compress, name, *overrides)):
                file = bench.folder / name / "model.gguf"
                scores = bench.score(name, file, "--runtime", "llamacpp")
                rows.append({"bits": bits, "types": types} | scores)
    show(rows)
    if args.chart:
        args.chart.write_bytes(charts.svg(partial(draw, pd.DataFrame(rows))))


if __name__ == "__main__":
    main()
