"""A trainable copy of a model whose every forward pass rounds as a plan says."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pipeline.algorithms.biases import is_bias, rounded_bias
from pipeline.algorithms.fake import Simulated
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer, assembled
from pipeline.models.model import Model, by_parameter
from pipeline.support.errors import UserError

_ORIGIN = "_bitbudget_origin"


class Sign(nn.Module):
    """Binary activations: 1 from 0 upwards, and -1 below. Gradients pass within ±1."""

    def forward(self, x: Tensor) -> Tensor:
        signs = torch.where(x >= 0, 1.0, -1.0).to(x.dtype)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return signs
        passing = x.clamp(-1, 1)
        return signs + (passing - passing.detach())


class RoundedParameter(nn.Module):
    """The parametrization of one parameter: one layer, or each of its fused experts."""

    def __init__(self, layers: Sequence[Layer], starts: Mapping[str, Encoded]) -> None:
        super().__init__()
        self.layers = layers
        self.grids = nn.ModuleList(Simulated(starts[layer.name]) for layer in layers)

    def forward(self, weight: Tensor) -> Tensor:
        parts = [grid(x.matrix(weight)) for x, grid in zip(self.layers, self.grids, strict=True)]
        return assembled(self.layers, parts, weight.shape)


class _RoundedBias(nn.Module):
    def forward(self, bias: Tensor) -> Tensor:
        return rounded_bias("bias", bias.detach().cpu()).to(bias.device) + (bias - bias.detach())


@torch.no_grad()
def simulated(source: Model, starts: Mapping[str, Encoded], target: Any = None) -> nn.Module:
    """Float32, on the CPU. The `target` says whether biases are rounded, and is kept for export."""
    model = source.rebuilt(source, torch.float32).float().requires_grad_(True)
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            owners.setdefault(id(parameter), []).append((module, name))
    parameters = {layer.parameter: model.get_parameter(layer.parameter) for layer in source.layers}
    for name, layers in by_parameter(source.layers).items():
        rounded = RoundedParameter(layers, starts)
        for layer, grid in zip(rounded.layers, rounded.grids, strict=True):
            assert isinstance(grid, Simulated)
            if starts[layer.name].codes.numel():
                layer.store(
                    parameters[name], _latent(source.weight(layer), starts[layer.name], grid)
                )
            if grid.inputs:
                model.get_submodule(layer.name).register_forward_pre_hook(grid.inputs)
        for module, attribute in owners[id(parameters[name])]:
            parametrize.register_parametrization(module, attribute, rounded, unsafe=True)
    if target and target.options.int8_biases:
        for name, parameter in list(model.named_parameters()):
            if name in source.untouched and is_bias(tuple(parameter.shape), name):
                for module, attribute in owners[id(parameter)]:
                    parametrize.register_parametrization(module, attribute, _RoundedBias())
    vars(model)[_ORIGIN] = (source, target)  # not submodules: they are not trained, moved or saved
    return model


def _latent(weight: Tensor, start: Encoded, grid: Simulated) -> Tensor:
    """Near the original, but inside the cell of the code that error feedback chose."""
    decoded, reach = start.decode(), 0.4 * grid.step()
    moved = decoded + (weight - decoded).clamp(-reach, reach)
    return moved.where(grid(moved) == decoded, decoded)


def origin(model: nn.Module) -> tuple[Model, Any]:
    """The model and the target that it was simulated from."""
    if _ORIGIN not in vars(model):
        raise UserError("This model is not one that `pipeline.simulate` returned. Pass that one.")
    return vars(model)[_ORIGIN]


def roundings(model: nn.Module) -> list[tuple[RoundedParameter, nn.Parameter]]:
    """Each parametrization, once, with its latent weights."""
    lists = [m for m in model.modules() if isinstance(m, parametrize.ParametrizationList)]
    found = {id(p[0]): (p[0], p.original) for p in lists if isinstance(p[0], RoundedParameter)}
    return list(found.values())  # type: ignore[arg-type]


def encodings(model: nn.Module) -> dict[str, Encoded]:
    """Exactly what the model's next forward pass would compute with."""
    return {
        layer.name: grid.encoded(layer.matrix(latent))  # type: ignore[operator]
        for rounded, latent in roundings(model)
        for layer, grid in zip(rounded.layers, rounded.grids, strict=True)
    }
