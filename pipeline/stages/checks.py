"""Before the work: will the run fit its limits and this machine? A dry run only says so."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from pipeline import machine
from pipeline.console import log, megabytes
from pipeline.engine import estimates
from pipeline.engine.probe import measure_costs
from pipeline.engine.splits import lacks_answers
from pipeline.errors import UserError
from pipeline.files import size_bytes
from pipeline.models.cache import cache_bytes
from pipeline.sizes import DEFAULT_BITS
from pipeline.stages.inputs import Inputs

_LEAST_STORE_LIMIT = 5_000_000_000


def check_settings(inputs: Inputs) -> None:
    config, model, target = inputs.config, inputs.model, inputs.target
    given = inputs.search.given
    smallest = target.file_bytes(given) if given else inputs.choices.reach()[0]
    cache = cache_bytes(model, config.objective.context, target.cache_value_bytes)
    inputs.limits.check_reach(smallest, model, cache)
    if not model.streamed:
        return
    remedy = "or raise memory.limit so that it fits"
    if lacks_answers(model, inputs.splits):
        raise UserError(
            "The model is streamed, so it cannot write its own answers. Give data.path with "
            f"answers, {remedy}."
        )
    for key, asked in (
        ("quantize.kv_cache", config.quantize.kv_cache != "none"),
        ("evaluate.tasks", config.evaluate.tasks),
    ):
        if asked:
            raise UserError(f"{key} needs the whole model in memory. Leave it out, {remedy}.")


def check_memory(inputs: Inputs, sharers: int) -> None:
    """A stated limit is enforced. The machine's own memory only earns a warning."""
    limit = inputs.config.memory.limit
    needed = estimates.memory_bytes(inputs.model, inputs.work, inputs.model.streamed)
    if needed <= (share := (limit or machine.available_bytes()) // sharers):
        return
    whose = "memory.limit allows" if limit else "this machine has free"
    each = f" for each of {sharers} jobs" if sharers > 1 else ""
    problem = f"The run needs about {megabytes(needed)}, and {whose} {megabytes(share)}{each}."
    if limit:
        raise UserError(f"{problem} Raise the limit, or run fewer jobs at once.")
    log.warning(problem)


def check_disk(members: Sequence[Inputs]) -> None:
    inputs, config = members[-1], members[-1].config
    others = sum(3 * (member.limits.max_bytes or 0) for member in members[:-1])
    if config.sensitivity.table and config.stop_after in ("sensitivity", "search"):
        return
    if (needed := _disk_bytes(inputs) + others) > (free := _free_bytes(inputs.store.root)):
        raise UserError(
            f"The run needs about {megabytes(needed)} more disk, and {config.store} has "
            f"{megabytes(free)} free. Choose another `store`, or `bitbudget store prune`."
        )


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def _disk_bytes(inputs: Inputs) -> int:
    file = min(inputs.limits.max_bytes or inputs.model.parameters, inputs.choices.reach()[1])
    return estimates.disk_bytes(inputs.model, inputs.work, file)


def hessian_limit(inputs: Inputs) -> int:
    """`store.limit`. Its default gives way where the disk is short, since Hessians are a cache."""
    if (limit := inputs.config.store_limit) is not None:
        return limit
    held = size_bytes(inputs.store.root / "hessians")
    spare = _free_bytes(inputs.store.root) + held - _disk_bytes(inputs)
    return min(max(2 * inputs.model.size_bytes, _LEAST_STORE_LIMIT), max(spare, 0))


def describe(inputs: Inputs) -> str:
    """What a run would do."""
    model, work, choices = inputs.model, inputs.work, inputs.choices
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

    (smallest, largest), budget = choices.reach(), inputs.limits.max_bytes
    keeps, disk = estimates.kept_bytes(model, work) <= hessian_limit(inputs), _disk_bytes(inputs)
    if keeps:
        disk += estimates.kept_bytes(model, work)
    usual = min(inputs.target.defaults(), key=lambda scheme: abs(scheme.bits - DEFAULT_BITS))
    started = time.process_time()  # what this process took to get here, a run takes too
    costs = measure_costs(model, inputs.precision, usual.weights)
    seconds = started + estimates.seconds(model, work, costs, keeps)
    return "\n".join(
        [
            f"{model.name}: {model.parameters:,} parameters in {megabytes(model.size_bytes)}, "
            f"for target={inputs.target.name}",
            "",
            f"{head}  legal schemes",
            *(f"{line}  {names}" for line, (_, _, names) in zip(body, alike, strict=True)),
            "",
            *(f"Note: {note}" for note in inputs.notes),
            f"Reachable: {size(smallest)} to {size(largest)}",
            f"Budget:    {'none' if budget is None else size(budget)}",
            "Estimates for a cold run: "
            f"{seconds / 60:.1f} minutes, "
            f"{megabytes(estimates.memory_bytes(model, work, model.streamed))} of memory, "
            f"{megabytes(disk)} of disk",
        ]
    )
