"""Round one layer against what its errors cost, with every refinement that is switched on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.linalg import factorize, matmul
from pipeline.algorithms.rounding import (
    Feedback,
    encode,
    encode_by_groups,
    gptq_feedback,
    plain_feedback,
)
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.support import memory
from pipeline.support.placement import CPU

_ROW_STEPS = 8  # each step's rows make up for the errors of the steps before
_ROW_DAMPING = 0.3
_MOST_VALUES = 1 << 24  # that are rounded at once
_WIDEST_DYNAMIC_GROUP = 128  # past this, giving up activation order costs more than it gains

Clusters = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # each one's row numbers and Hessian


@dataclass(frozen=True)
class SolverOptions:
    rounding: str = "gptq"  # or nearest
    range: str = "search"  # or minmax
    damping: float = 0.2
    groups: str = "static"  # or dynamic
    # The gradient-weighted Hessian's share. It is the right objective, but a few tokens carry most
    # of its weight, so it is mixed with the plain one.
    mix: float = 0.5


def row_ridge(diagonal: Tensor) -> Tensor:
    """What is added to the diagonal of g gᵀ."""
    return _ROW_DAMPING * diagonal + 1e-3 * diagonal.mean()


@dataclass
class Solver:
    """Minimizes the trace of `outputs` Δ `hessian` Δᵀ. It serves every scheme of one layer."""

    hessian: Tensor  # [cols, cols]
    options: SolverOptions
    outputs: Tensor | None = None  # [rows, rows]; None treats the rows as independent
    clusters: Clusters | None = None  # rows with Hessians of their own
    device: torch.device = CPU  # that factorizes and rounds; all other tensors are on the CPU
    fallback: str = field(default="", init=False)  # what has gone otherwise than asked so far
    # By the span of the groups and the length of the runs that stay together.
    _feedbacks: dict[tuple[int | None, int], Feedback] = field(default_factory=dict, init=False)
    _row_side: tuple[Tensor, Tensor | None] | None = field(default=None, init=False)

    def solve(self, weight: Tensor, scheme: Scheme) -> Encoded:
        return self.solve_all(weight, [scheme])[0]

    def solve_all(self, weight: Tensor, schemes: Sequence[Scheme]) -> list[Encoded]:
        """One result for each scheme. Each cluster's Hessian is made and factorized once."""
        stored = dict.fromkeys(scheme.weights for scheme in schemes)
        apart = [scheme for scheme in stored if not (scheme.is_float or scheme.shares_range)]
        solved: dict[Scheme, Encoded] = {}
        if apart and self.options.rounding != "nearest":
            if self.clusters:
                solved = self._by_clusters(weight, apart, self.clusters)
            elif steps := self._row_steps(weight):
                solved = {s: self._with_row_feedback(weight, s, *steps) for s in apart}
        solved |= {s: self.independent(weight, s) for s in stored if s not in solved}
        return [solved[scheme.weights] for scheme in schemes]

    def independent(self, weight: Tensor, scheme: Scheme) -> Encoded:
        """Each row alone, so any subset of the rows may be given."""
        scheme, cols = scheme.weights, weight.shape[1]
        if scheme.is_float:
            return Encoded(scheme, scheme.nearest(weight, {}), {})
        narrow = scheme.span(cols) <= min(_WIDEST_DYNAMIC_GROUP, cols // 2)
        span = scheme.span(cols) if narrow and self.options.groups == "dynamic" else None
        feedback, search = self._feedback(span, scheme.run_length), self.options.range == "search"
        method: Any = encode_by_groups if span and feedback.coupling is not None else encode
        chunks = memory.chunks(weight.shape, _MOST_VALUES)
        if len(chunks) == 1 or scheme.shares_range:
            return method(weight, scheme, feedback, search)
        numbers = torch.arange(len(weight))
        return _joined([(numbers[c], method(weight[c], scheme, feedback, search)) for c in chunks])

    def gain(self, weight: Tensor) -> float:
        """The share of the loss of independent rows that feedback between rows should leave."""
        if self.options.rounding == "nearest" or not (steps := self._row_steps(weight)):
            return 1.0
        order, factor, chunks = steps
        noise = weight.square().mean(1)[order]
        left = sum(float(factor[c, c].square().sum(1) @ noise[c]) for c in chunks)
        return left / float(factor.square().sum(1) @ noise or 1)

    def _feedback(self, span: int | None, run_length: int) -> Feedback:
        if (span, run_length) not in self._feedbacks:
            self._feedbacks[span, run_length] = feedback = (
                plain_feedback(self.hessian)
                if self.options.rounding == "nearest"
                else gptq_feedback(
                    self.hessian, self.options.damping, span, self.device, run_length
                )
            )
            self.fallback = self.fallback or feedback.fallback or ""
        return self._feedbacks[span, run_length]

    def _by_clusters(
        self, weight: Tensor, schemes: list[Scheme], clusters: Clusters
    ) -> dict[Scheme, Encoded]:
        parts: dict[Scheme, list[tuple[Tensor, Encoded]]] = {scheme: [] for scheme in schemes}
        for rows, hessian in clusters():
            own = Solver(hessian, self.options, device=self.device)
            for scheme in schemes:
                parts[scheme].append((rows, own.independent(weight[rows], scheme)))
            self.fallback = self.fallback or own.fallback
        return {scheme: _joined(parts.pop(scheme)) for scheme in schemes}

    def _row_steps(self, weight: Tensor) -> tuple[Tensor, Tensor, list[slice]] | None:
        """The rows' order, U with U Uᵀ = `outputs` in that order, and the rows of each step."""
        if self.outputs is None or len(weight) < 2 * _ROW_STEPS:
            return None
        diagonal = self.outputs.diagonal()
        order = (diagonal * weight.square().mean(1)).argsort(descending=True, stable=True)
        if self._row_side is None or not torch.equal(order, self._row_side[0]):
            ridge, backwards = row_ridge(diagonal), order.flip(0)
            damped = self.outputs.index_select(0, backwards).index_select(1, backwards)
            damped.diagonal().add_(ridge[backwards])
            lower = factorize(damped)  # None: no gradient reaches the layer
            self._row_side = (order, None if lower is None else lower.flip(0, 1))
        factor = self._row_side[1]
        size = -(-len(weight) // _ROW_STEPS)
        chunks = [slice(start, start + size) for start in range(0, len(weight), size)]
        return None if factor is None else (order, factor, chunks)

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
            part = self.independent(weight[chunk] + matmul(mixing, errors[earlier]), scheme)
            errors[chunk] = weight[chunk] - part.decode()
            parts.append((order[chunk], part))
        return _joined(parts)


def _joined(parts: list[tuple[Tensor, Encoded]]) -> Encoded:
    """One matrix from parts that each hold some of its rows."""
    places, first = torch.cat([rows for rows, _ in parts]).argsort(), parts[0][1]
    qparams = {
        name: torch.cat([p.qparams[name] for _, p in parts])[places] for name in first.qparams
    }
    return Encoded(first.scheme, torch.cat([part.codes for _, part in parts])[places], qparams)
