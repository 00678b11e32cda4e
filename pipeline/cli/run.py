"""One job from config to output folder. The heavy imports wait until the model has been found."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.overrides import command_for
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.stages.config import Config
from pipeline.stages.multirun import Receipt
from pipeline.stages.publication import REPORT
from pipeline.stages.unchanged import Memo
from pipeline.support.console import log
from pipeline.support.errors import GateError, UserError
from pipeline.support.notes import log_notes, notes_from_json

if TYPE_CHECKING:
    from pipeline.engine.job import Job


def find_model(config: Config) -> Checkpoint:
    assert config.model.path
    return find_checkpoint(config.model.path, config.model.revision, headers_only=config.dry_run)


def check_tracking(config: Config) -> None:
    from pipeline.report.tracking import Tracker

    Tracker(Path(config.store), config.tracking.experiment).check()


def prepare(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> "Job":
    """Refuse what cannot work, and say what will not be as asked."""
    from pipeline.allocate.journals import database
    from pipeline.engine.job import check_evaluation, check_reach
    from pipeline.stages import checks, cluster, output
    from pipeline.stages.inputs import file_data, job_of

    job = job_of(config, checkpoint, sharers)
    splits = file_data(job).splits
    log.info(splits.description)
    if config.dry_run:
        print(f"{splits.example}\n{checks.describe(job)}".strip())
        check_reach(job)
        return job
    checks.check_memory(job, sharers)
    check_reach(job)
    checks.check_disk(config, job)
    output.check(config, job)
    check_evaluation(job)
    if config.cluster.address:
        cluster.check(config)
    if url := config.cluster.studies:
        database(url, job.cache.root)
    log_notes(job.notes)
    return job


def run_job(config: Config, sharers: int = 1, receipt: Receipt | None = None) -> None:
    """`sharers` jobs run on this machine at once. `receipt` is filled in even if the gate fails."""
    started, repeated = time.time(), None
    if config.repeat:
        from pipeline.stages.repeat import Repeat

        repeated = Repeat(config)
        config = repeated.config
    if receipt is not None and config.lists_sizes:
        raise UserError(
            f"A sweep takes no list in {config.listed_key}. Leave out -m, or the brackets."
        )
    checkpoint = find_model(config)
    memo = Memo(config, checkpoint)
    if receipt is None and not repeated and (saved := memo.recall()):
        log.info("Nothing has changed since this run, so its output stands.")
        log_notes(notes_from_json(saved["notes"]))
        print(saved["printed"], flush=True)
        enforce_gate(saved["metrics"])
        return
    if config.stop_after == "evaluate" and not config.dry_run:
        check_tracking(config)
    job = prepare(config, checkpoint, sharers)
    if config.dry_run:
        return
    from pipeline.engine.chain import run_chain
    from pipeline.stages import output
    from pipeline.stages.inputs import data_sha256, file_data

    if repeated:
        repeated.check_data(data_sha256(job))
    results = run_chain(job, config.stop_after)
    if config.stop_after != "evaluate":
        folder = output.publish_unfinished(config, results[0])
        log.info(f"Stopped after {config.stop_after}. Results are in {folder}")
        return
    everything, folder, table = output.conclude(config, results, command_for)
    metrics, receipt = [own.metrics for own in everything], {} if receipt is None else receipt
    receipt |= {"metrics": metrics[0], "report": str(folder / REPORT)}
    receipt["run_id"], pointer = output.track(config, everything, started)
    # Only now, so that a rerun can log it.
    memo.keep(f"{table}\n{pointer}", metrics, file_data(job).splits.picture_files)
    enforce_gate(metrics)
    if repeated:
        repeated.check_result(metrics[0])


def enforce_gate(metrics: list[dict[str, Any]]) -> None:
    """For each size."""
    if breaches := [breach for own in metrics for breach in own["gate"]["breaches"]]:
        raise GateError(
            f"The result fails the quality gate: {'; '.join(breaches)}. It is marked as failed, "
            "and has replaced no earlier model. Loosen the limit, raise the budget, or raise "
            "data.search_samples."
        )
