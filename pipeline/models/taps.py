"""See each product of a model's weights, with its input and its output's gradient.

Products are caught as torch calls and known by their weight's address. So tied weights, the
slices of fused experts and attention's own projections are all seen, with or without a module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from pipeline.models.layers import Layer
from pipeline.models.module import ModuleSource

# The places of the input and of the weight among a call's arguments.
_PLACES: dict[Any, tuple[int, int]] = {
    **dict.fromkeys((functional.linear, functional.conv2d, functional.embedding), (0, 1)),
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), (0, 1)),
    torch.addmm: (1, 2),
}


@dataclass(frozen=True)
class Product:
    layer: Layer
    input: Tensor  # as the call got it: ids for a lookup, images for a convolution
    lookup: bool
    convolution: tuple[Any, ...] | None  # kernel size, stride, padding, dilation, groups

    def columns(self, x: Tensor) -> Tensor:
        """A tensor shaped as the input, as [products, cols]. A group's patch is one product."""
        if self.convolution is None:
            return x.reshape(-1, self.layer.cols)
        kernel, stride, padding, dilation, _ = self.convolution
        if padding == "same":
            spans = [d * (k - 1) for d, k in zip(_pair(dilation), kernel, strict=True)]
            x = functional.pad(x, [n for s in reversed(spans) for n in (s // 2, s - s // 2)])
        padding = 0 if isinstance(padding, str) else padding
        patches = functional.unfold(x, kernel, dilation, padding, stride)
        return patches.transpose(-1, -2).reshape(-1, self.layer.cols)

    def gradients(self, g: Tensor) -> Tensor:
        """The output's gradient as [places, groups, rows of a group]."""
        if self.convolution is None:
            return g.reshape(-1, 1, g.shape[-1])
        return g.movedim(-3, -1).reshape(
            -1, self.convolution[4], self.layer.rows // self.convolution[4]
        )


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class Tap(TorchFunctionMode):
    """Calls `visit` for each product as `backward` reaches it."""

    def __init__(self, source: ModuleSource, visit: Callable[[Product, Tensor], None]) -> None:
        super().__init__()
        self._visit, self._layers = visit, {}
        for layer in source.layers:
            weight = source.model.get_parameter(layer.parameter)
            part = weight if layer.expert is None else weight[layer.expert]
            self._layers[part.data_ptr(), part.numel()] = layer
        # Added to every product, so that one gradient leads through all of them.
        self._anchor = torch.zeros((), requires_grad=True)

    def backward(self, objective: Tensor) -> None:
        if objective.requires_grad:
            torch.autograd.grad(objective, self._anchor, allow_unused=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)
        output = func(*args, **(kwargs or {}))
        if func not in _PLACES or len(args) <= _PLACES[func][1]:
            return output
        x, weight = (args[place] for place in _PLACES[func])
        if not (layer := self._layers.get((weight.data_ptr(), weight.numel()))):
            return output
        convolution = None
        if func is functional.conv2d:
            options = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
            options |= dict(zip(options, args[3:], strict=False)) | (kwargs or {})
            names = ("stride", "padding", "dilation", "groups")
            convolution = (weight.shape[2:], *(options[name] for name in names))
        elif func is not functional.embedding and x.shape[-1] != layer.cols:
            return output  # the matrix is used the other way round
        product = Product(layer, x.detach(), func is functional.embedding, convolution)
        output = output + self._anchor
        if output.requires_grad:
            output.register_hook(lambda g: self._visit(product, g))
        return output
