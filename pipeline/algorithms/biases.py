"""Biases in 8 bits."""

import torch
from torch import Tensor

from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.formats.integer import IntScheme
from pipeline.formats.schemes import Encoded

BIAS_SCHEME = IntScheme(8, "channel", symmetric=True)


def is_bias(shape: tuple[int, ...], name: str) -> bool:
    return len(shape) == 1 and shape[0] > 0 and name.endswith("bias")


def encode_bias(bias: Tensor) -> Encoded:
    """As one row, to the nearest code, with nothing clipped."""
    even = plain_feedback(torch.ones(1).expand(len(bias), len(bias)))
    return encode(bias.float()[None], BIAS_SCHEME, even, search=False)


def rounded_bias(name: str, tensor: Tensor) -> Tensor:
    """Any other tensor passes unchanged."""
    if not is_bias(tuple(tensor.shape), name):
        return tensor
    return encode_bias(tensor).decode()[0].to(tensor.dtype)
