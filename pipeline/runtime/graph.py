"""Capture a model as a graph, and decide which of its nodes the backend can take."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg

from pipeline.formats.lowbit import BinaryScheme, TernaryScheme
from pipeline.formats.schemes import Encoded
from pipeline.support.errors import UserError, gist

aten = torch.ops.aten
PRODUCTS = (aten.linear, aten.addmm, aten.mm, aten.matmul, aten.conv2d)
ARITHMETIC = (aten.add, aten.sub, aten.mul)
LOGIC = {
    op: number
    for number, name in enumerate(("and", "or", "xor"))
    for op in (
        getattr(aten, f"logical_{name}"),
        getattr(aten, f"bitwise_{name}"),
        getattr(aten, f"__{name}__"),
    )
}
NORM = aten._native_batch_norm_legit_no_training
_COMPARISONS = (aten.ge, aten.gt)
_KEEP_SIGNS = (
    *(aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.clone, aten.permute),
    *(aten.t, aten.transpose, aten.max_pool2d, aten.alias, aten.dropout),
)


def op(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def value(node: Node) -> Tensor:
    """A fake tensor with the node's shape and type."""
    found = node.meta["val"]
    return found[0] if isinstance(found, tuple | list) else found


@dataclass(frozen=True)
class PackedProduct:
    input: Node
    weights: Encoded | None  # None where the right side is not a constant, but ±1 too
    bias: Tensor | None


@dataclass
class Graph:
    program: Any
    inputs: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # those that depend on the inputs, in order
    constants: dict[Node, Any] = field(default_factory=dict)
    signs: set[Node] = field(default_factory=set)  # known to hold only ±1
    products: dict[Node, PackedProduct] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)

    def constant(self, argument: Any) -> Any:
        """None if the argument depends on the inputs."""
        return self.constants.get(argument) if isinstance(argument, Node) else argument

    def is_sign(self, node: Node) -> bool:
        """`where(x >= 0, 1, -1)`, or the same on any other condition."""
        if op(node) is not aten.where or len(node.args) != 3 or value(node).dim() < 2:
            return False
        sides = [self.constant(side) for side in node.args[1:]]
        return all(s is not None and torch.as_tensor(s).numel() == 1 for s in sides) and sides == [
            1,
            -1,
        ]


@torch.no_grad()
def capture(model: nn.Module, inputs: tuple[Any, ...]) -> Graph:
    if any(module.training for module in model.modules()):
        raise UserError("The backend is for inference. Call model.eval() first.")
    try:
        program = torch.export.export(model, inputs).run_decompositions({})
    except Exception as error:  # tracing fails in many ways
        raise UserError(
            f"torch.export cannot capture the model ({gist(error)}). If it came from "
            "pipeline.load, load it with packed=False."
        ) from None
    if any(spec.kind.name != "USER_OUTPUT" for spec in program.graph_signature.output_specs):
        raise UserError("The model changes its buffers or inputs. Give one that does not.")
    graph, stored = Graph(program), program.state_dict | program.constants
    specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    for node in list(program.graph.nodes):
        if node.op == "placeholder":
            if (target := specs[node.name].target) is None:
                graph.inputs.append(node)
            else:
                graph.constants[node] = stored[target].detach()
        elif node.op == "get_attr":
            graph.constants[node] = getattr(program.graph_module, node.target)
        elif node.op == "call_function" and op(node) is not aten._assert_tensor_metadata:
            _add(graph, node)
        elif node.op != "output":
            program.graph.erase_node(node)
    return graph


def _add(graph: Graph, node: Any) -> None:
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if not random and all(source in graph.constants for source in node.all_input_nodes):
        args, kwargs = map_arg((node.args, node.kwargs), graph.constants.__getitem__)
        graph.constants[node] = node.target(*args, **kwargs)
        return
    if op(node) in (aten.to, aten._to_copy) and value(node).dtype == value(node.args[0]).dtype:
        node.replace_all_uses_with(node.args[0])
        graph.program.graph.erase_node(node)
        return
    graph.nodes.append(node)
    if graph.is_sign(node) or (op(node) in _KEEP_SIGNS and node.args[0] in graph.signs):
        graph.signs.add(node)
    if refusal := _refusal(graph, node):
        graph.refusals[node] = refusal


