"""`python -m pipeline -m`: each job's own output and share, and the comparison at the end.

Jobs may run in other processes, so each leaves a receipt in a folder that the command made.
"""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.stages import cluster
from pipeline.stages.config import Config
from pipeline.stages.publication import COMPARISON
from pipeline.support import manifest
from pipeline.support.console import log
from pipeline.support.errors import gist, outcome_of
from pipeline.support.files import read_json, write_json
from pipeline.support.machine import cores

Receipt = dict[str, Any]  # a finished job's MLflow run id, metrics and report

FOLDER_VARIABLE = "BITBUDGET_SWEEP_FOLDER"
_on_cluster: dict[int, Any] = {}  # the tasks of the jobs that Ray runs


def run_one(
    config: Config,
    number: int,
    overrides: list[str],
    workers: int,
    run_job: Callable[[Config, int, Receipt], None],
) -> None:
    """`workers` is joblib's `n_jobs`: -1 is one for each core, -2 one fewer."""
    sharers = workers if workers > 0 else max(1, cores() + 1 + workers)
    own = {
        "output": str(Path(config.output) / str(number)),
        "threads": config.threads or max(1, cores() // sharers),
    }
    receipt: Receipt = {"overrides": overrides, "output": own["output"]}
    log.info(f"job {number}: {' '.join(overrides)}")
    folder, config = Path(config.output), config.model_copy(update=own)
    try:
        if config.stop_after == "evaluate" and not config.dry_run:
            receipt |= {"store": config.store, "experiment": config.tracking.experiment}
            manifest.check(folder, COMPARISON, [COMPARISON])
        if config.cluster.address:
            cluster.check(config)
            assert config.threads
            _on_cluster[number] = cluster.submit(config, config.threads, _remote, run_job, receipt)
        else:
            run_job(config, sharers, receipt)
    finally:
        write_json(_receipt(number), receipt)


def job_outcome(work: Callable[[], object]) -> tuple[int, str]:
    """The exit code, and the reason for it. Even a job that hits a bug gets logged."""
    try:
        return outcome_of(work)
    except Exception as error:
        traceback.print_exc()
        return 1, f"{type(error).__name__}: {gist(error)}"


def _remote(
    config: Config, run_job: Callable[..., None], receipt: Receipt
) -> tuple[Receipt, tuple[int, str], str]:
    """Also returns the outcome, and what the job had to say."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        outcome = job_outcome(lambda: run_job(config, 1, receipt))
    return receipt, outcome, said.getvalue()


def record_exit(number: int, overrides: list[str], code: int, reason: str) -> None:
    receipt = read_json(_receipt(number)) if _receipt(number).exists() else {}
    # MLflow gets these, and this one may have been refused for holding a password.
    overrides = [word for word in overrides if "cluster.studies=" not in word]
    receipt |= {"job": number, "overrides": overrides, "exit_code": code, "reason": reason}
    write_json(_receipt(number), receipt)


def conclude(folder: Path) -> None:
    """Compare the jobs under one MLflow parent. A failed job fails the multirun, after the rest."""
    outcomes = cluster.gather(list(_on_cluster.values()), "jobs") if _on_cluster else []
    for number, (receipt, outcome, said) in zip(_on_cluster, outcomes, strict=True):
        log.info(f"job {number}:\n{said.strip()}")
        write_json(_receipt(number), receipt)
        record_exit(number, receipt["overrides"], *outcome)
    receipts = sorted(map(read_json, folder.glob("*.json")), key=lambda receipt: receipt["job"])
    finished = [receipt for receipt in receipts if "metrics" in receipt]
    if tracked := finished or [receipt for receipt in receipts if "store" in receipt]:
        _compare(receipts, tracked[0])
    if failed := [receipt for receipt in receipts if receipt["exit_code"]]:
        jobs = ", ".join(f"job {receipt['job']}" for receipt in failed)
        log.error(f"{len(failed)} of {len(receipts)} jobs failed: {jobs}. The reasons are above.")
        sys.exit(failed[0]["exit_code"])


def _receipt(number: int) -> Path:
    return Path(os.environ[FOLDER_VARIABLE]) / f"{number}.json"


def _compare(receipts: list[Receipt], first: Receipt) -> None:
    from pipeline.report import comparison
    from pipeline.report.tracking import Tracker

    table, path = comparison.table(receipts), None
    if "metrics" in first:
        path = Path(first["output"]).parent / COMPARISON
        manifest.write_text(path, comparison.render(receipts, path.parent))
        print(f"\n{table.to_string(index=False, na_rep='')}\n\nComparison: {path}", flush=True)
    tracker, children = Tracker(Path(first["store"]), first["experiment"]), []
    for job in receipts:
        if "run_id" in job and job["store"] == first["store"]:
            children.append(job["run_id"])
        elif "run_id" not in job and job["exit_code"]:
            children.append(tracker.log_failure(job["job"], job["overrides"], job["reason"]))
    if children:
        print(f"MLflow run {tracker.log_multirun(children, table, path)}. {tracker.how_to_open()}")
