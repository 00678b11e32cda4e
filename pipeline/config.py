"""The typed configuration. `conf/config.yaml` holds the defaults and says what each key does."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from pipeline.allocate.hardware import Hardware
from pipeline.errors import UserError, suggestion
from pipeline.sizes import MAX_TRAIN_RATE, Megabytes, check_numbers, parse_size, with_units

_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_TYPE_NAME = re.compile(r"^constrained-|\[")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Size = Annotated[PositiveInt, BeforeValidator(parse_size)]
Tokens = Annotated[PositiveInt, with_units({"k": 1024, "m": 1024**2})]
Bits = Annotated[
    PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1)],
    with_units({"bit": 1, "bits": 1, "bpw": 1}),
]
Names = Annotated[list[str], BeforeValidator(_listed)]
Stage = Literal["calibrate", "sensitivity", "search", "quantize", "evaluate"]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )


class Model(_Section):
    path: str | None
    revision: str | None
    task: str  # opening the model checks it, since a program can add tasks


class Data(_Section):
    path: str | None
    report_path: str | None
    column: str | None
    samples: PositiveInt
    length: Annotated[Tokens, Field(ge=4)]
    gradient_samples: PositiveInt
    search_samples: Annotated[int, Field(ge=2)]  # a standard error needs two rows
    report_samples: Annotated[int, Field(ge=2)]
    processor: dict[str, Any] | None = None


class Objective(_Section):
    max_bytes: Size | None
    ratio: Annotated[PositiveFloat, with_units({"x": 1})] | None
    bits: Bits | None
    like: str | None = None
    memory_mb: Megabytes | None
    context: Tokens
    max_kl: PositiveFloat | None
    max_perplexity_rise: Annotated[PositiveFloat, with_units({"%": 0.01})] | None
    cost_weight: PositiveFloat | None


class TargetOptions(_Section):
    name: Literal["transformers", "vllm", "llamacpp", "mlx", "onnx", "native"]
    tensor_parallel: PositiveInt = 1
    device: Literal["gpu", "cpu"] = "gpu"
    capability: PositiveFloat | None = None
    version: str | None = None
    template: str | None = None
    converter: str | None = None
    split_bytes: Size | None = None


class Calibrate(_Section):
    precision: Literal["auto", "fp32", "bf16"]
    observer: Literal["maxabs", "ema", "percentile", "entropy", "mse"]


class Sensitivity(_Section):
    rows: PositiveInt
    table: str | None


class SearchOptions(_Section):
    schemes: Annotated[Names, Field(min_length=1)] | None
    bits: Annotated[list[PositiveInt], BeforeValidator(_listed), Field(min_length=1)] | None
    skip: Names
    pins: dict[str, str] | None
    vision: bool = False
    protect_above: NonNegativeFloat | None
    trials: NonNegativeInt
    stop_early: bool = True
    setting_trials: NonNegativeInt = 0
    frontier: NonNegativeInt
    plan: str | None


class Quantize(_Section):
    rounding: Literal["gptq", "nearest"]
    range: Literal["search", "minmax"]
    damping: NonNegativeFloat
    mix: Annotated[float, Field(ge=0, le=1)] = 0.5
    groups: Literal["static", "dynamic"]
    correction: bool
    train_steps: NonNegativeInt
    train_rate: Annotated[PositiveFloat, Field(le=MAX_TRAIN_RATE)]
    activations: Literal["none", "dynamic", "static"]
    smoothing: bool
    bias: Literal["none", "int8"]
    kv_cache: Literal["none", "fp8"]


class Evaluate(_Section):
    uniform: bool | Literal["auto"]
    speed: bool | Literal["auto"]
    quote: bool = False
    tasks: Names
    task_folder: str | None
    task_limit: PositiveInt | None


class Memory(_Section):
    limit: Size | None


class Cluster(_Section):
    address: str | None
    studies: Annotated[str, Field(pattern=r"^postgresql://([^:@/]+@)?[^@]+$")] | None


class Tracking(_Section):
    experiment: Annotated[str, Field(min_length=1)]
    log_model: bool = False
    register_as: Annotated[str, Field(pattern=r"^[^/:]*[^/:\s][^/:]*$")] | None = Field(
        None, alias="register"
    )


class Config(_Section):
    model: Model
    data: Data
    objective: Objective
    target: TargetOptions
    hardware: Hardware | None = None
    calibrate: Calibrate
    sensitivity: Sensitivity
    search: SearchOptions
    quantize: Quantize
    evaluate: Evaluate
    memory: Memory
    cluster: Cluster
    tracking: Tracking
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    threads: PositiveInt | None
    output: str
    store: str
    store_limit: Annotated[NonNegativeInt, BeforeValidator(parse_size)] | None = None
    dry_run: bool
    stop_after: Stage
    repeat: str | None

    @property
    def is_family(self) -> bool:
        return isinstance(self.objective.bits, list)

    def members(self) -> list["Config"]:
        """One for each size of a family, from the smallest; or this one."""
        if not isinstance(sizes := self.objective.bits, list):
            return [self]
        objectives = (self.objective.model_copy(update={"bits": b}) for b in sorted(set(sizes)))
        return [self.model_copy(update={"objective": objective}) for objective in objectives]


PATH_KEYS = (
    "model.path",
    "data.path",
    "data.report_path",
    "objective.like",
    "target.template",
    "target.converter",
    "sensitivity.table",
    "search.plan",
    "evaluate.task_folder",
    "output",
    "store",
)
_MAY_BE_ON_THE_HUB = ("model.path", "data.path", "data.report_path")


def parse_config(raw: Mapping[str, Any], launch_folder: Path) -> Config:
    """Validate composed settings, and make their paths absolute from the launch folder."""
    try:
        values = Config.model_validate(raw).model_dump()
    except ValidationError as error:
        raise UserError(_explained(error.errors())) from None
    check_numbers(values)
    for key in PATH_KEYS:
        section, _, name = key.rpartition(".")
        holder = values[section] if section else values
        if holder[name] is not None:
            path = (launch_folder / Path(holder[name]).expanduser()).resolve()
            if key not in _MAY_BE_ON_THE_HUB or path.exists():
                holder[name] = str(path)
    config = Config.model_validate(values)
    if not config.model.path and config.repeat is None:
        raise UserError(
            f"No model is given. Add +model=NAME, one of {', '.join(options('model'))}, or "
            "model.path=NAME_OR_FOLDER."
        )
    if config.is_family and (config.search.plan or config.stop_after != "evaluate"):
        raise UserError(
            "A list in objective.bits takes neither search.plan nor stop_after. Give one size."
        )
    return config


def resolved(composed: Any) -> Any:
    """Hydra's config as plain values."""
    try:
        return OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{error.full_key}: {reason}. Write \\${{ for a literal ${{.") from None


def defaults() -> dict[Any, Any]:
    """`conf/config.yaml` without Hydra's own parts."""
    values = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    assert isinstance(values, dict)
    return {key: value for key, value in values.items() if key not in ("defaults", "hydra")}


def options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    """Every valid dotted key, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys(kind, f"{prefix}{name}.")


def unknown_key(key: str) -> str:
    section = key.rpartition(".")[0]
    valid = list(keys())
    siblings = [k for k in valid if k.rpartition(".")[0] == section]
    siblings = siblings or [k for k in valid if "." not in k]
    name = key.rpartition(".")[2]  # it may be right, and only its section wrong or left out
    elsewhere = [k for k in valid if k.rpartition(".")[2] in (name, f"{name}_mb")]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(key, valid)
    return f"Unknown key {key}.{hint} Valid keys: {', '.join(siblings)}."


def _explained(problems: list[Any]) -> str:
    """A value that may be a number or a list is judged as the one that it is."""

    def is_other_type(problem: Any) -> bool:
        tried = next((part for part in problem["loc"] if _TYPE_NAME.search(str(part))), None)
        return problem["loc"][-1] == tried and ("[" in tried) != isinstance(problem["input"], list)

    return "\n".join(_explain(problem) for problem in problems if not is_other_type(problem))


def _explain(problem: Any) -> str:
    # Where a value may have several types, pydantic also names the one that it tried.
    key = ".".join(str(part) for part in problem["loc"] if not _TYPE_NAME.search(str(part)))
    key = key.replace("store_limit", "store.limit")
    if problem["type"] == "extra_forbidden":
        return unknown_key(key)
    if problem["type"] == "missing":
        return f"{key} is missing. Set it; conf/config.yaml has the defaults."
    if key == "cluster.studies":  # the config is logged, so it must hold no password
        return f"{key} must be postgresql://USER@HOST/DATABASE. Put a password in PGPASSWORD."
    return f"{key}={problem['input']}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
