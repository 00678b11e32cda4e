"""Train a simulated model: towards its original, or on the user's own loss."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from pipeline.algorithms.scales import learning_rate
from pipeline.api.simulation import origin, roundings
from pipeline.gradients import attach
from pipeline.models import tasks
from pipeline.models.batches import moved
from pipeline.models.network import Network
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.placement import Placement
from pipeline.support.sizes import MAX_TRAIN_RATE

# Adam's step at rate 1: of a weight, in levels of its grid; of a scale, as a share of it; and of
# any other parameter, as a share of its typical size.
_WEIGHT_STEP, _SCALE_STEP, _OTHER_STEP = 0.01, 2e-3, 2e-3
_MAX_LOG_GAIN = 60  # a scale that has grown by more is about to overflow float32


def distil(
    model: nn.Module,
    batches: Sequence[Any],
    steps: int,
    rate: float = 1.0,
    *,
    loss: tasks.Loss | None = None,
    compression: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> list[float]:
    """Returns each step's loss. In a process group the ranks share the batches."""
    if rate > MAX_TRAIN_RATE:
        raise UserError(f"rate={rate} must be at most {MAX_TRAIN_RATE}. The usual rate is 1.")
    (source, _), device = origin(model), next(model.parameters()).device
    teacher, groups = Network(source, Placement(device)).hold_all(), _groups(model, rate)
    training = {id(parameter) for group in groups for parameter in group["params"]}
    for parameter in model.parameters():
        parameter.requires_grad_(id(parameter) in training)
    optimizer, call = torch.optim.Adam(groups, eps=1e-12, fused=True), model
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ranks > 1:
        call = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
        attach(call, **({"ratio": 10} if compression is None else compression))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: learning_rate(step / steps)
    )
    order, losses = _shuffled(len(batches), seed), []
    for _ in progress(range(steps), "training"):
        batch = batches[[next(order) for _ in range(ranks)][rank]]
        with torch.enable_grad(), parametrize.cached():
            on_device = moved(batch, device)
            predictions, output = tasks.predict(model, source.task, on_device, call)
            if loss:
                value = loss(output, on_device).mean()
            else:
                with teacher.running():
                    wanted = tasks.predict(teacher.module, source.task, on_device)[0].values
                value = source.task.divergence(wanted, predictions.values).mean()
            value.backward()
        losses.append(value.item())
        if math.isfinite(losses[-1]):
            optimizer.step()
        if not math.isfinite(losses[-1]) or _diverged(model):
            raise UserError(
                f"Training diverged at step {len(losses)}: the loss or a parameter is not finite. "
                f"Start again with a rate below {rate:g}."
            )
        optimizer.zero_grad()
        schedule.step()
    return losses


@torch.no_grad()
def _diverged(model: nn.Module) -> bool:
    """Rounding has no code for NaN, so this must be known before the next forward pass."""
    checks = [
        parameter.sum().isfinite() for parameter in model.parameters() if parameter.grad is not None
    ]
    for rounded, _ in roundings(model):
        checks += [log_gain.max() < _MAX_LOG_GAIN for log_gain in rounded.parameters()]
    return not torch.stack(checks).all()


def _groups(model: nn.Module, rate: float) -> list[dict[str, Any]]:
    steps: dict[nn.Parameter, float] = {}
    for rounded, latent in roundings(model):
        grids: Any = rounded.grids
        if spacing := sum(grid.step() for grid in grids) / len(grids):
            steps[latent] = _WEIGHT_STEP * spacing
        steps |= dict.fromkeys(rounded.parameters(), _SCALE_STEP)
    for parameter in model.parameters():
        if parameter not in steps:
            steps[parameter] = _OTHER_STEP * max(float(parameter.detach().abs().mean()), 0.01)
    if not steps:
        raise UserError("The plan quantizes no layer, so there is nothing to train.")
    return [{"params": [parameter], "lr": rate * step} for parameter, step in steps.items()]


def _shuffled(count: int, seed: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator).tolist()
