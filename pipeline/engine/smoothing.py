"""Move outliers from activations into weights (SmoothQuant, arXiv:2211.10438).

A channel is divided where it is made and multiplied where it is used. The factors are powers of
two, so the stored weights stay exact and the checkpoint is an ordinary one of the same function.
Which tensors can carry a factor is found by trying it, so no architecture has code of its own.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.engine.sweep import Sweep
from pipeline.models.batches import values_of
from pipeline.models.layers import Block, Layer
from pipeline.models.model import Model
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.support.notes import Note, caveat
from pipeline.support.placement import Placement

_MOST_DOUBLINGS = 5
CENTRE = "@centre"  # after a parameter's name: the values that its factors scale it about

Factors = dict[str, Tensor]  # by parameter, shaped to multiply it
Balance = Callable[[Tensor, Tensor], Tensor]  # from channels' squares as inputs and as weights


@dataclass(frozen=True)
class _Fold:
    maker: str  # a norm or a layer: its weight's rows and its bias are divided
    users: list[Layer]  # their columns are multiplied
    channel: Tensor  # [cols]: the maker's row behind each column; attention repeats heads

    def factors(self, model: Model, by_row: Tensor) -> Factors:
        upright = any(x.name == self.maker and not x.transposed for x in model.layers)
        factors = {f"{self.maker}.weight": 1 / (by_row[:, None] if upright else by_row)}
        if f"{self.maker}.bias" in model.untouched:
            factors[f"{self.maker}.bias"] = 1 / by_row
        for layer in self.users:
            columns = by_row[self.channel]
            factors[layer.parameter] = columns[:, None] if layer.transposed else columns
        return factors


def rescaled(model: Model, factors: Mapping[str, Tensor]) -> Model:
    if not factors:
        return model

    def change(name: str, x: Tensor) -> Tensor:
        if name not in factors:
            return x
        if (centre := factors.get(name + CENTRE)) is None:
            return x * factors[name].to(x)
        return (x - centre.to(x)).mul_(factors[name].to(x)).add_(centre.to(x))

    return model.changed(change)


def _even(inputs: Tensor, weights: Tensor) -> Tensor:
    """The factors that leave a channel equally large as an input and as a weight."""
    doublings = ((inputs + 1e-30) / (weights + 1e-30)).log2() / 4
    return 2.0 ** (doublings - doublings.median()).round().clamp(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)


def smoothing_factors(
    model: Model,
    placement: Placement,
    batches: Sequence[Any],
    layers: Sequence[str],
    balance: Balance = _even,
    vectors: Collection[str] | None = None,
) -> tuple[Factors, list[Note]]:
    """Factors that change only the named `layers` and `vectors`; and notes on those left out.

    By default any norm or bias may change.
    """
    if not layers:
        return {}, []
    if not model.task.continues_text or not model.blocks:
        return {}, [caveat("Outliers are not smoothed: that needs a decoder with blocks.", "info")]
    factors: Factors = {}
    smoothed: set[Layer] = set()
    free = {layer.parameter for layer in model.layers if layer.name in layers}
    free.update(model.untouched if vectors is None else vectors)
    sweep = Sweep(Network(model, placement), batches, "calibrate, smoothing")
    short = {"input_ids": torch.arange(1, 9)[None]}
    trials = Sweep(Network(model, placement), [short], "calibrate, smoothing")
    for block, _ in zip(sweep, trials, strict=False):
        for users, squares in _input_squares(sweep):
            if not (fold := _find_fold(model, trials, block, users)):
                continue
            by_row = balance(*_channel_squares(model, fold, squares))
            if (own := fold.factors(model, by_row)).keys() <= free:
                smoothed.update(users)
                if (by_row != 1).any():
                    factors |= {name: factors.get(name, 1) * own[name] for name in own}
    # A block may hand a later one more than its output.
    before, after = (
        Sweep(Network(m, placement), [short], "").finish()
        for m in (model, rescaled(model, factors))
    )
    if not torch.allclose(before[0].values, after[0].values, rtol=1e-3, atol=1e-3):
        return {}, [
            caveat("Outliers are not smoothed: that would change what this model computes.")
        ]
    missed = [x.kind for block in model.blocks for x in block.layers if x not in smoothed]
    kinds = ", ".join(dict.fromkeys(missed))
    note = caveat(f"No stock tensor can smooth the input of {kinds} in every block.", "info")
    return factors, [note] if missed else []


def _input_squares(sweep: Sweep) -> list[tuple[list[Layer], Tensor]]:
    """Each set of layers that are handed one tensor, and the sum of its squares by column."""
    groups: dict[str, tuple[list[Layer], Tensor]] = {}  # by their first layer
    last: list[Product] = []

    def add(product: Product) -> None:
        layer = product.layer
        if not layer.owns_input or product.convolution:
            return
        if not last or last[0].input is not product.input:
            last[:] = [product]
            _, squares = groups.setdefault(layer.name, ([], torch.zeros(layer.cols)))
            # The first token's massive activations hardly move the output.
            x = product.input[:, 1:] if product.input.dim() == 3 else product.input
            squares += product.columns(x).square().sum((0, 1)).cpu()
        if layer not in (users := groups[last[0].layer.name][0]):
            users.append(layer)

    sweep.run(add)
    return list(groups.values())


def _find_fold(model: Model, trials: Sweep, block: Block, users: list[Layer]) -> _Fold | None:
    """The first that leaves the block's output as it is."""
    network, generator = trials.network, torch.Generator().manual_seed(0)
    expected, match = values_of(trials.run()), None
    for fold in _candidates(model, block, users):
        by_row = 2.0 ** torch.randint(-1, 2, (int(fold.channel.max()) + 1,), generator=generator)
        factors = fold.factors(model, by_row)
        values = {k: network.tensor(k) * f.to(network.device) for k, f in factors.items()}
        with network.replaced(values):
            if values_of(trials.run()).equal(expected):
                match = fold
                break
    trials.run()
    return match


def _candidates(model: Model, block: Block, users: list[Layer]) -> Iterator[_Fold]:
    cols, (heads, shared, width) = users[0].cols, model.heads
    for name in model.untouched:
        is_norm = name.endswith(".weight") and model.shape(name) == (cols,)
        if is_norm and name.startswith(f"{block.name}."):
            yield _Fold(name.removesuffix(".weight"), users, torch.arange(cols))
    for layer in block.layers:
        if layer in users or not layer.owns_input:
            continue
        if layer.rows == cols:
            yield _Fold(layer.name, users, torch.arange(cols))
        elif (layer.rows, cols) == (shared * width, heads * width):
            rows = torch.arange(layer.rows).view(shared, width)
            yield _Fold(layer.name, users, rows.repeat_interleave(heads // shared, 0).flatten())


def _channel_squares(model: Model, fold: _Fold, squares: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the maker's rows: as an input, and in the users' weights."""
    inputs, weights = torch.zeros(2, int(fold.channel.max()) + 1)
    inputs.index_add_(0, fold.channel, squares)
    for layer in fold.users:
        weights.index_add_(0, fold.channel, model.weight(layer).square().mean(0))
    return inputs, weights
