"""How a model is called on a batch, and which of its outputs are predictions."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.errors import UserError, suggestion

TASKS = ("causal-lm", "seq2seq", "classification", "regression")
IGNORED = -100  # a label that is padding
_LABEL_KEYS = ("labels", "label")
_ANSWER_TOKENS = 32

Loss = Callable[[Any, Any], Tensor]  # the model's output and the batch


@dataclass(frozen=True)
class Predictions:
    values: Tensor  # float32 [predictions, width]: logits, or any numbers for a regression
    labels: Tensor | None
    output: Any  # as the model returned it


def task_of(model: nn.Module, task: str, batch: Any) -> str:
    if task != "auto":
        task = "classification" if task.endswith("-classification") else task
        if task not in TASKS:
            raise UserError(
                f"Unknown task {task!r}.{suggestion(task, TASKS)} Use {', '.join(TASKS)}."
            )
        return task
    if hasattr(model, "can_generate") and model.can_generate():  # type: ignore[operator]
        return "seq2seq" if model.config.is_encoder_decoder else "causal-lm"  # type: ignore[union-attr]
    if "Classification" in type(model).__name__ or "MaskedLM" in type(model).__name__:
        one_number = getattr(getattr(model, "config", None), "num_labels", 2) == 1
        return "regression" if one_number else "classification"
    labels = split(model, batch)[2]
    classes = isinstance(labels, Tensor) and not labels.is_floating_point()
    return "classification" if classes else "regression"


def split(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Arguments, keyword arguments and labels.

    A mapping is keyword arguments. A sequence gives as many as `forward` requires, then labels.
    """
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        return (), {key: value for key, value in batch.items() if key not in _LABEL_KEYS}, labels
    if not isinstance(batch, tuple | list):
        return (batch,), {}, None
    required = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in inspect.signature(model.forward).parameters.values()
    )
    count = max(1, required)
    return tuple(batch[:count]), {}, batch[count] if len(batch) > count else None


def moved(batch: Any, device: Any = "cpu", dtype: torch.dtype = torch.float32) -> Any:
    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    return tree_map_only(Tensor, move, dict(batch) if isinstance(batch, Mapping) else batch)


@torch.no_grad()
def with_answers(model: Any, batch: Any) -> Any:
    """A sequence-to-sequence batch with no labels gets the model's own greedy answers."""
    args, kwargs, labels = split(model, batch)
    kwargs = kwargs | ({"input_ids": args[0]} if args else {})
    if labels is None and "decoder_input_ids" not in kwargs:
        options = {"max_new_tokens": _ANSWER_TOKENS, "do_sample": False, "num_beams": 1}
        labels = model.generate(**kwargs, **options)[:, 1:]
        stops = model.generation_config.eos_token_id
        ended = torch.isin(labels, torch.tensor([] if stops is None else stops))
        labels = labels.masked_fill(ended.cumsum(1) - ended.long() > 0, IGNORED)
    return kwargs if labels is None else kwargs | {"labels": labels.contiguous()}


def predict(model: nn.Module, task: str, batch: Any, call: Any = None) -> Predictions:
    """`call` stands in for the model, as a wrapper does. Padding is left out."""
    args, kwargs, labels = split(model, batch)
    if task == "seq2seq" and labels is not None:
        kwargs = kwargs | {"labels": labels}  # the decoder's input is made from them
    output = (call or model)(*args, **kwargs)
    values, mask = _values(output).float(), kwargs.get("attention_mask")
    if not isinstance(labels, Tensor) or task == "regression":
        labels = None
    if task == "causal-lm":
        ids = args[0] if args else kwargs.get("input_ids")
        real = torch.ones_like(values[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        kept = real[:, :-1] & real[:, 1:]
        return Predictions(values[:, :-1][kept], None if ids is None else ids[:, 1:][kept], output)
    if task == "seq2seq":
        mask = kwargs.get("decoder_attention_mask") if labels is None else labels != IGNORED
    if labels is not None and labels.shape != values.shape[:-1]:
        labels = None  # not one class for each prediction
    if values.dim() == 3 and mask is not None and mask.shape == values.shape[:2]:
        kept = mask.bool()
        return Predictions(values[kept], None if labels is None else labels[kept], output)
    if task == "regression":
        return Predictions(values.reshape(len(values) if values.dim() else 1, -1), None, output)
    if values.dim() == 1 or values.shape[-1] == 1:  # one logit, for two classes
        values = torch.stack([torch.zeros_like(values), values], -1)
    return Predictions(values.flatten(0, -2), None if labels is None else labels.flatten(), output)


def _values(output: Any) -> Tensor:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    found = [logits] if logits is not None else tree_leaves(output)
    if tensors := [x for x in found if isinstance(x, Tensor) and x.is_floating_point()]:
        return next((tensor for tensor in tensors if tensor.dim()), tensors[0])
    raise UserError("The model returned no floating-point tensor. Wrap it so that it does.")


def divergences(task: str, original: Tensor, changed: Tensor) -> Tensor:
    """For each prediction: KL in nats, or for a regression half the mean squared difference."""
    if task == "regression":
        return 0.5 * (changed - original).square().mean(1)
    p, q = original.log_softmax(-1), changed.log_softmax(-1)
    return (p.exp() * (p - q)).nan_to_num(0, torch.inf, 0).sum(-1) + 0 * q.amax(-1)


def probe(task: str, values: Tensor, generator: torch.Generator) -> Tensor:
    """A random gradient at the predictions whose covariance is the curvature of `divergences`."""
    signs = torch.randint(2, values.shape, generator=generator, dtype=torch.int8) * 2 - 1
    if task == "regression":
        return signs / values.shape[1] ** 0.5
    p = values.detach().softmax(-1)
    noise = p.sqrt() * signs
    return noise - p * noise.sum(-1, keepdim=True)
