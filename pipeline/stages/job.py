"""One job from config to output folder. The heavy imports wait until the model has been found."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config import Config
from pipeline.console import log
from pipeline.errors import GateError
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.stages.unchanged import Memo

if TYPE_CHECKING:
    from pipeline.stages.inputs import Inputs

Receipt = dict[str, Any]  # a finished job's MLflow run id and metrics


def find_model(config: Config) -> Checkpoint:
    assert config.model.path
    return find_checkpoint(config.model.path, config.model.revision)


def check_tracking(config: Config) -> None:
    from pipeline.report.tracking import Tracker

    Tracker(Path(config.store), config.tracking.experiment).check()


def prepare(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> "Inputs":
    """Refuse what cannot work, and say what will not be as asked, before the heavy work."""
    from pipeline.allocate.journals import database
    from pipeline.stages import checks, cluster, output, tasks
    from pipeline.stages.inputs import open_inputs

    inputs = open_inputs(config, checkpoint, sharers)
    log.info(inputs.splits.description)
    if config.dry_run:
        print(checks.describe(inputs))
        checks.check_settings(inputs)
        return inputs
    checks.check_memory(inputs, sharers)
    checks.check_settings(inputs)
    checks.check_disk(inputs)
    for place in checkpoint.places:
        output.check(config, place, inputs.target.files)
    tasks.check(config.evaluate, inputs.model)
    if config.cluster.address:
        cluster.check(config)
    if url := config.cluster.studies:
        database(url, inputs.store.root)
    for note in inputs.notes:
        log.warning(note)
    return inputs


def run_job(config: Config, sharers: int = 1, receipt: Receipt | None = None) -> None:
    """`sharers` jobs run on this machine at once. `receipt` is filled in even if the gate fails."""
    started, repeated = time.time(), None
    if config.repeat:
        from pipeline.stages.repeat import Repeat

        repeated = Repeat(config)
        config = repeated.config
    checkpoint = find_model(config)
    memo = Memo(config, checkpoint)
    if receipt is None and not repeated and (saved := memo.recall()):
        log.info("Nothing has changed since this run, so its output stands.")
        for note in saved["metrics"]["notes"]:
            log.warning(note)
        print(saved["printed"], flush=True)
        enforce_gate(saved["metrics"], config.output)
        return
    if config.stop_after == "evaluate" and not config.dry_run:
        check_tracking(config)
    inputs = prepare(config, checkpoint, sharers)
    if config.dry_run:
        return
    from pipeline.stages import chain, output
    from pipeline.stages.inputs import data_sha256

    if repeated:
        repeated.check_data(data_sha256(inputs.data, inputs.store, inputs.splits.picture_files))
    results = chain.run_stages(inputs, config.stop_after)
    if config.stop_after != "evaluate":
        output.publish(inputs, results, config.stop_after, {})
        log.info(f"Stopped after {config.stop_after}. Results are in {config.output}")
        return
    findings, table = output.conclude(inputs, results)
    receipt = {} if receipt is None else receipt
    receipt["metrics"] = findings.metrics
    receipt["run_id"], pointer = output.track(config, findings, started)
    # Only now, so that a rerun can log it.
    memo.keep(f"{table}\n{pointer}", findings.metrics, inputs.splits.picture_files)
    enforce_gate(findings.metrics, config.output)
    if repeated:
        repeated.check_result(findings.metrics)


def enforce_gate(metrics: dict[str, Any], folder: str) -> None:
    if breaches := metrics["gate"]["breaches"]:
        raise GateError(
            f"The result fails the quality gate: {'; '.join(breaches)}. It is in {folder}, marked "
            "as failed. Loosen the limit, raise the budget, or raise data.search_samples."
        )
