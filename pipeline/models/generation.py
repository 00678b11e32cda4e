"""Continue many rows at once, by sampling or greedily."""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from pipeline.models.batches import moved
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network
from pipeline.support.console import log, progress
from pipeline.support.placement import CPU, Placement, Precision

_GROWTH = 32  # tokens, by which a cache's buffers grow


class _Preallocated(DynamicLayer):
    """A cache that grows inside buffers, whose unused ends are zeros.

    The stock dynamic one copies itself at each step, and the static one is whole from the start.
    """

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        start = self.get_seq_length()
        stop = start + keys.shape[2]  # [rows, heads, tokens, head width]
        if not self._buffers:
            self.lazy_initialization(keys, values)
            self._buffers = [new[:, :, :0].to(values.dtype) for new in (keys, values)]
        if (lacking := stop - self._buffers[0].shape[2]) > 0:
            more = (0, 0, 0, lacking + -stop % _GROWTH)
            self._buffers = [pad(buffer, more).contiguous() for buffer in self._buffers]
        self._buffers[0][:, :, start:stop], self._buffers[1][:, :, start:stop] = keys, values
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values


class _OneNewToken(TorchFunctionMode):
    """Query heads that share their keys attend as one head with several queries.

    That reads the cache once, where torch reads it for each.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or len(args) != 3 or args[0].dim() != 4:
            return func(*args, **kwargs)
        queries, keys, values = args  # [rows, heads, tokens, head width]
        if queries.shape[2] > 1 or kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
            return func(*args, **kwargs)
        grouped = queries[:, :, 0].unflatten(1, (keys.shape[1], -1))
        if keys.is_cpu and keys.dtype == torch.bfloat16 and _is_start(keys) and _is_start(values):
            outputs = _attended(grouped, keys, values, kwargs.get("scale"))
        else:
            outputs = func(grouped, keys, values, **kwargs)
        return outputs.flatten(1, 2)[:, :, None]


def _is_start(cached: Tensor) -> bool:
    """Whether it is the first tokens of a buffer."""
    buffer = cached._base
    if buffer is None or buffer.dim() != cached.dim():
        return False
    return buffer[:, :, : cached.shape[2]].is_set_to(cached)


def _attended(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """Plain products with the whole buffers, which are contiguous, take a third of torch's time."""
    assert keys._base is not None and values._base is not None
    scores = (queries * (scale or queries.shape[3] ** -0.5)) @ keys._base.mT
    scores[..., keys.shape[2] :] = -torch.inf
    return scores.softmax(-1) @ values._base


def cache_argument(model: Any) -> str:
    """transformers is renaming it, a model at a time."""
    arguments = inspect.signature(model.forward).parameters
    return next((x for x in ("cache", "cache_params") if x in arguments), "past_key_values")


def whole_network(
    model: Model,
    placement: Placement,
    weights: Weights | nn.Module | None = None,
    precision: Precision = "fp32",
) -> Network:
    """With every weight in memory: the GPU's, if they fit."""
    network = Network(model, placement, weights, precision)
    if network.device != CPU and not network.fits_whole:
        log.warning("The whole model does not fit the GPU, so it writes text on the CPU.")
        network = Network(model, replace(placement, device=CPU), weights, precision)
    return network.hold_all()


@torch.no_grad()
def next_logits(network: Network, ids: Tensor, cache: DynamicCache) -> Tensor:
    """[rows, vocabulary], after `ids` [rows, n], which are added to the cache."""
    options = {cache_argument(network.module): cache, "use_cache": True, "logits_to_keep": 1}
    with network.running(_OneNewToken()):
        return network.module(ids.to(network.device), **options).logits[:, -1].float()


def write_rows(
    network: Network,
    scripts: Sequence[Iterator[Sequence[int]]],
    length: int,
    generator: torch.Generator | None,
    what: str,
    stops: Collection[int] = (),
) -> Tensor:
    """[rows, length], at temperature 1, or greedily with no generator.

    A row opens with the first prompt of its script, and takes the next one, if there is any,
    whenever the model writes one of the `stops`. Rows that are still inside a prompt go along with
    those that the model is writing, so none is padded.
    """
    cache = DynamicCache(config=network.module.config)
    cache.layers = [
        _Preallocated() if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    given = [deque(next(script)) for script in scripts]
    common = min(length, *map(len, given))
    pieces = [torch.tensor([[own.popleft() for _ in range(common)] for own in given])]
    for _ in progress(range(length - common), what):
        logits = next_logits(network, pieces[-1], cache)
        chosen = (logits.argmax(-1) if generator is None else _draw(logits, generator)).cpu()
        for row, token in enumerate(chosen.tolist()):
            if given[row]:
                chosen[row] = given[row].popleft()
            elif token in stops:
                given[row].extend(next(scripts[row], ()))
        pieces.append(chosen[:, None])
    return torch.cat(pieces, 1)


@torch.no_grad()
def answers(network: Network, prompts: Sequence[Mapping[str, Tensor]], count: int) -> list[Tensor]:
    """At most `count` greedy tokens after each prompt, which is one row with pictures.

    Each family has its own way to carry pictures through the steps, which `generate` knows.
    """
    options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
    written = []
    for prompt in prompts:
        inputs = moved(prompt, network.device)
        with network.running():
            ids = network.module.generate(**inputs, **options, max_new_tokens=count)
        written.append(ids[0, prompt["input_ids"].shape[1] :].cpu())
    return written


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One index a row. `torch.multinomial` draws a number for every column, and is far slower."""
    edges = logits.softmax(-1).cumsum_(-1)
    points = torch.rand(len(edges), 1, generator=generator).to(edges.device) * edges[:, -1:]
    return torch.searchsorted(edges, points, right=True)[:, 0].clamp(max=edges.shape[1] - 1)
