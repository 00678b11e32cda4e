"""Fills a traced graph under a plan, and knows the bytes of the file that this makes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from pipeline import __version__
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import Model, state_of
from pipeline.support.console import progress
from pipeline.support.files import atomic
from pipeline.targets.base import Encoder, Schemes, Tensors
from pipeline.targets.onnx import layers as onnx_layers
from pipeline.targets.onnx.graph import DOMAIN, LOOKUP, OPSET
from pipeline.targets.onnx.reader import DATA, STORED

_FORMAT_VERSION = 3
_MOST_BYTES = 2**31 - 1  # of a protocol buffer
_ALIGNMENT, _OFFSET_DIGITS = 64, 13  # in a file of data. Padded offsets make sizes exact
_IR_VERSION = 10  # the first with opset 21


class Size(NamedTuple):
    graph: int  # bytes in the graph's file
    data: int = 0  # and in the file beside it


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
        # Whether the tensors lie in a file beside the graph: by the model alone, whatever the plan.
        self.is_split = 4 * model.parameters + 2 * len(traced) > _MOST_BYTES
        fixed = [self._plain_size(name) for name in self.plain if name not in matrices]
        self._fixed = _total([Size(self._graph(others).ByteSize()), *fixed])

    def file_bytes(self, layers: Iterable[Size]) -> int:
        """Of the graph and its data together."""
        size = _total([self._fixed, *layers])
        return as_file(None).ByteSize() + _field_bytes(size.graph) + size.data

    def layer_size(self, layer: Layer, scheme: Scheme) -> Size:
        """All that the layer adds."""
        sizes = [self._plain_size(layer.parameter)] if layer.parameter in self.plain else []
        for use in self.uses.get(layer.name, ()):
            sizes.append(Size(GraphProto(node=_nodes(use, layer, scheme)).ByteSize()))
        for name, (dtype, shape) in self.layout(layer, scheme).items():
            label = scheme.name if name == "codes" else ""
            sizes.append(self._tensor_size(f"{layer.name}.{name}", dtype, shape, label))
        return _total(sizes)

    def layout(
        self, layer: Layer, scheme: Scheme
    ) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return onnx_layers.layout(scheme, layer.rows, layer.cols) if layer.name in self.uses else {}

    def write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        layers = {layer.name: layer for layer in self._model.layers}

        def nodes() -> Iterator[NodeProto]:
            yield from map(_cast, self.plain)
            for node in self._traced.node:
                if node.domain == DOMAIN:
                    name = node.attribute[0].s.decode()
                    yield from _nodes(node, layers[name], schemes[name])
                else:
                    yield node

        def initializers() -> Iterator[TensorProto]:
            for name in self.plain:
                yield onnx_layers.stored(name + STORED, tensors(name))
            for layer in progress([layers[name] for name in self.uses], "quantize"):
                for name, array in onnx_layers.to_arrays(encoder(layer)).items():
                    label = schemes[layer.name].name if name == "codes" else ""
                    yield onnx_layers.stored(f"{layer.name}.{name}", array, label)

        proto, stored = as_file(self._graph(nodes())), initializers()
        proto.graph.initializer.extend(
            _moved_out(stored, path.with_name(DATA)) if self.is_split else stored
        )
        with atomic(path) as scratch:
            scratch.write_bytes(proto.SerializeToString())

    def _graph(self, nodes: Iterable[NodeProto]) -> GraphProto:
        traced = self._traced
        return helper.make_graph(
            list(nodes), "model", self._inputs, traced.output, traced.initializer
        )

    def _plain_size(self, name: str) -> Size:
        dtype, shape = self._model.tensor_type(name), self._model.shape(name)
        cast = Size(GraphProto(node=[_cast(name)]).ByteSize())
        return _total([cast, self._tensor_size(name + STORED, dtype, shape)])

    def _tensor_size(
        self, name: str, dtype: torch.dtype, shape: tuple[int, ...], label: str = ""
    ) -> Size:
        tensor = onnx_layers.described(name, dtype, shape, label)
        length = dtype.itemsize * math.prod(shape)
        if not self.is_split:
            return Size(_field_bytes(tensor.ByteSize() + _field_bytes(length)))
        _point_to_data(tensor, 0, length)
        return Size(_field_bytes(tensor.ByteSize()), length + -length % _ALIGNMENT)


def as_file(graph: GraphProto | None) -> ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(onnx_layers.CONTRIB, 1)]
    producer = {"producer_name": "bitbudget", "producer_version": __version__}
    versions = {"ir_version": _IR_VERSION, "model_version": _FORMAT_VERSION}
    return ModelProto(opset_import=opsets, graph=graph, **versions, **producer)


def _nodes(use: NodeProto, layer: Layer, scheme: Scheme) -> list[NodeProto]:
    make = onnx_layers.lookup if use.op_type == LOOKUP else onnx_layers.product
    return make(layer.name, scheme, layer.rows, layer.cols, use.input, use.output[0])


def _cast(name: str) -> NodeProto:
    return helper.make_node("Cast", [name + STORED], [name], to=TensorProto.FLOAT)


def _moved_out(tensors: Iterable[TensorProto], path: Path) -> Iterator[TensorProto]:
    """The tensors without their data, which goes to the file."""
    with atomic(path) as scratch, scratch.open("wb") as file:
        for tensor in tensors:
            offset, length = file.tell(), file.write(tensor.raw_data)
            file.write(bytes(-length % _ALIGNMENT))
            _point_to_data(tensor, offset, length)
            yield tensor


def _point_to_data(tensor: TensorProto, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    place = {"location": DATA, "offset": f"{offset:0{_OFFSET_DIGITS}}", "length": str(length)}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=value)


def _total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, Size(0), strict=True)))


def _field_bytes(size: int) -> int:
    """A protocol buffer's field: a tag, the length in sevens of bits, and the content."""
    return 1 + max(1, math.ceil(size.bit_length() / 7)) + size
