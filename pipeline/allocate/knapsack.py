"""A multiple-choice knapsack: one option from each group, least loss within a capacity.

Dynamic programming over (size, loss) states. A state is dropped if another is no larger and no
worse, or if even the linear relaxation of the remaining groups cannot bring it below a solution
already known. A first pass that keeps few states supplies that solution. The result is exact
unless the states outgrow a fixed budget; then those with the best bounds are kept.

Of many groups only a core is searched: the largest, and those that the relaxation is least sure
of. The others take the relaxation's choice.
"""

import math
from collections.abc import Sequence

import numpy as np

Group = tuple[np.ndarray, np.ndarray]  # its options' sizes and losses

_BEAM = 200  # states in the first pass
# Pairs of a state and an option that the second pass may try: of all groups, and of a core.
_EXTENSIONS, _CORE_EXTENSIONS = 20_000_000, 4_000_000
_CORE, _LARGEST = 512, 64  # groups that are searched, and how many of them are chosen for size


def solve(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], capacity: int) -> list[int]:
    """The index of each group's option. Sizes are integers."""
    ends = [(min(listed), max(listed)) for listed in (group.tolist() for group in sizes)]
    if sum(least for least, _ in ends) > capacity:
        raise ValueError("even the smallest options exceed the capacity")
    capacity = min(capacity, int(sum(most for _, most in ends)))
    # Large steps first: the relaxation of the small ones that remain is then tight.
    order = sorted(range(len(sizes)), key=lambda group: ends[group][0] - ends[group][1])
    groups = [(sizes[g].astype(np.int64), losses[g].astype(np.float64)) for g in order]
    if len(groups) <= _CORE:
        chosen = _search(groups, capacity, _EXTENSIONS)
    else:
        chosen = _search_core(groups, capacity)
    return [option for _, option in sorted(zip(order, chosen, strict=True))]


def _search(groups: list[Group], capacity: int, extensions: int) -> list[int]:
    relaxation = _Relaxation(groups)
    known, chosen = _sweep(groups, relaxation, capacity, np.inf, _BEAM)
    ceiling = known + 1e-9 * abs(known) + 1e-300
    beam = extensions // max(1, sum(len(size) for size, _ in groups))
    return _sweep(groups, relaxation, capacity, ceiling, beam)[1] or chosen


def _search_core(groups: list[Group], capacity: int) -> list[int]:
    relaxation = _Relaxation(groups)
    # One step of a large group can be worth thousands of others, so these are settled first.
    _, largest = _sweep(groups[:_LARGEST], relaxation, capacity, np.inf, _BEAM)
    spent = sum(int(groups[group][0][option]) for group, option in enumerate(largest))
    others, price = relaxation.round_down(_LARGEST, capacity - spent)
    chosen = np.array(largest + others)

    # A group's regret is the least that another size adds to its loss, with size at that price.
    size, loss = map(np.concatenate, zip(*groups, strict=True))
    counts = np.array([len(options) for options, _ in groups])
    starts = counts.cumsum() - counts
    cost, chosen_size = loss + price * size, size[starts + chosen]
    other_costs = np.where(size == chosen_size.repeat(counts), np.inf, cost)
    regret = np.minimum.reduceat(other_costs, starts) - cost[starts + chosen]
    regret[:_LARGEST] = -np.inf
    core = np.sort(np.argsort(regret, kind="stable")[:_CORE])
    room = capacity - int(chosen_size.sum() - chosen_size[core].sum())
    chosen[core] = _search([groups[group] for group in core], room, _CORE_EXTENSIONS)
    return chosen.tolist()


class _Relaxation:
    """Options may be mixed. Each group then steps along its hull, the steepest steps first."""

    def __init__(self, groups: list[Group]) -> None:
        hulls = [_hull(*group) for group in groups]
        counts = np.array([len(hull) for hull in hulls], int)
        points = np.array([point for hull in hulls for point in hull]).reshape(-1, 3)
        size, loss, self._options = points[:, 0], points[:, 1], points[:, 2].astype(int)
        self._starts, owner = counts.cumsum() - counts, np.arange(len(hulls)).repeat(counts)
        self._least_size, self._least_loss = size[self._starts], loss[self._starts + counts - 1]
        steps = np.flatnonzero(np.diff(owner) == 0)
        growth, gain = np.diff(size)[steps], -np.diff(loss)[steps]
        order = np.argsort(-gain / growth, kind="stable")
        self._owner, self._growth, self._gain = owner[steps][order], growth[order], gain[order]

    def curve(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Sizes, and the least loss at each, of the groups from `first` on."""
        steps = self._owner >= first
        # Summed from the low-loss end, so that large losses do not swamp small ones.
        still_to_gain = np.append(self._gain[steps][::-1].cumsum()[::-1], 0)
        size = self._least_size[first:].sum() + np.append(0, self._growth[steps].cumsum())
        return size, self._least_loss[first:].sum() + still_to_gain

    def round_down(self, first: int, capacity: int) -> tuple[list[int], float]:
        """Those groups' options after the steps that fit, and the next step's gain for its size."""
        steps = np.flatnonzero(self._owner >= first)
        fitting = np.searchsorted(self.curve(first)[0], capacity, side="right") - 1
        taken = np.bincount(self._owner[steps[:fitting]], minlength=len(self._starts))
        prices = np.append(self._gain[steps] / self._growth[steps], 0)
        return self._options[self._starts + taken][first:].tolist(), float(prices[fitting])


def _hull(size: np.ndarray, loss: np.ndarray) -> list[tuple[int, float, int]]:
    """The size, loss and index of the options on a group's lower convex hull, smallest first."""
    points: list[tuple[int, float, int]] = []
    lowest = math.inf
    for x, y, option in sorted(zip(size.tolist(), loss.tolist(), range(len(size)), strict=True)):
        if not y < lowest:
            continue
        while len(points) > 1:
            (x0, y0, _), (x1, y1, _) = points[-2:]
            if (y1 - y0) / (x1 - x0) < (y - y1) / (x - x1):
                break
            points.pop()
        points.append((x, y, option))
        lowest = y
    return points


def _undominated(size: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Indices by rising size and strictly falling loss."""
    order = np.lexsort((loss, size))
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], loss[order]]))[:-1]
    return order[loss[order] < best_before]


def _sweep(
    groups: list[Group], relaxation: _Relaxation, capacity: int, ceiling: float, beam: int
) -> tuple[float, list[int]]:
    """The least bound once these groups have chosen, and their options: none above the ceiling."""
    size, loss, bound = np.zeros(1, np.int64), np.zeros(1), np.zeros(1)
    trail = []  # for each group and state: parent state * options + option
    for done, (option_size, option_loss) in enumerate(groups, 1):
        room, rest = relaxation.curve(done)
        size, loss = (size[:, None] + option_size).ravel(), (loss[:, None] + option_loss).ravel()
        bound = loss + np.interp(capacity - size, room, rest)
        kept = np.flatnonzero((capacity - size >= room[0]) & (bound <= ceiling))
        if not len(kept):
            return np.inf, []
        kept = kept[_undominated(size[kept], loss[kept])]
        if len(kept) > beam:
            kept = kept[np.argsort(bound[kept], kind="stable")[:beam]]
        size, loss, bound = size[kept], loss[kept], bound[kept]
        trail.append(kept)
    state, chosen = int(bound.argmin()), []
    for (option_size, _), kept in zip(reversed(groups), reversed(trail), strict=True):
        state, option = divmod(int(kept[state]), len(option_size))
        chosen.append(option)
    return float(bound.min()), chosen[::-1]
