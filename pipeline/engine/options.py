"""Options: all that decides a job's result. `conf/config.yaml` has the defaults and meanings.

It loads without torch, so that the command can refuse a mistake at once.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from pipeline.allocate.hardware import Hardware
from pipeline.support.errors import UserError
from pipeline.support.settings import CONF, Section, Size, updated
from pipeline.support.sizes import MAX_TRAIN_RATE, Memories, Numbers, Sizes, with_units

PATH_KEYS = (
    "model.path",
    "data.path",
    "data.report_path",
    "objective.like",
    "target.template",
    "target.converter",
    "sensitivity.table",
    "search.plan",
    "evaluate.prompts",
    "evaluate.task_folder",
)
_MAY_BE_ON_THE_HUB = ("model.path", "data.path", "data.report_path")
_SIZE_KEYS = (
    *(("objective", name) for name in ("bits", "max_bytes", "ratio", "memory_mb")),
    ("hardware", "memory_mb"),
)
_WEIGHTS_FOR_EACH_BATCH, _FEWEST_BATCHES, _MOST_BATCHES = 8192, 32, 16_384  # of learning


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _hub_name(name: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]{0,94}\w)?", name, re.ASCII):
        raise UserError("write NAME or OWNER/NAME as the hub does, in letters, digits, -, _ and .")
    return name


Tokens = Annotated[PositiveInt, with_units({"k": 1024, "m": 1024**2})]
Bits = Annotated[Numbers, with_units({"bit": 1, "bits": 1, "bpw": 1})]
Names = Annotated[list[str], BeforeValidator(_listed)]
Stage = Literal["calibrate", "sensitivity", "search", "quantize", "evaluate"]


class ModelOptions(Section):
    path: str | None
    revision: str | None
    task: str  # opening the model checks it, since a program can add tasks
    name: Annotated[str, AfterValidator(_hub_name)] | None = None


class DataOptions(Section):
    path: str | None
    report_path: str | None
    column: str | None
    samples: PositiveInt
    length: Annotated[Tokens, Field(ge=4)]
    gradient_samples: PositiveInt
    written_samples: NonNegativeInt | Literal["auto"] = 0
    search_samples: Annotated[int, Field(ge=2)]  # a standard error needs two rows
    report_samples: Annotated[int, Field(ge=2)]
    processor: dict[str, Any] | None = None


class ObjectiveOptions(Section):
    max_bytes: Sizes | None
    ratio: Annotated[Numbers, with_units({"x": 1})] | None
    bits: Bits | None
    like: str | None = None
    memory_mb: Memories | None
    context: Tokens
    max_kl: PositiveFloat | None
    max_perplexity_rise: Annotated[PositiveFloat, with_units({"%": 0.01})] | None
    cost_weight: PositiveFloat | None
    min_tokens_per_s: PositiveFloat | None = None

    @property
    def is_set(self) -> bool:
        return bool(self.model_dump(exclude={"context"}, exclude_none=True))


class TargetChoice(Section):
    """The other keys are the target's own, and it checks them."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude={"name"})


class CalibrateOptions(Section):
    precision: Literal["auto", "fp32", "bf16"]
    observer: Literal["maxabs", "ema", "percentile", "entropy", "mse"]


class SensitivityOptions(Section):
    rows: PositiveInt
    table: str | None


class SearchOptions(Section):
    schemes: Annotated[Names, Field(min_length=1)] | None
    bits: Annotated[list[PositiveInt], BeforeValidator(_listed), Field(min_length=1)] | None
    skip: Names
    pins: dict[str, str] | None
    cache: Literal["float", "q8_0", "q4_0", "fp8"] | None = None
    vision: bool = False
    protect_above: NonNegativeFloat | None
    trials: NonNegativeInt
    keep_speed: bool = True
    stop_early: bool = True
    setting_trials: NonNegativeInt = 0
    frontier: NonNegativeInt
    plan: str | None


