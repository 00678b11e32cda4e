"""How compressed-tensors stores one module's weight in a scheme, and how its config says so."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.formats.fp8 import code_values, value_codes
from pipeline.formats.inputs import InputFormat, InputQuantizer
from pipeline.formats.integer import from_words
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.tensorfiles import TYPE_NAMES, Slot

_STORABLE = re.compile(r"int[2-8]-|fp8-")  # how the names of its schemes begin
# A quantized module has some of these.
TENSORS = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "input_scale")


def is_storable(scheme: Scheme) -> bool:
    return bool(_STORABLE.match(scheme.name))


def is_int8(scheme: Scheme) -> bool:
    return bool(re.match(r"int8-\w+-sym", scheme.name))


def is_fp8(scheme: Scheme) -> bool:
    return scheme.name.startswith("fp8-")


def format_name(scheme: Scheme, lookup: bool) -> str:
    """All but "pack-quantized" keep one byte a weight."""
    inputs = scheme.activations.dtype if scheme.activations else None
    if is_fp8(scheme):
        return "float-quantized" if inputs == "fp8" else "naive-quantized"
    if lookup:
        return "naive-quantized"
    return "int-quantized" if is_int8(scheme) and inputs == "int8" else "pack-quantized"


def module_slots(scheme: Scheme, rows: int, cols: int, lookup: bool) -> dict[str, Slot]:
    """A module's tensors in the file: the scheme's own arrays, nearly."""
    layout = scheme.layout(rows, cols)
    own = {name: (TYPE_NAMES[dtype], shape) for name, (dtype, shape) in layout.items()}
    if scheme.is_float:
        return {"weight": own["codes"]}
    slots = {"weight_scale": own["scale"]}
    if format_name(scheme, lookup) == "pack-quantized":
        slots |= {"weight_packed": own["codes"], "weight_shape": ("I64", (2,))}
    else:
        slots["weight"] = ("I8" if is_int8(scheme) else "F8_E4M3", (rows, cols))
    if "zero" in own:
        slots["weight_zero_point"] = ("I8" if scheme.shares_range else "I32", own["zero"][1][::-1])
    if "input_scale" in own:
        slots["input_scale"] = own["input_scale"]
    return slots


def module_tensors(encoded: Encoded, lookup: bool) -> dict[str, Tensor]:
    """What fills `module_slots`. Packed codes and zero points are unsigned, as ours are."""
    scheme, codes = encoded.whole_scheme, encoded.codes
    if scheme.is_float:
        return {"weight": codes}
    own = scheme.to_arrays(encoded)
    tensors = {"weight_scale": own["scale"]}
    if format_name(scheme, lookup) == "pack-quantized":
        tensors |= {"weight_packed": own["codes"], "weight_shape": torch.tensor(codes.shape)}
    else:
        tensors["weight"] = (
            (codes ^ 128).view(torch.int8) if is_int8(scheme) else code_values(codes)
        )
    if "zero" in own and scheme.shares_range:  # a lone zero point is not packed, and is signed
        tensors["weight_zero_point"] = (own["zero"].short() - 2 ** (scheme.bits - 1)).char()
    elif "zero" in own:
        tensors["weight_zero_point"] = own["zero"].T
    if "input_scale" in own:
        tensors["input_scale"] = own["input_scale"]
    return tensors


def module_encoded(scheme: Scheme, tensors: Mapping[str, Tensor], rows: int, cols: int) -> Encoded:
    """The inverse of `module_tensors`. Other tools' scales may be of any floating-point type."""
    middle = 2 ** (scheme.bits - 1)
    if "weight_packed" in tensors:
        codes = from_words(tensors["weight_packed"], scheme.bits, cols)
    elif is_fp8(scheme):
        codes = value_codes(tensors["weight"])
    else:
        codes = (tensors["weight"].short() + middle).to(torch.uint8)
    qparams = {"scale": tensors["weight_scale"]}
    if not _weight_arguments(scheme)["symmetric"]:
        zero = tensors["weight_zero_point"]
        if zero.dtype == torch.int32:
            qparams["zero"] = from_words(zero.T, scheme.bits, rows).T
        else:
            qparams["zero"] = zero.short() + middle
    qparams = {name: v.reshape(len(v), -1).expand(rows, -1) for name, v in qparams.items()}
    inputs = None
    if form := scheme.activations:
        inputs = InputQuantizer(form, float(tensors["input_scale"]) if form.static else None)
    return Encoded(scheme.weights, codes, qparams, inputs)


def config_group(scheme: Scheme, lookup: bool, targets: list[str]) -> dict[str, Any]:
    group = {
        "targets": targets,
        "format": format_name(scheme, lookup),
        "weights": _weight_arguments(scheme),
    }
    if scheme.activations:
        group["input_activations"] = input_arguments(scheme.activations)
    return group


def _weight_arguments(scheme: Scheme) -> dict[str, Any]:
    weights: Any = scheme.weights
    grouped = isinstance(weights.group, int)
    return {
        "type": "float" if is_fp8(scheme) else "int",
        "num_bits": weights.bits,
        "symmetric": weights.symmetric,
        "strategy": "group" if grouped else weights.group,
        "group_size": weights.group if grouped else None,
        "dynamic": False,
    }


def input_arguments(inputs: InputFormat) -> dict[str, Any]:
    return {
        "type": "int" if inputs.dtype == "int8" else "float",
        "num_bits": 8,
        "symmetric": True,
        "strategy": "tensor" if inputs.static else "token",
        "dynamic": not inputs.static,
    }


def group_scheme(group: dict[str, Any]) -> Scheme:
    """The inverse of `config_group`."""
    weights, inputs = group["weights"], group.get("input_activations")
    types = {"int": "int", "float": "fp"}
    extent = f"g{weights['group_size']}" if weights["strategy"] == "group" else weights["strategy"]
    text = f"{types[weights['type']]}{weights['num_bits']}-{extent}"
    text += "-sym" if weights["symmetric"] else "-asym"
    if inputs:
        mode, strategy = ("dynamic", "token") if inputs["dynamic"] else ("static", "tensor")
        if not inputs["symmetric"] or inputs["strategy"] != strategy:
            raise ValueError("its activations are asymmetric or grouped")
        text += f"+{types[inputs['type']]}{inputs['num_bits']}-{mode}"
    return parse_scheme(text)
