"""Step 5: measure a compressed model against the original, on rows that nothing else has seen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.linalg import row_squares
from pipeline.data.mixed import first_tokens
from pipeline.engine.reference import Reference
from pipeline.engine.sweep import Sweep
from pipeline.errors import UserError
from pipeline.models.divergence import Divergence
from pipeline.models.generation import answers, whole_network, write_rows
from pipeline.models.layers import Block
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network
from pipeline.models.routing import routing_metrics
from pipeline.models.taps import Product
from pipeline.models.tasks import TASKS, is_predicted, picture_token, shows_pictures

_WORST_TOKENS, _CONTEXT_TOKENS = 10, 16
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 16, 24
_ERROR_STEP = 8  # a layer's output error is taken at one place in this many


def evaluate(
    reference: Reference, weights: Weights | nn.Module, size_bytes: int
) -> tuple[dict[str, Any], Divergence]:
    """The metrics, and each prediction's figures."""
    model, routes = reference.network.model, list[Tensor]()
    measured = reference.compare(weights, "evaluate", routes)
    if not measured.kl.isfinite().all():
        raise UserError("The compressed model gives inf or NaN. Raise the budget, or skip layers.")
    metrics = size_metrics(model, size_bytes) | measured.summary()
    metrics |= TASKS[model.task].figures(measured)
    metrics |= routing_metrics(reference.routes, routes)
    return metrics | _picture_metrics(reference, measured), measured


def _picture_metrics(reference: Reference, measured: Divergence) -> dict[str, float]:
    """The KL of the text in rows with pictures, if there are any."""
    shown = torch.tensor([shows_pictures(batch) for batch in reference.batches])
    chosen = shown.repeat_interleave(torch.tensor([len(p.values) for p in reference.predictions]))
    if not chosen.any():
        return {}
    own = Divergence(**{name: values[chosen] for name, values in vars(measured).items()})
    return {"kl_pictures": float(own.kl.mean()), "kl_pictures_stderr": own.standard_error(own.kl)}


def size_metrics(model: Model, size_bytes: int) -> dict[str, Any]:
    ratio, bits = model.size_bytes / size_bytes, 8 * size_bytes / model.parameters
    return {"bytes": size_bytes, "ratio": ratio, "bits": bits}


def layer_figures(model: Model, weights: Weights, batch: Any) -> dict[str, dict[str, Any]]:
    """Each layer's scales, and the relative errors of its weights and of its output."""
    network = Network(model)
    figures: dict[str, dict[str, Any]] = {}
    errors: dict[str, Tensor] = {}  # of the layers that are loaded
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))  # of squares: error, original

    def load(block: Block) -> None:
        for layer in block.layers:
            encoded, weight = weights.encoded(layer), model.weight(layer)
            error = encoded.decode().sub_(weight)
            relative = _root_ratio(row_squares(error).sum(), row_squares(weight).sum())
            errors[layer.name] = error.to(network.device)
            scale = encoded.scheme.group_scales(encoded.qparams)
            figures[layer.name] = {"weight_error": relative} | {
                f"scale_{name}": None if scale is None else float(getattr(scale.abs(), name)())
                for name in ("min", "mean", "max")
            }

    def visit(product: Product) -> None:
        layer = product.layer
        if not product.lookup:
            pair = (errors[layer.name], layer.matrix(network.tensor(layer.parameter)))
            outputs = (product.outputs(matrix, _ERROR_STEP) for matrix in pair)
            sums[layer.name] += torch.stack([output.square().sum().cpu() for output in outputs])

    load(model.outside)
    outside, sweep = dict(errors), Sweep(network, [batch], "evaluate, layers", visit)
    for block in sweep:
        load(block)
        sweep.run(visit)
        errors = dict(outside)
    for block in model.blocks:
        if block.layers[0].name not in figures:  # the batch did not reach it
            errors = {}
            load(block)
    for name, own in figures.items():
        own["output_error"] = _root_ratio(*sums[name]) if name in sums else own["weight_error"]
    return figures


def _root_ratio(noise: Tensor, signal: Tensor) -> float:
    return float((noise / signal.clamp(min=1e-30)).sqrt())


def worst_tokens(
    model: Model, batches: Sequence[Any], measured: Divergence
) -> list[dict[str, Any]]:
    """For a language model, on rows with no padding."""
    targets = []  # the row and the place of each token that is predicted
    for batch in batches:
        for row in batch["input_ids"]:
            places = is_predicted(model.module, batch, row).nonzero()[:, 0].tolist()
            targets += [(row, at) for at in places if at]
    worst = []
    for place in measured.kl.argsort(descending=True, stable=True)[:_WORST_TOKENS].tolist():
        row, at = targets[place]
        worst.append(
            {
                "kl": float(measured.kl[place]),
                "context": _text(model, row[max(0, at - _CONTEXT_TOKENS) : at]),
                "next": _text(model, row[at : at + 1]),
                "original": _text(model, measured.original_top[place : place + 1]),
                "compressed": _text(model, measured.top[place : place + 1]),
            }
        )
    return worst


def generations(
    model: Model, weights: Weights | nn.Module, batches: Sequence[Any]
) -> list[dict[str, str]]:
    """The start of a few rows, continued by the original and by the compressed model.

    Rows with pictures are preferred.
    """
    if pictured := [batch for batch in batches if shows_pictures(batch)][:_PROMPTS]:
        inputs = [_prompt(model, batch) for batch in pictured]
        prompts = [prompt["input_ids"][0] for prompt in inputs]
        before, after = (
            answers(whole_network(model, each), inputs, _NEW_TOKENS) for each in (model, weights)
        )
    else:
        ids = torch.cat([batch["input_ids"] for batch in batches])[:_PROMPTS]
        start = min(_PROMPT_TOKENS, ids.shape[1] // 2)
        prompts, length = list(ids[:, :start]), min(start + _NEW_TOKENS, ids.shape[1])
        before, after = (
            _continued(whole_network(model, each), ids[:, :start], length)
            for each in (model, weights)
        )
    return [
        {
            "prompt": _text(model, prompt),
            "original": _text(model, old),
            "compressed": _text(model, new),
        }
        for prompt, old, new in zip(prompts, before, after, strict=True)
    ]


def _continued(network: Network, prompts: Tensor, length: int) -> list[Tensor]:
    rows = write_rows(network, [iter([ids]) for ids in prompts.tolist()], length, None, "samples")
    return list(rows[:, prompts.shape[1] :])


def _prompt(model: Model, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A batch of one row, up to a few tokens past its last picture."""
    ids, placeholder = batch["input_ids"][0].tolist(), picture_token(model.module)
    end = max((at + 1 for at, token in enumerate(ids) if token == placeholder), default=len(ids))
    return first_tokens(batch, end + min(_PROMPT_TOKENS, (len(ids) - end) // 2))


def _text(model: Model, ids: Tensor) -> str:
    """A run of picture tokens is shown as one."""
    tokens, placeholder = ids.tolist(), picture_token(model.module)
    shown = [t for last, t in pairwise([None, *tokens]) if not last == t == placeholder]
    return model.tokenizer.decode(shown)
