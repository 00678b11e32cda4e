"""What the user has fixed beforehand: the limits, and any saved plan or table."""

import math
from pathlib import Path

from pipeline.allocate.choices import Choices, check_assignment
from pipeline.allocate.hardware import Hardware
from pipeline.allocate.limits import Limits, size_limits
from pipeline.allocate.plan import Assignment, Plan
from pipeline.allocate.table import Table
from pipeline.engine.options import Options
from pipeline.models.model import Model
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError
from pipeline.support.sizes import DEFAULT_BITS
from pipeline.targets.base import Target
from pipeline.targets.foreign import weight_files


def limits_of(options: Options, choices: Choices, like: Path | None) -> Limits:
    objective, hardware, target = options.objective, options.hardware, choices.target
    model, bits = target.source, objective.bits
    max_bytes, ratio = objective.max_bytes, objective.ratio
    # Each size has its own limits.
    assert not (isinstance(bits, list) or isinstance(max_bytes, list) or isinstance(ratio, list))
    if not options.search.plan and not objective.is_set:
        bits = DEFAULT_BITS
    sizes = size_limits(choices, max_bytes, ratio, bits)
    if like:
        sizes[f"objective.like={like.name}"] = sum(f.stat().st_size for f in weight_files(like))
    if objective.max_perplexity_rise and not model.task.writes_text:
        raise UserError("This model has no perplexity. Use objective.max_kl.")
    if objective.memory_mb and not target.stays_packed:
        raise UserError(
            "objective.memory_mb cannot be met by shrinking the file: transformers expands "
            "the weights when it runs them. Use target=vllm or target=native."
        )
    memories = {"objective": objective.memory_mb, "hardware": hardware and hardware.memory_mb}
    for section, memory_mb in memories.items():
        if not isinstance(memory_mb, float):
            continue
        setting = f"{section}.memory_mb={memory_mb:g} at objective.context={objective.context}"
        room = math.floor(memory_mb * 1e6) - target.memory_bytes(0, objective.context)
        if target.stays_packed:
            sizes[setting] = room
        elif room < 0:
            raise UserError(
                f"transformers expands the weights to {megabytes(model.size_bytes)}, which is "
                f"past {setting}. Use target=vllm or target=native."
            )
    return Limits(sizes, objective.max_kl, objective.max_perplexity_rise, objective.cost_weight)


def saved_plan(path: str, target: Target, hardware: Hardware | None) -> Assignment:
    plan, model = Plan.load(Path(path)), target.source
    _refuse_another_model(plan, path, model)
    # A plan may list as untouched a matrix that is now a layer, or the other way round.
    schemes = {k: s for k, s in plan.layers.items() if f"{k}.weight" not in model.untouched}
    schemes |= {x.name: x.original for x in model.layers if x.parameter in plan.untouched}
    try:
        check_assignment(target, schemes, path)
    except UserError:
        if plan.target != target.name:
            raise UserError(f"{path} is a plan for target={plan.target}. Set that.") from None
        raise
    untouched = target.untouched()
    edited = any(untouched.get(name, s) != s for name, s in plan.untouched.items())
    if edited and plan.target == target.name:
        raise UserError(f"In {path}, only `layers` can be edited. Restore `untouched`.")
    for layer in model.layers:
        scheme = schemes[layer.name]
        if hardware and scheme != layer.original and not hardware.runs(scheme):
            raise UserError(f"{hardware.name} does not run {scheme.name}, which {path} uses.")
    return {layer.name: schemes[layer.name] for layer in model.layers}


def saved_table(path: str, model: Model) -> Table:
    _refuse_another_model(table := Table.load(Path(path)), path, model)
    return table


def _refuse_another_model(saved: Plan | Table, path: str, model: Model) -> None:
    if saved.weights_id != model.weights_id:
        raise UserError(
            f"{path} was made for another model ({saved.model}): its weights differ from "
            f"those of {model.name}. Give that model, or leave the file out."
        )
