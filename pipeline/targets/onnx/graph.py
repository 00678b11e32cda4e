"""A model's ONNX graph without its weights, as torch's exporter traces it.

Each layer is a placeholder node, and every other tensor is an input. So the graph is traced once,
in no more memory than its activations need, and serves every plan.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from pipeline.models.batches import values_of
from pipeline.models.layers import Layer
from pipeline.models.model import Model, state_of
from pipeline.support.console import silenced
from pipeline.support.errors import UserError, gist

OPSET = 21  # GatherBlockQuantized needs it
DOMAIN, PRODUCT, LOOKUP = "bitbudget", "Product", "Lookup"  # of the placeholders
_EXAMPLE_SHAPE = (2, 7)


class _Traced(nn.Module):
    def __init__(self, module: nn.Module, inputs: list[str], tensors: list[str]) -> None:
        super().__init__()
        self._module, self._inputs, self._tensors = [module], inputs, tensors  # a list hides it

    def forward(self, inputs: list[Tensor], tensors: list[Tensor]) -> Tensor:
        values = dict(zip(self._tensors, tensors, strict=True))
        arguments = dict(zip(self._inputs, inputs, strict=True))
        return values_of(torch.func.functional_call(self._module[0], values, (), arguments))


def trace(model: Model) -> onnx.ModelProto:
    module, inputs = copy.deepcopy(model.module), example_inputs(model)
    for layer in model.layers:
        for name in () if layer.bare else layer.modules:
            _replace_forward(module.get_submodule(name), layer)
    state = state_of(module)
    tensors = {k: torch.zeros(t.shape) for k, t in state.items() if t.is_floating_point()}
    for name, counter in model.counters.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, counter)
    batch, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    axes = {0: batch} if "pixel_values" in inputs else {0: batch, 1: length}
    has_head = not (model.task.embeds or type(module).__name__.endswith("Model"))
    try:
        with silenced():
            program: Any = torch.onnx.export(
                _Traced(module, list(inputs), list(tensors)).eval(),
                (list(inputs.values()), list(tensors.values())),
                input_names=[*inputs, *tensors],
                output_names=["logits" if has_head else "last_hidden_state"],
                dynamic_shapes=([axes] * len(inputs), [None] * len(tensors)),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export {type(module).__name__} to ONNX "
            f"({gist(error.__cause__ or error)}). Use target=native."
        ) from None
    return _tidied(program.model_proto, inputs)


def example_inputs(model: Model) -> dict[str, Tensor]:
    config = model.config
    if getattr(model.module, "main_input_name", "") == "pixel_values":
        size = getattr(config, "image_size", None)
        if not (size and model.blocks):
            raise UserError(
                "Of the models for images, target=onnx takes vision transformers. Use "
                "target=native, which takes any model."
            )
        sides = (size, size) if isinstance(size, int) else size
        return {"pixel_values": torch.zeros(2, config.num_channels, *sides)}
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] if getattr(config, "type_vocab_size", 0) > 1 else []
    return {name: torch.ones(_EXAMPLE_SHAPE, dtype=torch.long) for name in names}


def _replace_forward(module: Any, layer: Layer) -> None:
    """A subclass may do more than multiply, so it is traced as it is."""

    def placeholder(kind: str, x: Tensor) -> Tensor:
        shape = (*x.shape, layer.cols) if kind == LOOKUP else (*x.shape[:-1], layer.rows)
        bias = getattr(module, "bias", None)
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::{kind}",
            (x,) if bias is None else (x, bias),
            {"layer": layer.name},
            dtype=torch.float32,
            shape=shape,
            version=1,
        )

    if type(module) in (nn.Linear, nn.Embedding):
        module.forward = partial(placeholder, PRODUCT if type(module) is nn.Linear else LOOKUP)


def _tidied(proto: onnx.ModelProto, inputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Without the exporter's notes, which name files of this machine, and with named axes."""
    graph = proto.graph
    _clear_notes(proto)
    for value in (*graph.input[: len(inputs)], *graph.output):
        for axis, name in zip(
            value.type.tensor_type.shape.dim, ("batch", "sequence"), strict=False
        ):
            if axis.dim_param:
                axis.dim_param = name
    return proto


def _clear_notes(part: Any) -> None:
    """At any depth, as in the branches of an If and the bodies of functions."""
    for field, value in part.ListFields():
        is_node_name = field.name == "name" and isinstance(part, onnx.NodeProto)
        if is_node_name or field.name in ("metadata_props", "doc_string", "value_info"):
            part.ClearField(field.name)
        elif field.message_type:
            for inner in value if isinstance(value, Sequence) else [value]:
                _clear_notes(inner)
