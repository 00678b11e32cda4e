"""What llama.cpp does to a product's input on a processor, and to the keys and values it caches.

It converts the input to the weights' `vec_dot_type`, which is Q8_K for the types in blocks of 256,
Q8_0 or Q8_1 for the others, and the weights' own type for floats. One outlier coarsens its whole
block, which can cost more than rounding the weights does.
"""

from functools import partial

import torch
from torch import Tensor

from pipeline.formats.inputs import Rounding, to_int8_levels
from pipeline.formats.schemes import FloatScheme, Scheme
from pipeline.models.arithmetic import CacheRounding
from pipeline.models.layers import Layer
from pipeline.targets.gguf_container import block_of

CACHE_SPAN = 32  # values in a block of each quantized type of cache
_ROTATED = 64  # heads are rotated if their width is a multiple of this


def input_rounding(layer: Layer, scheme: Scheme) -> Rounding | None:
    if isinstance(scheme, FloatScheme):
        return None if scheme.bits == 32 else partial(_through, scheme.dtype)
    if block_of(scheme.name)[0] == 256:
        return partial(to_int8_levels, span=256)
    return partial(to_int8_levels, span=32, scale_type=torch.float16)


def _through(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype).to(values.dtype)


def cache_roundings() -> dict[str, CacheRounding]:
    """From the finest."""
    q8_0 = partial(to_int8_levels, span=CACHE_SPAN, scale_type=torch.float16)
    return {"q8_0": partial(_cached, q8_0), "q4_0": partial(_cached, _to_q4_0_levels)}


def _cached(rounding: Rounding, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Hadamard matrices spread the outliers first: for keys, the largest that tiles a head.

    Where a GGUF reorders a head for RoPE, other keys share a block, and lose as much.
    """
    width = keys.shape[-1]
    return _rotated(rounding, keys, width & -width), _rotated(rounding, values, _ROTATED)


def _rotated(rounding: Rounding, heads: Tensor, size: int) -> Tensor:
    if heads.shape[-1] % _ROTATED:
        return rounding(heads)
    matrix = heads.new_ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]) / 2**0.5, matrix)
    return (rounding(heads.unflatten(-1, (-1, size)) @ matrix) @ matrix).flatten(-2)


def _to_q4_0_levels(values: Tensor) -> Tensor:
    """The value of greatest magnitude in a block, with its sign, becomes the code -8."""
    blocks = values.unflatten(-1, (-1, CACHE_SPAN))
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = ((blocks / scale).nan_to_num() + 0.5).floor().clamp(-8, 7)
    return (codes * scale.to(torch.float16)).flatten(-2)
