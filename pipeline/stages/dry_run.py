"""`dry_run=true`: what a run would do, without calibrating or writing anything."""

from collections import Counter

import pandas as pd

from pipeline.console import megabytes
from pipeline.stages import estimates
from pipeline.stages.run import Run


def describe(run: Run) -> str:
    source, choices = run.source, run.choices
    alike = Counter(
        (layer.kind, f"{layer.rows} x {layer.cols}", " ".join(s.name for s in unit.schemes))
        for unit in choices.units
        for layer in unit.layers
    )
    rows = [(kind, count, shape) for (kind, shape, _), count in alike.items()]
    head, *body = (
        pd.DataFrame(rows, columns=["layer", "count", "shape"]).to_string(index=False).split("\n")
    )
    schemes = [names for _, _, names in alike]

    def size(size_bytes: int) -> str:
        return f"{size_bytes:,} bytes ({8 * size_bytes / source.parameters:.2f} bits a weight)"

    smallest, largest = choices.reach()
    budget = run.limits.max_bytes
    return "\n".join(
        [
            f"{run.checkpoint.name}: {source.parameters:,} parameters in "
            f"{megabytes(run.checkpoint.size_bytes)}, for target={run.target.name}",
            "",
            f"{head}  legal schemes",
            *(f"{line}  {names}" for line, names in zip(body, schemes, strict=True)),
            "",
            *(f"Note: {note}" for note in run.notes),
            f"Reachable: {size(smallest)} to {size(largest)}",
            f"Budget:    {'none' if budget is None else size(budget)}",
            f"Estimates for a cold run: {estimates.seconds(run) / 60:.1f} minutes, "
            f"{megabytes(estimates.memory_bytes(run, run.streamed))} of memory, "
            f"{megabytes(estimates.disk_bytes(run))} of disk",
        ]
    )
