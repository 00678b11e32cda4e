"""Step 5: measure a compressed model against the original, on rows that nothing else has seen."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.linalg import row_squares
from pipeline.data.chats import common_length
from pipeline.data.mixed import first_tokens
from pipeline.data.requests import as_prompt
from pipeline.engine.reference import Reference, network_of
from pipeline.engine.splits import batches_digest
from pipeline.engine.sweep import Sweep, loading_blocks
from pipeline.models.batches import (
    moved,
    picture_token,
    roles_of,
    shows_pictures,
    split,
    token_ids,
    values_of,
)
from pipeline.models.cache import cache_bytes
from pipeline.models.divergence import Divergence
from pipeline.models.generation import answers, whole_network, write_rows
from pipeline.models.layers import Block
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network
from pipeline.models.routing import routing_metrics
from pipeline.models.taps import Product
from pipeline.models.tasks import Loss, predict
from pipeline.support.errors import UserError
from pipeline.support.files import digest
from pipeline.support.placement import CPU, Placement
from pipeline.support.tensorfiles import TensorCache

_WORST_TOKENS, _CONTEXT_TOKENS = 10, 16
_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 16, 32
_ASKED_TOKENS = 256  # of an answer to a prompt of the user's
_QUESTIONS = ("Why is the sky blue?", "What is 17 times 3?", "How do I reverse a list in Python?")
_OPENINGS = ("The capital of France is", "Water boils when", "def factorial(n):")
_CACHE_PARTS = 8  # the attention cache of writing takes one of this many parts of the memory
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
    metrics |= model.task.figures(measured)
    if "perplexity" in metrics and (heads := [layer for layer in model.layers if layer.head]):
        metrics["original_vocabulary"] = heads[0].rows
    if any(roles_of(batch) is not None for batch in reference.batches):
        metrics["assistant_tokens"] = len(measured.kl)
    metrics |= routing_metrics(reference.routes, routes)
    return metrics | _picture_metrics(reference, measured), measured


def _picture_metrics(reference: Reference, measured: Divergence) -> dict[str, float]:
    """The KL of the text in rows with pictures, if there are any."""
    shown = torch.tensor([shows_pictures(batch) for batch in reference.batches])
    chosen = shown.repeat_interleave(torch.tensor([len(p.values) for p in reference.predictions]))
    if not chosen.any():
        return {}
    own = measured.part(chosen)
    return {"kl_pictures": float(own.kl.mean()), "kl_pictures_stderr": own.standard_error(own.kl)}


@torch.no_grad()
def mean_loss(reference: Reference, weights: Weights | nn.Module, loss: Loss) -> float:
    """The caller's own measure, on the reference's batches."""
    network = Network(reference.network.model, reference.network.placement, weights)
    with loading_blocks(network), network.running():
        values = [loss(network.predict(batch)[1], batch).mean() for batch in reference.batches]
    return float(torch.stack(values).mean())


@torch.no_grad()
def outputs(model: Model, placement: Placement, weights: Weights | nn.Module, batch: Any) -> Tensor:
    """The logits or states of the model's own `forward`, on the CPU."""
    network = network_of(model, placement, weights)
    args, kwargs, _ = split(network.module, moved(batch, network.device))
    with loading_blocks(network), network.running():
        return values_of(network.module(*args, **kwargs)).float().cpu()


def size_metrics(model: Model, size_bytes: int) -> dict[str, Any]:
    ratio, bits = model.size_bytes / size_bytes, 8 * size_bytes / model.parameters
    return {"bytes": size_bytes, "ratio": ratio, "bits": bits}


def layer_figures(
    model: Model, placement: Placement, weights: Weights, batch: Any
) -> dict[str, dict[str, Any]]:
    """Each layer's scales, and the relative errors of its weights and of its output."""
    network = Network(model, placement, precision=placement.precision)
    figures: dict[str, dict[str, Any]] = {}
    errors: dict[str, Tensor] = {}  # of the layers that are loaded
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2))  # of squares: error, original

    def load(block: Block) -> None:
        for layer in block.layers:
            encoded, weight = weights.encoded(layer), model.weight(layer, placement)
            error = encoded.decode(placement).sub_(weight)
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
            pair = (errors[layer.name], layer.matrix(network.tensor(layer.parameter)).float())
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


