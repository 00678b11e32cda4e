"""Round one layer against what its errors cost, with every refinement that is switched on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pipeline import memory
from pipeline.algorithms.linalg import factorize, matmul
from pipeline.algorithms.rounding import (
    Feedback,
    encode,
    encode_by_groups,
    gptq_feedback,
    plain_feedback,
)
from pipeline.formats.schemes import Encoded, FloatScheme, GridScheme, Scheme

_ROW_STEPS = 8  # each step's rows make up for the errors of the steps before
_ROW_DAMPING = 0.3
_MOST_VALUES = 1 << 24  # that are rounded at once
_WIDEST_DYNAMIC_GROUP = 128  # past this, giving up activation order costs more than it gains

Clusters = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # each one's row numbers and Hessian


@dataclass(frozen=True)
class Options:
    rounding: str = "gptq"  # or nearest
    range: str = "search"  # or minmax
    damping: float = 0.2
    groups: str = "static"  # or dynamic


@dataclass(frozen=True)
class Solver:
    """Minimizes the trace of `outputs` Δ `hessian` Δᵀ. It serves every scheme of one layer."""

    hessian: Tensor  # [cols, cols]
    options: Options
    outputs: Tensor | None = None  # [rows, rows]; None treats the rows as independent
    clusters: Clusters | None = None  # rows with Hessians of their own

    @cached_property
    def _feedbacks(self) -> dict[int | None, Feedback]:
        return {}

    @property
    def fallback(self) -> str:
        """What has gone otherwise than asked so far; empty if nothing has."""
        return next((f.fallback for f in self._feedbacks.values() if f.fallback), "")

    def solve(self, weight: Tensor, scheme: Scheme) -> Encoded:
        scheme = scheme.weights
        apart = isinstance(scheme, GridScheme) and not scheme.shares_range
        if not apart or self.options.rounding == "nearest":
            return self.independent(weight, scheme)
        if self.clusters:
            parts = []
            for rows, hessian in self.clusters():
                own = replace(self, hessian=hessian)
                parts.append((rows, own.independent(weight[rows], scheme)))
                if own.fallback:
                    self._feedbacks[0] = next(iter(own._feedbacks.values()))
            return _joined(parts)
        if steps := self._row_steps(weight):
            return self._with_row_feedback(weight, scheme, *steps)
        return self.independent(weight, scheme)

    def independent(self, weight: Tensor, scheme: Scheme) -> Encoded:
        """Each row alone, so any subset of the rows may be given."""
        scheme, options, span = scheme.weights, self.options, None
        if isinstance(scheme, FloatScheme):
            return Encoded(scheme, scheme.cast(weight), {})
        if options.groups == "dynamic" and isinstance(scheme, GridScheme):
            width = scheme.span(weight.shape[1])
            span = width if width <= min(_WIDEST_DYNAMIC_GROUP, weight.shape[1] // 2) else None
        if span not in self._feedbacks:
            self._feedbacks[span] = (
                plain_feedback(self.hessian)
                if options.rounding == "nearest"
                else gptq_feedback(self.hessian, options.damping, span)
            )
        feedback, search = self._feedbacks[span], options.range == "search"
        method: Any = encode_by_groups if span and feedback.coupling is not None else encode
        chunks = memory.chunks(weight.shape, _MOST_VALUES)
        if len(chunks) == 1 or (isinstance(scheme, GridScheme) and scheme.shares_range):
            return method(weight, scheme, feedback, search)
        numbers = torch.arange(len(weight))
        return _joined([(numbers[c], method(weight[c], scheme, feedback, search)) for c in chunks])

    def gain(self, weight: Tensor) -> float:
        """The share of the loss of independent rows that feedback between rows should leave."""
        if self.options.rounding == "nearest" or not (steps := self._row_steps(weight)):
            return 1.0
        order, factor, chunks = steps
        noise = weight.square().mean(1)[order].double()
        left = sum(float(factor[c, c].square().sum(1) @ noise[c]) for c in chunks)
        return left / float(factor.square().sum(1) @ noise or 1)

    def _row_steps(self, weight: Tensor) -> tuple[Tensor, Tensor, list[slice]] | None:
        """The rows' order, U with U Uᵀ = `outputs` in that order, and the rows of each step."""
        if self.outputs is None or len(weight) < 2 * _ROW_STEPS:
            return None
        diagonal = self.outputs.diagonal().double()
        order = (diagonal * weight.square().mean(1)).argsort(descending=True, stable=True)
        ridge = _ROW_DAMPING * diagonal + 1e-3 * diagonal.mean()
        backwards = order.flip(0)
        damped = self.outputs.index_select(0, backwards).index_select(1, backwards).double()
        damped.diagonal().add_(ridge[backwards])
        lower = factorize(damped)
        size = -(-len(weight) // _ROW_STEPS)
        chunks = [slice(start, start + size) for start in range(0, len(weight), size)]
        return None if lower is None else (order, lower.flip(0, 1), chunks)  # None: no gradient

    def _with_row_feedback(
        self, weight: Tensor, scheme: Scheme, order: Tensor, factor: Tensor, chunks: list[slice]
    ) -> Encoded:
        """GPTQ's recursion on the output side too (Tseng et al. 2025, arXiv:2505.22988)."""
        weight, errors, parts = weight[order], torch.empty_like(weight), []
        for chunk in chunks:
            earlier = slice(0, chunk.start)
            mixing = torch.linalg.solve_triangular(
                factor[chunk, chunk].T, factor[earlier, chunk].T, upper=False
            )
            part = self.independent(weight[chunk] + matmul(mixing.float(), errors[earlier]), scheme)
            errors[chunk] = weight[chunk] - part.decode()
            parts.append((order[chunk], part))
        return _joined(parts)


def _joined(parts: list[tuple[Tensor, Encoded]]) -> Encoded:
    """One matrix from parts that each hold some of its rows."""
    places, first = torch.cat([rows for rows, _ in parts]).argsort(), parts[0][1]
    fields = {name: torch.cat([p.fields[name] for _, p in parts])[places] for name in first.fields}
    return Encoded(first.scheme, torch.cat([part.codes for _, part in parts])[places], fields)
