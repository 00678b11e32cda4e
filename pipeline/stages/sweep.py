"""`python -m pipeline -m`: each job's own output and share, and the comparison at the end.

Jobs may run in other processes, so each leaves a receipt in a folder that the command made.
"""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline import manifest
from pipeline.config import Config
from pipeline.console import log
from pipeline.errors import exit_code_of
from pipeline.files import read_json, write_json
from pipeline.machine import cores
from pipeline.stages import cluster
from pipeline.stages.job import Receipt

FOLDER_VARIABLE = "BITBUDGET_SWEEP_FOLDER"
_COMPARISON = "comparison.html"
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
    receipt: Receipt = {"overrides": overrides, "output": own["output"], "store": config.store}
    receipt["experiment"] = config.tracking.experiment
    log.info(f"job {number}: {' '.join(overrides)}")
    folder, config = Path(config.output), config.model_copy(update=own)
    try:
        if config.stop_after == "evaluate" and not config.dry_run:
            manifest.check(folder, _COMPARISON, [_COMPARISON])
        if config.cluster.address:
            cluster.check(config)
            assert config.threads
            _on_cluster[number] = cluster.submit(config, config.threads, _remote, run_job, receipt)
        else:
            run_job(config, sharers, receipt)
    finally:
        write_json(_receipt(number), receipt)


def _remote(
    config: Config, run_job: Callable[..., None], receipt: Receipt
) -> tuple[Receipt, int, str]:
    """Also returns the exit code, and what the job had to say."""
    with contextlib.redirect_stderr(io.StringIO()) as said:
        code = exit_code_of(lambda: run_job(config, 1, receipt))
    return receipt, code, said.getvalue()


def record_exit(number: int, code: int) -> None:
    receipt = read_json(_receipt(number)) if _receipt(number).exists() else {}
    write_json(_receipt(number), receipt | {"job": number, "exit_code": code})


def conclude(folder: Path) -> None:
    """Compare the jobs under one MLflow parent. A failed job fails the sweep, after the rest."""
    outcomes = cluster.gather(list(_on_cluster.values()), "jobs") if _on_cluster else []
    for number, (receipt, code, said) in zip(_on_cluster, outcomes, strict=True):
        log.info(f"job {number}:\n{said.strip()}")
        write_json(_receipt(number), receipt)
        record_exit(number, code)
    receipts = sorted(map(read_json, folder.glob("*.json")), key=lambda receipt: receipt["job"])
    if finished := [receipt for receipt in receipts if "metrics" in receipt]:
        _compare(receipts, finished[0])
    if failed := [receipt for receipt in receipts if receipt["exit_code"]]:
        jobs = ", ".join(f"job {receipt['job']}" for receipt in failed)
        log.error(f"{len(failed)} of {len(receipts)} jobs failed: {jobs}. The reasons are above.")
        sys.exit(failed[0]["exit_code"])


def _receipt(number: int) -> Path:
    return Path(os.environ[FOLDER_VARIABLE]) / f"{number}.json"


def _compare(receipts: list[Receipt], first: Receipt) -> None:
    from pipeline.report import comparison
    from pipeline.report.tracking import Tracker

    table = comparison.table(receipts)
    path = Path(first["output"]).parent / _COMPARISON
    manifest.write_text(path, comparison.render(table))
    print(f"\n{table.to_string(index=False, na_rep='')}\n\nComparison: {path}", flush=True)
    tracker = Tracker(Path(first["store"]), first["experiment"])
    logged = [receipt for receipt in receipts if "run_id" in receipt]
    if children := [receipt["run_id"] for receipt in logged if receipt["store"] == first["store"]]:
        print(f"MLflow run {tracker.log_sweep(children, table, path)}. {tracker.how_to_open()}")
