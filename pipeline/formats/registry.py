"""Scheme names, as users and stored files write them."""

import functools
import re
from collections.abc import Callable
from typing import Any

from pipeline.formats.affine import AFFINE_SCHEMES
from pipeline.formats.fp4 import NVFP4
from pipeline.formats.fp8 import FP8_BLOCK, Fp8Scheme
from pipeline.formats.ggml import GGML_SCHEMES
from pipeline.formats.inputs import INPUT_GROUPS, InputFormat
from pipeline.formats.integer import Extent, IntScheme
from pipeline.formats.lowbit import BinaryScheme, TernaryScheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Activated, Scheme
from pipeline.support.errors import UserError

NAMED_SCHEMES: dict[str, Scheme] = {
    **GGML_SCHEMES,
    **{scheme.name: scheme for scheme in FLOAT_SCHEMES.values()},
    **{scheme.name.upper(): scheme for scheme in (NVFP4, FP8_BLOCK)},
}
# Schemes named `<family>-<extent>[-sym or -asym]`, made from an extent and whether symmetric.
FAMILIES: dict[str, Callable[[Extent, bool], Scheme]] = {
    **{f"int{bits}": functools.partial(IntScheme, bits) for bits in range(2, 17)},
    "int1": BinaryScheme,
    "binary": BinaryScheme,
    "ternary": lambda extent, _: TernaryScheme(extent, dense=True),
    "ternary2": lambda extent, _: TernaryScheme(extent, dense=False),
    "fp8": lambda extent, _: Fp8Scheme(extent),
}
_SHORT_NAMES = {
    "binary": "binary-channel-sym",
    "ternary": "ternary-channel",
    "nvfp4a16": "nvfp4-g16",
    "nvfp4a4": "nvfp4-g16+nvfp4",
    "mxfp4a16": "mxfp4",
    "mxfp4a4": "mxfp4+mxfp4",
    "w8a8-batch": "int8-channel-sym+uint8-dynamic",
    "fp8_block": "fp8-block+fp8-g128",
    **{
        name + suffix: f"{scheme}-{mode}"
        for name, scheme in (
            ("w8a8", "int8-channel-sym+int8"),
            ("w7a8", "int7-channel-sym+int8"),
            ("w4a8", "int4-g64-sym+int8"),
            ("fp8", "fp8-channel+fp8"),
        )
        for suffix, mode in (("", "dynamic"), ("-dynamic", "dynamic"), ("-static", "static"))
    },
}
_GROUPED = re.compile(r"(\w+)-(?:g([1-9]\d{0,5})|(channel|tensor))(-a?sym)?")
_INPUTS = re.compile(
    rf"(.+)\+(?:(int8|fp8|uint8(?=-dynamic))-(dynamic|static)|({'|'.join(INPUT_GROUPS)}))"
)


@functools.cache
def parse_scheme(name: str) -> Scheme:
    """The scheme of that name, in any letter case."""
    text = name.strip().lower()
    text = _SHORT_NAMES.get(text, text)
    if scheme := NAMED_SCHEMES.get(text.upper()) or AFFINE_SCHEMES.get(text) or _grouped(text):
        return scheme
    match: Any = _INPUTS.fullmatch(text)
    if match and not (stored := parse_scheme(match[1])).is_float and not stored.activations:
        return Activated(stored, InputFormat.of(match[2] or match[4], match[3] == "static"))
    raise UserError(
        f"Unknown scheme {name!r}. Write int<1 to 16>-<g64, channel or tensor>-<sym or asym>, as "
        f"in int4-g64-asym, or one of {', '.join(NAMED_SCHEMES)}, W8A8, W4A8, FP8, "
        "FP8_BLOCK, NVFP4A16, NVFP4A4, MXFP4A4, affine4-g64, binary, ternary."
    )


def _grouped(text: str) -> Scheme | None:
    match: Any = _GROUPED.fullmatch(text)
    if not match or match[1] not in FAMILIES:
        return None
    scheme = FAMILIES[match[1]](match[3] or int(match[2]), match[4] != "-asym")
    # A family with both forms must name one. The others are symmetric, and may say so.
    return scheme if scheme.name.endswith("sym") == bool(match[4]) or match[4] == "-sym" else None
