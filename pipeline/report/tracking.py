"""MLflow: an embedded SQLite file in the store, or the server in MLFLOW_TRACKING_URI."""

import contextlib
import json
import math
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import pandas as pd
from filelock import FileLock

from pipeline.report import page
from pipeline.report.findings import Findings, flatten
from pipeline.support.console import log, shell_command
from pipeline.support.errors import UserError
from pipeline.support.files import atomic, digest, json_text, read_json, write_json

Point = tuple[str, float, int]  # a metric's name, value and step

_MODEL = "model"  # its folder among a run's artifacts
_LONGEST_VALUE, _LONGEST_NAME = 500, 200  # within what any MLflow server takes
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # the UI shows runs first
_LAYER_METRICS = ("bits", "sensitivity", "weight_error", "output_error", "scale_mean")
# MLflow's own settings retry a dead server for four minutes. The user's settings win over these.
_BRIEF = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_PATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_KILLED = "The process was killed, or lost MLflow, while it was logging this run."
_NOTE, _WRITER = "mlflow.note.content", "bitbudget.writer"  # the UI shows the first as description
_NOT_LOGGED = "The results are whole, but not logged. The same command logs them once MLflow works."


def metric_name(name: str) -> str:
    """A valid name. One that had to change gets a digest, so different names stay different."""
    parts = [re.sub(r"[^A-Za-z0-9_. -]", "_", part) for part in name.split("/")]
    valid = "/".join(part if part.strip(".") else "_" for part in parts)[:_LONGEST_NAME].lstrip(".")
    return valid if valid == name else f"{valid}-{digest(name)[:6]}"


