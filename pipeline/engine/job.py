"""From options to the plain values that the chain works on, each checked before any work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.algorithms import devices
from pipeline.allocate.choices import Choices, Constraints, find_choices
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment
from pipeline.allocate.table import Table
from pipeline.data.requests import read_prompts
from pipeline.engine import estimates, harness
from pipeline.engine.cache import Cache
from pipeline.engine.evaluate import outputs, positions_of
from pipeline.engine.objectives import limits_of, memory_notes, saved_plan, saved_table
from pipeline.engine.options import Options
from pipeline.engine.search import SearchSpec
from pipeline.engine.splits import Data
from pipeline.formats.kernels import triton_problem
from pipeline.formats.registry import parse_scheme
from pipeline.models.model import Model
from pipeline.models.products import native_precision
from pipeline.models.tasks import Loss
from pipeline.support import machine
from pipeline.support.errors import UserError
from pipeline.support.files import digest, file_digest
from pipeline.support.notes import Note
from pipeline.support.placement import CPU, Placement
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import Target
from pipeline.targets.foreign import open_beside
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.registry import find_export, own_keys, target_named

_LARGE_PARAMETERS = 1_000_000_000
_TRIAL_ROUNDINGS = 1.3  # times the model, for the probe and the layers that trials change

# Has other machines run `work(job, calibrated, argument, share)` for their shares, which leaves
# the results in the cache. It is given `work`, `argument`, a label and the most shares of any use.
Spread = Callable[[Callable[..., None], Any, str, int], None]


@dataclass(frozen=True)
class Subject:
    """A model and its data, placed on this machine."""

    options: Options
    cache: Cache
    model: Model
    data: Data
    work: estimates.Workload
    placement: Placement


@dataclass(frozen=True)
class Job(Subject):
    """A subject with a target and a budget."""

    target: Target
    choices: Choices
    limits: Limits
    search: SearchSpec
    table: Table | None  # a saved one, in place of measuring
    like: Path | None  # another tool's file, to be measured beside ours
    notes: list[Note]  # what is known, before any work, to go otherwise than one might expect
    loss: Loss | None = None  # the caller's own measure of what matters
    hessian_bytes: int = 0  # the most that the cache may keep of them
    spread: Spread | None = None
    gradient_hook: Callable[..., object] | None = None  # `gradients.attach`, for several GPUs

    def sizes(self) -> list["Job"]:
        """One for each listed size, from the smallest; or this one."""
        if not self.options.lists_sizes:
            return [self]
        return [
            replace(
                self,
                options=options,
                limits=limits_of(options, self.choices, self.like),
                search=replace(self.search, hardware=options.hardware),
            )
            for options in self.options.sizes()
        ]

    @property
    def measures_speed(self) -> bool:
        """`auto` leaves it out where it would take long, or the runtime expands the weights."""
        asked = self.options.evaluate.speed
        is_usual = self.model.parameters <= _LARGE_PARAMETERS and self.target.stays_packed
        return not self.placement.streamed and (is_usual if asked == "auto" else bool(asked))


def place(
    options: Options, model: Model, data: Data, cache: Cache, spill_folder: Path, sharers: int = 1
) -> Subject:
    """The one place that asks the machine what it has. `sharers` jobs share its memory."""
    work, device = _with_search(data.work, options, model), devices.choose(options.device)
    budget = (options.memory.limit or machine.available_bytes()) // sharers
    asked, fits = options.calibrate.precision, estimates.memory_bytes(model, work, False) <= budget
    others = devices.others(options.device)
    placement = Placement(
        device=device,
        precision=native_precision(device) if asked == "auto" else asked,
        memory_bytes=budget,
        device_bytes=options.memory.device_limit or min(map(devices.free_bytes, (device, *others))),
        spill_folder=None if fits else spill_folder,
        threads=min(options.threads or machine.cores(), machine.cores()),
        other_devices=others,
    )
    return Subject(options, cache, model, data, work, placement)


def _with_search(work: estimates.Workload, options: Options, model: Model) -> estimates.Workload:
    search, data = options.search, options.data
    plans, roundings, sweeps = float(search.frontier), 1 + min(search.frontier, 8) / 2, 1
    if search.trials:  # the original and the knapsack's plan, on the first rows
        plans += 1 / 2
    if search.trials and not search.stop_early:  # the probe is worth three plans
        plans, roundings, sweeps = plans + 6 + search.trials // 2, roundings + _TRIAL_ROUNDINGS, 3
    rows = data.search_samples * plans + data.report_samples * (
        2 + (options.evaluate.uniform is True)
    )
    roundings += 0.7 * (options.evaluate.uniform is True)
    # A limit on quality is met by trying one size after another.
    limit = options.objective.max_kl or options.objective.max_perplexity_rise
    further = _TRIAL_ROUNDINGS * (bool(search.trials) + 2 * bool(limit))
    settings = options.quantize
    return replace(
        work,
        measured=round(rows * work.fit / data.samples),
        roundings=roundings,
        most_roundings=roundings + further,
        sweeps=sweeps,
        dynamic_groups=options.quantize.groups == "dynamic",
        refines=settings.correction,
        learns=settings.learns,
        trained=settings.train_tokens or settings.train_batches(model.parameters) * work.batch,
        training_seconds=60 * settings.train_minutes,
    )


def open_job(subject: Subject, dry_run: bool = False) -> Job:
    """A dry run reads no weights and makes nothing, so its sizes may be estimates."""
    options, model, search = subject.options, subject.model, subject.options.search
    target = _open_target(subject, dry_run)
    constraints = Constraints(
        schemes=None if search.schemes is None else list(map(parse_scheme, search.schemes)),
        bits=search.bits,
        skip=search.skip,
        pins={pattern: parse_scheme(name) for pattern, name in (search.pins or {}).items()},
        hardware=options.hardware,
        activations=options.quantize.activations,
        vision=search.vision,
    )
    choices = find_choices(target, constraints)
    plan: Assignment | None = None
    if search.plan:
        plan = saved_plan(search.plan, target, options.hardware)
    if search.vision and not subject.data.shows_pictures:
        raise UserError(
            "search.vision=true needs pictures among the first data.samples rows, since text never "
            "reaches the vision tower. Give chat rows with pictures in data.path, or leave "
            "search.vision out to keep the tower in float."
        )
    like = find_export(options.objective.like) if options.objective.like else None
    work = replace(subject.work, predictions=len(target.defaults()) * options.sensitivity.rows)
    limits = limits_of(options.sizes()[-1], choices, like)
    notes = [*model.notes, *target.notes, *choices.notes, *subject.data.notes, *_notes(subject)]
    return Job(
        **vars(replace(subject, work=work)),
        target=target,
        choices=choices,
        limits=limits,
        search=SearchSpec(
            search.trials,
            search.frontier,
            search.protect_above,
            options.hardware,
            options.seed,
            plan,
            search.stop_early,
            search.keep_speed,
        ),
        table=saved_table(path, model) if (path := options.sensitivity.table) else None,
        like=like,
        notes=[*notes, *memory_notes(options, target, limits.memory)],
    )


def _notes(subject: Subject) -> list[Note]:
    options, placement, notes = subject.options, subject.placement, []
    if placement.streamed:
        notes.append(
            Note(
                "The model is streamed. So evaluate reads the file a block at a time, with our own "
                "reader for compressed-tensors, and leaves out speed and sample generations.",
                "info",
            )
        )
    if options.evaluate.speed == "auto" and subject.model.parameters > _LARGE_PARAMETERS:
        note = "Speed is not measured on so large a model. Set evaluate.speed=true."
        notes.append(Note(note, "info"))
    if placement.device != CPU and (problem := triton_problem(placement.device)):
        notes.append(
            Note(f"Rounding runs in plain torch, which is slower than our kernels. {problem}")
        )
    return notes


def check_reach(job: Job) -> None:
    """Refuse a budget that no plan meets, and what a streamed model cannot do."""
    options, model, target, given = job.options, job.model, job.target, job.search.given
    smallest = given or job.choices.smallest_plan()
    limits = job.sizes()[0].limits
    limits.memory.check(target, smallest)
    limits.check_reach(target.file_bytes(smallest), model)
    if not job.placement.streamed:
        return
    remedy = "or raise memory.limit so that it fits"
    if job.data.lacks_answers:
        raise UserError(
            "The model is streamed, so it cannot write its own answers. Give data.path with "
            f"answers, {remedy}."
        )
    if options.quantize.kv_cache != "none":
        raise UserError(
            f"quantize.kv_cache needs the whole model in memory. Leave it out, {remedy}."
        )


def check_evaluation(job: Job) -> None:
    """Refuse now what would otherwise stop the last step."""
    if job.like:
        open_beside(job.model, job.like, template_options(job))
    check_breakdown(job)
    sample_prompts(job)
    harness.check(job.options.evaluate, job.model)
    job.target.try_out(partial(outputs, job.model, job.placement, job.model))


def check_breakdown(subject: Subject) -> None:
    if subject.options.evaluate.full and not subject.model.task.continues_text:
        raise UserError("evaluate.full needs a causal language model. Leave it out.")


def sample_prompts(job: Job) -> list[tuple[str, list[int]]]:
    """The user's own, each as text and as ids."""
    options, model = job.options.evaluate, job.model
    if not options.prompts:
        return []
    if not model.task.continues_text:
        raise UserError("evaluate.prompts needs a causal language model. Leave it out.")
    if not options.quote:
        raise UserError(
            "evaluate.prompts puts your prompts into the report, and reports get shared. Add "
            "evaluate.quote=true to allow that."
        )
    if not Path(options.prompts).is_file():
        raise UserError("evaluate.prompts names no file. Save the prompts in one, a line each.")
    return read_prompts(options.prompts, model.tokenizer, positions_of(model))


