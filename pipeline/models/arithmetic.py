"""Run a network as a runtime would, which may round each product's input of its own accord."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.formats.inputs import Rounding
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.cache import block_caches
from pipeline.models.layers import Layer
from pipeline.models.model import Model, Weights
from pipeline.models.network import Network
from pipeline.models.taps import _MATMULS, _PLACES
from pipeline.support.placement import Placement

# What a runtime does to the input of a layer whose weights are in a scheme, if anything.
Arithmetic = Callable[[Layer, Scheme], Rounding | None]
# What a runtime's attention cache gives back of keys and values, each [rows, heads, tokens, width].
CacheRounding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def exact(layer: Layer, scheme: Scheme) -> Rounding | None:
    return None


@dataclass
class _Noted:
    """Weights that note each layer's rounding as the layer is read."""

    weights: Weights
    arithmetic: Arithmetic
    roundings: dict[str, Rounding] = field(default_factory=dict)  # by layer name

    def encoded(self, layer: Layer) -> Encoded:
        encoded = self.weights.encoded(layer)
        if rounding := self.arithmetic(layer, encoded.whole_scheme):
            self.roundings[layer.name] = rounding
        return encoded

    def tensor(self, name: str) -> Tensor:
        return self.weights.tensor(name)


class RuntimeNetwork(Network):
    def __init__(
        self, model: Model, placement: Placement, weights: Weights, arithmetic: Arithmetic
    ) -> None:
        self._noted = _Noted(weights, arithmetic)
        self._head: dict[int, Rounding | None] = {}  # by its identity, once it is untied
        super().__init__(model, placement, self._noted)

    def use_head(self, head: Encoded) -> None:
        """In place of the table that the model ties it to."""
        self.untie_head(head.decode(self.placement))
        weight = self.module.get_output_embeddings().weight
        self._head = {id(weight): self._noted.arithmetic(self.model.head, head.scheme)}

    @contextlib.contextmanager
    def running(self, tap: Any = None) -> Iterator[None]:
        with super().running(tap), _RoundedInputs(self._rounding):
            yield

    def _rounding(self, weight: Tensor) -> Rounding | None:
        """Experts that are fused in one parameter share its scheme."""
        parameter = id(weight if weight._base is None else weight._base)
        if layers := self.loaded.get(parameter):
            return self._noted.roundings.get(layers[0].name)
        return self._head.get(parameter)


def can_round_cache(model: Model) -> bool:
    """Whether `RoundedCache` sees what the model's runtime would keep."""
    caches = [own for own in block_caches(model) if own.heads]
    if not caches or any(own.latent for own in caches):
        return False
    return model.module.config.get_text_config()._attn_implementation == "sdpa"


class RoundedCache(TorchFunctionMode):
    """Within it, attention reads keys and values as a cache of few bits would give them back."""

    def __init__(self, rounding: CacheRounding) -> None:
        super().__init__()
        self._rounding = rounding

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A vision tower's attention, which keeps no cache, hides nothing from any token.
        is_causal = kwargs.get("is_causal") or kwargs.get("attn_mask") is not None
        is_attention = func is functional.scaled_dot_product_attention
        if is_attention and (is_causal or args[0].shape[2] == 1):
            args = (args[0], *self._rounding(args[1], args[2]), *args[3:])
        return func(*args, **kwargs)


class _RoundedInputs(TorchFunctionMode):
    """Products are known by their weight, as a `Tap` knows them, so experts are among them."""

    def __init__(self, rounding_of: Callable[[Tensor], Rounding | None]) -> None:
        super().__init__()
        self._rounding_of = rounding_of

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_product = func in _PLACES and func not in (functional.embedding, functional.conv2d)
        if is_product and len(args) > _PLACES[func][1]:
            (first, second), args = _PLACES[func], list(args)
            if rounding := self._rounding_of(args[second]):
                args[first] = rounding(args[first])
            elif func in _MATMULS and (rounding := self._rounding_of(args[first])):  # weight @ x
                args[second] = rounding(args[second].mT).mT
        return func(*args, **(kwargs or {}))
