"""Seconds that llm-compressor's GPTQ solver takes on one random matrix."""

import json
import sys
import timeit

import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

rows, cols = map(int, sys.argv[1:])
weight, x = torch.randn(1, rows, cols), torch.randn(1, 2 * cols, cols)
hessian = x.mT @ x / x.shape[1]
options = QuantizationArgs(num_bits=4, symmetric=False, group_size=64, actorder="weight")
low, high = weight.view(1, rows, -1, 64).aminmax(dim=-1)
scale = (high - low) / 15
zero = (-8 - low / scale).round().to(torch.int8)
times = timeit.repeat(
    lambda: quantize_weight(weight.clone(), hessian.clone(), scale, zero, None, options),
    number=1,
    repeat=3,
)
print(json.dumps({"peer": min(times)}))
