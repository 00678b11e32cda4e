"""An exact multiple-choice knapsack: one option from each group, least loss within a capacity.

Dynamic programming over (size, loss) states. A state is dropped if another is no larger and no
worse, or if even the linear relaxation of the remaining groups cannot bring it below a solution
already known. A first pass that keeps few states supplies that solution.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

_BEAM = 200


def solve(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], capacity: int) -> list[int]:
    """The index of each group's option. Sizes are integers."""
    if sum(int(group.min()) for group in sizes) > capacity:
        raise ValueError("even the smallest options exceed the capacity")
    # Large steps first: the relaxation of the small ones that remain is then tight.
    order = sorted(range(len(sizes)), key=lambda group: -np.ptp(sizes[group]))
    groups = [(sizes[g].astype(np.int64), losses[g].astype(np.float64)) for g in order]
    bounds = _relaxations(groups)
    known, _ = _sweep(groups, bounds, capacity, np.inf, _BEAM)
    _, chosen = _sweep(groups, bounds, capacity, known + 1e-9 * abs(known) + 1e-300, None)
    return [option for _, option in sorted(zip(order, chosen, strict=True))]


def _undominated(size: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Indices by rising size and strictly falling loss."""
    order = np.lexsort((loss, size))
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], loss[order]]))[:-1]
    return order[loss[order] < best_before]


def _hull(size: np.ndarray, loss: np.ndarray) -> list[tuple[float, float]]:
    """A group's lower convex hull, from its smallest option."""
    points: list[tuple[float, float]] = []
    for i in _undominated(size, loss):
        x, y = float(size[i]), float(loss[i])
        while len(points) > 1:
            (x0, y0), (x1, y1) = points[-2:]
            if (y1 - y0) * (x - x1) < (y - y1) * (x1 - x0):
                break
            points.pop()
        points.append((x, y))
    return points


def _relaxations(groups: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[np.ndarray, ...]]:
    """For each group, the least fractional loss of the groups after it, as a curve over size."""
    curves, steps, least_size, least_loss = [], np.empty((0, 2)), 0.0, 0.0
    for size, loss in reversed(groups):
        # Summed from the low-loss end, so that large losses do not swamp small ones.
        still_to_gain = np.append(np.cumsum(-steps[::-1, 1])[::-1], 0)
        curves.append((least_size + np.append(0, steps[:, 0].cumsum()), least_loss + still_to_gain))
        hull = _hull(size, loss)
        least_size, least_loss = least_size + hull[0][0], least_loss + hull[-1][1]
        steps = np.vstack([steps, *([b[0] - a[0], b[1] - a[1]] for a, b in pairwise(hull))])
        steps = steps[np.argsort(steps[:, 1] / steps[:, 0], kind="stable")]
    return list(reversed(curves))


def _sweep(
    groups: list[tuple[np.ndarray, np.ndarray]],
    bounds: list[tuple[np.ndarray, ...]],
    capacity: int,
    ceiling: float,
    beam: int | None,
) -> tuple[float, list[int]]:
    size, loss = np.zeros(1, np.int64), np.zeros(1)
    trail = []  # for each group and state: parent state * options + option
    for (option_size, option_loss), (room, rest) in zip(groups, bounds, strict=True):
        size, loss = (size[:, None] + option_size).ravel(), (loss[:, None] + option_loss).ravel()
        bound = loss + np.interp(capacity - size, room, rest)
        kept = np.flatnonzero((capacity - size >= room[0]) & (bound <= ceiling))
        kept = kept[_undominated(size[kept], loss[kept])]
        if beam is not None and len(kept) > beam:
            kept = kept[np.argsort(bound[kept], kind="stable")[:beam]]
        size, loss = size[kept], loss[kept]
        trail.append(kept)
    state, chosen = int(loss.argmin()), []
    for (option_size, _), kept in zip(reversed(groups), reversed(trail), strict=True):
        state, option = divmod(int(kept[state]), len(option_size))
        chosen.append(option)
    return float(loss.min()), chosen[::-1]
