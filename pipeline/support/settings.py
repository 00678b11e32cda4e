"""Settings as frozen values, with messages that name the key and what is valid."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, ValidationError

from pipeline.support.errors import UserError, suggestion
from pipeline.support.sizes import check_numbers, parse_size

_TYPE_NAME = re.compile(r"^constrained-|\[")
_PACKAGE = Path(__file__).resolve().parent.parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Size = Annotated[PositiveInt, BeforeValidator(parse_size)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """`prefix` is what the user writes before these keys."""
        try:
            section = cls.model_validate(values)
        except ValidationError as error:
            raise UserError(prefix + _explained(error.errors(), cls)) from None
        check_numbers(section.model_dump(), prefix)
        return section

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        return self.parse(updated(self.model_dump(), changes))


def updated(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` has keys such as `search.trials`, or maps for whole sections."""
    values = dict(values)
    for key, value in changes.items():
        section, _, name = key.partition(".")
        inner = {name: value} if name else value
        if isinstance(inner, Mapping) and isinstance(values.get(section), Mapping):
            inner = {**values[section], **inner}
        values[section] = inner
    return values


def keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Every valid dotted key, sections included."""
    for name, field in model.model_fields.items():
        yield prefix + (field.alias or name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys(kind, f"{prefix}{name}.")


def unknown_key(key: str, kind: type[BaseModel]) -> str:
    section = key.rpartition(".")[0]
    valid = list(keys(kind))
    siblings = [k for k in valid if k.rpartition(".")[0] == section]
    siblings = siblings or [k for k in valid if "." not in k]
    name = key.rpartition(".")[2]  # it may be right, and only its section wrong or left out
    elsewhere = [k for k in valid if k.rpartition(".")[2] in (name, f"{name}_mb")]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(key, valid)
    return f"Unknown key {key}.{hint} Valid keys: {', '.join(siblings)}."


def _explained(problems: list[Any], kind: type[BaseModel]) -> str:
    """A value that may be a number or a list is judged as the one that it is."""

    def is_other_type(problem: Any) -> bool:
        tried = next((part for part in problem["loc"] if _TYPE_NAME.search(str(part))), None)
        return problem["loc"][-1] == tried and ("[" in tried) != isinstance(problem["input"], list)

    return "\n".join(_explain(problem, kind) for problem in problems if not is_other_type(problem))


def _explain(problem: Any, kind: type[BaseModel]) -> str:
    # Where a value may have several types, pydantic also names the one that it tried.
    key = ".".join(str(part) for part in problem["loc"] if not _TYPE_NAME.search(str(part)))
    key = key.replace("store_limit", "store.limit")
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, kind)
    if problem["type"] == "missing":
        return f"{key} is missing. Set it; conf/config.yaml has the defaults."
    if key == "cluster.studies":  # the config is logged, so it must hold no password
        return f"{key} must be postgresql://USER@HOST/DATABASE. Put a password in PGPASSWORD."
    return f"{key}={problem['input']}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."
