"""Step 2: the table of predicted KL and exact bytes, by layer and scheme."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.algorithms.curvature import Curvature
from pipeline.algorithms.linalg import row_squares
from pipeline.algorithms.rounding import row_losses
from pipeline.algorithms.sampling import sample_rows
from pipeline.algorithms.solver import Solver
from pipeline.allocate.choices import Choices
from pipeline.allocate.table import Table, frame_of
from pipeline.engine.activations import input_errors
from pipeline.engine.hessians import curvatures
from pipeline.engine.rounder import Rounder
from pipeline.engine.workers import side_by_side
from pipeline.formats.integer import IntScheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import INPUT_SPANS, Target

# A layer's `sensitivity` is its predicted KL in this scheme, which fits every shape.
YARDSTICK = IntScheme(4, "channel", symmetric=False)
_ROWS_OF_TABLES = 16  # times as many: an embedding is large, and a plan's weightiest decision
_ROWS_OF_EXPERTS = 1 / 8  # there are many, and the search adds up their figures

Candidates = Mapping[Layer, Sequence[Scheme]]


def candidates(choices: Choices) -> Candidates:
    """Each layer's choices and the target's usual ones, so that a new skip reuses the table."""
    target = choices.target
    # Calibration has observed the inputs only for the formats that some layer may get.
    observed = {None, *(scheme.activations for unit in choices.units for scheme in unit.schemes)}
    usual = [scheme for scheme in target.defaults() if scheme.activations in observed]
    own = {layer: unit.schemes for unit in choices.units for layer in unit.layers}
    listed = {}
    for layer in target.source.layers:
        schemes = {*own[layer], layer.original}
        if not (layer.router or layer.vision):  # which stay in float unless the user says otherwise
            schemes |= {scheme for scheme in usual if target.allows(layer, scheme)}
        listed[layer] = sorted(schemes, key=lambda scheme: (scheme.bits, scheme.name))
    return listed


def sensitivity(
    rounder: Rounder,
    target: Target,
    schemes: Candidates,
    sampled_rows: int,
    cache: TensorCache,
) -> Table:
    predict_layers(rounder, schemes, sampled_rows, cache)
    model, calibration = rounder.model, rounder.calibration
    formats, count = calibration.spec.input_formats, calibration.spec.gradient_batches
    from_inputs = input_errors(
        model,
        rounder.placement,
        calibration.batches[:count],
        calibration.fisher,
        formats,
        calibration.input_scales,
    )
    rows = []
    for layer, own in schemes.items():
        predicted = {name: float(kl) for name, kl in cache[layer.name].items()}
        for scheme in own:
            kl = predicted[scheme.weights.name]
            if scheme.activations:
                kl += from_inputs[layer.name, scheme.activations]
            span = target.input_span(scheme)
            rows.append(
                {
                    "layer": layer.name,
                    "kind": layer.kind,
                    "block": layer.block,
                    "parameters": layer.parameters,
                    "calls": calibration.statistics[layer.name]["calls"],
                    "sensitivity": predicted[YARDSTICK.name],
                    "scheme": scheme.name,
                    "bits": scheme.bits,
                    "bytes": target.tensor_bytes(layer, scheme),
                    "predicted_kl": kl,
                    "runtime_kl": predicted[f"inputs-{span}"] if span else 0.0,
                }
            )
    return Table(frame_of(rows), model.name, model.weights_id, target.name)


def predict_layers(
    rounder: Rounder, schemes: Candidates, sampled_rows: int, cache: TensorCache
) -> None:
    """Fill the cache with each layer's predicted KL, by the name of the weights' scheme."""
    model, placement, calibration = rounder.model, rounder.placement, rounder.calibration
    missing = [layer for layer in schemes if layer.name not in cache]
    # Dynamic groups gain about as much in every layer.
    options = replace(rounder.options, groups="static")

    def predict(layer: Layer, weight: Tensor, curvature: Curvature) -> dict[str, Tensor]:
        stored = dict.fromkeys([YARDSTICK, *(scheme.weights for scheme in schemes[layer])])
        solver = curvature.solver(options, placement.device)
        count = _rows_to_sample(layer, sampled_rows)
        predicted = predict_kl(weight, curvature, list(stored), solver, count)
        for span in (span for span in INPUT_SPANS if layer.cols % span == 0):
            predicted[f"inputs-{span}"] = torch.tensor(curvature.input_rounding_kl(weight, span))
        return predicted

    measured = curvatures(model, placement, calibration, missing, "sensitivity", options.mix)
    for layer, predicted in side_by_side(predict, model, placement, measured):
        cache[layer.name] = predicted


def _rows_to_sample(layer: Layer, usual: int) -> int:
    if layer.lookup or layer.head:
        return usual * _ROWS_OF_TABLES
    return usual if layer.expert is None else math.ceil(usual * _ROWS_OF_EXPERTS)


def predict_kl(
    weight: Tensor, curvature: Curvature, schemes: Sequence[Scheme], solver: Solver, count: int
) -> dict[str, Tensor]:
    """The KL that each scheme adds, from really rounding a sample of `count` rows.

    A sample costs a fraction and loses a few percent of accuracy. Its rows are rounded alone, and
    the gain of feedback between rows is computed.
    """
    inputs, importance = curvature.inputs.to(solver.device), curvature.rows
    sample, gain = sample_rows(importance * row_squares(weight), count), solver.gain(weight)
    predictions = {}
    for scheme in schemes:
        rows, factors = sample_rows(importance, len(weight)) if scheme.shares_range else sample
        part = weight[rows]
        losses = row_losses(solver.independent(part, scheme).decode() - part, inputs)
        kl = 0.5 * float((losses * importance[rows] * factors).sum())
        if not (scheme.is_float or scheme.shares_range):
            kl *= gain
        predictions[scheme.name] = torch.tensor(kl, dtype=torch.float64)
    return predictions
