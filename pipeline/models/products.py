"""Run a model's matrix products in the fastest way that this processor has."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.algorithms.linalg import avoids_mkl
from pipeline.support.placement import Precision

_FEWEST_PLACES = 16  # for which it pays that oneDNN rearranges the matrix
_QUERIES = 256


def native_precision(device: torch.device) -> Precision:
    """bf16 where the processor has it. Emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    if device.type == "mps":
        return "fp32"
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


@contextlib.contextmanager
def fast_products(precision: Precision, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        if precision == "bf16":
            modes.enter_context(torch.autocast(device.type, torch.bfloat16))
        if device.type == "cpu" and avoids_mkl():
            modes.enter_context(_PlainAttention() if precision == "bf16" else _OneDnnProducts())
        yield


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.detach(), matrix.detach().T, None, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    """x [..., in] times a matrix [in, out] that needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return _product(x, matrix).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _product(gradients[0], ctx.saved_tensors[0].T), None


class _OneDnnProducts(TorchFunctionMode):
    """Sends the float32 products of Linear and Conv1D modules, and of experts, to oneDNN."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs and func in (functional.linear, torch.addmm) and args[1].dim() == 2:
            if func is torch.addmm:
                bias, x, matrix = args
            else:  # fused experts pass no bias
                x, matrix, bias = args[0], args[1].T, args[2] if len(args) > 2 else None
            is_frozen = not (matrix.requires_grad and torch.is_grad_enabled())
            is_plain = x.is_cpu and x.dim() > 1 and x.dtype == matrix.dtype == torch.float32
            if is_frozen and is_plain and x.shape[:-1].numel() >= _FEWEST_PLACES:
                product = _FrozenProduct.apply(x, matrix)
                return product if bias is None else product + bias
        return func(*args, **(kwargs or {}))


class _PlainAttention(TorchFunctionMode):
    """torch's fused attention multiplies through MKL. Plain bf16 products take half as long."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_causal = func is functional.scaled_dot_product_attention and kwargs.get("is_causal")
        if is_causal and len(args) == 3 and args[0].dim() == 4 and kwargs.get("attn_mask") is None:
            queries, keys, values = (x.bfloat16() for x in args)
            return causal_attention(queries, keys, values, kwargs.get("scale"))
        return func(*args, **kwargs)


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Each is [rows, heads, tokens, head width], and query heads may share their keys.

    A run of queries at a time, which leaves out most of the masked half.
    """
    scaled = queries * (scale or queries.shape[3] ** -0.5)
    grouped, outputs = scaled.unflatten(1, (keys.shape[1], -1)), []
    for number, run in enumerate(grouped.split(_QUERIES, 3)):
        start = number * _QUERIES
        stop = start + run.shape[3]
        future = run.new_full((stop - start, min(stop, keys.shape[2])), -torch.inf).triu(start + 1)
        scores = (run.flatten(2, 3) @ keys[:, :, :stop].mT).unflatten(2, run.shape[2:4])
        weights = (scores + future).softmax(-1).flatten(2, 3)
        outputs.append((weights @ values[:, :, :stop]).unflatten(2, run.shape[2:4]))
    return torch.cat(outputs, 3).flatten(1, 2)