def predicted_places(model: Model, batch: Any) -> Tensor:
    """[predictions, 2]: the row and the place of each token that a language model is scored on."""
    rows, length = token_ids(batch).shape
    places = torch.arange(1.0, 1 + length).expand(rows, -1)[..., None]
    chosen, _ = predict(model.module, model.task, batch, lambda *_, **__: places)
    return torch.stack([chosen.rows, chosen.values[:, 0].long()], 1)


def worst_tokens(
    model: Model, batches: Sequence[Any], measured: Divergence
) -> list[dict[str, Any]]:
    """For a language model."""
    targets = [
        (token_ids(batch)[row], at)
        for batch in batches
        for row, at in predicted_places(model, batch).tolist()
    ]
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
    model: Model,
    placement: Placement,
    weights: Weights,
    batches: Sequence[Any],
    cache: TensorCache,
    given: Sequence[tuple[str, list[int]]] = (),
) -> list[dict[str, Any]]:
    """A few prompts, and what the original and the compressed model write after them.

    They are the `given` ones, or else those of the `batches` that have pictures. With neither, a
    chat model is asked questions, and any other is given openings. The `cache` keeps what the
    original writes.
    """
    tokenizer = model.tokenizer
    write: Callable[[Network], list[Tensor]]
    if not given and (pictured := [each for each in batches if shows_pictures(each)][:_PROMPTS]):
        inputs = [_prompt(model, batch) for batch in pictured]
        prompts = [_text(model, prompt["input_ids"][0]) for prompt in inputs]
        write, name = partial(answers, prompts=inputs, count=_NEW_TOKENS), batches_digest(inputs)
    else:
        usual = _QUESTIONS if tokenizer.chat_template else _OPENINGS
        asked = given or [(text, as_prompt(tokenizer, text)) for text in usual]
        prompts, ids = [text for text, _ in asked], [own for _, own in asked]
        count = _ASKED_TOKENS if given else _NEW_TOKENS
        write = partial(continued, prompts=ids, count=count, what="evaluate, samples")
        name = digest(ids, count)

    def written(own: Weights) -> list[Tensor]:
        if placement.streamed:
            return write(Network(model, placement, own, placement.precision))
        return write(whole_network(model, placement, own, placement.precision))

    if name not in cache:
        cache[name] = {str(number): row.clone() for number, row in enumerate(written(model))}
    originals = [cache[name][str(number)] for number in range(len(prompts))]
    return [
        {
            "prompt": prompt,
            "original": _answer_text(model, old),
            "compressed": _answer_text(model, new),
            "same_tokens": common_length(old.tolist(), new.tolist()),
            "tokens": len(old),
        }
        for prompt, old, new in zip(prompts, originals, written(weights), strict=True)
    ]


def continued(
    network: Network, prompts: Sequence[list[int]], count: int, what: str
) -> list[Tensor]:
    """At most `count` greedy tokens after each prompt, up to and with its first stop token."""
    model, placement, written = network.model, network.placement, dict[int, Tensor]()
    stops, most = torch.tensor(model.stop_tokens), positions_of(model) or sys.maxsize
    room = placement.memory_bytes if network.device == CPU else placement.device_bytes
    row_bytes = cache_bytes(model, max(map(len, prompts)) + count, 4) + 8 * model.head.rows
    # A wave's longer prompts are fed a token at a time, so it takes those of like length.
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    with loading_blocks(network):
        for wave in torch.tensor(order).split(max(1, room // _CACHE_PARTS // row_bytes)):
            own = {number: prompts[number] for number in wave.tolist()}
            length = min(max(map(len, own.values())) + count, most)
            rows = write_rows(network, [iter([ids]) for ids in own.values()], length, None, what)
            for (number, ids), row in zip(own.items(), rows, strict=True):
                is_stop = torch.isin(answer := row[len(ids) :][:count], stops).long()
                written[number] = answer[is_stop.cumsum(0) - is_stop == 0]
    return [written[number] for number in range(len(prompts))]


def positions_of(model: Model) -> int | None:
    """The most tokens that it takes."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _answer_text(model: Model, ids: Tensor) -> str:
    return _text(model, ids[~torch.isin(ids, torch.tensor(model.stop_tokens))])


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
