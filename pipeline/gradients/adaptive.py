"""Choose a compressor and its strength for each tensor, with the search's knapsack."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.allocate import knapsack
from pipeline.gradients.base import Compressor, check_count
from pipeline.gradients.lowrank import LowRank
from pipeline.gradients.registry import compressor
from pipeline.gradients.sparse import TopK
from pipeline.support.errors import UserError

Choice = tuple[str, Mapping[str, Any]]  # a compressor's name and options

_RANKS = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)
_RATIOS = (0.1, 0.05, 0.025, 0.01, 0.004, 0.001, 0.0002)
CANDIDATES: Sequence[Choice] = (
    ("none", {}),
    *((f"int{bits}", {}) for bits in (8, 4, 2, 1)),
    *(("powersgd", {"rank": rank}) for rank in (1, 2, 3, 4, 8, 16)),
    *(("topk", {"ratio": r, "half": True}) for r in _RATIOS),
    *(("lowrank", {"rank": rank}) for rank in _RANKS),
)
_ERROR_STEPS = 2**24  # the knapsack's sizes are integers


@dataclass(frozen=True)
class Goal:
    """The least error at a ratio, or the fewest bytes within a relative error."""

    ratio: float | None = None  # times fewer bytes
    tolerance: float | None = None  # |gradient - what is sent| / |gradient|, over the whole model
    every: int = 50  # steps between two choices

    def __post_init__(self) -> None:
        if (self.ratio is None) == (self.tolerance is None):
            raise UserError("Adaptive compression needs one goal: ratio=50, or tolerance=0.3.")
        if self.ratio is not None and not self.ratio >= 1:
            raise UserError(
                f"ratio={self.ratio} means that many times fewer bytes: give 1 or more."
            )
        if self.tolerance is not None and not 0 <= self.tolerance <= 1:
            raise UserError(f"tolerance={self.tolerance} is a relative error: give 0 to 1.")
        check_count("every", self.every)

    def candidates(self, ranks: int) -> Sequence[Choice]:
        """Among few ranks, a ratio leaves PowerSGD out.

        There `lowrank` has over twice its rank in the same traffic, and one round trip less. A
        trial on one rank's gradient flatters PowerSGD, whose directions must serve every rank.
        """
        if self.ratio is None or ranks >= 8:
            return CANDIDATES
        return [choice for choice in CANDIDATES if choice[0] != "powersgd"]


def label(choice: Choice) -> str:
    name, options = choice
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


def trial(codec: Compressor, tensor: Tensor) -> tuple[int, float]:
    """Bytes and squared error of one packet. A compressor that starts warm gets a call first."""
    if codec.state_bytes(tensor.shape):
        codec.compress(tensor)
    packet = codec.compress(tensor)
    error = (codec.decompress(packet).float() - tensor).double().flatten()
    return packet.nbytes, float(error @ error)


def measure(
    tensors: Sequence[Tensor], candidates: Sequence[Choice] = CANDIDATES
) -> tuple[np.ndarray, Tensor]:
    """For some of `CANDIDATES`: bytes [tensors, candidates], and figures to average over ranks.

    Those are [tensors, candidates + 2]: each relative squared error, then the tensor's L2 and L1
    norms.
    """
    sizes = np.zeros((len(tensors), len(candidates)), np.int64)
    figures = np.zeros((len(tensors), len(candidates) + 2), np.float32)
    for row, tensor in enumerate(tensors):
        l2, l1 = (float(torch.linalg.vector_norm(tensor, p, dtype=torch.float64)) for p in (2, 1))
        figures[row, -2], figures[row, -1] = l2, l1
        for column, (size, error) in enumerate(_trials(tensor, candidates)):
            sizes[row, column] = size
            figures[row, column] = error / l2**2 if l2 else 0.0
    return sizes, torch.from_numpy(figures)


def _trials(tensor: Tensor, candidates: Sequence[Choice]) -> Iterator[tuple[int, float]]:
    """The weaker settings of a compressor come from one trial of its strongest."""
    by_rank = LowRank(max(_RANKS)).ladder(tensor)
    by_ratio = TopK(max(_RATIOS), half=True).ladder(tensor, _RATIOS)
    for name, options in candidates:
        if name == "lowrank":
            yield by_rank[options["rank"] - 1]
        elif name == "topk":
            yield by_ratio[_RATIOS.index(options["ratio"])]
        else:
            yield trial(compressor(name, **options).contractive(), tensor)


def choose(
    goal: Goal,
    sizes: np.ndarray,
    figures: Tensor,
    ranks: int,
    room: float,
    candidates: Sequence[Choice] = CANDIDATES,
) -> list[int]:
    """Each tensor's candidate. `room` is the bytes a step that a goal of a ratio may use."""
    # A gathered packet goes to every other rank, where a ring's sum sends about twice its size.
    gathered = np.array([not compressor(name, **options).sums for name, options in candidates])
    traffic = np.ceil(sizes * np.where(gathered, max(1, ranks / 2), 1)).astype(np.int64)
    table = figures.double().cpu().numpy()
    errors, energy, stakes = table[:, :-2], table[:, -2:-1] ** 2, table[:, -1:]
    if goal.tolerance is not None:
        steps = np.ceil(_ERROR_STEPS * errors * energy / max(energy.sum(), 1e-300))
        return knapsack.solve(list(steps), list(traffic), int(_ERROR_STEPS * goal.tolerance**2))
    if (least := int(traffic.min(1).sum())) > room:
        raise UserError(
            f"ratio={goal.ratio:g} leaves {max(room, 0):,.0f} bytes a step, and this model needs "
            f"at least {least:,}. Lower the ratio."
        )
    # Under error feedback a value waits about e / (1 - e) steps to be sent, and a layer's share of
    # an adaptive optimizer's progress goes with its gradient's L1 norm.
    delays = errors / np.maximum(1 - errors, 1e-4)
    return knapsack.solve(list(traffic), list(stakes * delays), int(room))
