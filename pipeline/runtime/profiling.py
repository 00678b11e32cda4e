"""Measure this machine into a hardware profile, with the fused step on made-up models."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from transformers import LlamaConfig

from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.allocate.hardware import Hardware
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import find_layers
from pipeline.models.pretrained import empty_model
from pipeline.runtime.fused import FusedForward
from pipeline.runtime.loading import assemble
from pipeline.runtime.speed import time_tokens
from pipeline.support.console import progress

_DEPTH, _WIDTH = 24, 768
_PROMPT = torch.zeros(1, 16, dtype=torch.long)


def random_llama(scheme: Scheme, width: int, depth: int, vocabulary: int = 256) -> Any:
    """Every block has the same values, each in memory of its own."""
    heads = max(1, width // 64)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=max(width, 8 * width // 3 // 256 * 256),
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
    )
    model, generator = (
        empty_model(config, None, "a made-up config"),
        torch.Generator().manual_seed(0),
    )
    samples = {
        cols: encode(
            0.02 * torch.randn(16, cols, generator=generator),
            scheme,
            plain_feedback(torch.eye(cols)),
            False,
        )
        for cols in {layer.cols for layer in find_layers(model)}
    }

    def encoded(layer: Any) -> Any:
        sample, times = samples[layer.cols], layer.rows // 16
        qparams = {name: values.repeat(times, 1) for name, values in sample.qparams.items()}
        return type(sample)(sample.scheme, sample.codes.repeat(times, 1), qparams)

    stored: Any = SimpleNamespace(encoded=encoded, tensor=lambda name: torch.ones(width), notes=[])
    model = assemble(model, stored, int8=True)
    model.forward = FusedForward(model)
    return model


def measure_machine(name: str, schemes: Sequence[Scheme], depth: int = _DEPTH) -> Hardware:
    """A wide model gives each scheme's time for a weight, and a narrow one what a layer adds."""

    def step(model: Any) -> float:
        time_tokens(model, _PROMPT, 1)
        return min(time_tokens(model, _PROMPT, 12)[1] for _ in range(2))

    layers = 7 * depth + 1
    fixed = step(random_llama(parse_scheme("int4-channel-sym"), 64, depth))
    rates = {}
    for scheme in progress(schemes, "timing schemes"):
        model = random_llama(scheme, _WIDTH, depth)
        matrices = [m.matrix for m in model.modules() if hasattr(m, "int8")]
        weights = sum(matrix.rows * matrix.cols for matrix in matrices)
        rates[scheme.name] = round(max(step(model) - fixed, 1e-7) * 1e9 / weights, 5)
    return Hardware(name=name, ns_per_weight=rates, us_per_call=round(fixed * 1e6 / layers, 2))
