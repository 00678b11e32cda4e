"""From an export to a model that runs it packed."""

import copy
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer, find_layers, is_conv1d
from pipeline.runtime.matrix import PackedMatrix, stays_packed
from pipeline.runtime.modules import PackedConv2d, PackedEmbedding, PackedLayer, PackedLinear
from pipeline.support.console import log
from pipeline.support.errors import UserError, parsing
from pipeline.support.notes import log_notes
from pipeline.targets.foreign import weight_files
from pipeline.targets.registry import find_export, format_of, open_export
from pipeline.targets.stored import Stored

_FLOATS = ("BF16", "F16", "F32")
_MOST_GROUPS = 32  # past this, as in a depthwise convolution, tiles of 16 rows are mostly padding


def is_quantized(path: str | Path) -> bool:
    """Whether the folder or file is a model with any layer below 16 bits."""
    if not Path(path).expanduser().exists() or not (kind := format_of(place := find_export(path))):
        return False
    if kind not in ("native", "gguf", "onnx"):
        return True
    return any(scheme not in _FLOATS for scheme in open_export(place).schemes().values())


def quantization_info(path: str | Path) -> dict[str, Any] | None:
    """`format`, `bytes`, each layer's scheme and how many have each. None if not quantized."""
    place = find_export(path)
    if not is_quantized(place):
        return None
    layers = open_export(place).schemes()
    names = list(layers.values())
    return {
        "format": format_of(place),
        "bytes": sum(file.stat().st_size for file in weight_files(place)),
        "schemes": {name: names.count(name) for name in sorted(set(names))},
        "layers": layers,
    }


def load(
    path: str | Path,
    model: nn.Module | None = None,
    *,
    activations: str = "auto",
    packed: bool = True,
) -> Any:
    """The export as a float32 model in eval mode, with its weights packed.

    `model` is a skeleton of your own class, which is copied and not changed. `activations` is
    "int8" or "float"; "auto" is int8 for a causal language model and float for any other. With
    `packed=False` the weights are expanded into the ordinary modules.
    """
    if activations not in ("auto", "int8", "float"):
        raise UserError(f"activations={activations!r} must be auto, int8 or float.")
    place = find_export(path)
    model = copy.deepcopy(model)
    with parsing(place, "Copy or export it again."):
        stored = open_export(place)
        model = stored.skeleton(model)
        causal = type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        int8 = activations == "int8" or (activations == "auto" and causal)
        built: Any = assemble(model, stored, int8, packed)
    if causal and packed and hasattr(built, "generate"):
        from pipeline.runtime.fused import FusedForward, obstacle

        if reason := obstacle(built):
            log.debug(f"{place} decodes a module at a time, since {reason}.")
        else:
            built.forward = FusedForward(built)
    return built


@torch.no_grad()
def assemble(model: nn.Module, stored: Stored, int8: bool, packed: bool = True) -> nn.Module:
    expanded = []
    layers = find_layers(model)
    _fill(model, stored, {id(model.get_parameter(layer.parameter)) for layer in layers})
    names = defaultdict(list)  # a module that is used in several places has several
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    rounds_inputs = False
    for layer in layers:
        encoded = stored.encoded(layer)
        if encoded.shape != (layer.rows, layer.cols):
            raise UserError(
                f"{layer.name} is stored in another shape. Give the model that was saved."
            )
        replacements = _packed_modules(model, layer, encoded, int8) if packed else {}
        tied = tuple(name for module in replacements for name in names[module])
        for module, replacement in replacements.items():
            replacement.name, replacement.tied = names[module][0], tied
            replacement.has_bias = getattr(module, "bias", None) is not None
            replacement.transposed = is_conv1d(module)
            for name in names.pop(module):
                model.set_submodule(name, replacement)
        if not replacements:
            layer.store(_own_memory(model.get_parameter(layer.parameter)), encoded.decode())
            if packed and not encoded.scheme.is_float:
                expanded.append(layer.name)
        elif not stays_packed(encoded):
            expanded.append(layer.name)
        if encoded.inputs:
            model.get_submodule(layer.name).register_forward_pre_hook(encoded.inputs)
            rounds_inputs = True
    if rounds_inputs:
        model.register_state_dict_pre_hook(_warn_of_inputs)
    if expanded:
        log.warning(
            f"No packed kernel takes {len(expanded)} layers, such as {expanded[0]}: they are "
            "held in float32."
        )
    log_notes(stored.notes)
    return model.eval().requires_grad_(False)


def _warn_of_inputs(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    log.warning(
        "This model also quantizes its activations, which a state dict does not record: a model "
        "restored from one keeps them in floating point. Copy the export itself to keep both."
    )


def _own_memory(tensor: Tensor, value: Tensor | None = None) -> Tensor:
    """Make it a real float32 tensor, in place, so that whatever shares it still does."""
    if value is None and not tensor.is_meta and tensor.dtype == torch.float32:
        return tensor
    value = torch.empty(tensor.shape) if value is None else value
    torch.utils.swap_tensors(
        tensor, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
    )
    return tensor


def _fill(model: nn.Module, stored: Stored, done: set[int]) -> None:
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in done:
            done.add(id(tensor))
            value = stored.tensor(name)
            if value.shape != tensor.shape:
                raise UserError(
                    f"{name} is stored in another shape. Give the model that was saved."
                )
            _own_memory(
                tensor,
                value.to(
                    torch.float32
                    if value.dtype.itemsize == 2 and value.is_floating_point()
                    else value.dtype,
                    copy=True,
                ),
            )


def _packed_modules(
    model: nn.Module, layer: Layer, encoded: Encoded, int8: bool
) -> dict[nn.Module, PackedLayer]:
    """What replaces the layer's modules. A subclass may do more than multiply, and stays."""
    if layer.bare:
        return {}
    modules: list[Any] = [model.get_submodule(name) for name in layer.modules]
    first = modules[0]
    # A layer with an activation format of its own has had its input rounded already.
    int8, scheme = int8 and not encoded.inputs, encoded.whole_scheme.name
    if type(first) is nn.Conv2d and len(modules) == 1 and first.groups <= _MOST_GROUPS:
        return {first: PackedConv2d(encoded, first.bias, first, int8)}
    if not all(
        type(m) is nn.Linear or is_conv1d(m) or (type(m) is nn.Embedding and m.max_norm is None)
        for m in modules
    ):
        return {}
    by_bias: dict[int, PackedMatrix] = {}
    replacements: dict[nn.Module, PackedLayer] = {}
    for module in modules:
        bias = getattr(module, "bias", None)
        if id(bias) not in by_bias:
            by_bias[id(bias)] = PackedMatrix(encoded, bias)
        if isinstance(module, nn.Embedding):
            replacements[module] = PackedEmbedding(by_bias[id(bias)], scheme, module.padding_idx)
        else:
            replacements[module] = PackedLinear(by_bias[id(bias)], scheme, int8)
    return replacements
