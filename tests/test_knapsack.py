from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.allocate.knapsack import solve

GROUP = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 1000)), min_size=1, max_size=4)


def total(groups, chosen):
    return sum(group[i] for group, i in zip(groups, chosen, strict=True))


@settings(max_examples=200)
@given(st.lists(GROUP, min_size=1, max_size=5), st.integers(0, 150))
def test_it_equals_brute_force(groups, spare):
    sizes = [np.array([size for size, _ in group]) for group in groups]
    losses = [np.array([loss / 7 for _, loss in group]) for group in groups]
    capacity = sum(group.min() for group in sizes) + spare
    every = product(*(range(len(group)) for group in groups))
    best = min(total(losses, c) for c in every if total(sizes, c) <= capacity)
    chosen = solve(sizes, losses, capacity)
    assert total(sizes, chosen) <= capacity
    assert total(losses, chosen) == pytest.approx(best)


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_a_dense_table_where_one_group_moves_in_big_steps(seed):
    rng = np.random.default_rng(seed)
    widths = np.array([2, 3, 4, 5, 6, 8])
    sizes = [widths * n for n in (900, *rng.integers(5, 60, 150))]
    losses = [
        group[0] * rng.lognormal() * 4.0**-widths * rng.uniform(0.8, 1.2, 6) for group in sizes
    ]
    capacity = int(2.3 * sum(group[0] for group in sizes))
    best = np.zeros(capacity + 1)
    for size, loss in zip(sizes, losses, strict=True):
        shifted = [
            np.r_[np.full(s, np.inf), best[:-s] + x] for s, x in zip(size, loss, strict=True)
        ]
        best = np.min(shifted, 0)
    assert total(losses, solve(sizes, losses, capacity)) == pytest.approx(best[-1], rel=1e-9)


def test_it_refuses_a_capacity_that_nothing_fits():
    with pytest.raises(ValueError, match="smallest"):
        solve([np.array([3, 4])], [np.array([1.0, 0.0])], 2)
