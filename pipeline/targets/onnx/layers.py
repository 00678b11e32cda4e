"""A layer as ONNX nodes and stored tensors, and back.

Tensors are stored in their smallest form. Where an operator wants another type or shape, nodes
convert them, and onnxruntime folds those into constants as it loads the graph.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.integer import IntScheme, from_words, to_words
from pipeline.formats.schemes import Arrays, Encoded, Layout, Scheme

CONTRIB = "com.microsoft"
_WIDEST_BLOCK = 128
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.uint8: TensorProto.UINT8,
    torch.int8: TensorProto.INT8,
}
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level that rounds each block of inputs to int8


def block_size(scheme: Scheme, cols: int) -> int:
    """A scale that serves a whole row is repeated for the widest blocks that divide it."""
    return math.gcd(scheme.span(cols), _WIDEST_BLOCK)


def _is_signed(scheme: Scheme) -> bool:
    """Of the weights of an integer product. Signed ones have onnxruntime's fastest kernels.

    Without VNNI those add pairs of products in 16 bits, which 2 * 255 * 127 overflows. So weights
    of 8 bits are unsigned, and it widens them first.
    """
    return scheme.bits < 8


def layout(scheme: Scheme, rows: int, cols: int) -> Layout:
    if scheme.is_float:
        return scheme.layout(rows, cols)
    if scheme.activations:
        codes = torch.int8 if _is_signed(scheme) else torch.uint8
        arrays: Layout = {"codes": (codes, (cols, rows)), "scale": (torch.bfloat16, (rows,))}
        if scheme.activations.static:
            arrays["input_scale"] = (torch.bfloat16, ())
        return arrays
    groups = cols // scheme.span(cols)
    arrays = {"codes": (torch.uint8, (rows, cols * scheme.bits // 8))}
    arrays["scale"] = (torch.bfloat16, (rows, groups))
    if isinstance(scheme, IntScheme) and not scheme.symmetric:
        arrays["zero"] = (torch.uint8, (rows, math.ceil(groups * scheme.bits / 8)))
    return arrays


def to_arrays(encoded: Encoded) -> Arrays:
    """Codes and zero points fill bytes along a row, from the lowest bits."""
    scheme, codes = encoded.scheme, encoded.codes
    if scheme.is_float:
        return {"codes": codes}
    if encoded.inputs:
        if _is_signed(scheme):
            codes = codes.to(torch.int8) - 2 ** (scheme.bits - 1)
        arrays = {"codes": codes.T, "scale": encoded.qparams["scale"][:, 0]}
        if encoded.inputs.format.static:
            arrays["input_scale"] = torch.tensor(encoded.inputs.scale, dtype=torch.bfloat16)
        return arrays
    arrays = {"codes": codes, **encoded.qparams}
    for name in arrays.keys() & {"codes", "zero"}:
        size = math.ceil(arrays[name].shape[1] * scheme.bits / 8)
        arrays[name] = to_words(arrays[name], scheme.bits).view(torch.uint8)[:, :size]
    return arrays


def from_arrays(scheme: Scheme, arrays: Mapping[str, Tensor], cols: int) -> Encoded:
    if scheme.is_float:
        return Encoded(scheme, arrays["codes"], {})
    if form := scheme.activations:
        codes = arrays["codes"].T.contiguous()
        if codes.dtype == torch.int8:  # in version 1 of the format, those of 8 bits too
            codes = codes.view(torch.uint8) + 2 ** (scheme.bits - 1)
        inputs = InputQuantizer(form, float(arrays["input_scale"]) if form.static else None)
        return Encoded(scheme.weights, codes, {"scale": arrays["scale"][:, None]}, inputs)

    def unpacked(packed: Tensor, count: int) -> Tensor:
        whole = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 4))
        return from_words(whole.view(torch.int32), scheme.bits, count)

    qparams = {"scale": arrays["scale"]}
    if "zero" in arrays:
        qparams["zero"] = unpacked(arrays["zero"], arrays["scale"].shape[1])
    return Encoded(scheme, unpacked(arrays["codes"], cols), qparams)


class Nodes(list[NodeProto]):
    """The nodes that compute one value. Their own values are named after it."""

    def __init__(self, output: str) -> None:
        super().__init__()
        self._output = output

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.append(helper.make_node(kind, inputs, [f"{self._output}/{len(self)}"], **attributes))
        return self[-1].output[0]

    def quantized(self, x: str) -> list[str]:
        """The codes of `x`, their scale and their zero point."""
        outputs = [f"{self._output}/{part}" for part in ("codes", "step", "zero")]
        self.append(helper.make_node("DynamicQuantizeLinear", [x], outputs))
        return outputs

    def floats(self, name: str) -> str:
        return self.add("Cast", name, to=TensorProto.FLOAT)

    def integers(self, *values: int) -> str:
        return self.add("Constant", value_ints=values)

    def number(self, value: float) -> str:
        return self.add("Constant", value_float=float(value))

    def middle_codes(self, *shape: int) -> str:
        """The zero points of 8 unsigned bits."""
        middle = helper.make_tensor("", TensorProto.UINT8, (1,), [128])
        size = self.add(
            "Constant", value=helper.make_tensor("", TensorProto.INT64, [len(shape)], shape)
        )
        return self.add("ConstantOfShape", size, value=middle)

    def finished(self) -> list[NodeProto]:
        self[-1].output[0] = self._output
        return self


def lookup(
    name: str, scheme: Scheme, rows: int, cols: int, given: Sequence[str], out: str
) -> list[NodeProto]:
    nodes, [ids] = Nodes(out), given
    if scheme.is_float:
        nodes.add("Gather", nodes.floats(f"{name}.codes"), ids)
        return nodes.finished()
    inputs = [f"{name}.codes", ids, *_block_ranges(nodes, name, scheme, rows, cols)]
    shape = {"bits": scheme.bits, "block_size": block_size(scheme, cols), "quantize_axis": 1}
    nodes.add("GatherBlockQuantized", *inputs, domain=CONTRIB, **shape)
    return nodes.finished()


def product(
    name: str, scheme: Scheme, rows: int, cols: int, given: Sequence[str], out: str
) -> list[NodeProto]:
    """`given` names the input, and then the bias if there is one."""
    nodes, codes, (x, *bias) = Nodes(out), f"{name}.codes", given
    if form := scheme.activations:
        steps = _token_steps(nodes, x) if (form.dtype, form.static) == ("int8", False) else None
        rounded, step, zero = _unsigned_input(nodes, name, x, form, steps)
        middle = "" if _is_signed(scheme) else nodes.middle_codes(rows)
        inputs = [rounded, codes, step, nodes.floats(f"{name}.scale"), zero, middle]
        if not steps:  # it fuses no later Add
            nodes.add("MatMulIntegerToFloat", *inputs, *bias, domain=CONTRIB)
            return nodes.finished()
        y = nodes.add("Mul", nodes.add("MatMulIntegerToFloat", *inputs, domain=CONTRIB), steps)
    elif scheme.is_float:
        y = nodes.add("MatMul", x, nodes.add("Transpose", nodes.floats(codes)))
    else:
        block = block_size(scheme, cols)
        blocks = nodes.add("Reshape", codes, nodes.integers(rows, cols // block, -1))
        inputs = [x, blocks, *_block_ranges(nodes, name, scheme, rows, cols)]
        shape = {"N": rows, "K": cols, "bits": scheme.bits, "block_size": block}
        y = nodes.add(
            "MatMulNBits", *inputs, domain=CONTRIB, accuracy_level=_INT8_ARITHMETIC, **shape
        )
    if bias:
        nodes.add("Add", y, *bias)
    return nodes.finished()


def _token_steps(nodes: Nodes, x: str) -> str:
    """[..., 1]: each token's scale, which maps its peak to the end of the codes."""
    last = nodes.integers(-1)
    lowest = nodes.add("Neg", nodes.add("ReduceMin", x, last))
    peak = nodes.add("Max", nodes.add("ReduceMax", x, last), lowest, nodes.number(1e-30))
    return nodes.add("Div", peak, nodes.number(InputQuantizer.peak_code))


