"""One run's inputs, each made when first needed, and the checks that come before any work."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.algorithms import devices
from pipeline.allocate.choices import Choices, Constraints, check_assignment, find_choices
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Assignment, Plan
from pipeline.allocate.table import Table
from pipeline.config import Config
from pipeline.console import log, megabytes
from pipeline.data.places import data_digest
from pipeline.data.splits import DataOptions, Splits, read_report_split, read_splits
from pipeline.errors import UserError
from pipeline.files import digest
from pipeline.formats.inputs import InputFormat
from pipeline.formats.registry import parse_scheme
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.input_errors import formats_of
from pipeline.models.network import Network
from pipeline.models.pretrained import (
    declared_task,
    load_image_processor,
    load_tokenizer,
    load_whole,
)
from pipeline.models.products import Precision, native_precision
from pipeline.models.source import NotBlockwise, Source
from pipeline.models.subject import Subject, Weights
from pipeline.sizes import DEFAULT_BITS
from pipeline.stages.store import Store
from pipeline.targets.base import Target, TargetOptions
from pipeline.targets.registry import TARGETS


class Run:
    def __init__(self, config: Config, checkpoint: Checkpoint, threads: int) -> None:
        self.config, self.checkpoint, self.threads = config, checkpoint, threads
        self.streamed = False  # whether nothing may hold the whole model: see `job.open_run`
        self.store = Store(Path(config.store))
        self.task = declared_task(checkpoint) if config.model.task == "auto" else config.model.task
        self.source = self._open_source()

    def _open_source(self) -> Subject:
        """A dense decoder runs a block at a time. Any other model is held whole."""
        if self.task != "causal-lm":
            return load_whole(self.checkpoint, self.task)
        try:
            return Source(self.checkpoint)
        except NotBlockwise:
            if self.config.target.name != "native":
                raise
        return load_whole(self.checkpoint, self.task)

    @cached_property
    def weights_id(self) -> str:
        """Names the model in saved plans and tables, wherever its folder lies."""
        return digest([self.store.content_digest(shard) for shard in self.checkpoint.shards])

    @cached_property
    def model_id(self) -> str:
        """Weights, config and tokenizer."""
        files = [self.checkpoint.folder / "config.json", *self.checkpoint.companions]
        return digest(self.weights_id, {f.name: self.store.content_digest(f) for f in files})

    @cached_property
    def text_id(self) -> str | None:
        path = self.config.data.path
        return None if path is None else self._data_digest(path)

    @cached_property
    def report_id(self) -> list[str]:
        """Empty unless the report split has data of its own."""
        return [self._data_digest(path)] if (path := self.config.data.report_path) else []

    def _data_digest(self, path: str) -> str:
        return data_digest(path, self.store.content_digest, self._not_data)

    @property
    def _not_data(self) -> tuple[Path, ...]:
        return self.store.root, Path(self.config.output), self.checkpoint.folder

    @cached_property
    def splits(self) -> Splits:
        """Without those that the model writes itself."""
        data = self.config.data.model_dump(exclude={"gradient_samples"})
        options = DataOptions(**data, seed=self.config.seed, exclude=self._not_data)
        read = read_splits
        if isinstance(self.source, Source) and not options.path:
            if not options.report_path:
                return Splits({}, [], "Data: text that the model writes itself")
            read = read_report_split
        visual = self.task == "image-classification"
        preprocessor = load_image_processor(self.checkpoint) if visual else self.tokenizer
        splits = read(options, self.task, preprocessor, self.source.model.config)
        log.info(splits.description)
        return splits

    @cached_property
    def tokenizer(self) -> Any:
        source = self.source
        return source.tokenizer if isinstance(source, Source) else load_tokenizer(self.checkpoint)

    @property
    def notes(self) -> list[str]:
        """What is known, before any work, to go otherwise than one might expect."""
        notes = [*self.target.notes, *self.choices.notes, *self.splits.notes]
        if not self.config.data.path and not isinstance(self.source, Source):
            notes.append(
                "With no data.path, stand-in examples are used, which are unlike this model's "
                "real inputs. Give your own for a better result and figures that apply to you."
            )
        if self.streamed:
            notes.append(
                "The model is streamed. So evaluate reads the file a block at a time, with our own "
                "reader for compressed-tensors, and leaves out speed and sample generations."
            )
        if (gpu := devices.current.passes) != devices.CPU:
            if not isinstance(self.source, Source):
                notes.append("A model that is held whole makes its passes on the CPU.")
            if devices.current.rounding != gpu:
                notes.append(f"Rounding runs on the CPU. {devices.kernel_problem(gpu)}")
        return notes

    def progress_in(self, folder: Path) -> Path | None:
        """Where a pass over held-out rows keeps its progress. Only a streamed one is worth it."""
        return folder if self.streamed else None

    @property
    def precision(self) -> Precision:
        asked = self.config.calibrate.precision
        return native_precision() if asked == "auto" else asked

    @cached_property
    def target(self) -> Target:
        asked, quantize = self.config.target, self.config.quantize
        options = TargetOptions(
            asked.tensor_parallel, asked.device, quantize.kv_cache == "fp8", quantize.bias == "int8"
        )
        return TARGETS[asked.name](self.source, options)

    def reloaded(self, path: Path) -> tuple[Any, Weights]:
        """The export in float32: in its stock runtime, if that is torch's and has room."""
        if self.streamed or (model := self.target.load(path)) is None:
            return self.source.stored_network(self.target.read(path))
        return Network(model), lambda layer: model.get_submodule(layer.name).weight.float()

    @cached_property
    def input_formats(self) -> list[InputFormat]:
        """Those that any layer may get."""
        planned = self.given_plan.layers.values() if self.given_plan else ()
        return formats_of([*planned, *(s for unit in self.choices.units for s in unit.schemes)])

    @cached_property
    def choices(self) -> Choices:
        search = self.config.search
        constraints = Constraints(
            schemes=None if search.schemes is None else list(map(parse_scheme, search.schemes)),
            bits=search.bits,
            skip=search.skip,
            pins={pattern: parse_scheme(name) for pattern, name in (search.pins or {}).items()},
            hardware=self.config.hardware,
            activations=self.config.quantize.activations,
        )
        return find_choices(self.target, constraints)

    @cached_property
    def given_plan(self) -> Plan | None:
        if (path := self.config.search.plan) is None:
            return None
        plan = Plan.load(Path(path))
        self._refuse_another_model(plan, path)
        if plan.target != self.target.name:
            try:
                check_assignment(self.target, plan.layers, path)
            except UserError:
                raise UserError(f"{path} is a plan for target={plan.target}. Set that.") from None
        check_assignment(self.target, plan.layers, path)
        if plan.target == self.target.name and plan.untouched != self.target.untouched():
            raise UserError(f"In {path}, only `layers` can be edited. Restore `untouched`.")
        hardware = self.config.hardware
        for layer in self.source.layers if hardware else ():
            scheme = plan.layers[layer.name]
            if hardware and scheme != layer.original and not hardware.runs(scheme):
                raise UserError(f"{hardware.name} does not run {scheme.name}, which {path} uses.")
        return plan

    @cached_property
    def given_table(self) -> Table | None:
        if (path := self.config.sensitivity.table) is None:
            return None
        table = Table.load(Path(path))
        self._refuse_another_model(table, path)
        return table

    def plan(self, layers: Assignment) -> Plan:
        target = self.target
        return Plan(self.checkpoint.name, self.weights_id, target.name, layers, target.untouched())

    @property
    def cache_bytes(self) -> int:
        """The attention cache at the stated context. Ours is fp32, and others' 16 bits or FP8."""
        if not isinstance(self.source, Source):
            return 0
        return (
            self.target.cache_value_bytes * self.source.cache_values * self.config.objective.context
        )

    @cached_property
    def limits(self) -> Limits:
        objective, source, sizes = self.config.objective, self.source, {}
        if objective.max_bytes:
            sizes[f"objective.max_bytes={objective.max_bytes}"] = objective.max_bytes
        if objective.ratio:
            allowed = math.floor(self.checkpoint.size_bytes / objective.ratio)
            sizes[f"objective.ratio={objective.ratio:g}"] = allowed
        unset = not objective.model_dump(exclude={"context"}, exclude_none=True)
        if bits := DEFAULT_BITS if unset and not self.config.search.plan else objective.bits:
            sizes[f"objective.bits={bits:g}"] = math.floor(bits * source.parameters / 8)
        if objective.memory_mb and not self.target.stays_packed:
            raise UserError(
                "objective.memory_mb cannot be met by shrinking the file: transformers expands "
                "the weights when it runs them. Use target=llamacpp or target=vllm."
            )
        hardware = self.config.hardware
        memories = {
            "objective.memory_mb": objective.memory_mb,
            "hardware.memory_mb": hardware.memory_mb if hardware else None,
        }
        for key, memory_mb in memories.items():
            if memory_mb is None:
                continue
            setting = f"{key}={memory_mb:g} at objective.context={objective.context}"
            room = math.floor(memory_mb * 1e6) - self.cache_bytes
            if self.target.stays_packed:
                sizes[setting] = room
            elif room < self.checkpoint.size_bytes:
                raise UserError(
                    f"transformers expands the weights to {megabytes(self.checkpoint.size_bytes)}, "
                    f"which is past {setting}. Use target=llamacpp or vllm."
                )
        return Limits(sizes, objective.max_kl, objective.max_perplexity_rise, objective.cost_weight)

    def check(self) -> None:
        """Everything that can be refused without measuring."""
        data = self.config.data
        positions = getattr(self.source.model.config, "max_position_embeddings", None)
        if positions and data.length > positions:
            raise UserError(f"The model takes {positions} tokens at most. Lower data.length.")
        if self.config.objective.max_perplexity_rise and "classification" in self.task:
            raise UserError("A classifier has no perplexity. Use objective.max_kl.")
        if self.streamed:
            self._check_streaming()
        if self.task == "image-classification":
            load_image_processor(self.checkpoint)
        else:
            _ = self.tokenizer
        _ = self.splits
        _ = self.given_table
        plan = self.given_plan
        self.check_reach(self.target.file_bytes(plan.layers) if plan else self.choices.reach()[0])

    def _check_streaming(self) -> None:
        config, remedy = self.config, "or raise memory.limit so that it fits"
        if not config.data.path:
            raise UserError(
                "The model is streamed, and writing its own text would read all of it for each "
                f"token. Give data.path, {remedy}."
            )
        for key, asked in (
            ("quantize.train_steps", config.quantize.train_steps),
            ("quantize.kv_cache", config.quantize.kv_cache != "none"),
            ("evaluate.tasks", config.evaluate.tasks),
        ):
            if asked:
                raise UserError(f"{key} needs the whole model in memory. Leave it out, {remedy}.")

    def check_reach(self, smallest: int) -> None:
        for setting, allowed in self.limits.sizes.items():
            if allowed >= smallest:
                continue
            remedy = "edit the plan" if self.given_plan else "skip, pin or protect fewer layers"
            in_memory = f", {megabytes(smallest + self.cache_bytes)} with the attention cache"
            raise UserError(
                f"{setting} allows {max(allowed, 0):,} bytes, but the smallest possible file has "
                f"{smallest:,} ({8 * smallest / self.source.parameters:.2f} bits a weight, ratio "
                f"{self.checkpoint.size_bytes / smallest:.2f}{in_memory * ('memory' in setting)}). "
                f"Raise the budget, {remedy}, or try another target."
            )

    def _refuse_another_model(self, saved: Plan | Table, path: str) -> None:
        if saved.weights_id != self.weights_id:
            raise UserError(
                f"{path} was made for another model ({saved.model}): its weights differ from "
                f"those of {self.checkpoint.name}. Give that model, or leave the file out."
            )
