"""Move outliers from activations into weights (SmoothQuant, arXiv:2211.10438).

A channel is divided where it is made and multiplied where it is used. The factors are powers of
two, so the stored weights stay exact and the checkpoint is an ordinary one of the same function.
Which tensors can carry a factor is found by trying it, so no architecture has code of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.models.curvature import Curvature
from pipeline.models.layers import Layer
from pipeline.models.source import Source

_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Fold:
    maker: str  # a norm or a layer: its weight's rows and its bias are divided
    users: tuple[Layer, ...]  # their columns are multiplied
    channel: Tensor  # [cols]: the maker's row behind each column; attention repeats heads

    def factors(self, source: Source, by_row: Tensor) -> dict[str, Tensor]:
        """By parameter, shaped to multiply it."""
        maker = next((layer for layer in source.layers if layer.name == self.maker), None)
        upright = maker is not None and not maker.transposed
        found = {f"{self.maker}.weight": 1 / (by_row[:, None] if upright else by_row)}
        if f"{self.maker}.bias" in source.untouched:
            found[f"{self.maker}.bias"] = 1 / by_row
        columns = by_row[self.channel]
        return found | {
            x.parameter: columns[:, None] if x.transposed else columns for x in self.users
        }


def find_folds(
    source: Source, block: int, groups: Sequence[Sequence[Layer]], known: Sequence[str] = ()
) -> list[Fold]:
    """A fold for each group of layers with one input, where the block has one.

    Makers whose names end as those `known` are tried first.
    """
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(source.embedding.rows, (1, 8), generator=generator)
    outer = source.network()

    @torch.no_grad()
    def change(factors: dict[str, Tensor]) -> Tensor:
        network = source.rescaled(factors).network().like(outer)
        return network.block(block)(states) - states

    with torch.no_grad():
        states = torch.randn(outer.enter(ids).shape, generator=generator)
    expected, folds = change({}), []
    for users in groups:
        candidates = list(_candidates(source, block, tuple(users)))
        for fold in sorted(candidates, key=lambda fold: not fold.maker.endswith(tuple(known))):
            trial = 2.0 ** torch.randint(-1, 2, (int(fold.channel.max()) + 1,), generator=generator)
            if (change(fold.factors(source, trial)) - expected).norm() < 1e-4 * expected.norm():
                folds.append(fold)
                break
    return folds


def _candidates(source: Source, block: int, users: tuple[Layer, ...]) -> Iterator[Fold]:
    cols, (heads, shared, width) = users[0].cols, source.heads
    for name in source.untouched:
        if (
            source.block_of(name) == block
            and name.endswith(".weight")
            and source.shape(name) == (cols,)
        ):
            yield Fold(name.removesuffix(".weight"), users, torch.arange(cols))
    for layer in source.layers_in(block):
        if layer.rows == cols and layer not in users:
            yield Fold(layer.name, users, torch.arange(cols))
        elif (layer.rows, cols) == (shared * width, heads * width) and layer not in users:
            rows = torch.arange(layer.rows).view(shared, width)
            yield Fold(layer.name, users, rows.repeat_interleave(heads // shared, 0).flatten())


def balance(fold: Fold, weight: Callable[[Layer], Tensor], curvature: Curvature) -> Tensor:
    """The maker's factors that leave a channel equally large as an input and as a weight."""
    inputs, weights = torch.zeros(2, int(fold.channel.max()) + 1)
    for layer in fold.users:
        inputs.index_add_(0, fold.channel, curvature.hessian(layer).diagonal())
        weights.index_add_(0, fold.channel, weight(layer).square().mean(0))
    doublings = ((inputs + 1e-30) / (weights + 1e-30)).log2() / 4
    return 2.0 ** (doublings - doublings.median()).round().clamp(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)
