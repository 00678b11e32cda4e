"""Writes a model through a target, with plain rounding."""

import itertools

from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from support.weights import REGISTERED

SCHEMES = sorted(
    {parse_scheme(s.name.replace("g7", "g32")) for s in REGISTERED}, key=lambda s: s.name
)


def open_model(folder):
    return open_checkpoint(find_checkpoint(str(folder)))


def rounded(source, layer, scheme):
    weight, form = (
        layer.matrix(source.tensor(layer.parameter)).float().contiguous(),
        scheme.activations,
    )
    qparams = scheme.fit(weight, None)
    inputs = form and InputQuantizer(form, 0.25 if form.static else None)
    return Encoded(scheme.weights, scheme.nearest(weight, qparams), qparams, inputs)


def write(target, path, schemes):
    """The layers take turns through the schemes that they may have. Returns what was written."""
    turns, source, encoded = itertools.cycle(schemes), target.source, {}
    for unit in target.units():
        scheme = next(s for s in turns if all(target.allows(layer, s) for layer in unit))
        encoded |= {layer: rounded(source, layer, scheme) for layer in unit}
    plan = {layer.name: own.whole_scheme for layer, own in encoded.items()}
    target.write(path, plan, encoded.get)
    size = sum(file.stat().st_size for file in target.weight_files(path))
    costs = (target.tensor_bytes, target.overhead_bytes)
    bound = target.fixed_bytes() + sum(cost(x, plan[x.name]) for x in encoded for cost in costs)
    assert 0.99 * bound < size == target.file_bytes(plan) <= bound
    return encoded
