"""From a config to the plain values that the stages work on, each checked before any work."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import machine, manifest
from pipeline.algorithms import devices
from pipeline.algorithms.linalg import use_threads
from pipeline.allocate.choices import Choices, Constraints, check_assignment, find_choices
from pipeline.allocate.hardware import Hardware
from pipeline.allocate.limits import Limits, size_limits
from pipeline.allocate.plan import Assignment, Plan
from pipeline.allocate.table import Table
from pipeline.config import Config
from pipeline.console import megabytes
from pipeline.data.places import data_digest
from pipeline.data.splits import DataOptions, Splits
from pipeline.engine import estimates
from pipeline.engine.search import SearchOptions
from pipeline.engine.splits import read_data, require_pictures, workload
from pipeline.errors import UserError
from pipeline.files import digest, file_digest
from pipeline.formats.registry import parse_scheme
from pipeline.models.cache import cache_bytes
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.model import Model
from pipeline.models.pretrained import open_checkpoint
from pipeline.models.products import Precision, native_precision
from pipeline.sizes import DEFAULT_BITS
from pipeline.stages.store import Store, create
from pipeline.targets.base import Target, TargetOptions
from pipeline.targets.foreign import weight_files
from pipeline.targets.registry import TARGETS, find_export

_LARGE_PARAMETERS = 1_000_000_000


@dataclass(frozen=True)
class Source:
    """The model and its data, placed on this machine."""

    config: Config
    store: Store
    model: Model
    data: DataOptions
    splits: Splits
    work: estimates.Workload
    precision: Precision
    threads: int


@dataclass(frozen=True)
class Inputs(Source):
    target: Target
    choices: Choices
    limits: Limits
    search: SearchOptions
    table: Table | None  # a saved one, in place of measuring
    like: Path | None  # another tool's file, to be measured beside ours
    notes: list[str]  # what is known, before any work, to go otherwise than one might expect

    def for_member(self, config: Config) -> "Inputs":
        """The same, for another size of its family."""
        limits = _limits(config, self.choices, self.like)
        return replace(self, config=config, limits=limits)


def wants(setting: bool | str, model: Model) -> bool:
    """`auto` leaves a measurement out where it would take long."""
    return model.parameters <= _LARGE_PARAMETERS if setting == "auto" else bool(setting)


def open_source(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> Source:
    """It also sets the process's threads and spilling. `sharers` jobs share the memory."""
    use_threads(threads := min(config.threads or machine.cores(), machine.cores()))
    device, store = devices.choose(config.device), Store(Path(config.store))
    model = open_checkpoint(checkpoint, config.model.task)
    if not config.dry_run:  # which writes nothing
        manifest.check_folder(store.root)
        create(store.root)
        model.sha256 = store.content_digest
    data = DataOptions(
        **config.data.model_dump(exclude={"gradient_samples"}),
        seed=config.seed,
        exclude=(store.root, Path(config.output), *checkpoint.places),
    )
    splits = read_data(model, data)
    work = _with_search(workload(model, splits, data, config.data.gradient_samples), config, model)
    limit = (config.memory.limit or machine.available_bytes()) // sharers
    estimates.place(model, work, device, limit, store.root)
    asked = config.calibrate.precision
    precision = native_precision(device) if asked == "auto" else asked
    return Source(config, store, model, data, splits, work, precision, threads)


