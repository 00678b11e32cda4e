"""Run a model's matrix products in the fastest way that this processor has."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.algorithms.linalg import matmul, prefers_numpy
from pipeline.support.placement import Precision


def native_precision(device: torch.device) -> Precision:
    """bf16 where the processor has it. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if device.type == "mps":
        return "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def fast_products(
    precision: Precision, device: torch.device
) -> contextlib.AbstractContextManager[Any]:
    if precision == "bf16":
        return torch.autocast(device.type, torch.bfloat16)
    return (
        _NumpyProducts() if device.type == "cpu" and prefers_numpy() else contextlib.nullcontext()
    )


class _FrozenProduct(torch.autograd.Function):
    """x [..., in] times a matrix [in, out] that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return matmul(x.flatten(0, -2), matrix).unflatten(0, x.shape[:-1]).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (gradient,), (matrix,) = gradients, ctx.saved_tensors
        return matmul(gradient.flatten(0, -2), matrix.T).unflatten(0, gradient.shape[:-1]), None


class _NumpyProducts(TorchFunctionMode):
    """Sends the products of Linear and Conv1D modules, and of experts, to numpy's BLAS."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and func in (torch.nn.functional.linear, torch.addmm) and args[1].dim() == 2:
            if func is torch.addmm:
                bias, x, matrix = args
            else:  # fused experts pass no bias
                x, matrix, bias = args[0], args[1].T, args[2] if len(args) > 2 else None
            frozen = not (matrix.requires_grad and torch.is_grad_enabled())
            if frozen and x.is_cpu and x.dim() > 1 and x.dtype == matrix.dtype == torch.float32:
                product = _FrozenProduct.apply(x, matrix)
                return product if bias is None else product + bias
        return func(*args, **(kwargs or {}))
