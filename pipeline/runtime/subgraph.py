"""A run of nodes that the backend takes, compiled into steps."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from bitkernels.xnor import BitMatrix, xnor_product
from pipeline.runtime.bits import BitProduct, Bits, Window
from pipeline.runtime.graph import ARITHMETIC, LOGIC, NORM, Graph, PackedProduct, aten, op, value
from pipeline.runtime.matrix import PackedMatrix, threads
from pipeline.runtime.modules import by_groups, convolve

LEVELS = ("none", "fused", "reuse")

Values = dict[Node, Any]  # each a Tensor or Bits
Step = Callable[[Values], Any]


class Buffers:
    """Hands out memory, and with `reuse` takes it back for later steps and later calls."""

    def __init__(self, reuse: bool) -> None:
        self._reuse = reuse
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._lent: list[np.ndarray] = []
        self.allocations = self.reuses = self.nbytes = 0

    def __call__(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._free[size]:
            raw = self._free[size].pop()
            self.reuses += 1
        else:
            raw = np.empty(size, np.uint8)
            self.allocations, self.nbytes = self.allocations + 1, self.nbytes + size * self._reuse
        self._lent += [raw] * self._reuse
        return raw.view(dtype).reshape(shape)

    def release_all_but(self, values: Sequence[Any]) -> None:
        held = {x.untyped_storage().data_ptr() for x in values if isinstance(x, Tensor)}
        lent, self._lent = self._lent, []
        for raw in lent:
            (self._lent if raw.ctypes.data in held else self._free[len(raw)]).append(raw)


def _tensor(found: Any) -> Any:
    return found.tensor() if isinstance(found, Bits) else found


def _axis(node: Node) -> int:
    return 1 if value(node).dim() == 4 else -1


class Subgraph:
    def __init__(self, graph: Graph, nodes: Sequence[Node], level: str, int8: bool) -> None:
        self._graph, self._own, self._int8 = graph, set(nodes), int8
        self._fuse, self.buffers, self.weight_bytes = level != "none", Buffers(level == "reuse"), 0
        self._outputs = [node for node in nodes if node.users.keys() - self._own]
        self._steps: list[tuple[Node, Step, list[Node]]] = []  # what each makes and reads
        absorbed: set[Node] = set()
        for node in nodes:
            if node in graph.products:
                chain, step = self._product(node, graph.products[node])
                absorbed.update(chain)
                self._steps.append(((chain or [node])[-1], step, node.all_input_nodes))
            elif node not in absorbed:
                self._steps.append((node, self._pointwise(node), node.all_input_nodes))

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.buffers.nbytes

    def __call__(self, outside: Values) -> Values:
        values = dict(outside)
        for index, (node, step, _) in enumerate(self._steps):
            found = step(values)
            values[node] = found if self._fuse else _tensor(found)
            needed = {source for *_, reads in self._steps[index + 1 :] for source in reads}
            self.buffers.release_all_but([values.get(x) for x in (*needed, *self._outputs)])
        # In memory of their own, laid out as torch would have: a view of them may follow.
        results = {
            node: torch.empty_strided(
                value(node).shape, value(node).stride(), dtype=value(node).dtype
            ).copy_(_tensor(values[node]))
            for node in self._outputs
        }
        self.buffers.release_all_but([])
        return results

    def _pointwise(self, node: Any) -> Step:
        kind, args = op(node), node.args
        if node.target is operator.getitem:
            return lambda values: values[args[0]]
        if self._graph.is_sign(node):
            return lambda values: replace(
                Bits.of(values[args[0]], _axis(node)), dtype=torch.float32
            )
        if kind in LOGIC:
            return lambda values: Bits.of(values[args[0]], _axis(node)).logic(
                LOGIC[kind], Bits.of(values[args[1]], _axis(node))
            )
        if kind is NORM:
            trailing = [1] * (value(node).dim() - 2)
            gain, shift = (side.float().view(-1, *trailing) for side in self._norm(node))
            return lambda values: self._into(
                torch.addcmul, node, shift, _tensor(values[args[0]]), gain
            )

        def step(values: Values) -> Tensor:
            found, options = map_arg((args, node.kwargs), lambda source: _tensor(values[source]))
            if value(node).dtype == torch.bool:
                return node.target(*found, **options)
            if kind is aten.relu:
                return self._into(torch.clamp_min, node, found[0], 0)
            return self._into(getattr(torch, kind.__name__), node, *found, **options)

        return step

    def _into(self, function: Any, node: Node, *args: Any, **kwargs: Any) -> Tensor:
        """Images stay with their channels last, which is how the products make and take them."""
        shape = value(node).shape
        if len(shape) != 4:
            return function(
                *args, **kwargs, out=torch.from_numpy(self.buffers(tuple(shape), np.float32))
            )
        out = torch.from_numpy(self.buffers((shape[0], *shape[2:], shape[1]), np.float32))
        return function(*args, **kwargs, out=out.movedim(-1, 1))

    def _norm(self, node: Any) -> tuple[Tensor, Tensor]:
        """Batch normalization as a gain and a shift for each channel."""
        weight, bias, mean, variance = map(self._graph.constant, node.args[1:5])
        gain = (variance.double() + node.args[6]).rsqrt() * (1 if weight is None else weight)
        return gain, (0 if bias is None else bias) - mean * gain

    def _product(self, node: Any, product: PackedProduct) -> tuple[list[Node], Step]:
        """The nodes that are folded into the product, and its step."""
        x, encoded, shape = product.input, product.weights, value(node).shape
        if encoded is None:
            return [], lambda values: _signs_by_signs(values[x], values[node.args[1]]).view(shape)
        window, groups, convolution = Window(), 1, op(node) is aten.conv2d
        if convolution:
            given: Any = [*node.args[3:], *([1], [0], [1], 1)[len(node.args[3:]) :]]
            pairs: Any = [
                (side[0], side[-1]) for side in (value(node.args[1]).shape[2:], *given[:3])
            ]
            window, groups = Window(*pairs), given[3]
        if (
            x not in self._graph.signs
            or "centre" in encoded.qparams
            or encoded.qparams["scale"].shape[1] > 1
        ):
            matrices: list[PackedMatrix] = by_groups(encoded, product.bias, groups)
            self.weight_bytes += sum(matrix.nbytes for matrix in matrices)
            if convolution:
                return [], lambda values: convolve(
                    _tensor(values[x]), matrices, self._int8, *vars(window).values()
                )
            return [], lambda values: matrices[0].multiply(_tensor(values[x]), self._int8)

        scale, axis = encoded.qparams["scale"].double()[:, 0], 1 if convolution else -1
        levels = encoded.decode().sign().view(len(scale), -1, *window.kernel).to(torch.int8).numpy()
        sides: Any = tuple(value(x).shape[2:]) if convolution else (1, 1)
        layer = BitProduct(levels, window, groups, sides)
        self.weight_bytes += layer.nbytes
        bias = torch.zeros_like(scale) if product.bias is None else product.bias.double()
        chain, gain, shift, strict = self._follow(node, axis, scale / layer.divisor, bias)
        leading = (shape[0], *shape[2:]) if convolution else shape[:-1]

        def differences(values: Values) -> np.ndarray:
            bits = Bits.of(values[x], axis)
            words = bits.words.reshape(-1, *sides, bits.words.shape[-1])
            return layer.differences(words, bits.channels, self.buffers)

        if strict is not None:
            threshold, dtype = layer.thresholds(gain, shift, strict), value(chain[-1]).dtype
            return chain, lambda values: Bits(
                threshold(differences(values)).reshape(*leading, -1), len(scale), axis, dtype
            )
        gain, shift = gain.float(), shift.float()

        def floats(values: Values) -> Tensor:
            found = differences(values)
            dots = torch.from_numpy(layer.dots(found, self.buffers(found.shape, np.float32)))
            return torch.addcmul(shift, dots, gain, out=dots).view(*leading, -1).movedim(-1, axis)

        return chain, floats

    def _follow(
        self, node: Any, axis: int, gain: Tensor, shift: Tensor
    ) -> tuple[list[Node], Tensor, Tensor, bool | None]:
        """Fold what acts on each channel alone. If a comparison ends it, whether that is strict."""
        chain: list[Node] = []
        dims = value(node).dim()
        while self._fuse and len(node.users) == 1 and (user := next(iter(node.users))) in self._own:
            kind, other = op(user), self._channel_constant(user, node, axis)
            if kind is NORM and axis % dims == 1:
                factor, offset = self._norm(user)
                gain, shift = gain * factor, shift * factor + offset
            elif kind is aten.mul and other is not None:
                gain, shift = gain * other, shift * other
            elif kind in (*ARITHMETIC, aten.ge, aten.gt) and other is not None:
                shift = shift + other if kind is aten.add else shift - other
            elif user.target is not operator.getitem:
                break
            chain.append(node := user)
            if kind in (aten.ge, aten.gt):
                return chain, gain, shift, kind is aten.gt
        return chain, gain, shift, None

    def _channel_constant(self, user: Any, node: Node, axis: int) -> Tensor | None:
        """The second argument, if it is one number or one for each channel."""
        if user.kwargs or len(user.args) != 2 or user.args[0] is not node:
            return None
        if (found := self._graph.constant(user.args[1])) is None:
            return None
        other, dims = torch.as_tensor(found, dtype=torch.float64), value(node).dim()
        if other.dim() > dims:
            return None
        padded = other.reshape([1] * (dims - other.dim()) + list(other.shape))
        fits = other.numel() == 1 or other.numel() == padded.shape[axis] == value(node).shape[axis]
        return other.flatten() if fits else None


def _signs_by_signs(left: Any, right: Any) -> Tensor:
    x, columns = Bits.of(left, -1), Bits.of(_tensor(right).T, -1)
    rows = x.words.reshape(-1, x.words.shape[-1])
    return torch.from_numpy(
        xnor_product(rows, BitMatrix.of(columns.words), x.channels, threads())
    ).float()
