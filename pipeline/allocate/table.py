"""The sensitivity table: predicted KL and exact bytes for each layer and scheme."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.files import atomic, check_format
from pipeline.quant.integer import IntScheme
from pipeline.quant.rounding import row_losses
from pipeline.quant.schemes import Scheme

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
            return cls(frame, header["model"], header["weights_id"], header["target"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {path} ({error}). {remedy}") from None


def sample_rows(stakes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """About `count` rows, and factors that make a sum over them estimate the sum over all.

    Rows are taken at even steps along the running total of `stakes`, so a row's chance follows
    its stake and the weightiest are always taken.
    """
    if len(stakes) <= count:
        return torch.arange(len(stakes)), torch.ones(len(stakes))
    shares = stakes.double() / stakes.double().sum().clamp(min=1e-300) + 0.05 / len(stakes)
    chance = (count * shares / shares.sum()).clamp(max=1)
    steps = (chance.cumsum(0) + 0.5).floor()
    rows = steps.diff(prepend=steps.new_zeros(1)).nonzero()[:, 0]
    return rows, (1 / chance[rows]).float()


def predict_kl(
    weight: Tensor,
    inputs: Tensor,
    row_weights: Tensor,
    schemes: Sequence[Scheme],
    rounded: Callable[[Tensor, Scheme], Tensor],
    count: int,
) -> list[float]:
    """The KL that each scheme adds, from really rounding a sample of `count` rows.

    Rows are rounded independently, so a sample costs a fraction and loses a few percent of
    accuracy. `inputs` and `row_weights` are the Fisher factors.
    """
    sample = sample_rows(row_weights * weight.square().sum(1), count)
    predictions = []
    for scheme in schemes:
        whole = isinstance(scheme, IntScheme) and scheme.group == "tensor"  # rows share a range
        rows, factors = sample_rows(row_weights, len(weight)) if whole else sample
        part = weight[rows]
        losses = row_losses(rounded(part, scheme) - part, inputs)
        predictions.append(0.5 * float((losses * row_weights[rows] * factors).sum()))
    return predictions
