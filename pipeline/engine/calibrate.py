"""Step 1: one backward pass, which finds how much each token and each row of a layer matters.

To second order, an error Δ in a layer adds ½ E[(gᵀ Δ x)²] of KL, where x is the layer's input and
g the gradient at its output under the model's own predictions. That is approximated as
½ Σ_r rows[r] · Δ_r · H · Δ_rᵀ, where H is the mean of |g|² x xᵀ and `rows`, the diagonal of g gᵀ,
sums to 1. Of H, this pass sums only the diagonal blocks, from which the losses are predicted. With
|g|² for each token, any later forward sweep can make all of H for the rounding.

That takes the tokens' gradients to be independent, as in a language model. Where an example has
one prediction they point the same way, and an error that its tokens share adds up before it is
squared. A layer's `coherence` is the mean cosine between the gradients of one example's tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.curvature import lower_triangle
from pipeline.algorithms.linalg import gram, mirror, row_squares
from pipeline.algorithms.prediction import (
    Columns,
    add_block_grams,
    block_shape,
    columns_of,
    diagonal_blocks,
    expert_columns,
)
from pipeline.allocate.choices import Choices
from pipeline.allocate.plan import Assignment
from pipeline.engine.activations import InputScales, formats_of, static_scales
from pipeline.engine.pool import for_each_parameter
from pipeline.engine.smoothing import rescaled, smoothing_factors
from pipeline.engine.sweep import backward
from pipeline.engine.verify import refuse_damage
from pipeline.formats.inputs import InputFormat
from pipeline.models import tasks
from pipeline.models.layers import Layer
from pipeline.models.model import Model, by_parameter
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.support import memory
from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.support.notes import Note
from pipeline.support.placement import CPU, Placement
from pipeline.support.tensorfiles import TensorCache

_NOISE = 1e-12  # of the largest |g|²: what rounding leaves of an exact 0
SMOOTHING = "@smoothing"  # the entry of `Calibration.fisher` that is no layer's


@dataclass(frozen=True)
class CalibrationSpec:
    gradient_batches: int  # how many of the first batches the backward pass uses
    seed: int = 0
    input_formats: tuple[InputFormat, ...] = ()  # those that any layer's input may be rounded to
    observer: str = "mse"
    smoothed: tuple[str, ...] = ()  # the layers that smoothing may change
    loss: tasks.Loss | None = None


@dataclass(frozen=True)
class Calibration:
    batches: Sequence[Any]
    spec: CalibrationSpec
    fisher: TensorCache  # by layer: see `_GradientSums.factors`
    statistics: dict[str, dict[str, float]]  # by layer: its calls, and its input's moments
    input_scales: InputScales
    notes: list[Note]
    hessians: TensorCache | None = None  # with none, each use measures them again

    def applied_to(self, model: Model) -> Model:
        """The model as it was measured, which is the same function with its outliers smoothed."""
        return rescaled(model, self.fisher[SMOOTHING])


def calibration_spec(
    choices: Choices, plan: Assignment | None, kept: Sequence[str], observer: str, **others: Any
) -> CalibrationSpec:
    """For the schemes that layers may get. Smoothing spares those that a `kept` pattern matches."""
    schemes = [scheme for unit in choices.units for scheme in unit.schemes]
    spec = CalibrationSpec(**others)
    if not (formats := formats_of([*schemes, *(plan or {}).values()])):
        return spec
    smoothed = [x.name for x in choices.target.source.layers if not any(map(x.matches, kept))]
    return replace(spec, input_formats=formats, observer=observer, smoothed=tuple(smoothed))


def calibrate(
    model: Model,
    placement: Placement,
    batches: Sequence[Any],
    spec: CalibrationSpec,
    fisher: TensorCache,
) -> Calibration:
    first = batches[: spec.gradient_batches]
    fisher[SMOOTHING], notes = smoothing_factors(model, placement, first, spec.smoothed)
    model = rescaled(model, fisher[SMOOTHING])
    statistics = _backward_pass(model, placement, first, spec, fisher)
    scales = static_scales(model, placement, batches, spec.input_formats, spec.observer)
    return Calibration(batches, spec, fisher, statistics, scales, notes)


def _backward_pass(
    model: Model,
    placement: Placement,
    batches: Sequence[Any],
    spec: CalibrationSpec,
    fisher: TensorCache,
) -> dict[str, dict[str, float]]:
    network, task = Network(model, placement, precision=placement.precision), model.task
    if network.fits_whole:
        network.hold_all()
    home = placement.device if sum_bytes(model) <= network.free_bytes() // 2 else CPU
    coupled, shapes = coupled_layers(model), _input_block_shapes(model)
    squares = placement.zeros([(layer.rows, layer.rows) for layer in coupled], home)
    outputs = dict(zip(coupled, squares, strict=True))
    blocks = dict(zip(shapes, placement.zeros(list(shapes.values()), home), strict=True))
    sums = {
        x.name: _GradientSums(model, x, outputs.get(x), blocks[x.parameter], placement.dtype)
        for x in model.layers
    }
    generator, count, positions = torch.Generator().manual_seed(spec.seed), 0, 0
    doubts: list[Tensor] = []

    def direction(logits: Tensor, span: slice) -> Tensor:
        if not logits.amax(-1).isfinite().all():
            refuse_damage(model, placement, batch)
        probe = task.probe(logits, generator)
        if not task.is_often_sure:
            return probe
        # A classifier is sure of most examples, so a few would decide everything. Their weights
        # are evened out to their square roots, and the divisor below restores the total.
        p = logits.double().softmax(-1)
        doubts.append((p * (1 - p)).sum(-1).clamp(min=1e-12).cpu())
        return probe * doubts[-1].float().to(probe.device)[:, None] ** -0.25

    def visit(product: Product) -> None:
        sums[product.layer.name].add(product)

    for number, batch in enumerate(progress(batches, "calibrate")):
        predictions = backward(network, batch, number, visit, direction, spec.loss)
        count, positions = count + len(predictions.values), positions + predictions.positions
    del network
    memory.trim()
    if not count:
        raise UserError("The data gave no predictions. Give rows of at least two tokens.")
    divisor = float(count)
    if doubts:
        divisor *= float(torch.cat(doubts).sqrt().sum() / torch.cat(doubts).sum())

    def factors(layers: list[Layer]) -> dict[str, dict[str, Tensor]]:
        return _factors([sums[layer.name] for layer in layers], divisor, placement.device)

    parameters = list(by_parameter(model.layers).values())
    for made in for_each_parameter(factors, parameters, placement, "calibrate, factorizing"):
        fisher.update(made)
    head = model.head if model.tail else None  # it was run on the predictions alone
    return {k: s.statistics(count if s.layer == head else positions) for k, s in sums.items()}


def _factors(
    layers: Sequence["_GradientSums"], divisor: float, device: torch.device
) -> dict[str, dict[str, Tensor]]:
    """Of one parameter's layers: `_GradientSums.factors`, and the fields of `Columns`."""
    factors = {sums.layer.name: sums.factors(divisor) for sums in layers}
    first = layers[0]
    shared, both = factors[first.layer.name], first.blocks.to(device)
    blocks = mirror(both[0].lerp(both[-1], float(shared.get("coherence", 0))) / divisor)
    if "lookups" in shared:
        blocks += diagonal_blocks(shared["lookups"].to(device))
    if not blocks.isfinite().all():
        raise UserError(
            f"The input of {first.layer.name} holds inf or NaN. Check the data, and that the "
            "original model works."
        )
    pooled = columns_of(blocks, first.layer.cols, sum(sums.tokens for sums in layers))
    pooled = Columns(*(values.cpu() for values in vars(pooled).values()))
    for sums in layers:
        columns = pooled
        if sums.layer.expert is not None:
            columns = expert_columns(pooled, sums.squares / divisor, sums.tokens, len(layers))
        factors[sums.layer.name] |= vars(columns)
    return factors


