"""What each refinement is worth: one plan, rounded with one idea at a time taken out or put in.

Measured on the pipeline's report split, and on any further texts.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from experiments.bench import Bench, Record, arguments, show
from pipeline import console
from pipeline.allocate.plan import Assignment
from pipeline.data.text import text_rows
from pipeline.models.divergence import Reference
from pipeline.models.layers import Layer
from pipeline.overrides import config_from
from pipeline.stages import calibrate, search
from pipeline.stages.job import open_run
from pipeline.stages.refinement import Refined
from pipeline.stages.rounder import Rounder
from pipeline.stages.run import Run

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


def measure(run: Run, plan: Assignment, without: list[str], texts: dict[str, Reference]) -> Record:
    rounding = Rounder(run)
    absent: dict[str, Any] = dict.fromkeys(without)

    def rounded(layer: Layer) -> Any:
        solver = replace(rounding.curvature.solver(layer, rounding.options), **absent)
        return solver.solve(run.source.weight(layer), plan[layer.name])

    encoder = rounded if without else Refined(run, plan).encoded
    encoded = {layer: encoder(layer) for layer in run.source.layers}
    network = run.source.network(lambda layer: encoded[layer].decode())
    return {name: float(text.compare(network, name).kl.mean()) for name, text in texts.items()}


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
    run = open_run(config_from([*base, "search.trials=0"]))
    plan, original = search.plan(run).layers, run.source.network()
    texts = {"report split": calibrate.reference(run, "report")}
    for text in args.texts:
        path, _, asked = text.partition("@")
        length = int(asked or 512)
        ids = text_rows(Path(path), run.tokenizer, max(1, _TEXT_TOKENS // length), length)
        texts[Path(text).name] = Reference(original, ids, original.final_states(ids, text))
    rows = {}
    for name, (overrides, without) in VARIANTS.items():
        variant = open_run(config_from([*base, *overrides]))
        rows[name] = bench.step(name, partial(measure, variant, plan, without, texts))
    show(rows)


if __name__ == "__main__":
    main()