class Tracker:
    def __init__(self, store: Path, experiment: str) -> None:
        self._store, self._experiment = store, experiment
        self._own_uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._database = store / "mlflow.db"
        self.uri = self._own_uri or _sqlite_uri(self._database)
        self._open_run = store / f"mlflow-open-{digest(self._own_uri)}.json"  # while one is logged

    def check(self) -> None:
        """Refuse, before the work, what would keep a run from being logged. It makes no run."""
        if not self._own_uri and not self._database.exists():
            return
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        with self._client("No work was done.", _BRIEF) as (client, experiment):
            place = client.get_experiment(experiment).artifact_location
            if urlsplit(place).scheme == "dbfs":  # Databricks grants access to a run's files only
                return
            with tempfile.TemporaryDirectory() as scratch:
                probe = Path(scratch) / "bitbudget-check.txt"
                probe.write_text("bitbudget checks that it can write here.\n")
                try:
                    artifacts = get_artifact_repository(place, tracking_uri=self.uri)
                    artifacts.log_artifact(str(probe))
                except Exception as error:  # each kind of storage has its own errors
                    raise UserError(
                        f"MLflow cannot write to {place}, where experiment {self._experiment} "
                        f"keeps its files ({self._reason(error)}). Get access to it (S3 needs `pip "
                        "install boto3` and credentials), or log to the store: unset "
                        "MLFLOW_TRACKING_URI and set a new experiment's name."
                    ) from None
            with contextlib.suppress(Exception):  # logging needs no right to delete
                artifacts.delete_artifacts(probe.name)

    def how_to_open(self) -> str:
        parts = urlsplit(self.uri)
        if parts.password:
            return "It is in the store that MLFLOW_TRACKING_URI names."
        if parts.scheme in ("http", "https"):
            return f"Open {self.uri}"
        return (
            f"To open it:\n  {shell_command([_program(), 'ui', '--backend-store-uri', self.uri])}"
        )

    def log_run(self, findings: Findings, started: float, with_model: bool = False) -> str:
        passed, config = findings.metrics["gate"]["passed"], findings.config
        model = Path(findings.provenance["model"]).name
        name = f"{model} {config['target']['name']} {findings.metrics['bits']:.2f} bits"
        tags = {**findings.provenance, "gate": "passed" if passed else "failed"}
        tags[_NOTE] = findings.verdict()
        if breaches := findings.metrics["gate"]["breaches"]:
            tags[_NOTE] += f" It fails the quality gate: {'; '.join(breaches)}."
        record = {"format": "bitbudget-run", "version": 1, "config": config}
        record |= {"command": findings.command, "provenance": findings.provenance}
        series = [point for point in _series(findings) if math.isfinite(point[1])]
        with (
            self._client(_NOT_LOGGED) as (client, experiment),
            self._new_run(client, experiment, name, int(started * 1000), tags) as run_id,
        ):
            _log_batch(client, run_id, series, config)
            for file in findings.export.reports:
                client.log_artifact(run_id, str(file))
            client.log_text(run_id, json_text(findings.metrics), "metrics.json")
            client.log_text(run_id, page.render(findings, with_paths=True), "report.html")
            if with_model:
                from pipeline.report import pyfunc

                with tempfile.TemporaryDirectory(dir=self._store) as scratch:
                    pyfunc.save(findings, Path(scratch, _MODEL))
                    client.log_artifacts(run_id, str(Path(scratch, _MODEL)), _MODEL)
            client.log_dict(run_id, record, "run.json")
            client.log_table(run_id, findings.layers, "layers.json")
            if trials := findings.search["trials"] + findings.search["frontier"]:
                client.log_table(run_id, pd.json_normalize(trials), "trials.json")
            client.set_terminated(run_id, "FINISHED" if passed else "FAILED")
        return run_id

    def register(self, run_id: str, name: str) -> str:
        """The model that the run logged, as a new version. Returns its number."""
        from mlflow.exceptions import MlflowException

        with self._client("The model is logged, but not registered.") as (client, _):
            try:
                client.create_registered_model(name)
            except MlflowException as error:
                if "ALREADY_EXISTS" not in error.error_code:
                    raise
            source = f"{client.get_run(run_id).info.artifact_uri}/{_MODEL}"
            return str(client.create_model_version(name, source, run_id).version)

    def log_lineup(self, children: Sequence[str], started: float) -> str:
        with (
            self._client(_NOT_LOGGED) as (client, experiment),
            self._new_run(
                client, experiment, f"family of {len(children)} sizes", int(started * 1000)
            ) as run_id,
        ):
            for child in children:
                client.set_tag(child, "mlflow.parentRunId", run_id)
            passed = all(client.get_run(child).info.status == "FINISHED" for child in children)
            client.set_terminated(run_id, "FINISHED" if passed else "FAILED")
        return run_id

    def log_comparison(
        self,
        model: str,
        scores: dict[str, Any],
        config: dict[str, Any],
        chart: Path,
        started: float,
    ) -> str:
        """A file's step is its place in the table."""
        table = pd.DataFrame([{"file": name, **flatten(own)} for name, own in scores.items()])
        numbers = table.select_dtypes("number").to_dict("records")
        series = [(k, float(v), step) for step, row in enumerate(numbers) for k, v in row.items()]
        name = f"{Path(model).name}: {len(scores)} files compared"
        with (
            self._client(_NOT_LOGGED) as (client, experiment),
            self._new_run(client, experiment, name, int(started * 1000)) as run_id,
        ):
            _log_batch(
                client, run_id, series, {key: config[key] for key in ("model", "data", "seed")}
            )
            client.log_table(run_id, table, "comparison.json")
            client.log_artifact(run_id, str(chart))
            client.set_terminated(run_id)
        return run_id

    def log_failure(self, job: int, overrides: Sequence[str], reason: str) -> str:
        """A job of a multirun that ended with no result."""
        settings = dict(word.lstrip("+").partition("=")[::2] for word in overrides)
        with (
            self._client("The failed jobs are not logged.") as (client, experiment),
            self._new_run(client, experiment, f"job {job}", tags={_NOTE: reason[:4000]}) as run_id,
        ):
            _log_batch(client, run_id, [], settings)
            client.set_terminated(run_id, "FAILED")
        return run_id

    def log_multirun(self, children: Sequence[str], table: pd.DataFrame, chart: Path | None) -> str:
        with self._client(_NOT_LOGGED) as (client, experiment):
            started = min(client.get_run(child).info.start_time for child in children)
            with self._new_run(
                client, experiment, f"sweep of {len(table)} jobs", started
            ) as run_id:
                client.log_table(run_id, table, "comparison.json")
                if chart:
                    client.log_artifact(run_id, str(chart))
                for child in children:
                    client.set_tag(child, "mlflow.parentRunId", run_id)
                passed = (table.status == "ok").all()
                client.set_terminated(run_id, "FINISHED" if passed else "FAILED")
        return run_id

    def log_curve(
        self, name: str, config: dict[str, Any], curve: Sequence[dict[str, float]]
    ) -> str:
        """A training run: each point's figures at its `step`."""
        series = [
            (key, float(value), int(point["step"]))
            for point in curve
            for key, value in point.items()
            if key != "step"
        ]
        with (
            self._client("The figures above are not logged.") as (client, experiment),
            self._new_run(client, experiment, name) as run_id,
        ):
            _log_batch(client, run_id, series, config)
            client.set_terminated(run_id)
        return run_id

    def download(self, run_id: str, names: Sequence[str], folder: Path) -> None:
        remedy = "Check the id, and that `store` or MLFLOW_TRACKING_URI is the one that it used."
        folder.mkdir(parents=True, exist_ok=True)
        with self._client(remedy, _BRIEF) as (client, _):
            for name in names:
                client.download_artifacts(run_id, name, str(folder))

    @contextlib.contextmanager
    def _client(
        self, outcome: str, patience: dict[str, str] = _PATIENT
    ) -> Iterator[tuple[Any, str]]:
        """A client and the experiment's id. First runs race to set both up, so all take turns.

        `outcome` tells the user what a failure means for them.
        """
        from mlflow import MlflowClient
        from mlflow.store.db import utils

        utils.MAX_RETRY_COUNT = 3  # of connecting to a database; its own 10 take 100 seconds
        self._store.mkdir(parents=True, exist_ok=True)
        with FileLock(self._store / "mlflow.lock"), _default_environment(patience):
            try:
                if not self._own_uri:
                    _create_database(self._database)
                client = MlflowClient(self.uri)
                self._close_killed_run(client)
                yield client, self._experiment_id(client)
            except UserError as error:
                raise UserError(f"{error} {outcome}") from None
            except Exception as error:  # of MLflow, or of a database's or storage's own library
                remedy = "Check the server that MLFLOW_TRACKING_URI names, or unset the variable."
                if not self._own_uri:
                    remedy = f"If {self._database} is damaged, rename it to start a new history."
                raise UserError(
                    f"MLflow failed: {self._reason(error)}\n{outcome} {remedy}"
                ) from None

    @contextlib.contextmanager
    def _new_run(
        self,
        client: Any,
        experiment: str,
        name: str,
        started_ms: int | None = None,
        tags: dict[str, str] | None = None,
    ) -> Iterator[str]:
        """A run that cannot be logged whole is deleted, if MLflow still answers."""
        # The record comes before the run has an id, so that no kill can fall between the two.
        writer = uuid.uuid4().hex
        write_json(self._open_run, {"experiment": experiment, "writer": writer})
        tags = {**(tags or {}), _WRITER: writer}
        run_id = client.create_run(experiment, started_ms, tags, name).info.run_id
        try:
            yield run_id
        except BaseException:
            with contextlib.suppress(Exception):
                client.delete_run(run_id)
            raise
        self._open_run.unlink()

    def _close_killed_run(self, client: Any) -> None:
        """Runs are logged under the store's lock, so one that is open now has lost its process."""
        if not self._open_run.exists():
            return
        record = read_json(self._open_run)
        query = f"tags.`{_WRITER}` = '{record['writer']}' and attributes.status = 'RUNNING'"
        for run in client.search_runs([record["experiment"]], query):
            client.set_tag(run.info.run_id, _NOTE, _KILLED)
            client.set_terminated(run.info.run_id, "KILLED")
        self._open_run.unlink()

    def _experiment_id(self, client: Any) -> str:
        experiment = client.get_experiment_by_name(self._experiment)
        if experiment is None:
            served = urlsplit(self.uri).scheme in ("http", "https", "databricks", "")
            place = None if served else (self._store / "mlflow-artifacts").as_uri()
            return client.create_experiment(self._experiment, place, _EXPERIMENT_TAGS)
        if experiment.lifecycle_stage == "deleted":
            restore = [_program(), "experiments", "restore", "-x", experiment.experiment_id]
            where = ""
            if not self._own_uri and os.name == "nt":
                where = f", after setting MLFLOW_TRACKING_URI to {self.uri}"
            elif not self._own_uri:
                restore = ["env", f"MLFLOW_TRACKING_URI={self.uri}", *restore]
            raise UserError(
                f"The MLflow experiment {self._experiment} was deleted. Set another experiment's "
                f"name, or restore it with `{shell_command(restore)}`{where}."
            )
        return experiment.experiment_id

    def _reason(self, error: Exception) -> str:
        reason = str(error)
        if password := urlsplit(self.uri).password:
            reason = reason.replace(f":{password}@", ":***@")
        return reason[:400] or type(error).__name__


