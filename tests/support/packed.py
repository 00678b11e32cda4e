"""Schemes and inputs on which packed modules are tried."""

import torch

IDS = torch.arange(3, 43)[None]
# Between them: every plane, every kind of offset, groups of 16, a table, and floats.
CORE = ["int3-g16-asym", "Q5_1", "IQ4_NL", "Q8_0", "BF16"]
REST = [
    "binary",
    "binary-g32-asym",
    "ternary",
    "int4-channel-asym",
    "int7-g48-sym",
    "int8-tensor-asym",
]
REST += [
    "Q4_0",
    "Q5_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q6_K",
    "IQ4_XS",
    "TQ1_0",
    "F16",
    "F32",
    "fp8-channel",
]
