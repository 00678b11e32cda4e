"""How compressed-tensors stores one module's weight in a scheme."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.formats.fp4 import MXFP4, NVFP4, from_pairs, to_pairs
from pipeline.formats.fp8 import FP8_BLOCK, code_values, value_codes
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.integer import from_words
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.support.tensorfiles import TYPE_NAMES, Slot

_STORABLE = re.compile(r"int[2-8]-|fp8-")  # how the names of its other schemes begin
# The runtimes pair these weights with inputs in groups of their own type, and with no others.
MICROSCALED = (NVFP4, MXFP4, FP8_BLOCK)
_FP4_FORMATS: dict[Scheme, str] = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized"}
# A quantized module has some of these.
TENSORS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_global_scale",
    "weight_zero_point",
    "input_scale",
    "input_global_scale",
)


def is_storable(scheme: Scheme) -> bool:
    inputs = scheme.activations
    if scheme.weights in MICROSCALED:
        return not inputs or inputs.dtype == scheme.weights.input_type
    return bool(_STORABLE.match(scheme.name)) and (not inputs or inputs.dtype in ("int8", "fp8"))


def is_int8(scheme: Scheme) -> bool:
    return bool(re.match(r"int8-\w+-sym", scheme.name))


def is_fp8(scheme: Scheme) -> bool:
    return scheme.name.startswith("fp8-")


def is_fp4(scheme: Scheme) -> bool:
    return scheme.weights in _FP4_FORMATS


def format_name(scheme: Scheme, lookup: bool) -> str:
    """Those without "pack" in their names keep one byte a weight."""
    inputs = scheme.activations.dtype if scheme.activations else None
    if is_fp4(scheme):
        return _FP4_FORMATS[scheme.weights]
    if is_fp8(scheme):
        return "float-quantized" if inputs in ("fp8", "fp8-g128") else "naive-quantized"
    if lookup:
        return "naive-quantized"
    return "int-quantized" if is_int8(scheme) and inputs == "int8" else "pack-quantized"


def module_slots(scheme: Scheme, rows: int, cols: int, lookup: bool) -> dict[str, Slot]:
    """A module's tensors in the file: the scheme's own arrays, nearly."""
    if is_fp4(scheme):
        return _fp4_slots(scheme, rows, cols)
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


def module_tensors(encoded: Encoded, lookup: bool, divisor: float | None) -> dict[str, Tensor]:
    """What fills `module_slots`. Packed codes and zero points are unsigned, as ours are.

    `divisor` is the global scale of a module in NVFP4.
    """
    scheme, codes = encoded.whole_scheme, encoded.codes
    if scheme.is_float:
        return {"weight": codes}
    if is_fp4(scheme):
        return _fp4_tensors(encoded, divisor)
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
    read = _fp4_encoded if is_fp4(scheme) else _grid_encoded
    encoded = read(scheme.weights, tensors, rows, cols)
    if not (form := scheme.activations):
        return encoded
    scale = None
    if form.dtype == "nvfp4":
        scale = 1 / float(tensors["input_global_scale"])
    elif form.static:
        scale = float(tensors["input_scale"])
    return replace(encoded, inputs=InputQuantizer(form, scale))


def _grid_encoded(scheme: Scheme, tensors: Mapping[str, Tensor], rows: int, cols: int) -> Encoded:
    middle = 2 ** (scheme.bits - 1)
    if "weight_packed" in tensors:
        codes = from_words(tensors["weight_packed"], scheme.bits, cols)
    elif is_fp8(scheme):
        codes = value_codes(tensors["weight"])
    else:
        codes = (tensors["weight"].short() + middle).to(torch.uint8)
    qparams = {"scale": tensors["weight_scale"]}
    if scheme == FP8_BLOCK:
        qparams["scale"] = FP8_BLOCK.by_row(qparams["scale"], rows)
    if scheme.name.endswith("-asym"):
        zero = tensors["weight_zero_point"]
        if zero.dtype == torch.int32:
            qparams["zero"] = from_words(zero.T, scheme.bits, rows).T
        else:
            qparams["zero"] = zero.short() + middle
    qparams = {name: v.reshape(len(v), -1).expand(rows, -1) for name, v in qparams.items()}
    return Encoded(scheme, codes, qparams)


def _fp4_slots(scheme: Scheme, rows: int, cols: int) -> dict[str, Slot]:
    groups = (rows, cols // scheme.span(cols))
    slots: dict[str, Slot] = {"weight_packed": ("U8", (rows, cols // 2))}
    if scheme.weights == MXFP4:
        return slots | {"weight_scale": ("U8", groups)}
    slots |= {"weight_scale": ("F8_E4M3", groups), "weight_global_scale": ("F32", (1,))}
    if scheme.activations:
        slots["input_global_scale"] = ("F32", (1,))
    return slots


def _fp4_tensors(encoded: Encoded, divisor: float | None) -> dict[str, Tensor]:
    if encoded.scheme == MXFP4:
        exponents = MXFP4.scale_codes(encoded.qparams["scale"]).to(torch.uint8)
        return {"weight_packed": to_pairs(encoded.codes), "weight_scale": exponents}
    own = NVFP4.to_arrays(encoded, divisor)
    tensors = {"weight_packed": own.pop("codes")} | {f"weight_{k}": v for k, v in own.items()}
    if encoded.inputs and encoded.inputs.scale:
        tensors["input_global_scale"] = torch.tensor([1 / encoded.inputs.scale])
    return tensors


def _fp4_encoded(scheme: Scheme, tensors: Mapping[str, Tensor], rows: int, cols: int) -> Encoded:
    pairs, scale = tensors["weight_packed"], tensors["weight_scale"]
    if scheme == MXFP4:
        return Encoded(MXFP4, from_pairs(pairs), {"scale": MXFP4.scale_values(scale)})
    arrays = {"codes": pairs, "scale": scale, "global_scale": tensors["weight_global_scale"]}
    return NVFP4.from_arrays(arrays, rows, cols)
