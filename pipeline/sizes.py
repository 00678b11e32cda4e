"""Sizes as users write them."""

import re
from typing import Any

from pipeline.errors import UserError

DEFAULT_BITS = 6
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(value: Any) -> Any:
    """Text becomes bytes. Anything else passes unchanged."""
    if not isinstance(value, str):
        return value
    if not (match := _SIZE.fullmatch(value.strip())):
        raise UserError("write a number of bytes, or a size such as 90MB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)
