"""See each product of a network's weights, with its input and perhaps its output's gradient.

Products are caught as torch calls, and known by the tensor that they multiply with. So tied
weights, the slices of fused experts and attention's own projections are all seen, with or without
a module of their own.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.algorithms.linalg import matmul
from pipeline.models.experts import expert_products
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.support import memory

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
# The places of the input and of the weight among a call's arguments.
_PLACES: dict[Any, tuple[int, int]] = {
    **dict.fromkeys((functional.linear, functional.conv2d, functional.embedding), (0, 1)),
    **dict.fromkeys(_MATMULS, (0, 1)),
    torch.addmm: (1, 2),
}


@dataclass(frozen=True)
class Product:
    """One call that uses a layer. A place is a token, or a position of a convolution's kernel."""

    layer: Layer
    call: tuple[int, int]  # the batch, and how often the layer has been used in it before
    input: Tensor  # as the call got it: ids for a lookup, images for a convolution
    lookup: bool = False
    convolution: tuple[Any, ...] | None = None  # kernel size, stride, padding, dilation, groups
    gradient: Tensor | None = None  # float32 [places, rows], in a backward pass
    # From `expert_products`: the layer is the first of these experts, which each have a count.
    experts: Sequence[tuple[Layer, int]] = ()

    @property
    def examples(self) -> int | None:
        """How many share the places, in equal runs. None where the input does not show it."""
        return len(self.input) if self.input.dim() > 2 else None

    def columns(
        self, x: Tensor | None = None, dtype: torch.dtype = torch.float32, copy: bool = False
    ) -> Tensor:
        """The input, or a tensor of its shape, as [places, groups, cols]."""
        x = (self.input if x is None else x).to(dtype, copy=copy)
        if self.convolution is None:
            return x.reshape(-1, 1, self.layer.cols)
        kernel, stride, padding, dilation, groups = self.convolution
        if padding == "same":
            spans = [d * (k - 1) for d, k in zip(_pair(dilation), kernel, strict=True)]
            x = functional.pad(x, [n for s in reversed(spans) for n in (s // 2, s - s // 2)])
        padding = 0 if isinstance(padding, str) else padding
        patches = functional.unfold(x, kernel, dilation, padding, stride)
        return patches.mT.reshape(-1, groups, self.layer.cols)

    def outputs(self, matrix: Tensor, every: int = 1) -> Tensor:
        """What another matrix would give, as [places, rows]: at each place, or at every nth."""
        if self.lookup:
            return matrix[self.input.flatten()[::every]]
        x = self.columns()
        x = x[min(every, len(x)) - 1 :: every] if len(x) else x
        if x.shape[1] == 1:
            return matmul(x[:, 0], matrix.T)
        return torch.einsum("pgc,grc->pgr", x, matrix.unflatten(0, (x.shape[1], -1))).flatten(1)

    def add_weight_gradient(self, total: Tensor, dtype: torch.dtype) -> None:
        """This call's part of the matrix's gradient, multiplied in `dtype`, to float32 `total`."""
        g = self.gradient
        assert g is not None
        if self.lookup:
            total.index_add_(0, self.input.flatten(), g)
        elif (x := self.columns(dtype=dtype)).shape[1] > 1:
            by_group = g.to(dtype).unflatten(1, (x.shape[1], -1))
            total += torch.einsum("pgr,pgc->grc", by_group, x).flatten(0, 1)
        else:
            multiply = matmul if dtype == torch.float32 else torch.mm
            for rows in memory.chunks(total.shape):
                total[rows].add_(multiply(g[:, rows].to(dtype).T, x[:, 0]))


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


Visit = Callable[[Product], None]


class Tap(TorchFunctionMode):
    """Calls `visit` for each product of one batch: as it is made, or as `backward` reaches it."""

    def __init__(self, network: Network, batch: int, visit: Visit, backward: bool = False) -> None:
        super().__init__()
        self._network, self._batch, self.visit = network, batch, visit
        self._uses: Counter[str] = Counter()
        # Every product depends on it, so that a gradient passes through all of them.
        self._anchor = torch.zeros((), requires_grad=True) if backward else None

    def product(self, layer: Layer, x: Tensor, **kind: Any) -> Product:
        self._uses[layer.name] += 1
        return Product(layer, (self._batch, self._uses[layer.name] - 1), x, **kind)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Before torch 2.13 this one's products cannot be seen, so they are reported as never run.
        if func is functional.multi_head_attention_forward and hasattr(
            overrides, "redispatch_function"
        ):
            with self:
                return overrides.redispatch_function(func, types, args, kwargs)
        output = func(*args, **(kwargs or {}))
        if func is expert_products:
            x, weight, counts = args
            layers = self._network.loaded[id(weight if weight._base is None else weight._base)]
            self.visit(self.product(layers[0], x, experts=list(zip(layers, counts, strict=True))))
        if func not in _PLACES or len(args) <= _PLACES[func][1]:
            return output
        x, weight = (args[place] for place in _PLACES[func])
        axis = -1  # of the output, that runs along the layer's rows
        if func in _MATMULS and self._layer(x) and weight.dim() > 1:  # as in `weight @ x`
            x, weight, axis = weight.mT, x, -2
        if not (layer := self._layer(weight)):
            return output
        if func is functional.conv2d:
            options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
            options |= dict(zip(options, args[3:], strict=False)) | (kwargs or {})
            names = ("stride", "padding", "dilation", "groups")
            convolution, axis = (weight.shape[2:], *(options[name] for name in names)), -3
            product = self.product(layer, x, convolution=convolution)
        elif func is functional.embedding or x.shape[-1] == layer.cols:
            product = self.product(layer, x, lookup=func is functional.embedding)
        else:  # the matrix is used the other way round
            return output
        if self._anchor is None:
            self.visit(product)
            return output
        empty = replace(product, input=torch.empty(0))
        return _Watched.apply(output, x.data, self._anchor, empty, axis, self.visit)

    def _layer(self, weight: Tensor) -> Layer | None:
        parameter = weight if weight._base is None else weight._base
        layers = self._network.loaded.get(id(parameter))
        if not layers or weight.numel() != layers[0].parameters:
            return None
        return layers[(weight.storage_offset() - parameter.storage_offset()) // weight.numel()]


class _Watched(torch.autograd.Function):
    """Passes an output on, and reports its gradient.

    The input is saved through autograd, which can then drop it and compute it again.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, anchor: Tensor, *about: Any) -> Tensor:
        ctx.save_for_backward(x)
        ctx.about = about
        return output.detach()  # no view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (product, axis, visit), (x,) = ctx.about, ctx.saved_tensors
        by_place = gradients[0].movedim(axis, -1).float()
        visit(replace(product, input=x, gradient=by_place.reshape(-1, by_place.shape[-1])))
        return gradients[0], None, None, None, None, None
