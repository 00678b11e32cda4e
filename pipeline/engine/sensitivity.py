"""Step 2: the table of predicted KL and exact bytes, by layer and scheme."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipeline.algorithms.curvature import input_rounding_kl, output_covariance
from pipeline.algorithms.linalg import row_squares
from pipeline.algorithms.prediction import Columns, row_losses
from pipeline.algorithms.sampling import sample_rows
from pipeline.algorithms.solver import row_gain
from pipeline.allocate.choices import Choices
from pipeline.allocate.table import Table, frame_of
from pipeline.engine.activations import input_errors
from pipeline.engine.pool import for_each_parameter
from pipeline.engine.rounder import Rounder
from pipeline.formats.integer import IntScheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.models.model import by_parameter
from pipeline.support.tensorfiles import TensorCache
from pipeline.targets.base import INPUT_SPANS, Target

# A layer's `sensitivity` is its predicted KL in this scheme, which fits every shape.
YARDSTICK = IntScheme(4, "channel", symmetric=False)
_ROWS_OF_TABLES = 16  # times as many: an embedding is large, and a plan's weightiest decision
_ROWS_OF_EXPERTS = 1 / 8  # there are many, and the search adds up their figures
_NOISE_ROWS = 128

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
    """Fill the cache with each layer's predicted KL, by the name of the weights' scheme.

    It runs no model. A parameter's experts are one batch.
    """

    def predict(layers: list[Layer]) -> dict[str, dict[str, Tensor]]:
        stored = [YARDSTICK, *(scheme.weights for layer in layers for scheme in schemes[layer])]
        count = _rows_to_sample(layers[0], sampled_rows)
        return predict_kl(rounder, layers, list(dict.fromkeys(stored)), count)

    batches = [x for x in by_parameter(list(schemes)).values() if x[-1].name not in cache]
    for predicted in for_each_parameter(predict, batches, rounder.placement, "sensitivity"):
        cache.update(predicted)


def _rows_to_sample(layer: Layer, usual: int) -> int:
    if layer.lookup or layer.head:
        return usual * _ROWS_OF_TABLES
    return usual if layer.expert is None else math.ceil(usual * _ROWS_OF_EXPERTS)


def predict_kl(
    rounder: Rounder, layers: Sequence[Layer], schemes: Sequence[Scheme], count: int
) -> dict[str, dict[str, Tensor]]:
    """By layer and scheme, from a sample of about `count` of each layer's rows.

    A sample costs a fraction and loses a few percent of accuracy. The gain of feedback between rows
    is computed.
    """
    placement, options = rounder.placement, rounder.options
    predicted: dict[str, dict[str, Tensor]] = {}
    parts, factors, columns = [], [], []
    for layer in layers:
        weight, fisher = (
            rounder.model.weight(layer, placement),
            rounder.calibration.fisher[layer.name],
        )
        columns.append(own := Columns(fisher["squares"], fisher["gains"], fisher["spreads"]))
        rows, counts = sample_rows(fisher["rows"] * row_squares(weight), count)
        outputs = (
            None if options.rounding == "nearest" else output_covariance(fisher, placement.device)
        )
        gain = 1.0 if outputs is None else row_gain(weight.to(placement.device), outputs)
        parts.append(weight[rows])
        factors.append(gain * counts * fisher["rows"][rows])
        predicted[layer.name] = _input_rounding(layer, weight, fisher)
        for scheme in (scheme for scheme in schemes if scheme.shares_range):  # it needs every row
            (kl,) = _batch_kl([weight], [fisher["rows"]], [own], [scheme], rounder)[0]
            predicted[layer.name][scheme.name] = kl
    sampled = [scheme for scheme in schemes if not scheme.shares_range]
    for scheme, kls in zip(
        sampled, _batch_kl(parts, factors, columns, sampled, rounder), strict=True
    ):
        for layer, kl in zip(layers, kls, strict=True):
            predicted[layer.name][scheme.name] = kl.clone()
    return predicted


def _batch_kl(
    parts: list[Tensor],
    factors: list[Tensor],
    columns: list[Columns],
    schemes: Sequence[Scheme],
    rounder: Rounder,
) -> Tensor:
    """[schemes, layers], from some rows of each layer and what each row counts for."""
    device = rounder.placement.device
    weights, row_factors = (pad_sequence(x, batch_first=True).to(device) for x in (parts, factors))
    fields = zip(*(vars(own).values() for own in columns), strict=True)
    stacked = Columns(*(torch.stack(values).to(device) for values in fields))
    # Every layer gets the same noise, so its figures do not depend on the batch that it is in.
    noise = torch.randn(_NOISE_ROWS, weights.shape[2], generator=torch.Generator().manual_seed(0))
    noise = noise[torch.arange(weights.shape[1]) % _NOISE_ROWS].to(device)
    losses = [row_losses(weights, scheme, stacked, rounder.options, noise) for scheme in schemes]
    return 0.5 * (torch.stack(losses) * row_factors).sum(2).cpu().double()


def _input_rounding(
    layer: Layer, weight: Tensor, fisher: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """What a runtime should add by rounding the layer's inputs, for each span that it may use."""
    squares = fisher["squares"] * bool(layer.product)
    if layer.product and "lookups" in fisher:  # a tied table has no input as an embedding
        squares = (squares - fisher["lookups"].diagonal()).clamp(min=0)
    return {
        f"inputs-{span}": torch.tensor(
            input_rounding_kl(weight, fisher["rows"], squares, span, bool(layer.head))
        )
        for span in INPUT_SPANS
        if layer.cols % span == 0
    }
