"""Batches in any of their forms: what they hold, and how a model is called with one."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.support import kinds
from pipeline.support.errors import UserError

IGNORED = -100  # a label that is padding, or not known
_LABEL_KEYS = ("labels", "label")
_ANSWER_TOKENS = 32


def split(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """Arguments, keyword arguments and labels.

    A mapping is keyword arguments. A sequence gives as many as `forward` requires, then labels.
    """
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in _LABEL_KEYS if key in batch), None)
        ours = (*_LABEL_KEYS, kinds.ROLES)
        return (), {key: value for key, value in batch.items() if key not in ours}, labels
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


def values_of(output: Any) -> Tensor:
    """The logits, or else the first floating-point tensor."""
    logits = output.get("logits") if isinstance(output, Mapping) else None
    leaves = tree_leaves(output if logits is None else logits)
    if tensors := [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]:
        return next((tensor for tensor in tensors if tensor.dim()), tensors[0])
    raise UserError("The model returned no floating-point tensor. Wrap it so that it does.")


def token_ids(batch: Any) -> Tensor:
    """[rows, tokens], of a language model's batch in any form."""
    return batch["input_ids"] if isinstance(batch, Mapping) else tree_leaves(batch)[0]


def roles_of(batch: Any) -> Tensor | None:
    """[rows, tokens], if the batch is of conversations."""
    return batch.get(kinds.ROLES) if isinstance(batch, Mapping) else None


def picture_token(model: nn.Module) -> int | None:
    """The id that stands in a vision-language model's rows for each part of a picture."""
    return getattr(getattr(model, "config", None), "image_token_id", None)


def shows_pictures(batch: Any) -> bool:
    """Whether it is a vision-language model's batch, with pictures in its text."""
    names = batch if isinstance(batch, Mapping) else ()
    return "input_ids" in names and any("pixel_values" in name for name in names)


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
