"""Sizes and other numbers as users write them."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from pipeline.support.errors import UserError

DEFAULT_BITS = 6
MAX_TRAIN_RATE = 1000  # at which one step moves each weight by ten levels of its grid
_LARGEST = 1e18  # fits 64 bits, and no product or quotient of a few such overflows a float
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_QUANTITY = re.compile(r"(\d+(?:\.\d+)?)[\s-]*([a-z%]+)")


def parse_size(value: Any) -> Any:
    """Text becomes bytes. Anything else passes unchanged."""
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip())):
        raise UserError("write a number of bytes, or a size such as 90MB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size_bytes = float(number) * (1024 if binary else 1000) ** power
    check_numbers({"bytes": size_bytes})
    return round(size_bytes)


def _parse_megabytes(value: Any) -> Any:
    """A bare number counts megabytes already."""
    has_unit = isinstance(value, str) and value.strip().lower().endswith(tuple("kmgtib"))
    return parse_size(value) / 1e6 if has_unit else value


def _each(parse: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda x: list(map(parse, x)) if isinstance(x, list) else parse(x))


Megabytes = Annotated[PositiveFloat, BeforeValidator(_parse_megabytes)]
# One budget, or a list of them.
Numbers = PositiveFloat | Annotated[list[PositiveFloat], Field(min_length=1)]
Memories = Annotated[Numbers, _each(_parse_megabytes)]
Sizes = Annotated[
    PositiveInt | Annotated[list[PositiveInt], Field(min_length=1)], _each(parse_size)
]


def with_units(units: Mapping[str, float]) -> BeforeValidator:
    """Lets a number, or each in a list, end in one of these units. Each maps to its factor."""

    def parse(value: Any) -> Any:
        match = _QUANTITY.fullmatch(value.strip().lower()) if isinstance(value, str) else None
        return float(match[1]) * units[match[2]] if match and match[2] in units else value

    return _each(parse)


def check_numbers(settings: Mapping[str, Any], prefix: str = "") -> None:
    """Refuse a number, however deeply nested, that is too large or too small to compute with."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            check_numbers(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            check_numbers(
                {str(place): item for place, item in enumerate(value)}, f"{prefix}{name}."
            )
        elif (
            isinstance(value, int | float) and value and not 1 / _LARGEST <= abs(value) <= _LARGEST
        ):
            raise UserError(
                f"{prefix}{name}={value} is out of range. Give a number from {1 / _LARGEST:g} to "
                f"{_LARGEST:g}."
            )
