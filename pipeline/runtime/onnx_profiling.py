"""Measure onnxruntime on this machine into a hardware profile, with a made-up encoder's MLP."""

import timeit
from collections.abc import Sequence
from dataclasses import replace

import torch
from onnx import TensorProto, helper

from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.allocate.hardware import Hardware
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.targets.onnx import layers as onnx_layers
from pipeline.targets.onnx.reader import OnnxSession
from pipeline.targets.onnx.target import DEFAULTS, stores
from pipeline.targets.onnx.writer import as_file

_SHAPES = ((2048, 512), (512, 2048))
_TOKENS = 512  # a batch of 16 sentences


def measure_onnxruntime(name: str, wanted: Sequence[str] | None) -> Hardware:
    """A latency is weighed against the original's, so the float types are always timed."""
    schemes = dict.fromkeys(map(parse_scheme, ["BF16", "F16", "F32", *(wanted or DEFAULTS)]))
    for scheme in schemes:
        if not stores(scheme, min(_SHAPES[0])):
            raise UserError(f"target=onnx cannot store {scheme.name}. Try {', '.join(DEFAULTS)}.")
    weights = sum(rows * cols for rows, cols in _SHAPES)
    seconds = {scheme.name: _seconds(scheme) for scheme in progress(schemes, "timing schemes")}
    rates = {key: round(1e9 * value / weights / _TOKENS, 6) for key, value in seconds.items()}
    return Hardware(name=name, ns_per_weight=rates)


def _seconds(scheme: Scheme) -> float:
    nodes, tensors, generator = [], [], torch.Generator().manual_seed(0)
    for number, (rows, cols) in enumerate(_SHAPES):
        weight = 0.02 * torch.randn(rows, cols, generator=generator)
        encoded = encode(weight, scheme.weights, plain_feedback(torch.eye(cols)), search=False)
        if form := scheme.activations:
            encoded = replace(encoded, inputs=InputQuantizer(form, 1 / 32 if form.static else None))
        arrays = onnx_layers.to_arrays(encoded)
        tensors += [onnx_layers.stored(f"{number}.{key}", array) for key, array in arrays.items()]
        nodes += onnx_layers.product(
            str(number), scheme, rows, cols, [f"x{number}"], f"x{number + 1}"
        )
    first, last = (
        helper.make_tensor_value_info(f"x{number}", TensorProto.FLOAT, None)
        for number in (0, len(_SHAPES))
    )
    graph = helper.make_graph(nodes, "timed", [first], [last], tensors)
    session = OnnxSession(as_file(graph).SerializeToString())
    x = torch.randn(1, _TOKENS, _SHAPES[0][1], generator=generator)
    return min(timeit.repeat(lambda: session(x0=x), number=1, repeat=15))
