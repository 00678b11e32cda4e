"""Compressors by name."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pipeline.gradients.base import Compressor
from pipeline.gradients.dense import Quantized, Uncompressed
from pipeline.gradients.feedback import ErrorFeedback
from pipeline.gradients.lowrank import LowRank, PowerSGD
from pipeline.gradients.sparse import RandomK, Sketch, Threshold, TopK
from pipeline.support.errors import UserError, suggestion

COMPRESSORS: dict[str, Callable[..., Compressor]] = {
    "none": Uncompressed,
    **{f"int{bits}": partial(Quantized, bits) for bits in (8, 4, 2, 1)},
    "topk": TopK,
    "threshold": Threshold,
    "randomk": RandomK,
    "sketch": Sketch,
    "powersgd": PowerSGD,
    "lowrank": LowRank,
}
_signature = cache(inspect.signature)


def compressor(name: str, *, error_feedback: bool = False, **options: Any) -> Compressor:
    """The compressor of that name, such as `compressor("topk", ratio=0.01)`."""
    key = str(name).lower().replace("-", "").replace("_", "")
    if key not in COMPRESSORS:
        hint = " `adaptive` divides a budget among a model's layers: give it to `attach`."
        raise UserError(
            f"Unknown compressor {name!r}.{suggestion(key, COMPRESSORS)} "
            f"Choose from {', '.join(COMPRESSORS)}.{hint * (key == 'adaptive')}"
        )
    valid = _signature(COMPRESSORS[key]).parameters
    if unknown := [option for option in options if option not in valid]:
        raise UserError(f"{key} has no option {unknown[0]!r}. Its options: {', '.join(valid)}.")
    made = COMPRESSORS[key](**options)
    return ErrorFeedback(made) if error_feedback else made
