"""Fills a traced graph under a plan, and knows the bytes of the file that this makes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from pipeline import __version__
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model, state_of
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.files import atomic
from pipeline.targets.base import Encoder, Schemes, Tensors
from pipeline.targets.onnx import layers as onnx_layers
from pipeline.targets.onnx.graph import DOMAIN, LOOKUP, OPSET
from pipeline.targets.onnx.reader import STORED

_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_IR_VERSION = 10  # the first with opset 21


class GraphWriter:
    def __init__(self, model: Model, traced: bytes) -> None:
        self._model, self._traced = model, onnx.load_from_string(traced).graph
        self.uses: dict[str, list[NodeProto]] = defaultdict(list)  # placeholders, by layer
        for node in self._traced.node:
            if node.domain == DOMAIN:
                self.uses[node.attribute[0].s.decode()].append(node)
        state = state_of(model.module)
        taken = {name for node in self._traced.node for name in node.input}
        # The tensors that the graph takes as they are: norms, biases, and a convolution's weight.
        self.plain = [name for name in state if name in taken and name not in model.counters]
        self._inputs = [value for value in self._traced.input if value.name not in state]
        matrices = {layer.parameter for layer in model.layers}
        others = [node for node in self._traced.node if node.domain != DOMAIN]
        self._fixed_graph_bytes = self._graph(others).ByteSize() + sum(
            self._plain_bytes(name) for name in self.plain if name not in matrices
        )

    def file_bytes(self, layer_bytes: int) -> int:
        return as_file(None).ByteSize() + _field_bytes(self._fixed_graph_bytes + layer_bytes)

    def layer_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """All that the layer adds to the graph."""
        size = self._plain_bytes(layer.parameter) if layer.parameter in self.plain else 0
        for use in self.uses.get(layer.name, ()):
            size += GraphProto(node=_nodes(use, layer, scheme)).ByteSize()
        for name, (dtype, shape) in self.layout(layer, scheme).items():
            label = scheme.name if name == "codes" else ""
            size += _tensor_bytes(f"{layer.name}.{name}", dtype, shape, label)
        return size

    def layout(
        self, layer: Layer, scheme: Scheme
    ) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return onnx_layers.layout(scheme, layer.rows, layer.cols) if layer.name in self.uses else {}

    def write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        layers = {layer.name: layer for layer in self._model.layers}
        if (
            self.file_bytes(sum(self.layer_bytes(x, schemes[k]) for k, x in layers.items()))
            > _MOST_BYTES
        ):
            raise UserError("An ONNX file holds 2 GB at most. Lower the budget.")

        def nodes() -> Iterator[NodeProto]:
            yield from map(_cast, self.plain)
            for node in self._traced.node:
                if node.domain == DOMAIN:
                    name = node.attribute[0].s.decode()
                    yield from _nodes(node, layers[name], schemes[name])
                else:
                    yield node

        proto = as_file(self._graph(nodes()))
        for name in self.plain:
            proto.graph.initializer.append(onnx_layers.stored(name + STORED, tensors(name)))
        for layer in progress([layers[name] for name in self.uses], "quantize"):
            for name, array in onnx_layers.to_arrays(encoder(layer)).items():
                label = schemes[layer.name].name if name == "codes" else ""
                proto.graph.initializer.append(
                    onnx_layers.stored(f"{layer.name}.{name}", array, label)
                )
        with atomic(path) as scratch:
            scratch.write_bytes(proto.SerializeToString())

    def _graph(self, nodes: Iterable[NodeProto]) -> GraphProto:
        traced = self._traced
        return helper.make_graph(
            list(nodes), "model", self._inputs, traced.output, traced.initializer
        )

    def _plain_bytes(self, name: str) -> int:
        dtype, shape = self._model.tensor_type(name), self._model.shape(name)
        return GraphProto(node=[_cast(name)]).ByteSize() + _tensor_bytes(
            name + STORED, dtype, shape
        )


def as_file(graph: GraphProto | None) -> ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(onnx_layers.CONTRIB, 1)]
    producer = {"producer_name": "bitbudget", "producer_version": __version__}
    return ModelProto(ir_version=_IR_VERSION, opset_import=opsets, graph=graph, **producer)


def _nodes(use: NodeProto, layer: Layer, scheme: Scheme) -> list[NodeProto]:
    make = onnx_layers.lookup if use.op_type == LOOKUP else onnx_layers.product
    return make(layer.name, scheme, layer.rows, layer.cols, use.input, use.output[0])


def _cast(name: str) -> NodeProto:
    return helper.make_node("Cast", [name + STORED], [name], to=TensorProto.FLOAT)


def _tensor_bytes(name: str, dtype: torch.dtype, shape: tuple[int, ...], label: str = "") -> int:
    data = _field_bytes(dtype.itemsize * math.prod(shape))
    return _field_bytes(onnx_layers.described(name, dtype, shape, label).ByteSize() + data)


def _field_bytes(size: int) -> int:
    """A protocol buffer's field: a tag, the length in sevens of bits, and the content."""
    return 1 + max(1, math.ceil(size.bit_length() / 7)) + size