def _program() -> str:
    """The environment may not be active, so name its own `mlflow`."""
    beside = Path(sys.executable).with_name("mlflow")
    return "mlflow" if shutil.which("mlflow") == str(beside) or not beside.exists() else str(beside)


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + quote(path.as_posix(), "/: =")  # SQLAlchemy reads it as part of a URL


def _create_database(path: Path) -> None:
    """MLflow cannot finish a database whose making was cut short, so it is made aside."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    if path.exists():
        if not _is_unfinished(path):
            return
        log.warning(f"{path} was never finished and holds no history, so it is made again.")
    with atomic(path) as scratch:
        artifacts = path.with_name("mlflow-artifacts").as_uri()
        SqlAlchemyStore(_sqlite_uri(scratch), artifacts).engine.dispose()


def _is_unfinished(path: Path) -> bool:
    """MLflow's last step in making a database is to add the default experiment."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        tables = [row[0] for row in database.execute("SELECT tbl_name FROM sqlite_master")]
        # A migration moves a table's rows through a copy.
        own = {"experiments", "_alembic_tmp_experiments"}.intersection(tables)
        if tables and not own:  # it is not MLflow's
            return False
        return not any(database.execute(f"SELECT 1 FROM {table}").fetchone() for table in own)


@contextlib.contextmanager
def _default_environment(defaults: dict[str, str]) -> Iterator[None]:
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


def _log_batch(client: Any, run_id: str, series: Iterable[Point], config: dict[str, Any]) -> None:
    from mlflow.entities import Metric, Param

    now_ms = int(time.time() * 1000)
    metrics = [Metric(metric_name(name), value, now_ms, step) for name, value, step in series]
    params = [Param(metric_name(name), _short(value)) for name, value in flatten(config).items()]
    client.log_batch(run_id, metrics, params)


def _series(findings: Findings) -> Iterator[Point]:
    """A layer's step is its block, so MLflow charts it by depth."""
    for name, value in findings.scalars().items():
        yield name, float(value), 0
    for stage, seconds in findings.seconds.items():
        yield f"seconds/{stage}", seconds, 0
    for tokens, kl in findings.curve:
        yield "learning/kl", kl, tokens
    layers = findings.layers
    for row in pd.concat([findings.by_block(), layers[layers.block.isna()]]).to_dict("records"):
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
