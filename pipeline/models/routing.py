"""Which experts a mixture sends each token to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def recording_routes(model: nn.Module, routes: list[Tensor]) -> Iterator[None]:
    """Each call of a module named `experts` adds its choices, as [tokens, experts a token]."""

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        routes.extend(x.flatten(0, -2).cpu() for x in tensors if _holds_choices(x))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        yield


def _holds_choices(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.dtype in (torch.int32, torch.int64)


def routing_metrics(original: Sequence[Tensor], changed: Sequence[Tensor]) -> dict[str, float]:
    """The share of the original's choices that are kept, and of its tokens that keep them all.

    Each token counts once in each block. The order of its experts does not matter.
    """
    if not original or [x.shape for x in original] != [x.shape for x in changed]:
        return {}
    pairs = zip(original, changed, strict=True)
    kept = torch.cat([(a[:, :, None] == b[:, None]).any(2).double().mean(1) for a, b in pairs])
    return {
        "routing_agreement": float(kept.mean()),
        "routing_unchanged": float((kept == 1).double().mean()),
    }
