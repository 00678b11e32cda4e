"""What llama.cpp does to a product's input on a processor.

It converts the input to the weights' `vec_dot_type`, which is Q8_K for the types in blocks of 256,
Q8_0 or Q8_1 for the others, and the weights' own type for floats. One outlier coarsens its whole
block, which can cost more than rounding the weights does.
"""

from functools import partial

import torch
from torch import Tensor

from pipeline.formats.inputs import Rounding, to_int8_levels
from pipeline.formats.schemes import FloatScheme, Scheme
from pipeline.models.layers import Layer
from pipeline.targets.gguf_container import block_of


def input_rounding(layer: Layer, scheme: Scheme) -> Rounding | None:
    if isinstance(scheme, FloatScheme):
        return None if scheme.bits == 32 else partial(_through, scheme.dtype)
    if block_of(scheme.name)[0] == 256:
        return partial(to_int8_levels, span=256)
    return partial(to_int8_levels, span=32, scale_type=torch.float16)


def _through(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype).to(values.dtype)
