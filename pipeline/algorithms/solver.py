"""Round layers against what their errors cost, with every refinement that is switched on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.linalg import factorize, matmul, reordered, stacked_places
from pipeline.algorithms.rounding import (
    Feedback,
    as_batch,
    encode,
    encode_by_groups,
    gptq_feedback,
    plain_feedback,
)
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.support import memory

MOST_VALUES = 1 << 24  # of one layer, that are rounded at once
_ROW_STEPS = 8  # each step's rows make up for the errors of the steps before
_ROW_DAMPING = 0.3
_WIDEST_DYNAMIC_GROUP = 128  # past this, giving up activation order costs more than it gains

Part = tuple[Tensor, Encoded]  # some rows' places in the layers one under the other, and those rows


@dataclass(frozen=True)
class SolverOptions:
    rounding: str = "gptq"  # or nearest
    range: str = "search"  # or minmax
    damping: float = 0.2
    groups: str = "static"  # or dynamic
    # The gradient-weighted Hessian's share. It is the right objective, but a few tokens carry most
    # of its weight, so it is mixed with the plain one.
    mix: float = 0.5

    def treats_rows_apart(self, scheme: Scheme) -> bool:
        """Whether rows may take turns, or have Hessians of their own."""
        return self.rounding != "nearest" and not (scheme.is_float or scheme.shares_range)


@dataclass
class Solver:
    """Minimizes the trace of `outputs` Δ `hessian` Δᵀ for layers of one width.

    Each Hessian is factorized once, for all the layers that have it and all their schemes.
    """

    hessians: Tensor  # [n, cols, cols], or one matrix
    options: SolverOptions
    # By the span of the groups and the length of the runs that stay together.
    _feedbacks: dict[tuple[int | None, int], Feedback] = field(default_factory=dict, init=False)

    def solve(
        self,
        weights: Tensor,
        scheme: Scheme,
        outputs: Tensor | None = None,
        numbers: Sequence[int] = (0,),
    ) -> Encoded:
        """`weights` is [layers, rows, cols], and `numbers` says which Hessian each layer has.

        Without `outputs` [layers, rows, rows], rows are independent, so any of them may be given.
        """
        weights, scheme = as_batch(weights), scheme.weights
        if scheme.is_float:
            return Encoded(scheme, scheme.nearest(weights.flatten(0, 1), {}), {})
        feedback = self.feedback(scheme).take(numbers)
        if outputs is None or not self._feeds_rows(weights, scheme):
            return self._independent(weights, scheme, feedback)
        return self._with_row_feedback(weights, scheme, feedback, as_batch(outputs))

    def feedback(self, scheme: Scheme) -> Feedback:
        key = self._dynamic_span(scheme), scheme.run_length
        if key not in self._feedbacks:
            self._feedbacks[key] = (
                plain_feedback(self.hessians)
                if self.options.rounding == "nearest"
                else gptq_feedback(self.hessians, self.options.damping, *key)
            )
        return self._feedbacks[key]

    def _dynamic_span(self, scheme: Scheme) -> int | None:
        cols = self.hessians.shape[-1]
        narrow = scheme.span(cols) <= min(_WIDEST_DYNAMIC_GROUP, cols // 2)
        return scheme.span(cols) if narrow and self.options.groups == "dynamic" else None

    def _feeds_rows(self, weights: Tensor, scheme: Scheme) -> bool:
        return self.options.treats_rows_apart(scheme) and weights.shape[1] >= 2 * _ROW_STEPS

    def _independent(self, weights: Tensor, scheme: Scheme, feedback: Feedback) -> Encoded:
        is_dynamic = self._dynamic_span(scheme) and feedback.coupling is not None
        method: Any = encode_by_groups if is_dynamic else encode
        search, chunks = (
            self.options.range == "search",
            memory.chunks(weights.shape[1:], MOST_VALUES),
        )
        if len(chunks) == 1 or scheme.shares_range:
            return method(weights, scheme, feedback, search)
        places = torch.arange(weights[..., 0].numel(), device=weights.device).view(len(weights), -1)
        return joined(
            [(places[:, c], method(weights[:, c], scheme, feedback, search)) for c in chunks]
        )

    def _with_row_feedback(
        self, weights: Tensor, scheme: Scheme, feedback: Feedback, outputs: Tensor
    ) -> Encoded:
        """GPTQ's recursion on the output side too (Tseng et al. 2025, arXiv:2505.22988)."""
        order, factor = _row_factors(weights, outputs)
        places, errors, parts = stacked_places(order), torch.empty_like(weights), []
        for step in _steps(weights.shape[1]):
            earlier = slice(0, step.start)
            mixing = torch.linalg.solve_triangular(
                factor[:, step, step].mT, factor[:, earlier, step].mT, upper=False
            )
            rows = weights.flatten(0, 1)[places[:, step]]
            part = self._independent(
                matmul(mixing, errors[:, earlier]).add_(rows), scheme, feedback
            )
            torch.sub(rows, part.decode().view_as(rows), out=errors[:, step])
            parts.append((places[:, step], part))
        return joined(parts)


def row_gain(weight: Tensor, outputs: Tensor) -> float:
    """The share of the loss of independent rows that feedback between rows should leave."""
    if len(weight) < 2 * _ROW_STEPS:
        return 1.0
    (order,), (factor,) = _row_factors(weight[None], outputs[None])
    noise = weight.square().mean(1)[order]
    left = sum(factor[s, s].square().sum(1) @ noise[s] for s in _steps(len(weight)))
    return float(left) / float(factor.square().sum(1) @ noise or 1)


def _row_factors(weights: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' order, and U with U Uᵀ = `outputs` in it: the identity if no gradient came."""
    costs = outputs.diagonal(dim1=1, dim2=2) * torch.linalg.vector_norm(weights, dim=2).square()
    order = costs.argsort(dim=1, descending=True, stable=True)
    damped = reordered(outputs, order.flip(1))
    diagonals = damped.diagonal(dim1=1, dim2=2)
    diagonals.add_(_ROW_DAMPING * diagonals + 1e-3 * diagonals.mean(-1, keepdim=True))
    return order, factorize(damped)[0].flip(1, 2)


def _steps(rows: int) -> list[slice]:
    size = -(-rows // _ROW_STEPS)
    return [slice(start, start + size) for start in range(0, rows, size)]


def joined(parts: list[Part]) -> Encoded:
    """One matrix from parts that each hold some of its rows."""
    places, first = torch.cat([rows.flatten() for rows, _ in parts]).argsort(), parts[0][1]

    def whole(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).index_select(0, places)

    qparams = {name: whole([part.qparams[name] for _, part in parts]) for name in first.qparams}
    return Encoded(first.scheme, whole([part.codes for _, part in parts]), qparams)
