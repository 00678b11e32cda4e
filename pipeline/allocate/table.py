"""The sensitivity table: predicted KL and exact bytes for each layer and scheme."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from pipeline.algorithms.linalg import row_squares
from pipeline.algorithms.rounding import row_losses
from pipeline.algorithms.sampling import sample_rows
from pipeline.algorithms.solver import Options, Solver
from pipeline.errors import UserError
from pipeline.files import atomic, check_format
from pipeline.formats.integer import IntScheme
from pipeline.formats.schemes import Scheme
from pipeline.models.curvature import Curvature
from pipeline.models.input_errors import Found
from pipeline.models.layers import Layer
from pipeline.targets.base import Target

FORMAT, VERSION = "bitbudget-sensitivity", 1
COLUMNS = (
    "layer",
    "kind",
    "block",
    "parameters",
    "calls",
    "sensitivity",
    "scheme",
    "bits",
    "bytes",
    "predicted_kl",
)
# A layer's `sensitivity` is its predicted KL in this scheme, which fits every shape.
YARDSTICK = IntScheme(4, "channel", symmetric=False)
_MAX_ROWS = 1_000_000
_ROWS_OF_TABLES = 16  # times as many


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    model: str
    weights_id: str
    target: str

    def predicted(self) -> dict[tuple[str, str], float]:
        """By layer and scheme name."""
        frame = self.frame
        return dict(
            zip(zip(frame.layer, frame.scheme, strict=True), frame.predicted_kl, strict=True)
        )

    def by_layer(self, column: str) -> dict[str, float]:
        return self.frame.groupby("layer")[column].first().to_dict()

    def save(self, path: Path) -> None:
        header = {"format": FORMAT, "version": VERSION, **vars(self)}
        del header["frame"]
        table = pa.Table.from_pandas(self.frame, preserve_index=False)
        metadata = table.schema.metadata | {b"bitbudget": json.dumps(header)}
        with atomic(path) as scratch:
            pq.write_table(table.replace_schema_metadata(metadata), scratch)

    @classmethod
    def load(cls, path: Path) -> "Table":
        remedy = "Use a sensitivity.parquet that an earlier run wrote."
        try:
            file = pq.ParquetFile(path)
            header = json.loads((file.schema_arrow.metadata or {}).get(b"bitbudget", "null"))
            check_format(header, FORMAT, VERSION, path)
            if file.metadata.num_rows > _MAX_ROWS:
                raise UserError(f"{path} is past the limit of {_MAX_ROWS:,} rows. {remedy}")
            frame = file.read().to_pandas()[list(COLUMNS)]
            if not np.isfinite(frame.predicted_kl.to_numpy(float)).all():
                raise UserError(f"{path} has a predicted_kl that is not a number. {remedy}")
            for column in ("layer", "scheme", "kind"):
                frame[column].tolist()  # fails on text that is not UTF-8
            return cls(frame, header["model"], header["weights_id"], header["target"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {path} ({error}). {remedy}") from None


def layer_rows(
    target: Target,
    layer: Layer,
    schemes: Sequence[Scheme],
    weight: Tensor,
    curvature: Curvature,
    options: Options,
    sampled_rows: int,
    calls: float,
    input_errors: Found,
) -> list[dict[str, Any]]:
    """The layer's rows of the table."""
    stored = list(dict.fromkeys([YARDSTICK, *(scheme.weights for scheme in schemes)]))
    # An embedding is large, and a plan's weightiest decision.
    count = sampled_rows * (_ROWS_OF_TABLES if layer.lookup or layer.head else 1)
    factors = (curvature.inputs(layer), curvature.rows(layer))
    # Dynamic groups are slower, and gain about as much in every layer.
    solver = curvature.solver(layer, replace(options, groups="static"))
    losses = dict(zip(stored, predict_kl(weight, *factors, stored, solver, count), strict=True))
    return [
        {
            "layer": layer.name,
            "kind": layer.kind,
            "block": layer.block,
            "parameters": layer.parameters,
            "calls": calls,
            "sensitivity": losses[YARDSTICK],
            "scheme": scheme.name,
            "bits": scheme.bits,
            "bytes": target.tensor_bytes(layer, scheme),
            "predicted_kl": losses[scheme.weights]
            + (input_errors[layer.name][form.name]["kl"] if (form := scheme.activations) else 0),
        }
        for scheme in schemes
    ]


def frame_of(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"block": "Int64"})


def predict_kl(
    weight: Tensor,
    inputs: Tensor,
    row_weights: Tensor,
    schemes: Sequence[Scheme],
    solver: Solver,
    count: int,
) -> list[float]:
    """The KL that each scheme adds, from really rounding a sample of `count` rows.

    A sample costs a fraction and loses a few percent of accuracy. Its rows are rounded alone, and
    the gain of feedback between rows is computed. `inputs` and `row_weights` are Fisher factors.
    """
    sample, gain = sample_rows(row_weights * row_squares(weight), count), solver.gain(weight)
    predictions = []
    for scheme in schemes:
        whole = scheme.shares_range
        rows, factors = sample_rows(row_weights, len(weight)) if whole else sample
        part = weight[rows]
        losses = row_losses(solver.independent(part, scheme).decode() - part, inputs)
        loss = 0.5 * float((losses * row_weights[rows] * factors).sum())
        predictions.append(loss if scheme.is_float or whole else loss * gain)
    return predictions
