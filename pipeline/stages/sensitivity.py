"""Stage 2: the table of predicted KL and exact bytes, by layer and scheme."""

from pathlib import Path
from typing import Any

import pandas as pd

from pipeline.allocate.table import COLUMNS, YARDSTICK, Table, predict_kl
from pipeline.console import log, progress
from pipeline.files import digest, read_json, write_json
from pipeline.models.layers import Layer
from pipeline.quant.schemes import Scheme
from pipeline.stages import rounder
from pipeline.stages.resume import block_file
from pipeline.stages.run import Run

VERSION = 1
FILE = "sensitivity.parquet"
_ROWS_OF_ENDS = 16  # times as many: the embedding is large, and a plan's weightiest decision


def key(run: Run) -> str:
    if path := run.config.sensitivity.table:
        return digest(run.store.content_digest(Path(path)))
    schemes = {layer.name: [s.name for s in _schemes(run, layer)] for layer in run.source.layers}
    return digest(VERSION, rounder.key(run), run.config.sensitivity.rows, run.target.name, schemes)


def execute(run: Run) -> Path:
    return run.store.build("sensitivity", key(run), lambda folder: _tabulate(run, folder))


def table(run: Run) -> Table:
    return Table.load(execute(run) / FILE)


def _schemes(run: Run, layer: Layer) -> list[Scheme]:
    """The layer's choices and the target's usual ones, so that a new skip reuses the table."""
    unit = next(unit for unit in run.choices.units if layer.name in (x.name for x in unit.layers))
    usual = [scheme for scheme in run.target.defaults() if run.target.allows(layer, scheme)]
    return sorted({*usual, *unit.schemes, layer.original}, key=lambda s: (s.bits, s.name))


def _tabulate(run: Run, folder: Path) -> None:
    if run.given_table:
        run.given_table.save(folder / FILE)
        return
    rounding = rounder.Rounder(run)
    _ = rounding.curvature
    log.info(f"sensitivity: predicting the error of {len(run.source.layers)} layers")
    records = []
    for block in progress([None, *range(run.source.depth)], "sensitivity, table"):
        path = block_file(folder, block, ".json")
        if not path.exists():
            layers = run.source.layers_in(block)
            write_json(path, [row for layer in layers for row in _rows(run, rounding, layer)])
        records += read_json(path)
    frame = pd.DataFrame(records, columns=list(COLUMNS)).astype({"block": "Int64"})
    Table(frame, run.checkpoint.name, run.weights_id, run.target.name).save(folder / FILE)


def _rows(run: Run, rounding: rounder.Rounder, layer: Layer) -> list[dict[str, Any]]:
    schemes, feedback, curvature = (
        _schemes(run, layer),
        rounding.feedback(layer),
        rounding.curvature,
    )
    sensitivity, *predictions = predict_kl(
        run.source.weight(layer),
        curvature.inputs(layer),
        curvature.rows(layer),
        [YARDSTICK, *schemes],
        lambda part, scheme: rounding.round(part, scheme, feedback).decode(),
        run.config.sensitivity.rows * (_ROWS_OF_ENDS if layer.block is None else 1),
    )
    return [
        {
            "layer": layer.name,
            "kind": layer.kind,
            "block": layer.block,
            "parameters": layer.parameters,
            "calls": curvature.statistics[layer.name]["calls"],
            "sensitivity": sensitivity,
            "scheme": scheme.name,
            "bits": scheme.bits,
            "bytes": run.target.tensor_bytes(layer, scheme),
            "predicted_kl": predicted,
        }
        for scheme, predicted in zip(schemes, predictions, strict=True)
    ]
