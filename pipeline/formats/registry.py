"""Scheme names, as users and stored files write them."""

import functools
import re
from typing import Any

from pipeline.errors import UserError
from pipeline.formats.fp8 import Fp8Scheme
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.inputs import InputFormat
from pipeline.formats.integer import IntScheme
from pipeline.formats.lowbit import BinaryScheme, TernaryScheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Activated, GridScheme, Scheme

NAMED_SCHEMES: dict[str, Scheme] = {
    **GGML_SCHEMES,
    **{scheme.name: scheme for scheme in FLOAT_SCHEMES.values()},
}
_SHORT_NAMES = {
    "binary": "binary-channel-sym",
    "ternary": "ternary-channel",
    **{
        name + suffix: f"{scheme}-{mode}"
        for name, scheme in (
            ("w8a8", "int8-channel-sym+int8"),
            ("w4a8", "int4-g64-sym+int8"),
            ("fp8", "fp8-channel+fp8"),
        )
        for suffix, mode in (("", "dynamic"), ("-dynamic", "dynamic"), ("-static", "static"))
    },
}
_GROUPED = re.compile(
    r"(?:int([1-9]|1[0-6])|(binary|ternary2?|fp8))-(?:g([1-9]\d{0,5})|(channel|tensor))(-a?sym)?"
)
_INPUTS = re.compile(r"(.+)\+(int8|fp8)-(dynamic|static)")


@functools.cache
def parse_scheme(name: str) -> Scheme:
    """The scheme of that name, in any letter case."""
    text = name.strip().lower()
    text = _SHORT_NAMES.get(text, text)
    if scheme := NAMED_SCHEMES.get(text.upper()) or _grouped(text):
        return scheme
    match: Any = _INPUTS.fullmatch(text)
    if match and isinstance(stored := parse_scheme(match[1]), GridScheme):
        return Activated(stored, InputFormat(match[2], match[3] == "static"))
    raise UserError(
        f"Unknown scheme {name!r}. Write int<1 to 16>-<g64, channel or tensor>-<sym or asym>, as "
        f"in int4-g64-asym, or one of {', '.join(NAMED_SCHEMES)}, W8A8, W4A8, FP8, binary, ternary."
    )


def _grouped(text: str) -> Scheme | None:
    if not (match := _GROUPED.fullmatch(text)):
        return None
    bits, family, symmetry = match[1], match[2], match[5]
    group: Any = match[4] or int(match[3])
    if family in ("ternary", "ternary2", "fp8"):
        plain = Fp8Scheme(group) if family == "fp8" else TernaryScheme(group, family == "ternary")
        return None if symmetry == "-asym" else plain
    if not symmetry:
        return None
    if family == "binary" or bits == "1":
        return BinaryScheme(group, symmetry == "-sym")
    return IntScheme(int(bits), group, symmetry == "-sym")