def sum_bytes(model: Model) -> int:
    """Of the matrices that the backward pass sums."""
    blocks = sum(map(math.prod, _input_block_shapes(model).values()))
    return 4 * (blocks + sum(layer.rows**2 for layer in coupled_layers(model)))


def _input_block_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """Of the sums of each parameter's inputs. A task with one prediction has a second one."""
    count = 1 if model.task.has_many_predictions else 2
    return {
        name: (count, *block_shape(x[0].cols)) for name, x in by_parameter(model.layers).items()
    }


def coupled_layers(model: Model) -> list[Layer]:
    """Those that get all of g gᵀ, for feedback between their rows.

    A block's widest layers feed a pointwise function, which leaves their gradients all but
    uncorrelated, and an expert sees too few tokens.
    """
    coupled = []
    for block in model.blocks:
        widest = max(layer.rows for layer in block.layers)
        coupled += [x for x in block.layers if x.rows < widest and x.owns_input]
    return coupled


def _by_row(lookup: Product) -> Tensor:
    """Each example's gradients at the rows of a table. A row that it uses twice has one error."""
    assert lookup.gradient is not None
    ids = lookup.input.reshape(len(lookup.input), -1)
    first_rows = lookup.layer.rows * torch.arange(len(ids), device=ids.device)
    keys, places = (ids + first_rows[:, None]).flatten().unique(return_inverse=True)
    sums = lookup.gradient.new_zeros(len(keys), lookup.layer.cols)
    return sums.index_add_(0, places, lookup.gradient)