def _refusal(graph: Graph, node: Any) -> str | None:
    kind = op(node)
    if node.target is operator.getitem:
        taken = op(node.args[0]) is NORM and node.args[0] not in graph.refusals and not node.args[1]
        return None if taken else "it reads a result of torch's"
    if kind is aten.sign:
        return "torch.sign gives 0 at 0, which no bit holds: use pipeline.Sign"
    known = (*PRODUCTS, *ARITHMETIC, *LOGIC, *_COMPARISONS, NORM, aten.relu, aten.sigmoid)
    if kind not in known and not graph.is_sign(node):
        return "the backend has no such operator"
    found, wanted = value(node), torch.bool if kind in (*LOGIC, *_COMPARISONS) else torch.float32
    if not isinstance(found, Tensor) or found.dtype != wanted or not found.is_cpu:
        return f"it does not give {wanted} on the CPU"
    if kind in LOGIC:
        sides = [value(side) for side in node.all_input_nodes]
        alike = len(sides) == 2 and all(
            (x.shape, x.dtype) == (found.shape, torch.bool) for x in sides
        )
        return None if alike and found.dim() else "its sides are not booleans of one shape"
    if kind is NORM and any(
        isinstance(x, Node) and x not in graph.constants for x in node.args[1:5]
    ):
        return "its statistics are not constants"
    return _product_refusal(graph, node) if kind in PRODUCTS else None


def _product_refusal(graph: Graph, node: Any) -> str | None:
    kind = op(node)
    args: list[Any] = [*node.args, None]
    x, weight, bias = (args[1], args[2], args[0]) if kind is aten.addmm else args[:3]
    if node.kwargs or (
        kind is aten.conv2d and (node.target is not aten.conv2d.default or value(x).dim() != 4)
    ):
        return "it has options that the backend lacks, such as padding='same', or no batch"
    if value(weight).dim() != (4 if kind is aten.conv2d else 2):
        return "its right side is not one matrix"
    if weight not in graph.constants:
        if kind in (aten.mm, aten.matmul) and {x, weight} <= graph.signs:
            graph.products[node] = PackedProduct(x, None, None)
            return None
        return "its weights are not constants, and its sides are not both ±1"
    matrix = graph.constants[weight]
    matrix = matrix.flatten(1) if kind in (aten.linear, aten.conv2d) else matrix.T
    if bias is not None and getattr(graph.constants.get(bias), "shape", None) != matrix.shape[:1]:
        return "its bias is not a constant vector"
    if not (encoded := few_levels(matrix)):
        return "its weights are not binary or ternary, and the backend never rounds them"
    graph.products[node] = PackedProduct(x, encoded, graph.constant(bias))
    return None


def few_levels(matrix: Tensor) -> Encoded | None:
    """The matrix as it is, if each row, or each group of one, has two levels or is ternary."""
    rows, cols = matrix.shape
    for span in (
        cols,
        *(width for width in (256, 128, 64, 32) if cols > width and cols % width == 0),
    ):
        groups = matrix.reshape(rows, -1, span)
        low, high = groups.aminmax(dim=2, keepdim=True)
        peak = torch.maximum(-low, high)
        if ((groups.abs() == peak) | (groups == 0)).all():
            fields, signs = {"scale": peak[..., 0]}, matrix.sign()
            if signs.all():
                return Encoded(BinaryScheme(span, True), (signs > 0).to(torch.uint8), fields)
            return Encoded(TernaryScheme(span, False), (signs + 1).to(torch.uint8), fields)
        if span > 2 and ((groups == low) | (groups == high)).all():
            fields = {"scale": (high - low)[..., 0] / 2, "centre": (high + low)[..., 0] / 2}
            return Encoded(
                BinaryScheme(span, False), (groups > low).view(rows, cols).to(torch.uint8), fields
            )
    return None
