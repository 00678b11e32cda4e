"""The sensitivity table: predicted KL and exact bytes for each layer and scheme."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.support.errors import UserError
from pipeline.support.files import atomic, check_format
from pipeline.targets.publishing import public_name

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
    "runtime_kl",
)
_MAX_ROWS = 1_000_000


@dataclass(frozen=True)
class Table:
    frame: pd.DataFrame
    model: str
    weights_id: str
    target: str

    def predicted(self, column: str = "predicted_kl") -> dict[tuple[str, str], float]:
        """By layer and scheme name."""
        return self.frame.set_index(["layer", "scheme"])[column].to_dict()

    def by_layer(self, column: str) -> dict[str, float]:
        return self.frame.groupby("layer")[column].first().to_dict()

    def save(self, path: Path) -> None:
        header = {
            "format": FORMAT,
            "version": VERSION,
            **vars(self),
            "model": public_name(self.model),
        }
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
            frame = file.read().to_pandas()
            frame = frame.assign(runtime_kl=frame.get("runtime_kl", 0.0))[list(COLUMNS)]
            for column in ("predicted_kl", "runtime_kl"):
                if not np.isfinite(frame[column].to_numpy(float)).all():
                    raise UserError(f"{path} has a {column} that is not a number. {remedy}")
            for column in ("layer", "scheme", "kind"):
                frame[column].tolist()  # fails on text that is not UTF-8
            return cls(frame, header["model"], header["weights_id"], header["target"])
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {path} ({error}). {remedy}") from None


def frame_of(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype({"block": "Int64"})
