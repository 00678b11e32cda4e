"""What the user has fixed beforehand: the limits, and any saved plan or table."""

from dataclasses import replace
from pathlib import Path

from pipeline.allocate.choices import Choices, check_assignment
from pipeline.allocate.hardware import PROFILED, Hardware
from pipeline.allocate.limits import Limits, size_limits
from pipeline.allocate.memory import MemoryBudget
from pipeline.allocate.plan import Assignment, Plan
from pipeline.allocate.table import Table
from pipeline.engine.options import Options
from pipeline.models.model import Model
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.support.sizes import DEFAULT_BITS
from pipeline.targets.base import Target
from pipeline.targets.foreign import weight_files
from pipeline.targets.serving import FLOAT_CACHE

# The bits a weight that a model gets even if the card cannot hold them. Experts cost the host
# little time, since a token reads few of them.
_SPILLING_BITS, _SPILLING_EXPERT_BITS = 4, DEFAULT_BITS


def limits_of(options: Options, choices: Choices, like: Path | None) -> Limits:
    objective, target = options.objective, choices.target
    model, bits, memory = target.source, objective.bits, _memory_budget(options, choices)
    max_bytes, ratio = objective.max_bytes, objective.ratio
    # Each size has its own limits.
    assert not (isinstance(bits, list) or isinstance(max_bytes, list) or isinstance(ratio, list))
    if not (options.search.plan or objective.is_set or memory.device_bytes):
        bits = target.default_bits
    sizes = size_limits(choices, max_bytes, ratio, bits)
    if like:
        sizes[f"objective.like={like.name}"] = sum(f.stat().st_size for f in weight_files(like))
    if objective.max_perplexity_rise and not model.task.writes_text:
        raise UserError("This model has no perplexity. Use objective.max_kl.")
    if objective.min_tokens_per_s:
        _check_speed_is_known(options.hardware, target, memory)
    if memory.device_bytes:  # the search narrows it, once it has chosen the cache
        sizes[memory.setting] = memory.most_room(target, choices.smallest_plan())
    quality = (objective.max_kl, objective.max_perplexity_rise)
    return Limits(sizes, memory, *quality, objective.cost_weight, objective.min_tokens_per_s)


def _memory_budget(options: Options, choices: Choices) -> MemoryBudget:
    objective, hardware, target = options.objective, options.hardware or Hardware(), choices.target
    context = min(objective.context, target.longest_context() or objective.context)
    fixed = _fixed_cache(options, target)
    budget = MemoryBudget(context, (fixed or FLOAT_CACHE,))
    given = {"objective": objective.memory_mb, "hardware": hardware.memory_mb}
    memories = [(size, section) for section, size in given.items() if isinstance(size, float)]
    if not memories:
        if hardware.host_memory_mb:
            raise UserError(
                "hardware.host_memory_mb is the memory beside a card. Give the card's as "
                "hardware.memory_mb, or use that key alone if there is no card."
            )
        return budget
    memory_mb, section = min(memories)
    setting, device_bytes = f"{section}.memory_mb={memory_mb:.10g}", round(memory_mb * 1e6)
    if not target.stays_packed:
        needed = budget.usual(target, choices.smallest_plan(), FLOAT_CACHE).device.total
        if objective.memory_mb or needed > device_bytes:
            raise UserError(
                f"{setting} cannot be met by shrinking the file: transformers expands the weights "
                f"when it runs them, and then holds {megabytes(needed)}. Use target=vllm or "
                "target=native."
            )
        return budget
    caches = (fixed,) if fixed else (FLOAT_CACHE, *target.narrow_caches())
    budget = replace(budget, caches=caches, setting=setting, device_bytes=device_bytes)
    if not (hardware.host_memory_mb and target.offloads()):
        return budget
    budget = replace(budget, host_bytes=round(hardware.host_memory_mb * 1e6))
    if objective.model_copy(update={"memory_mb": None}).is_set:
        return budget
    has_experts = any(layer.expert is not None for layer in target.source.layers)
    bits = _SPILLING_EXPERT_BITS if has_experts else _SPILLING_BITS
    (spill_bytes,) = size_limits(choices, None, None, bits).values()
    return replace(budget, spill_bytes=spill_bytes)


def _fixed_cache(options: Options, target: Target) -> str | None:
    """The type that the user or a saved plan names."""
    search, legal = options.search, [FLOAT_CACHE, *target.narrow_caches()]
    cache = search.cache or (search.plan and Plan.load(Path(search.plan)).cache)
    if cache and cache not in legal:
        raise UserError(
            f"target={target.name} cannot keep this model's attention cache in {cache}. Set "
            f"search.cache to {' or '.join(legal)}."
        )
    return cache or None


def _check_speed_is_known(hardware: Hardware | None, target: Target, memory: MemoryBudget) -> None:
    remedy = f"Time it with `bitbudget profile --runtime {target.name}`, or set"
    remedy = f"{remedy if target.name in PROFILED else 'Set'} hardware.bandwidth_gb_s."
    if not (hardware and hardware.has_latency):
        raise UserError(f"objective.min_tokens_per_s needs the device's speed. {remedy}")
    if hardware.runtime not in (None, target.name):
        raise UserError(
            f"{hardware.name} was timed for target={hardware.runtime}, and says nothing of the "
            f"speed of target={target.name}. {remedy}"
        )
    if memory.host_bytes and not hardware.host_bandwidth_gb_s:
        raise UserError(
            "With two memories, objective.min_tokens_per_s needs the host's speed too. Set "
            "hardware.host_bandwidth_gb_s."
        )


def memory_notes(options: Options, target: Target, memory: MemoryBudget) -> list[Note]:
    """Where the memory that is counted is not quite what was asked for."""
    hardware, notes = options.hardware, list[Note]()
    if not memory.device_bytes:
        return notes
    if memory.context < options.objective.context and target.source.task.continues_text:
        notes.append(Note(f"The model takes {memory.context:,} tokens, so room is kept for those."))
    if hardware and hardware.host_memory_mb and not memory.host_bytes:
        unused = f"target={target.name} keeps this model in one memory, so the host's is not used."
        notes.append(Note(unused, "info"))
    if not target.source.task.continues_text:
        notes.append(caveat("Of a model that writes no text, only the weights count as memory."))
    elif any(layer.vision for layer in target.source.layers):
        notes.append(caveat("The memory that is counted leaves out the buffers for pictures."))
    if target.repacked and memory.is_one_limit and target.source.task.continues_text:
        notes.append(
            caveat(
                "With room for a second copy of the weights, a processor runs 2-bit and 4-bit "
                "types faster without `--no-repack`. The speed that is measured is without it too."
            )
        )
    return notes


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