def model_key(model: Model) -> str:
    """Of its weights, class, config, tokenizer and card."""
    contents = []
    if checkpoint := model.checkpoint:
        folder = checkpoint.folder
        files = [*folder.glob("README.md"), folder / "config.json", *checkpoint.companions]
        contents = sorted((file.name, file_digest(file)) for file in files)  # small and fleeting
    task = [] if model.task.continues_text else [model.task.name]  # one class may serve several
    return digest(model.weights_id, type(model.module).__name__, contents, *task)


def originals_of(subject: Subject) -> TensorCache:
    """Keeps what the original predicts and writes, for all the files that are held to it."""
    cache, precision = subject.cache, subject.placement.precision
    return cache.tensors(cache.place("originals", precision, model_key(subject.model)))


def _open_target(subject: Subject, dry_run: bool) -> Target:
    options, kind = subject.options, target_named(subject.options.target.name)
    given = own_keys(kind.name, options.target.given) | {
        "cache": _target_cache(subject),
        "dry_run": dry_run,
        "published_as": options.model.name,
        "fp8_cache": options.quantize.kv_cache == "fp8",
        "int8_biases": options.quantize.bias == "int8",
    }
    return kind(subject.model, kind.options_type.parse(given, "target."))


def template_options(subject: Subject) -> LlamaCppOptions:
    """Another tool's GGUF is read through a template, whatever the target is."""
    given = {key: subject.options.target.given.get(key) for key in ("template", "converter")}
    return LlamaCppOptions.parse(given | {"cache": _target_cache(subject)}, "target.")


def _target_cache(subject: Subject) -> Path | None:
    return subject.cache.place("targets", subject.model.name) if subject.cache.lasts else None
