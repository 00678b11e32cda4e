"""Quantization-aware training: `simulate`, then `distil` or your own loop, then `export`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.fake import fitted
from pipeline.allocate.choices import Constraints, find_choices
from pipeline.allocate.plan import Plan
from pipeline.api import distillation
from pipeline.api.inputs import answered, take_batches
from pipeline.api.result import Result
from pipeline.api.simulation import encodings, origin, simulated
from pipeline.engine.quantize import Export, plan_for
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.models import tasks
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.console import Listener, reporting_to
from pipeline.support.errors import UserError
from pipeline.targets.native.target import Native


def simulate(
    model: nn.Module | Result,
    plan: Plan | Mapping[str, str] | str | None = None,
    task: str = "auto",
) -> nn.Module:
    """A trainable float32 copy that rounds its weights, with learnable scales, as it runs.

    Give a result of `compress`, to start from its rounding. Or give a model with a plan, a
    scheme for all layers, or `{pattern: scheme}`, which leaves other layers as they are.
    """
    if isinstance(model, Result):
        if plan is not None:
            raise UserError("A result has its own plan. Give the original model with another.")
        return simulated(model.source, model.encoded, model.export.target).to(model.source.home)
    if plan is None:
        raise UserError('simulate needs a plan, or a scheme such as "int3-channel-asym".')
    source = Model.from_module(model, tasks.task_of(model, task))
    if isinstance(plan, Plan):
        if strangers := plan.layers.keys() - {layer.name for layer in source.layers}:
            raise UserError(
                f"The plan names {min(strangers)}, which the model lacks. Give {plan.model}."
            )
        schemes = dict(plan.layers)
    else:
        pins = {
            k: parse_scheme(v) for k, v in ({"*": plan} if isinstance(plan, str) else plan).items()
        }
        units = find_choices(Native(source), Constraints(pins=pins)).units
        schemes = {unit.layers[0].name: unit.schemes[0] for unit in units if unit.fixed}
    starts = {}
    for layer in source.layers:
        scheme = schemes.get(layer.name, layer.original)
        if (form := scheme.activations) and form.static:
            raise UserError("Static activations need calibrating: simulate a result of `compress`.")
        start = fitted(source.weight(layer), scheme.weights)
        starts[layer.name] = replace(start, inputs=InputQuantizer(form) if form else None)
    return simulated(source, starts).to(source.home)


def distil(
    model: nn.Module,
    data: Iterable[Any],
    steps: int = 200,
    *,
    rate: float = 1.0,
    loss: tasks.Loss | None = None,
    compression: Mapping[str, Any] | None = None,
    max_batches: int = 4096,
    seed: int = 0,
    progress: Listener | None = None,
) -> list[float]:
    """Train a simulated model towards its original, or on `loss(output, batch)`. Returns losses.

    In a process group, as under torchrun, the ranks share the batches, and `compression` holds
    the settings of `pipeline.gradients.attach`: by default ten times fewer bytes.
    """
    if not (isinstance(steps, int) and 0 < steps < 2**32 and rate > 0):
        raise UserError(f"steps={steps} and rate={rate} must both be positive.")
    (source, _), batches = origin(model), take_batches(data, max_batches)
    source.task = source.task.for_batch(source.module, batches[0])
    with reporting_to(progress):
        return distillation.distil(
            model,
            answered(source, batches),
            steps,
            rate,
            loss=loss,
            compression=compression,
            seed=seed,
        )


@torch.no_grad()
def export(model: nn.Module) -> Result:
    """Exactly what the simulated model computes in eval mode, ready to save."""
    source, target = origin(model)
    module = source.rebuilt(source, torch.float32)
    # A rounded bias is trained under the name that its parametrization gives it.
    state = {
        k.replace("parametrizations.bias.original", "bias"): v
        for k, v in model.state_dict().items()
    }
    module.load_state_dict({k: state[k] for k in module.state_dict() if k in state}, strict=False)
    trained = Model.from_module(module, source.task)
    trained.checkpoint, trained.home = source.checkpoint, source.home
    target = type(target)(trained, target.options) if target else Native(trained)
    weights = _Trained(trained, encodings(model))
    schemes = {layer.name: weights.encoded(layer).whole_scheme for layer in trained.layers}
    return Result(trained, Export(target, plan_for(target, schemes), weights))


@dataclass(frozen=True)
class _Trained:
    model: Model
    layers: Mapping[str, Encoded]

    def encoded(self, layer: Layer) -> Encoded:
        return self.layers.get(layer.name) or self.model.encoded(layer)

    def tensor(self, name: str) -> Tensor:
        return self.model.tensor(name)
