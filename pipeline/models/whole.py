"""The passes over a model that is held whole: statistics, input errors and divergence."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.linalg import gram
from pipeline.algorithms.rounding import typical
from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.models import tasks
from pipeline.models.activations import InputSums
from pipeline.models.divergence import Divergence
from pipeline.models.fisher import shares
from pipeline.models.input_errors import InputErrors
from pipeline.models.module import ModuleSource, Runner
from pipeline.models.products import fast_products
from pipeline.models.subject import Weights
from pipeline.models.taps import Product, Tap

_NOISE = 1e-12  # of the largest squared gradient: what rounding leaves of an exact 0


@torch.enable_grad()
def sweep(
    source: ModuleSource,
    batches: Iterable[Any],
    visit: Callable[[Product, Tensor], None],
    seed: int,
    loss: tasks.Loss | None = None,
) -> tuple[int, float]:
    """A forward and a backward pass for each batch.

    Returns the number of predictions, and what to divide sums of squared gradients by. A
    classifier is sure of most examples, so a few would decide everything: their weights are
    evened out to their square roots, and the divisor restores the total.
    """
    true, evened = 1e-30, 1e-30
    generator, count, tap = torch.Generator().manual_seed(seed), 0, Tap(source, visit)
    for batch in batches:
        with fast_products(), tap:
            found = tasks.predict(source.model, source.task, batch)
        if not found.values.amax(-1).isfinite().all():
            raise UserError("The model's output holds inf or NaN. Check the model and the data.")
        count += len(found.values)
        if loss:
            tap.backward(loss(found.output, batch).mean() * len(found.values))
        else:
            direction = tasks.probe(source.task, found.values, generator)
            if source.task == "classification":
                p = found.values.detach().double().softmax(-1)
                doubt = (p * (1 - p)).sum(-1, keepdim=True).clamp(min=1e-12)
                direction = direction * doubt.float() ** -0.25
                true, evened = true + float(doubt.sum()), evened + float(doubt.sqrt().sum())
            tap.backward((found.values.nan_to_num(neginf=0) * direction).sum())
    if not count:
        raise UserError(
            "The data gave no predictions. Give batches with at least two tokens a row."
        )
    return count, count * evened / true


def measure(
    source: ModuleSource, batches: Iterable[Any], seed: int, loss: tasks.Loss | None = None
) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """Each layer's factors, as `<layer>/<part>`, and the statistics of its input.

    Only products whose output has a gradient count, which leaves padding out.
    """
    layers = source.layers
    plain = {x.name: InputSums(x.name, torch.zeros(x.cols, x.cols)) for x in layers}
    parts = [(x, "inputs") for x in layers if x.product] + [
        (x, "lookups") for x in layers if x.lookup
    ]
    sums = {f"{x.name}/{part}": torch.zeros(x.cols, x.cols) for x, part in parts}
    rows = {x.name: torch.zeros(x.rows) for x in layers}
    calls = dict.fromkeys(rows, 0)

    def visit(product: Product, gradient: Tensor) -> None:
        layer, g = product.layer, product.gradients(gradient)
        sizes = g.square().sum(2).flatten()
        live = ~(sizes <= _NOISE * sizes.max()) if len(sizes) else sizes.bool()
        if product.lookup:
            sums[f"{layer.name}/lookups"] += gram(g[live, 0])
            if not layer.product:
                rows[layer.name].index_add_(0, product.input.flatten().long(), sizes)
                plain[layer.name].add(
                    source.model.get_parameter(layer.parameter)[product.input.flatten()[live]]
                )
            return
        x = product.columns(product.input)[live]
        plain[layer.name].add(x)
        sums[f"{layer.name}/inputs"] += gram(x * sizes[live, None].sqrt())
        rows[layer.name] += g.square().sum(0).flatten()
        calls[layer.name] += len(g)

    count, divisor = sweep(source, batches, visit, seed, loss)
    factors, statistics = {name: total.div_(divisor) for name, total in sums.items()}, {}
    for layer in layers:
        own = plain[layer.name]
        ran = (calls[layer.name] / count + layer.lookup) * bool(own.tokens)
        statistics[layer.name] = own.summary() | {"calls": ran}
        for part in ("inputs", "lookups"):
            if (name := f"{layer.name}/{part}") in factors:
                _shrink(factors[name], own.tokens)
        factors[f"{layer.name}/plain"] = own.outer.div_(max(own.tokens, 1))
        factors[f"{layer.name}/rows"] = shares(rows[layer.name])
    if damaged := [name for name, factor in factors.items() if not factor.isfinite().all()]:
        raise UserError(
            f"The gradient at {damaged[0].split('/')[0]} holds inf or NaN. Check the model."
        )
    return factors, statistics


def _shrink(factor: Tensor, samples: int) -> None:
    """Towards its diagonal, the more so the fewer samples there are for its width.

    Otherwise rounding hides errors in directions that the samples happen to miss, and a wide
    layer looks several times less sensitive than it is.
    """
    if (diagonal := factor.diagonal().clone()).any():
        share = len(factor) / (len(factor) + samples)
        factor.mul_(1 - share).diagonal().add_(share * diagonal.clamp(min=typical(diagonal) / 2))


def measure_inputs(
    source: ModuleSource,
    batches: Callable[[], Iterable[Any]],
    errors: InputErrors,
    seed: int,
    loss: tasks.Loss | None = None,
) -> float:
    """Fill `errors`: a pass for the static ranges, if any are wanted, then one for the errors."""

    def observe(product: Product, gradient: Tensor) -> None:
        if product.layer.owns_input:
            live = product.gradients(gradient).any(2).flatten()
            errors.observe(
                product.layer,
                product.input if product.convolution else product.columns(product.input)[live],
            )

    def add(product: Product, gradient: Tensor) -> None:
        if product.layer.owns_input:
            sizes = product.gradients(gradient).square().sum(2).flatten()
            axes = 3 if product.convolution else 1
            errors.add(product.layer, product.input, sizes, product.columns, axes)

    if errors.needs_ranges:
        sweep(source, batches(), observe, seed, loss)
    return sweep(source, batches(), add, seed, loss)[1]


@dataclass(frozen=True)
class Batches:
    """The original on held-out batches. Its outputs can be huge, so they are made when needed."""

    source: ModuleSource
    batches: Sequence[Any]

    def __len__(self) -> int:
        return len(self.batches)

    def rows(self, batches: slice) -> "Batches":
        return Batches(self.source, self.batches[batches])

    @torch.no_grad()
    def compare(self, changed: Runner, what: str, folder: None = None) -> Divergence:
        """One row for each prediction. With no labels, the original's choices stand in."""
        original, parts = self.source.network(), []
        for batch in progress(self.batches, what):
            old, new = original(batch), changed(batch)
            tops = [new.values.argmax(1), old.values.argmax(1)]
            labels = tops[1] if old.labels is None else old.labels.long()
            if len(labels) and int(labels.max()) >= old.values.shape[1]:
                raise UserError(
                    f"The data has label {int(labels.max())}, and the model has "
                    f"{old.values.shape[1]} classes. Number them from 0."
                )
            losses = [
                torch.nn.functional.cross_entropy(
                    found.values, labels.where(labels >= 0, tops[1]), reduction="none"
                )
                for found in (new, old)
            ]
            kl = tasks.divergences(self.source.task, old.values, new.values).clamp(min=0)
            known = torch.full_like(labels, tasks.IGNORED) if old.labels is None else labels
            parts.append([kl, *losses, *tops, known])
        return Divergence(*(torch.cat(field)[:, None] for field in zip(*parts, strict=True)))

    @torch.enable_grad()
    def attribute(self, source: ModuleSource, weights: Weights) -> dict[str, float]:
        """Each layer's share of the divergence, as `divergence.attribute` finds it."""
        changed = {k: v.requires_grad_() for k, v in source.replacements(weights, None).items()}
        count, original = 0, source.network()
        for batch in progress(self.batches, "search, attributing"):
            old, new = original(batch).values, source.run(changed, {}, batch).values
            tasks.divergences(source.task, old, new).sum().backward()
            count += len(old)
        found = dict.fromkeys((layer.name for layer in source.layers), 0.0)
        for layer in source.layers:
            if (gradient := changed[layer.parameter].grad) is not None:
                error = layer.matrix(changed[layer.parameter].detach()) - source.weight(layer)
                found[layer.name] = float((layer.matrix(gradient) * error).sum()) / (2 * count)
        return found