class _GradientSums:
    """Over the products of one layer. Places with no gradient, such as padding, are left out."""

    def __init__(
        self, model: Model, layer: Layer, outputs: Tensor | None, blocks: Tensor, dtype: torch.dtype
    ) -> None:
        """`blocks` are shared by a parameter's experts: see `_add_inputs`."""
        self.layer, self._model, self._outputs, self.blocks = layer, model, outputs, blocks
        self._dtype = dtype  # that inputs are multiplied in
        self.squares = torch.zeros(layer.cols)  # an expert's sum of |g|² x²
        self._rows = torch.zeros(layer.rows)
        self._lookups = torch.zeros(layer.cols, layer.cols) if layer.lookup else None
        self._sizes: dict[tuple[int, int], Tensor] = {}  # |g|² at each place, by call
        self._pools = not model.task.has_many_predictions
        self._pairs = torch.zeros(2)  # sums over one example's tokens s ≠ t: of g·g, and of |g||g|
        self._inputs: list[Tensor] = []  # [places, 4] for each call: min, max, mean, mean square

    def add(self, product: Product) -> None:
        assert product.gradient is not None
        g, layer = product.gradient, self.layer
        if not len(g):
            return
        squares = g.square()
        sizes = squares.sum(1).cpu()
        sizes = sizes.where(~(sizes <= _NOISE * sizes.max()), 0)
        if self._lookups is not None and product.lookup:
            self._lookups += gram(_by_row(product) if self._pools else g).cpu()
            if not layer.product:  # a mere table has no input: record the rows that it gives
                ids = product.input.flatten().long().cpu()
                self._rows.index_add_(0, ids, sizes)
                self._observe(self._model.tensor(layer.parameter)[ids], sizes)
            return
        self._sizes[product.call] = sizes
        self._rows += squares.sum(0).cpu()
        if self._pools and product.examples:
            wholes = g.unflatten(0, (product.examples, -1)).sum(1).cpu()
            lengths = sizes.sqrt().view(product.examples, -1).sum(1)
            self._pairs += torch.stack([wholes.square().sum(), lengths @ lengths]) - sizes.sum()
        self._observe((x := product.columns()).flatten(1), sizes)
        self._add_inputs(x.to(self._dtype), sizes, product.examples)
        if self._outputs is not None and (live := sizes > 0).any():
            # Left at full size, a few tokens would decide the matrix.
            norms = sizes.sqrt()
            factors = live / (norms + norms[live].median())
            self._outputs += gram(g * factors[:, None].to(g.device)).to(self._outputs.device)

    def _add_inputs(self, x: Tensor, sizes: Tensor, examples: int | None) -> None:
        """`blocks` sums the diagonal blocks of |g|² x xᵀ: by token, and then by whole example."""
        scaled = x * (sizes / x.shape[1]).sqrt().to(x)[:, None, None]
        if self.layer.expert is not None:
            self.squares += row_squares(scaled.flatten(0, 1).T.float()).cpu()
        if self._pools and examples:
            wholes = scaled.unflatten(0, (examples, -1)).sum(1)
            add_block_grams(self.blocks[1], wholes.flatten(0, 1))
        add_block_grams(self.blocks[0], scaled.flatten(0, 1))

    @property
    def tokens(self) -> int:
        return sum(map(len, self._inputs))

    def _observe(self, x: Tensor, sizes: Tensor) -> None:
        x = x.float()
        by_place = torch.stack([x.amin(1), x.amax(1), x.mean(1), row_squares(x) / x.shape[1]], 1)
        self._inputs.append(by_place.cpu()[sizes != 0].double())

    def factors(self, divisor: float) -> dict[str, Tensor]:
        """`rows`; `sizes`, the calls' |g|² end to end; and `calls`, each one's key and length.

        A table also has `lookups`, the mean of g gᵀ at the rows that it gives. A coupled layer
        has `outputs`, the lower triangle of that mean, unless it saw fewer tokens than it has rows.
        """
        calls = sorted(self._sizes)
        total = self._rows.sum()
        factors = {
            "rows": self._rows / total
            if total > 0
            else torch.full_like(self._rows, 1 / len(self._rows)),
            "sizes": torch.cat([torch.zeros(0), *(self._sizes[call] for call in calls)]) / divisor,
            "calls": torch.tensor([[*call, len(self._sizes[call])] for call in calls]),
        }
        if self._pairs[1] > 1e-3 * total:
            factors["coherence"] = (self._pairs[0] / self._pairs[1]).clamp(0, 1)
        if self._lookups is not None:
            factors["lookups"] = self._lookups / divisor
        if not all(factor.isfinite().all() for factor in (total, *factors.values())):
            raise UserError(
                f"The gradient at {self.layer.name} holds inf or NaN. Check that the original "
                "model works, or try calibrate.precision=fp32."
            )
        if self._outputs is not None and len(factors["sizes"]) >= self.layer.rows and total > 0:
            factors |= {name: x.cpu() for name, x in lower_triangle(self._outputs).items()}
        return factors

    def statistics(self, positions: int) -> dict[str, float]:
        by_place = torch.cat([torch.zeros(0, 4).double(), *self._inputs])
        if not len(by_place):
            return dict.fromkeys(("tokens", "min", "max", "mean", "std", "calls"), 0)
        low, high, mean, square = by_place.T
        return {
            "tokens": len(by_place),
            "min": float(low.min()),
            "max": float(high.max()),
            "mean": float(mean.mean()),
            "std": float((square.mean() - mean.mean() ** 2).clamp(min=0).sqrt()),
            "calls": sum(map(len, self._sizes.values())) / positions + self.layer.lookup,
        }
