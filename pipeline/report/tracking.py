"""MLflow: an embedded SQLite file in the store, or the server in MLFLOW_TRACKING_URI."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import pandas as pd
from filelock import FileLock

from pipeline.errors import UserError
from pipeline.files import digest, write_json
from pipeline.report.findings import Findings, flatten

_LONGEST_VALUE, _LONGEST_NAME = 500, 200  # within what any MLflow server takes
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # the UI shows runs first
_LAYER_METRICS = ("bits", "sensitivity", "weight_error", "output_error", "scale_mean")


def metric_name(name: str) -> str:
    """A valid name. One that had to change gets a digest, so different names stay different."""
    parts = [re.sub(r"[^A-Za-z0-9_. -]", "_", part) for part in name.split("/")]
    valid = "/".join(part if part.strip(".") else "_" for part in parts)[:_LONGEST_NAME].lstrip(".")
    return valid if valid == name else f"{valid}-{digest(name)[:6]}"


class Tracker:
    def __init__(self, store: Path, experiment: str) -> None:
        self._store, self._experiment = store, experiment
        self._own_uri = os.environ.get("MLFLOW_TRACKING_URI")
        # SQLAlchemy reads the path as part of a URL.
        self.uri = self._own_uri or "sqlite:///" + quote((store / "mlflow.db").as_posix(), "/: =")

    def how_to_open(self) -> str:
        parts = urlsplit(self.uri)
        if parts.password:
            return "It is in the store that MLFLOW_TRACKING_URI names."
        if parts.scheme in ("http", "https"):
            return f"Open {self.uri}"
        # The environment may not be active, so name its own program.
        beside = Path(sys.executable).with_name("mlflow")
        program = (
            "mlflow" if shutil.which("mlflow") == str(beside) or not beside.exists() else beside
        )
        return f"To open it:\n  {shlex.join([str(program), 'ui', '--backend-store-uri', self.uri])}"

    def log_run(self, findings: Findings, files: Sequence[Path], started: float) -> str:
        from mlflow.entities import Metric, Param

        passed, config = findings.metrics["gate"]["passed"], findings.config
        name = f"{Path(findings.provenance['model']).name} {config['target']['name']}"
        tags = {**findings.provenance, "gate": "passed" if passed else "failed"}
        tags["mlflow.note.content"] = findings.verdict()
        now = int(time.time() * 1000)
        series = _series(findings)
        metrics = [
            Metric(metric_name(k), v, now, step) for k, v, step in series if math.isfinite(v)
        ]
        params = [Param(metric_name(k), _short(v)) for k, v in flatten(config).items()]
        with self._client() as (client, experiment), tempfile.TemporaryDirectory() as scratch:
            name += f" {findings.metrics['bits']:.2f} bits"
            run_id = client.create_run(experiment, int(started * 1000), tags, name).info.run_id
            client.log_batch(run_id, metrics, params)
            record = {
                "config": config,
                "command": findings.command,
                "provenance": findings.provenance,
            }
            write_json(
                Path(scratch) / "run.json", {"format": "bitbudget-run", "version": 1, **record}
            )
            for file in (*files, Path(scratch) / "run.json"):
                client.log_artifact(run_id, str(file))
            client.log_table(run_id, findings.layers, "layers.json")
            if trials := findings.search["trials"] + findings.search["frontier"]:
                client.log_table(run_id, pd.json_normalize(trials), "trials.json")
            client.set_terminated(run_id, "FINISHED" if passed else "FAILED")
        return run_id

    def log_sweep(self, children: Sequence[str], table: pd.DataFrame, page: Path) -> str:
        with self._client() as (client, experiment):
            started = min(client.get_run(child).info.start_time for child in children)
            name = f"sweep of {len(table)} jobs"
            run_id = client.create_run(experiment, started, run_name=name).info.run_id
            for child in children:
                client.set_tag(child, "mlflow.parentRunId", run_id)
            client.log_table(run_id, table, "comparison.json")
            client.log_artifact(run_id, str(page))
            client.set_terminated(run_id, "FINISHED" if (table.status == "ok").all() else "FAILED")
        return run_id

    def log_curve(
        self, name: str, config: dict[str, Any], curve: Sequence[dict[str, float]]
    ) -> str:
        """A training run: each point's figures at its `step`."""
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        metrics = [
            Metric(key, float(value), now, int(point["step"]))
            for point in curve
            for key, value in point.items()
            if key != "step"
        ]
        params = [Param(metric_name(k), _short(v)) for k, v in flatten(config).items()]
        with self._client() as (client, experiment):
            run_id = client.create_run(experiment, run_name=name).info.run_id
            client.log_batch(run_id, metrics, params)
            client.set_terminated(run_id)
        return run_id

    def download(self, run_id: str, names: Sequence[str], folder: Path) -> None:
        remedy = "Check the id, and that `store` or MLFLOW_TRACKING_URI is the one that it used."
        folder.mkdir(parents=True, exist_ok=True)
        with self._client(remedy) as (client, _):
            for name in names:
                client.download_artifacts(run_id, name, str(folder))

    @contextlib.contextmanager
    def _client(self, remedy: str | None = None) -> Iterator[tuple[Any, str]]:
        """A client and the experiment's id. First runs race to set both up, so all take turns."""
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        self._store.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._store / "mlflow.lock"):
                client = MlflowClient(self.uri)
                if found := client.get_experiment_by_name(self._experiment):
                    experiment = found.experiment_id
                else:
                    served = urlsplit(self.uri).scheme in ("http", "https", "databricks", "")
                    place = None if served else (self._store / "mlflow-artifacts").as_uri()
                    experiment = client.create_experiment(self._experiment, place, _EXPERIMENT_TAGS)
                yield client, experiment
        except (MlflowException, SQLAlchemyError) as error:
            usual = "The output is written. Mend MLFLOW_TRACKING_URI or unset it, and run again."
            raise UserError(f"MLflow failed: {str(error)[:300]}\n{remedy or usual}") from None


def _series(findings: Findings) -> Iterator[tuple[str, float, int]]:
    """Name, value and step. A layer's step is its block, so MLflow charts it by depth."""
    for name, value in findings.scalars().items():
        yield name, float(value), 0
    for stage, seconds in findings.seconds.items():
        yield f"seconds/{stage}", seconds, 0
    for row in findings.layers.to_dict("records"):
        for column in _LAYER_METRICS:
            if not pd.isna(row[column]):
                step = 0 if pd.isna(row["block"]) else int(row["block"])
                yield f"{column}_by_block/{row['kind']}", float(row[column]), step
    for group in ("trials", "frontier"):
        for step, trial in enumerate(findings.search[group]):
            for column in ("kl", "bytes"):
                yield f"{group}/{column}", float(trial[column]), step


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:400]}... (whole in run.json)"
