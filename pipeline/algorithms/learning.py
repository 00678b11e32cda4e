"""Learn a block's later layers by gradient, so that they cancel the errors made before them.

The block's parts, such as attention and the MLP, are rounded in turn. Before its turn a part learns
in floating point, behind the parts that are already rounded (as in QuIP#, arXiv:2402.04396). The
solver then finds codes and scales for what was learnt, so every format is served alike.
"""

from collections.abc import Callable, Mapping
from itertools import groupby

import torch
from torch import Tensor

from pipeline.algorithms.blocks import BlockProblem
from pipeline.algorithms.scales import learning_rate
from pipeline.formats.schemes import Encoded

_STEP = 0.02  # Adam's at rate 1, as a share of the error that rounding leaves in a weight
_CHECKED_SHARE = 4  # one batch in this many decides whether the result is kept

Loss = Callable[[Mapping[str, Tensor], int], Tensor]  # from some layers' weights, on one batch


def learn(block: BlockProblem, rounded: Mapping[str, Encoded]) -> dict[str, Encoded]:
    parts = [list(names) for _, names in groupby(rounded, _part_of)]
    if not (block.steps and parts):
        return {}
    loss, learnt = _fisher_loss(block), dict[str, Encoded]()
    # The first part would only have earlier blocks' errors to cancel, which the others do too.
    for part in parts[1:] or parts:
        fixed = _decoded(learnt)
        for name, weight in _descend(block, loss, fixed, {k: rounded[k] for k in part}).items():
            learnt[name] = block.curvatures[name].solve(weight, rounded[name].scheme, block.options)
    with torch.no_grad():
        batches, weights = range(0, len(block.spans), _CHECKED_SHARE), _decoded(learnt)
        gain = sum(loss({}, batch) - loss(weights, batch) for batch in batches)
    return learnt if gain > 0 else {}


def _part_of(layer: str) -> str:
    return layer.partition(".experts.")[0] if ".experts." in layer else layer.rpartition(".")[0]


def _decoded(encodings: Mapping[str, Encoded]) -> dict[str, Tensor]:
    return {name: encoded.decode() for name, encoded in encodings.items()}


@torch.enable_grad()
def _descend(
    block: BlockProblem, loss: Loss, fixed: Mapping[str, Tensor], rounded: Mapping[str, Encoded]
) -> dict[str, Tensor]:
    """From the original's weights. If the descent diverges, they stay."""
    weights, groups = {}, []
    for name, encoded in rounded.items():
        error = float((encoded.decode() - block.weight(name)).square().mean().sqrt())
        weights[name] = block.weight(name).clone().requires_grad_()
        groups.append({"params": [weights[name]], "lr": block.rate * _STEP * error})
    optimizer = torch.optim.Adam(groups, eps=1e-16)
    peaks = [group["lr"] for group in optimizer.param_groups]
    for step in range(block.steps):
        if (value := loss({**fixed, **weights}, step % len(block.spans))).requires_grad:
            value.backward()
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * learning_rate(step, block.steps)
        optimizer.step()
        optimizer.zero_grad()
    return {name: w.detach() for name, w in weights.items() if w.isfinite().all()}


def _fisher_loss(block: BlockProblem) -> Loss:
    """The block's output has the gradient of any layer that is added to it, at every token."""
    tokens, width = block.expected.shape
    metric, weights = block.expected.new_ones(width).diag(), block.expected.new_ones(tokens)
    for curvature in block.curvatures.values():
        if (len(curvature.token_weights), len(curvature.rows)) == (tokens, width):
            metric, weights = curvature.output_metric(), curvature.token_weights
    weights = weights / weights.mean().clamp(min=1e-30)

    def loss(changed: Mapping[str, Tensor], batch: int) -> Tensor:
        span, outputs = block.spans[batch], block.forward(changed, batch)
        misses = outputs - block.expected[span]
        costs = ((misses @ metric) * misses).sum(1)
        return costs @ weights[span] / len(costs)

    return loss
