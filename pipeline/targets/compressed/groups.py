"""A scheme as a group of compressed-tensors' config, and back."""

from typing import Any

from pipeline.formats.fp4 import MXFP4, NVFP4
from pipeline.formats.fp8 import FP8_BLOCK
from pipeline.formats.inputs import InputFormat, InputType
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Activated, Scheme
from pipeline.targets.compressed.layout import format_name, is_fp8

Arguments = dict[str, Any]

_FP8: Arguments = {"type": "float", "num_bits": 8, "symmetric": True}
_FP4: Arguments = {"type": "float", "num_bits": 4, "symmetric": True}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = _FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NAMED_WEIGHTS: dict[Scheme, Arguments] = {
    NVFP4: _NVFP4,
    MXFP4: _MXFP4,
    FP8_BLOCK: _FP8 | {"strategy": "block", "block_structure": [128, 128]},
}
_GROUPED_INPUTS: dict[InputType, Arguments] = {
    "nvfp4": _NVFP4 | {"dynamic": "local"},
    "mxfp4": _MXFP4 | {"dynamic": True},
    "fp8-g128": _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
}
_TYPES = {"int": "int", "float": "fp"}


def config_group(scheme: Scheme, lookup: bool, targets: list[str]) -> dict[str, Any]:
    group = {
        "targets": targets,
        "format": format_name(scheme, lookup),
        "weights": _weight_arguments(scheme.weights) | {"dynamic": False},
    }
    if scheme.activations:
        group["input_activations"] = input_arguments(scheme.activations)
    return group


def _weight_arguments(weights: Any) -> Arguments:
    if weights in _NAMED_WEIGHTS:
        return _NAMED_WEIGHTS[weights]
    grouped = isinstance(weights.group, int)
    return {
        "type": "float" if is_fp8(weights) else "int",
        "num_bits": weights.bits,
        "symmetric": weights.symmetric,
        "strategy": "group" if grouped else weights.group,
        "group_size": weights.group if grouped else None,
    }


def input_arguments(inputs: InputFormat) -> Arguments:
    if inputs.group:
        return dict(_GROUPED_INPUTS[inputs.dtype])
    return {
        "type": "int" if inputs.dtype == "int8" else "float",
        "num_bits": 8,
        "symmetric": True,
        "strategy": "tensor" if inputs.static else "token",
        "dynamic": not inputs.static,
    }


def group_scheme(group: dict[str, Any]) -> Scheme:
    """The inverse of `config_group`."""
    weights, inputs = _weight_scheme(group["weights"]), group.get("input_activations")
    if not inputs:
        return weights
    for dtype, arguments in _GROUPED_INPUTS.items():
        if arguments.items() <= inputs.items():
            return Activated(weights, InputFormat.of(dtype))
    mode, strategy = ("dynamic", "token") if inputs["dynamic"] else ("static", "tensor")
    if not inputs["symmetric"] or inputs["strategy"] != strategy:
        raise ValueError("its activations are asymmetric or grouped")
    return parse_scheme(f"{weights.name}+{_TYPES[inputs['type']]}{inputs['num_bits']}-{mode}")


def _weight_scheme(weights: Arguments) -> Scheme:
    weights = {"scale_dtype": _NVFP4["scale_dtype"], **weights}  # early NVFP4 files do not say
    for scheme, arguments in _NAMED_WEIGHTS.items():
        if arguments.items() <= weights.items():
            return scheme
    if weights["strategy"] == "block":
        raise ValueError("its blocks are not FP8 in 128 by 128")
    extent = f"g{weights['group_size']}" if weights["strategy"] == "group" else weights["strategy"]
    symmetry = "sym" if weights["symmetric"] else "asym"
    return parse_scheme(f"{_TYPES[weights['type']]}{weights['num_bits']}-{extent}-{symmetry}")
