"""compressed-tensors folders with integer or FP8 weights."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitkernels.packing import unpack_words
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.formats.fp8 import Fp8Scheme, value_codes
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.integer import GroupedScheme, IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, Scheme
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.models.layers import Layer
from pipeline.targets.readers.stored import Stored, stock_model
from pipeline.tensorfiles import load_tensor


def describe(place: Path) -> dict[str, str]:
    checkpoint, settings = find_checkpoint(str(place)), _settings(place)
    names = (re.fullmatch(r"(.+)\.weight(_packed)?", key) for key in checkpoint.tensors)
    found = {}
    for name in filter(None, names):
        stored = checkpoint.tensors[name[0]]
        if f"{name[1]}.weight_scale" in checkpoint.tensors:
            found[name[1]] = _scheme(settings, name[1], place).name
        elif len(stored.shape) == 2:
            found[name[1]] = stored.dtype
    return found


def _settings(place: Path) -> dict[str, Any]:
    return read_json(place / "config.json").get("quantization_config") or {}


def _scheme(settings: dict[str, Any], name: str, place: Path) -> Scheme:
    def names(target: str) -> bool:
        return target == name or (target.startswith("re:") and bool(re.match(target[3:], name)))

    try:
        groups = list(settings["config_groups"].values())
        listed = [group for group in groups if any(map(names, group["targets"]))]
        group = (listed or [group for group in groups if "Linear" in group["targets"]])[0]
        weights, inputs = group["weights"], group.get("input_activations")
        text = f"{'int' if weights['type'] == 'int' else 'fp'}{weights['num_bits']}-"
        text += (
            f"g{weights['group_size']}" if weights["strategy"] == "group" else weights["strategy"]
        )
        text += "-sym" if weights["symmetric"] else "-asym"
        if inputs:
            if not inputs["symmetric"] or inputs["strategy"] != (
                "token" if inputs["dynamic"] else "tensor"
            ):
                raise ValueError("its activations are asymmetric or grouped")
            text += f"+{'int' if inputs['type'] == 'int' else 'fp'}{inputs['num_bits']}"
            text += "-dynamic" if inputs["dynamic"] else "-static"
        return parse_scheme(text)
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        raise UserError(
            f"{name} in {place} has a scheme that only transformers loads ({error})."
        ) from None


def tensor_reader(checkpoint: Checkpoint) -> Any:
    def tensor(name: str) -> Tensor:
        if name not in checkpoint.tensors:
            raise UserError(f"{checkpoint.name} lacks {name}. Give a whole export of this model.")
        return load_tensor(checkpoint.tensors[name].file, name)

    return tensor


def plain(weight: Tensor, layer: Layer) -> Encoded:
    if weight.dtype not in FLOAT_SCHEMES:
        raise UserError(f"{layer.name} is {weight.dtype} and has no scale. Export again.")
    return Encoded(FLOAT_SCHEMES[weight.dtype], layer.matrix(weight), {})


def read(place: Path, model: nn.Module | None) -> Stored:
    checkpoint, settings = find_checkpoint(str(place)), _settings(place)
    tensor = tensor_reader(checkpoint)
    if settings.get("transform_config") or any(k.endswith("g_idx") for k in checkpoint.tensors):
        raise UserError(f"{place} has transforms or reordered groups. Load it with transformers.")

    def encoded(layer: Layer) -> Encoded:
        weight = layer.parameter
        if f"{weight}_scale" not in checkpoint.tensors:
            return plain(tensor(weight), layer)
        whole = _scheme(settings, layer.name, place)
        scheme, middle = whole.weights, 2 ** (whole.bits - 1)
        assert isinstance(scheme, GroupedScheme)
        packed = f"{weight}_packed" in checkpoint.tensors
        if packed:
            codes = _unpacked(tensor(f"{weight}_packed"), scheme.bits, layer.cols)
        elif isinstance(scheme, Fp8Scheme):
            codes = value_codes(tensor(weight))
        else:
            codes = (tensor(weight).short() + middle).to(torch.uint8)
        fields = {"scale": tensor(f"{weight}_scale")}
        if isinstance(scheme, IntScheme) and not scheme.symmetric:
            zero = tensor(f"{weight}_zero_point")
            wide = zero.dtype == torch.int32
            fields["zero"] = (
                _unpacked(zero.T, scheme.bits, layer.rows).T if wide else zero.short() + middle
            )
        fields = {k: v.reshape(len(v), -1).expand(layer.rows, -1) for k, v in fields.items()}
        inputs = None
        if form := whole.activations:
            scale = float(tensor(f"{layer.name}.input_scale")) if form.static else None
            inputs = InputQuantizer(form, scale)
        return Encoded(scheme, codes, fields, inputs)

    notes = ["The attention cache stays in fp32: its FP8 scales are not used."]
    model = stock_model(place) if model is None else model
    return Stored(model, encoded, tensor, notes if settings.get("kv_cache_scheme") else [])


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    return torch.from_numpy(unpack_words(words.contiguous().numpy(), bits, count))