class QuantizeOptions(Section):
    rounding: Literal["gptq", "nearest"]
    range: Literal["search", "minmax"]
    damping: NonNegativeFloat
    mix: Annotated[float, Field(ge=0, le=1)] = 0.5
    groups: Literal["static", "dynamic"]
    correction: bool
    train_tokens: Annotated[NonNegativeInt, with_units({"k": 1e3, "m": 1e6, "b": 1e9})] = 0
    train_minutes: Annotated[NonNegativeFloat, with_units({"min": 1, "m": 1, "h": 60})] = 0
    train_steps: NonNegativeInt | Literal["auto"]
    train_data_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    train_compression: Annotated[float, Field(gt=1)] | None = None
    train_rate: Annotated[PositiveFloat, Field(le=MAX_TRAIN_RATE)]
    activations: Literal["none", "dynamic", "static"]
    smoothing: bool
    bias: Literal["none", "int8"]
    kv_cache: Literal["none", "fp8"]

    @property
    def learns(self) -> bool:
        return bool(self.train_tokens or self.train_minutes or self.train_steps)

    @property
    def checks_itself(self) -> bool:
        """Whether any of it is kept only if KL on the search split falls."""
        return self.learns or self.correction

    def train_batches(self, parameters: int) -> int:
        """The limit in batches, if there is one. A number of tokens takes its place."""
        if self.train_tokens:
            return 0
        if self.train_steps != "auto":
            return self.train_steps
        return min(max(parameters // _WEIGHTS_FOR_EACH_BATCH, _FEWEST_BATCHES), _MOST_BATCHES)


class EvaluateOptions(Section):
    uniform: bool | Literal["auto"]
    speed: bool | Literal["auto"]
    full: bool = False
    quote: bool = False
    prompts: str | None = None
    tasks: Names
    task_folder: str | None
    task_limit: PositiveInt | None


class MemoryOptions(Section):
    limit: Size | None
    device_limit: Size | None = None


class Options(Section):
    model: ModelOptions
    data: DataOptions
    objective: ObjectiveOptions
    target: TargetChoice
    hardware: Hardware | None = None
    calibrate: CalibrateOptions
    sensitivity: SensitivityOptions
    search: SearchOptions
    quantize: QuantizeOptions
    evaluate: EvaluateOptions
    memory: MemoryOptions
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    threads: PositiveInt | None

    def budgets(self) -> dict[str, Any]:
        """Those of the keys that may list sizes which are set, and their values."""
        values = self.model_dump(include={"objective", "hardware"})
        found = {
            f"{section}.{name}": (values[section] or {}).get(name) for section, name in _SIZE_KEYS
        }
        return {key: value for key, value in found.items() if value is not None}

    @property
    def listed_key(self) -> str | None:
        listed = [key for key, value in self.budgets().items() if isinstance(value, list)]
        if len(listed) > 1:
            raise UserError(f"{' and '.join(listed)} are both lists. List the sizes in one key.")
        return listed[0] if listed else None

    @property
    def lists_sizes(self) -> bool:
        return self.listed_key is not None

    def sizes(self) -> list[Self]:
        """One for each listed size, from the smallest; or this one."""
        if not (key := self.listed_key):
            return [self]
        if self.search.plan:
            raise UserError(f"A list in {key} takes no search.plan. Give one size.")
        values = sorted(set(self.budgets()[key]), reverse=key == "objective.ratio")
        return [self.with_keys({key: value}) for value in values]

    @property
    def scores_plans(self) -> bool:
        """Whether anything is decided on the search split."""
        search, objective = self.search, self.objective
        trials = search.trials + search.frontier + search.setting_trials
        limit = objective.max_kl or objective.max_perplexity_rise
        return bool(trials or limit or self.quantize.checks_itself)

    def with_paths_from(self, folder: Path, keys: Iterable[str] = PATH_KEYS) -> Self:
        """With its paths made absolute."""
        values, paths = self.model_dump(), {}
        for key in keys:
            section, _, name = key.rpartition(".")
            if (given := (values[section] if section else values).get(name)) is not None:
                path = (folder / Path(given).expanduser()).resolve()
                if key not in _MAY_BE_ON_THE_HUB or path.exists():
                    paths[key] = str(path)
        return self.with_keys(paths)


def defaults() -> dict[str, Any]:
    """`conf/config.yaml` without Hydra's own parts."""
    values = yaml.safe_load((CONF / "config.yaml").read_bytes())
    return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}


def options_from(changes: Mapping[str, Any]) -> Options:
    """The defaults with these changes, among which is `target.name`."""
    usual = {key: value for key, value in defaults().items() if key in Options.model_fields}
    return Options.parse(updated(usual, changes)).with_paths_from(Path.cwd())
