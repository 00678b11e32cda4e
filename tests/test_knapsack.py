import tracemalloc
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.allocate import knapsack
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


def layers(weights, alike=False):
    """Sizes in bytes and losses, [layers, 6], of layers with these numbers of weights."""
    rng, widths = np.random.default_rng(0), np.array([2, 3, 4, 5, 6, 8])
    shape = (1 if alike else len(weights), len(widths))
    sensitivity = rng.lognormal(0, 1.5, (shape[0], 1)) * rng.uniform(0.8, 1.2, shape)
    return np.outer(weights, widths) // 8, np.outer(weights, 4.0**-widths) * sensitivity


def lower_bound(sizes, losses, capacity):
    """Any price on size gives one, and the best price gives the relaxation's."""
    low, high = 1e-12, 1e3
    for _ in range(50):
        price = (low * high) ** 0.5
        costs = losses + price * sizes
        fits = sizes[np.arange(len(sizes)), costs.argmin(1)].sum() <= capacity
        low, high = (low, price) if fits else (price, high)
    return costs.min(1).sum() - price * capacity


@pytest.mark.parametrize(
    ("weights", "alike"),
    [
        ([6 * 10**8] * 2 + [16 * 10**6] * 198 + [1_572_864] * 49_800, False),
        ([1_572_864] * 5000, True),
        (np.random.default_rng(0).integers(10**4, 10**7, 5000), False),
    ],
    ids=["experts", "identical", "all different"],
)
def test_many_groups_come_within_a_thousandth_of_the_bound(weights, alike):
    sizes, losses = layers(weights, alike)
    capacity = int(4.37 * np.sum(weights) / 8)
    chosen = solve(list(sizes), list(losses), capacity)
    assert total(sizes, chosen) <= capacity
    assert total(losses, chosen) <= 1.001 * lower_bound(sizes, losses, capacity)


def test_many_groups_take_little_memory():
    sizes, losses = layers([1_572_864] * 2500)
    tracemalloc.start()
    solve(list(sizes), list(losses), int(sizes.mean(1).sum()))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10_000 * len(sizes)  # which is 500 MB for 50,000


@pytest.mark.parametrize("bits", [2.3, 3.1])
def test_the_core_finds_the_optimum_where_one_step_outweighs_hundreds(bits, monkeypatch):
    weights = [2_000_000, *np.random.default_rng(1).choice([800, 2400, 6400], 700)]
    sizes, losses = layers(weights)
    problem = (list(sizes), list(losses), int(bits * sum(weights) / 8))
    from_core = total(losses, solve(*problem))
    monkeypatch.setattr(knapsack, "_CORE", len(weights))
    assert from_core == pytest.approx(total(losses, solve(*problem)), rel=1e-9)


def test_a_capacity_beyond_64_bits_takes_the_least_loss():
    assert solve([np.array([3, 4])], [np.array([1.0, 0.0])], 10**30) == [1]