def open_inputs(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> Inputs:
    source, search = open_source(config, checkpoint, sharers), config.search
    model, splits, data = source.model, source.splits, source.data
    options = replace(target_options(source), **config.target.model_dump(exclude={"name"}))
    options = replace(
        options,
        fp8_cache=config.quantize.kv_cache == "fp8",
        int8_biases=config.quantize.bias == "int8",
    )
    target = TARGETS[config.target.name](model, options)
    constraints = Constraints(
        schemes=None if search.schemes is None else list(map(parse_scheme, search.schemes)),
        bits=search.bits,
        skip=search.skip,
        pins={pattern: parse_scheme(name) for pattern, name in (search.pins or {}).items()},
        hardware=config.hardware,
        activations=config.quantize.activations,
        vision=search.vision,
    )
    choices = find_choices(target, constraints)
    plan = _saved_plan(search.plan, target, config.hardware) if search.plan else None
    if table := Table.load(Path(path)) if (path := config.sensitivity.table) else None:
        _refuse_another_model(table, str(path), model)
    if search.vision:
        require_pictures(splits)
    like = find_export(config.objective.like) if config.objective.like else None

    notes = [*model.notes, *target.notes, *choices.notes, *splits.notes]
    if not data.path and splits.rows.get("fit"):
        notes.append(
            "With no data.path, stand-in examples are used, which are unlike this model's "
            "real inputs. Give your own for a better result and figures that apply to you."
        )
    if data.processor and not splits.pictures:
        notes.append("data.processor is not used, since no chat row with pictures was read.")
    if model.streamed:
        notes.append(
            "The model is streamed. So evaluate reads the file a block at a time, with our own "
            "reader for compressed-tensors, and leaves out speed and sample generations."
        )
    for key, what in (("uniform", "The uniform plan"), ("speed", "Speed")):
        if getattr(config.evaluate, key) == "auto" and not wants("auto", model):
            notes.append(f"{what} is not measured on so large a model. Set evaluate.{key}=true.")
    if model.device != devices.CPU and (problem := devices.kernel_problem(model.device)):
        notes.append(f"Rounding runs in plain torch, which is slower than our kernel. {problem}")
    predictions = len(target.defaults()) * config.sensitivity.rows
    return Inputs(
        **vars(replace(source, work=replace(source.work, predictions=predictions))),
        target=target,
        choices=choices,
        limits=_limits(config, choices, like),
        search=SearchOptions(
            search.trials,
            search.frontier,
            search.protect_above,
            config.hardware,
            config.seed,
            plan,
            search.stop_early,
        ),
        table=table,
        like=like,
        notes=notes,
    )


def model_key(model: Model) -> str:
    """Of its weights, class, config, tokenizer and card."""
    assert model.checkpoint
    folder = model.checkpoint.folder
    files = [*folder.glob("README.md"), folder / "config.json", *model.checkpoint.companions]
    contents = {file.name: file_digest(file) for file in files}  # small, and maybe temporary
    task = [] if model.task.continues_text else [model.task.name]  # one class may serve several
    return digest(model.weights_id, type(model.module).__name__, contents, *task)


def data_sha256(data: DataOptions, store: Store, pictures: Collection[Path] = ()) -> str | None:
    return data.path and data_digest(data.path, store.content_digest, data.exclude, pictures)


def target_options(source: Source) -> TargetOptions:
    """Those that say where a template comes from, and where it is kept."""
    config = source.config
    cache = None if config.dry_run else source.store.place("targets", source.model.name)
    given = config.target.model_dump(include={"template", "converter"})
    return TargetOptions(**given, cache=cache, dry_run=config.dry_run)


def _with_search(work: estimates.Workload, config: Config, model: Model) -> estimates.Workload:
    search, data = config.search, config.data
    plans, roundings, sweeps = search.frontier, 1 + min(search.frontier, 8) / 2, 2
    if search.trials:  # the two baselines, of which one is mostly pruned
        plans += 2
    if search.trials and not search.stop_early:  # the probe is worth three plans
        plans, roundings, sweeps = plans + 4 + search.trials // 2, roundings + 1.3, 3
    rows = data.search_samples * plans + data.report_samples * 3
    return replace(
        work,
        measured=rows * work.fit // data.samples,
        roundings=roundings + 0.7 * wants(config.evaluate.uniform, model),
        sweeps=sweeps,
        dynamic_groups=config.quantize.groups == "dynamic",
        refines=config.quantize.correction or bool(config.quantize.train_steps),
        trained=config.quantize.train_steps * work.batch,
    )


def _limits(config: Config, choices: Choices, like: Path | None) -> Limits:
    objective, hardware, target = config.objective, config.hardware, choices.target
    model, bits = target.source, objective.bits
    assert not isinstance(bits, list), "a family is opened as its members"
    if not config.search.plan and not objective.model_dump(exclude={"context"}, exclude_none=True):
        bits = DEFAULT_BITS
    sizes = size_limits(choices, objective.max_bytes, objective.ratio, bits, "objective.")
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
        cache = cache_bytes(model, objective.context, target.cache_value_bytes)
        room = math.floor(memory_mb * 1e6) - cache
        if target.stays_packed:
            sizes[setting] = room
        elif room < model.size_bytes:
            raise UserError(
                f"transformers expands the weights to {megabytes(model.size_bytes)}, which is "
                f"past {setting}. Use target=vllm or target=native."
            )
    return Limits(sizes, objective.max_kl, objective.max_perplexity_rise, objective.cost_weight)


def _saved_plan(path: str, target: Target, hardware: Hardware | None) -> Assignment:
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


def _refuse_another_model(saved: Plan | Table, path: str, model: Model) -> None:
    if saved.weights_id != model.weights_id:
        raise UserError(
            f"{path} was made for another model ({saved.model}): its weights differ from "
            f"those of {model.name}. Give that model, or leave the file out."
        )
