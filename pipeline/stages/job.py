"""One job from config to output folder. The heavy imports wait until the model has been found."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.config import Config
from pipeline.console import log
from pipeline.errors import GateError, UserError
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


def prepare(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> list["Inputs"]:
    """One for each size. Refuse what cannot work, and say what will not be as asked."""
    from pipeline.allocate.journals import database
    from pipeline.stages import checks, cluster, family, output, tasks
    from pipeline.stages.inputs import open_inputs, target_options
    from pipeline.targets.foreign import open_beside

    inputs = open_inputs(config.members()[-1], checkpoint, sharers)
    members = [inputs.for_member(member) for member in config.members()]
    log.info(inputs.splits.description)
    if config.dry_run:
        print(checks.describe(inputs))
        checks.check_settings(members[0])
        return members
    checks.check_memory(inputs, sharers)
    checks.check_settings(members[0])
    checks.check_disk(members)
    for place in checkpoint.places:
        output.check_places(config, place, inputs.target.file)
    if config.is_family:
        family.check(inputs)
    else:
        output.check(inputs)
    if inputs.like:
        open_beside(inputs.model, inputs.like, target_options(inputs))
    tasks.check(config.evaluate, inputs.model)
    if config.cluster.address:
        cluster.check(config)
    if url := config.cluster.studies:
        database(url, inputs.store.root)
    for note in inputs.notes:
        log.warning(note)
    return members


def run_job(config: Config, sharers: int = 1, receipt: Receipt | None = None) -> None:
    """`sharers` jobs run on this machine at once. `receipt` is filled in even if the gate fails."""
    started, repeated = time.time(), None
    if config.repeat:
        from pipeline.stages.repeat import Repeat

        repeated = Repeat(config)
        config = repeated.config
    if receipt is not None and config.is_family:
        raise UserError("A sweep takes no list in objective.bits. Leave out -m, or the brackets.")
    checkpoint = find_model(config)
    memo = Memo(config, checkpoint)
    if receipt is None and not repeated and (saved := memo.recall()):
        log.info("Nothing has changed since this run, so its output stands.")
        for note in dict.fromkeys(note for own in saved["metrics"] for note in own["notes"]):
            log.warning(note)
        print(saved["printed"], flush=True)
        enforce_gate(saved["metrics"], config.output)
        return
    if config.stop_after == "evaluate" and not config.dry_run:
        check_tracking(config)
    members = prepare(config, checkpoint, sharers)
    if config.dry_run:
        return
    from pipeline.stages import family, output
    from pipeline.stages.inputs import data_sha256

    inputs = members[0]
    if repeated:
        repeated.check_data(data_sha256(inputs.data, inputs.store, inputs.splits.picture_files))
    results = family.run_stages(members, config.stop_after)
    if config.stop_after != "evaluate":
        output.publish(inputs, results[0], config.stop_after, {})
        log.info(f"Stopped after {config.stop_after}. Results are in {config.output}")
        return
    everything, table = family.conclude(config, members, results)
    metrics, receipt = [own.metrics for own in everything], {} if receipt is None else receipt
    receipt["metrics"] = metrics[0]
    receipt["run_id"], pointer = output.track(config, everything, started)
    # Only now, so that a rerun can log it.
    memo.keep(f"{table}\n{pointer}", metrics, inputs.splits.picture_files)
    enforce_gate(metrics, config.output)
    if repeated:
        repeated.check_result(metrics[0])


def enforce_gate(metrics: list[dict[str, Any]], folder: str) -> None:
    """For each size."""
    if breaches := [breach for own in metrics for breach in own["gate"]["breaches"]]:
        raise GateError(
            f"The result fails the quality gate: {'; '.join(breaches)}. It is in {folder}, marked "
            "as failed. Loosen the limit, raise the budget, or raise data.search_samples."
        )
