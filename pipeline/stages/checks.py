"""Before the work: will the run fit its limits and this machine? A dry run only says so."""

import shutil
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from pipeline.algorithms.linalg import using_threads
from pipeline.engine import estimates
from pipeline.engine.job import Job
from pipeline.engine.probe import measure_costs
from pipeline.engine.training import room_bytes
from pipeline.stages.config import Config
from pipeline.support.console import log, megabytes
from pipeline.support.errors import MachineError, UserError
from pipeline.support.files import size_bytes
from pipeline.support.sizes import DEFAULT_BITS

_LEAST_STORE_LIMIT = 5_000_000_000


def check_memory(job: Job, sharers: int) -> None:
    """A stated limit is enforced. The machine's own memory only earns a warning."""
    limit, share = job.options.memory.limit, job.placement.memory_bytes
    if (needed := estimates.memory_bytes(job.model, job.work, job.placement.streamed)) <= share:
        return
    whose = "memory.limit allows" if limit else "this machine has free"
    each = f" for each of {sharers} jobs" if sharers > 1 else ""
    problem = f"The run needs about {megabytes(needed)}, and {whose} {megabytes(share)}{each}."
    if limit:
        raise UserError(f"{problem} Raise the limit, or run fewer jobs at once.")
    log.warning(problem)


def check_disk(config: Config, job: Job) -> None:
    if config.sensitivity.table and config.stop_after in ("sensitivity", "search"):
        return
    others = sum(3 * (size.limits.max_bytes or 0) for size in job.sizes()[:-1])
    if (needed := _disk_bytes(job) + others) > (free := _free_bytes(job.cache.root)):
        raise MachineError(
            f"The run needs about {megabytes(needed)} more disk, and {config.store} has "
            f"{megabytes(free)} free. Choose another `store`, or `bitbudget store prune`."
        )


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _disk_bytes(job: Job) -> int:
    largest = job.choices.reach()[1]
    file = min(job.limits.max_bytes or largest, largest)
    state = room_bytes(job, job.model) * job.work.learns  # saved twice over, but without gradients
    timed = job.model.size_bytes * job.measures_speed  # the original, in the target's format
    return estimates.disk_bytes(job.model, job.work, job.placement.streamed, file) + state + timed


def hessian_limit(config: Config, job: Job) -> int:
    """`store.limit`. Its default gives way where the disk is short, since Hessians are a cache."""
    if (limit := config.store_limit) is not None:
        return limit
    held = size_bytes(job.cache.root / "hessians")
    spare = _free_bytes(job.cache.root) + held - _disk_bytes(job)
    return min(max(2 * job.model.size_bytes, _LEAST_STORE_LIMIT), max(spare, 0))


def _by_memory(job: Job) -> list[Job]:
    """Of the listed sizes, the largest for each memory."""
    return list({size.limits.memory.setting: size for size in job.sizes()}.values())


def _what_fits(job: Job) -> list[str]:
    """For each type of cache, the device's shares and the bits a weight that are left."""
    memory, target, smallest = job.limits.memory, job.target, job.choices.smallest_plan()
    if not memory.device_bytes:
        return []
    least, largest = job.choices.reach()
    most, rows = min(largest, job.limits.max_bytes or largest), []

    def bits(size: int) -> str:
        return f"{8 * min(size, most) / job.model.parameters:.2f}" if size >= least else "none fit"

    for cache in memory.caches:
        device = memory.usual(target, smallest, cache).device
        spare = min(memory.device_bytes - device.total, most - least)
        shares = vars(device) | {"weights": max(device.weights + spare, 0)}
        row = {"cache type": cache}
        row |= {k: f"{megabytes(n)} ({n / memory.device_bytes:.0%})" for k, n in shares.items()}
        row["bits a weight"] = bits(least + spare)
        if memory.host_bytes:
            is_short = memory.lacking(target, smallest, cache)
            row["with the host"] = bits(0 if is_short else memory.room(target, smallest, cache))
        rows.append(row)
    title = f"What fits in {memory.setting}, with {memory.context:,} tokens of context:"
    return ["", title, pd.DataFrame(rows).to_string(index=False), ""]


def describe(job: Job) -> str:
    """What a run would do."""
    model, work, choices, placement = job.model, job.work, job.choices, job.placement
    alike = Counter(
        (layer.kind, f"{layer.rows} x {layer.cols}", " ".join(s.name for s in unit.schemes))
        for unit in choices.units
        for layer in unit.layers
    )
    rows = [(kind, count, shape) for (kind, shape, _), count in alike.items()]
    table = pd.DataFrame(rows, columns=["layer", "count", "shape"])
    head, *body = table.to_string(index=False).split("\n")

    def size(count: int) -> str:
        return f"{count:,} bytes ({8 * count / model.parameters:.2f} bits a weight)"

    (smallest, largest), budget = choices.reach(), job.limits.max_bytes
    keeps, disk = estimates.kept_bytes(model, work) <= job.hessian_bytes, _disk_bytes(job)
    if keeps:
        disk += estimates.kept_bytes(model, work)
    usual = min(job.target.defaults(), key=lambda scheme: abs(scheme.bits - DEFAULT_BITS))
    started = time.process_time()  # what this process took to get here, a run takes too
    with using_threads(placement.threads):
        costs = measure_costs(model, placement, usual.weights)
    floats = [unit for unit in choices.units if all(s.is_float for s in unit.schemes)]
    skipped = {layer for unit in floats for layer in unit.layers}
    seconds = started + estimates.seconds(model, work, costs, keeps, skipped)
    return "\n".join(
        [
            f"{model.name}: {model.parameters:,} parameters in {megabytes(model.size_bytes)}, "
            f"for target={job.target.name}",
            "",
            f"{head}  legal schemes",
            *(f"{line}  {names}" for line, (_, _, names) in zip(body, alike, strict=True)),
            "",
            *(f"Note: {note}" for note in job.notes),
            f"Reachable: {size(smallest)} to {size(largest)}",
            f"Budget:    {'none' if budget is None else size(budget)}",
            *(line for own in _by_memory(job) for line in _what_fits(own)),
            "Estimates for a cold run: "
            f"{seconds / 60:.1f} minutes, "
            f"{megabytes(estimates.memory_bytes(model, work, placement.streamed))} of memory, "
            f"{megabytes(disk)} of disk",
        ]
    )