def _unsigned_input(
    nodes: Nodes, name: str, x: str, form: InputFormat, steps: str | None
) -> list[str]:
    """Its codes, scale and zero point. The fast kernels take no signed input, and one scale."""
    if steps:
        x, step = nodes.add("Div", x, steps), nodes.number(1)
    elif form.static:
        step = nodes.floats(f"{name}.input_scale")
    else:
        return nodes.quantized(x)
    zero = nodes.middle_codes()
    return [nodes.add("QuantizeLinear", x, step, zero), step, zero]


def _block_ranges(nodes: Nodes, name: str, scheme: Scheme, rows: int, cols: int) -> list[str]:
    """The scales [rows, blocks] and any zero points. With none, the middle code decodes to 0."""
    scales, block = nodes.floats(f"{name}.scale"), block_size(scheme, cols)
    if scheme.span(cols) > block:
        scales = nodes.add("Expand", scales, nodes.integers(rows, cols // block))
    return [scales, f"{name}.zero"] if "zero" in layout(scheme, rows, cols) else [scales]


def with_exact_inputs(graph: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The same nodes, but with products that do not round their inputs."""
    makers = {output: node for node in graph for output in node.output}
    for node in graph:
        nodes = Nodes(f"{node.output[0]}/exact")
        if node.op_type == "MatMulNBits":
            shape = {x.name: x.i for x in node.attribute} | {"accuracy_level": 0}
            yield helper.make_node(node.op_type, node.input, node.output, domain=CONTRIB, **shape)
        elif node.op_type == "MatMulIntegerToFloat":
            rounded, codes, _, scale, _, middle, *bias = node.input
            weight = nodes.add("DequantizeLinear", codes, scale, middle)
            y = nodes.add("MatMul", makers[rounded].input[0], weight)
            if bias:
                nodes.add("Add", y, *bias)
            nodes[-1].output[0] = node.output[0]
            yield from nodes
        else:
            yield node


def stored(name: str, tensor: Tensor, scheme: str = "") -> TensorProto:
    """A layer's codes carry the name of their scheme."""
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    proto = described(name, tensor.dtype, tuple(tensor.shape), scheme)
    proto.raw_data = data
    return proto


def described(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], scheme: str = ""
) -> TensorProto:
    """A stored tensor that still lacks its data."""
    return TensorProto(name=name, data_type=TYPES[dtype], dims=shape, doc_string=scheme or None)


def values(proto: TensorProto) -> Tensor:
    dtype = next(dtype for dtype, number in TYPES.items() if number == proto.data_type)
    return torch.frombuffer(bytearray(proto.raw_data), dtype=dtype).view(tuple(proto.dims))
