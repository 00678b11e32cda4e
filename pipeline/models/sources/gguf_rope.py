"""The rotary embedding that llama.cpp makes of a GGUF, as transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.models.sources.gguf_keys import Keys, NotUnderstood

# Each holds a divisor for every frequency. The last two are for short and for long contexts.
FREQS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


def rope_parameters(keys: Keys, divisors: Mapping[str, Tensor]) -> dict[str, Any]:
    context, theta = keys.need("context_length"), keys.get("rope.freq_base", 10000.0)
    keys.skip("rope.scaling.finetuned")
    keys.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind = keys.get("rope.scaling.type")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    factor = factor if factor and kind != "none" else 1.0
    original = keys.get("rope.scaling.original_context_length") or context
    attention = keys.get("rope.scaling.attn_factor", 1.0)
    rope = {"rope_type": "default", "rope_theta": theta}
    if kind == "yarn":
        if divisors:
            raise NotUnderstood(f"it has both YaRN and {next(iter(divisors))}")
        rope |= {"rope_type": "yarn", "factor": factor, "truncate": True}
        if attention != 1:
            rope["attention_factor"] = attention * (1 + 0.1 * math.log(max(factor, 1)))
        return rope | {"original_max_position_embeddings": original}
    if not divisors:
        keys.require("rope.scaling.attn_factor", 1)
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if divisors.keys() == {FREQS}:
        short = long = factor * divisors[FREQS]
        if attention == 1 and (llama3 := _as_llama3(short.double(), theta)):
            return rope | llama3
        original = context
    elif divisors.keys() == {SHORT, LONG}:
        short, long = factor * divisors[SHORT], factor * divisors[LONG]
    else:
        raise NotUnderstood(f"its RoPE tensors, {' and '.join(divisors)}, do not belong together")
    return rope | {
        "rope_type": "longrope",  # the one type that takes any divisors
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "factor": context / original,
        "attention_factor": attention,
        "original_max_position_embeddings": original,
    }


def _as_llama3(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    """The settings of Llama 3's scaling that give these divisors, since more runtimes know it.

    A frequency that makes t turns in the original context is multiplied by a blend of 1/factor and
    1, whose share of 1 is (t - low) / (high - low), clamped. Only ratios count, so low is 1.
    """
    factor = float(divisors.max())
    turns = theta ** -(torch.arange(len(divisors)).double() / len(divisors)) / (2 * math.pi)
    share = (1 / divisors - 1 / factor) / (1 - 1 / factor)
    between = (share > 1e-4) & (share < 1 - 1e-4)
    if between.sum() < 2:
        return None
    x, y = turns[between], share[between]
    slope = (y[0] - y[-1]) / (x[0] - x[-1])
    span = 1 / (slope * x[0] - y[0])  # high - low
    original, span = (slope * span).round(), span.round(decimals=3)
    if not (span > 0 and torch.allclose(((original * turns - 1) / span).clamp(0, 1), share, 1e-4)):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 1 + float(span),
        "original_max_position_embeddings": int(original),
    }


def as_proportional(divisors: Tensor) -> dict[str, Any]:
    """Gemma 4 leaves its low frequencies unrotated, by dividing them by a huge number."""
    rotated = int((divisors == 1).sum())
    if (divisors[rotated:] < 1e20).any():
        raise NotUnderstood(f"{FREQS} is not of Gemma 4's form")
    return {"rope_type": "proportional", "partial_rotary_factor": fraction(rotated, len(divisors))}


def fraction(part: int, whole: int) -> float:
    """transformers multiplies it by `whole` and rounds down, which must give `part` again."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)
