"""`codebooks` in batched torch, for a GPU that Triton does not serve.

All rows and all of a group's trial scales are rounded at once. A vector's distance to every point
under its full metric is one matrix product, so there is no shortlist.
"""

from typing import Any

import torch
from torch import Tensor

from bitkernels.codebooks import (
    EVEN_SIGNS,
    GROUP_SHIFT,
    LARGEST,
    SHIFT,
    SIGNS_AT,
    SMALLEST_UNIT,
    Codebook,
)


def round_vectors(book: Codebook, *arguments: Any) -> None:
    """As `with_numba.round_vectors`, a layer at a time."""
    for n in range(len(arguments[0])):
        _round_layer(book, *(x[n] if isinstance(x, Tensor) else x for x in arguments))  # type: ignore[arg-type]


def _round_layer(
    book: Codebook,
    weight: Tensor,
    carried: Tensor,
    coupling: Tensor,
    pivots: Tensor,
    units: Tensor,
    tries: int,
    scales: Tensor,
    codes: Tensor,
    errors: Tensor,
) -> None:
    device, rows = weight.device, torch.arange(weight.shape[1], device=weight.device)
    table = torch.from_numpy(book.points).to(device), torch.from_numpy(book.labels).to(device)
    identity = torch.eye(book.group, device=device)
    for group, unit in enumerate(units):
        own = slice(group * book.group, (group + 1) * book.group)
        upper = coupling[own, own].triu(1) + identity
        inverse = torch.linalg.solve_triangular(upper, identity, upper=True)
        moves = carried[own].T + errors[: own.start].T @ coupling[: own.start, own]
        reciprocal = torch.where(unit < SMALLEST_UNIT, 0, 1 / unit)[:, None]
        values = ((weight[own].T + moves @ inverse) * reciprocal).clamp(-LARGEST, LARGEST)
        numbers = _trial_scales(book, values, tries) if tries else scales[group][None]
        if book.signs == GROUP_SHIFT:  # each scale is tried with either sign
            numbers = numbers.repeat_interleave(2, 0)
        multiples = (2 * numbers + 1)[..., None]
        metric = upper, inverse, pivots[own]
        trial_codes, points = _round_group(book, table, values / multiples, metric)
        best = (((values - multiples * points) @ upper).square() @ pivots[own]).argmin(0)
        scales[group] = numbers[best, rows]
        codes[own.start // book.length : own.stop // book.length] = trial_codes[best, rows].T
        errors[own] = weight[own] - (unit[:, None] * multiples[best, rows] * points[best, rows]).T


def _trial_scales(book: Codebook, values: Tensor, tries: int) -> Tensor:
    """The numbers of the scales around the one that the fourth moment suggests, [tries, rows]."""
    number = (values.pow(4).mean(1).pow(0.25) / book.spread - 1) / 2
    first = (number + 1 - tries / 2).clamp(0, book.scale_count - tries).int()
    return first + torch.arange(tries, dtype=torch.int32, device=values.device)[:, None]


def _round_group(
    book: Codebook, table: tuple[Tensor, Tensor], values: Tensor, metric: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    """The codes and points for `values` [trials, rows, group], which feedback spoils."""
    (points, labels), (upper, inverse, pivots) = table, metric
    vectors = [slice(at, at + book.length) for at in range(0, book.group, book.length)]
    metrics = [upper[own, own] * pivots[own] @ upper[own, own].T for own in vectors]
    weights = torch.cat([own.diagonal() for own in metrics])
    places = SIGNS_AT + torch.arange(book.length, device=values.device)
    codes, chosen = [], torch.empty_like(values)
    for own, own_metric in zip(vectors, metrics, strict=True):
        if book.signs <= EVEN_SIGNS:
            minus = _minus_signs(book, values, chosen, weights, own)
            signs = 1.0 - 2.0 * minus
            index = _distances(points, signs, values[..., own], own_metric).argmin(-1)
            chosen[..., own] = signs * points[index]
        else:
            minus, index = _nearest_shifted(book, points, values[..., own], own_metric)
            chosen[..., own] = points[index] + SHIFT * (1.0 - 2.0 * minus)
        codes.append(labels[index] | (minus * 2**places).sum(-1).int())
        terms = (values[..., own] - chosen[..., own]) @ upper[own, own]
        values[..., own.stop :] -= terms @ inverse[own, own.stop :]
    return torch.stack(codes, -1), chosen


def _minus_signs(
    book: Codebook, values: Tensor, chosen: Tensor, weights: Tensor, own: slice
) -> Tensor:
    """As `codebooks._choose_signs`. The columns before `own` are in `chosen`."""
    if book.signs != EVEN_SIGNS:
        return values[..., own] < 0
    start = own.start // 8 * 8
    done, rest = chosen[..., start : own.start], values[..., own.start : start + 8]
    odd = ((done < 0).sum(-1, keepdim=True) + (rest < 0).sum(-1, keepdim=True)) % 2 == 1
    cheapest = (rest.abs() * weights[own.start : start + 8]).argmin(-1, keepdim=True)
    flips = odd & (cheapest == torch.arange(book.length, device=values.device))
    return (values[..., own] < 0) ^ flips


def _nearest_shifted(
    book: Codebook, points: Tensor, values: Tensor, metric: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether the shift is down, [trials, rows, 1], and the point's index, [trials, rows]."""
    both = torch.cat([points + SHIFT, points - SHIFT])
    distances = (both @ metric * both).sum(1) - 2 * values @ metric @ both.T
    if book.signs == GROUP_SHIFT:  # even trials shift up, and odd ones down
        distances[0::2, :, len(points) :] = distances[1::2, :, : len(points)] = torch.inf
    index = distances.argmin(-1)
    return index[..., None] >= len(points), index % len(points)


def _distances(points: Tensor, signs: Tensor, values: Tensor, metric: Tensor) -> Tensor:
    """From each vector v to `signs * point` for every point, but for the constant v M vᵀ."""
    pairs = (signs[..., :, None] * signs[..., None, :] * metric).flatten(-2)
    features = torch.cat([pairs, -2 * signs * (values @ metric)], -1)
    products = (points[:, :, None] * points[:, None, :]).flatten(1)
    return features @ torch.cat([products, points], 1).T
