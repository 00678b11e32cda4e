"""Run all of a mixture's experts at once, as a GPU needs: in turn, each costs it many launches."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda x, weight, counts: (x, weight))  # so that a `Tap` sees it
def expert_products(x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
    """`x` [experts, places, cols] by `weight` [experts, cols, rows].

    An expert's first `counts` places are its tokens, and the others are padding.
    """
    return torch.bmm(x, weight)


def at_once(model: nn.Module) -> dict[str, Callable[..., Any]]:
    """For `Network.intercepted`: the modules that keep to transformers' interface for experts."""

    def forward_of(experts: nn.Module) -> Callable[..., Any]:
        def forward(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
            return _forward(experts, *inspect.signature(own).bind(*args, **kwargs).args)

        return forward

    return {
        name: forward_of(module)
        for name, module in model.named_modules()
        if hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False)
    }


def _forward(experts: Any, states: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """`choices` and `shares` are [tokens, experts a token].

    An expert gets its tokens in the order of the module's own `forward`: first choices first.
    """
    numbers = torch.arange(len(experts.down_proj), device=states.device)
    chosen = choices.T.flatten()
    is_chosen = chosen == numbers[:, None]  # [experts, choices]
    counts = is_chosen.sum(1).tolist()
    places = chosen * max(counts) + is_chosen.cumsum(1).gather(0, chosen[None])[0] - 1
    padded = states.new_zeros(len(numbers) * max(counts), states.shape[1])
    padded.index_copy_(0, places, states.repeat(choices.shape[1], 1))

    def projected(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        y = expert_products(x, weight if experts.is_transposed else weight.mT, counts)
        return y + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else y

    inner = projected(
        padded.view(len(numbers), max(counts), -1),
        "gate_up_proj" if experts.has_gate else "up_proj",
    )
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    outputs = projected(activate(inner.flatten(0, 1)).unflatten(0, inner.shape[:2]), "down_proj")
    by_choice = outputs.flatten(0, 1).index_select(0, places).unflatten(0, choices.T.shape)
    return (by_choice * shares.T[..., None]).sum(0).to(states.dtype)
