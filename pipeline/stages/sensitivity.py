"""Stage 2: the table of predicted KL and exact bytes, by layer and scheme."""

from functools import partial
from pathlib import Path
from typing import Any

from pipeline import memory
from pipeline.allocate.table import Table, frame_of, layer_rows
from pipeline.console import log, progress
from pipeline.files import digest, read_json, write_json
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.resume import block_file
from pipeline.stages import calibrate, cluster, rounder
from pipeline.stages.run import Run

VERSION = 2
FILE = "sensitivity.parquet"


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
    rounding, blocks = rounder.Rounder(run), [None, *range(run.source.depth)]
    _ = rounding.input_errors
    log.info(f"sensitivity: predicting the error of {len(run.source.layers)} layers")
    cluster.spread(run, partial(_block_rows, folder, None), blocks, "sensitivity")
    records = []
    for block in progress(blocks, "sensitivity, table"):
        records += _block_rows(folder, rounding, run, block)
    Table(frame_of(records), run.checkpoint.name, run.weights_id, run.target.name).save(
        folder / FILE
    )


def _block_rows(folder: Path, rounding: rounder.Rounder | None, run: Run, block: int | None) -> Any:
    if not (path := block_file(folder, block, ".json")).exists():
        rounding, statistics = rounding or rounder.Rounder(run), calibrate.statistics(run)
        found = [
            _rows(run, rounding, x, statistics[x.name]["calls"])
            for x in run.source.layers_in(block)
        ]
        write_json(path, [row for rows in found for row in rows])
        memory.tidy()
    return read_json(path)


def _rows(run: Run, rounding: rounder.Rounder, layer: Layer, calls: float) -> list[dict[str, Any]]:
    return layer_rows(
        run.target,
        layer,
        _schemes(run, layer),
        rounding.source.weight(layer),
        rounding.curvature,
        rounding.options,
        run.config.sensitivity.rows,
        calls,
        rounding.input_errors,
    )
