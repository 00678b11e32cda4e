"""One job from config to output folder. The heavy imports wait until the model has been found."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config import Config
from pipeline.console import log
from pipeline.errors import GateError
from pipeline.machine import cores
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.stages.unchanged import Memo

if TYPE_CHECKING:
    from pipeline.stages.run import Run

Receipt = dict[str, Any]  # a finished job's MLflow run id and metrics


def _find_model(config: Config) -> Checkpoint:
    assert config.model.path
    return find_checkpoint(config.model.path, config.model.revision)


def open_run(config: Config, checkpoint: Checkpoint | None = None, sharers: int = 1) -> "Run":
    """Also sets the process's threads, device and spilling. `sharers` jobs share the memory."""
    checkpoint = checkpoint or _find_model(config)
    from pipeline import memory
    from pipeline.algorithms import devices
    from pipeline.algorithms.linalg import use_threads
    from pipeline.stages import estimates
    from pipeline.stages.run import Run

    use_threads(threads := min(config.threads or cores(), cores()))
    devices.use(devices.choose(config.device))
    run, limit = Run(config, checkpoint, threads), estimates.memory_limit(config) // sharers
    run.streamed = estimates.must_stream(run, limit)
    memory.spill_to(run.store.root if run.streamed else None, limit)
    return run


def check_tracking(config: Config) -> None:
    from pipeline.report.tracking import Tracker

    Tracker(Path(config.store), config.tracking.experiment).check()


def prepare(run: "Run", sharers: int = 1) -> None:
    """Refuse what cannot work, and say what will not be as asked, before the heavy work."""
    from pipeline.stages import cluster, estimates, output, tasks

    run.check()
    output.check(run)
    tasks.check(run)
    estimates.check_memory(run, sharers)
    estimates.check_disk(run)
    if run.config.cluster.address:
        cluster.check(run.config)
    if url := run.config.cluster.studies:
        from pipeline.allocate.journals import database

        database(url, run.store.root)
    for note in run.notes:
        log.warning(note)


def run_job(config: Config, sharers: int = 1, receipt: Receipt | None = None) -> None:
    """`sharers` jobs run on this machine at once. `receipt` is filled in even if the gate fails."""
    started, repeated = time.time(), None
    if config.repeat:
        from pipeline.stages.repeat import Repeat

        repeated = Repeat(config)
        config = repeated.config
    checkpoint = _find_model(config)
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
    run = open_run(config, checkpoint, sharers)
    from pipeline.stages import chain, dry_run, output

    if config.dry_run:
        print(dry_run.describe(run))
        run.check()
        return
    prepare(run, sharers)
    if repeated:
        repeated.check_inputs(run)
    seconds = chain.advance(run, config.stop_after)
    if config.stop_after != "evaluate":
        output.write_partial(run, config.stop_after)
        return
    findings, table = output.conclude(run, seconds)
    receipt = {} if receipt is None else receipt
    receipt["metrics"] = findings.metrics
    receipt["run_id"], pointer = output.track(run, findings, started)
    memo.keep(f"{table}\n{pointer}", findings.metrics)  # only now, so that a rerun can log it
    enforce_gate(findings.metrics, config.output)
    if repeated:
        repeated.check_result(findings.metrics)


def enforce_gate(metrics: dict[str, Any], folder: str) -> None:
    if breaches := metrics["gate"]["breaches"]:
        raise GateError(
            f"The result fails the quality gate: {'; '.join(breaches)}. It is in {folder}, marked "
            "as failed. Loosen the limit, raise the budget, or raise data.search_samples."
        )
