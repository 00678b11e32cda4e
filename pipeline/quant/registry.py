"""Scheme names, as users and stored files write them."""

import functools
import re
from typing import Any

from pipeline.errors import UserError
from pipeline.quant.ggml import GGML_SCHEMES
from pipeline.quant.integer import IntScheme
from pipeline.quant.schemes import FLOAT_SCHEMES, Scheme

NAMED_SCHEMES: dict[str, Scheme] = {
    **GGML_SCHEMES,
    **{scheme.name: scheme for scheme in FLOAT_SCHEMES.values()},
}
_INTEGER = re.compile(r"int([2-8])-(?:g([1-9]\d{0,5})|(channel|tensor))-(sym|asym)")


@functools.cache
def parse_scheme(name: str) -> Scheme:
    """The scheme of that name, in any letter case."""
    if scheme := NAMED_SCHEMES.get(name.strip().upper()):
        return scheme
    if match := _INTEGER.fullmatch(name.strip().lower()):
        group: Any = match[3] or int(match[2])
        return IntScheme(int(match[1]), group, match[4] == "sym")
    raise UserError(
        f"Unknown scheme {name!r}. Write int<2 to 8>-<g64, channel or tensor>-<sym or asym>, as "
        f"in int4-g64-asym, or one of {', '.join(NAMED_SCHEMES)}."
    )
