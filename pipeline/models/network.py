"""Run any decoder-only transformer a block at a time, on weights fetched as they are needed.

Nothing here knows an architecture. What happens before the first block, what each block is
passed, and what happens after the last are all found by running the model's own `forward` with
its blocks replaced by stand-ins.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from pipeline.console import progress
from pipeline.errors import UserError
from pipeline.models.products import Precision, fast_products
from pipeline.models.subject import Inputs, quantizing

# Block index, or None for what lies outside the blocks -> float32 parameters by full name.
Fetch = Callable[[int | None], dict[str, Tensor]]
Loss = Callable[[Tensor, int, slice], Tensor]  # logits [tokens, vocab], their row and span

_BATCH_TOKENS = 1024
_LOGIT_TOKENS = 256  # logits exist for this many tokens at a time


class _Stop(Exception):
    """Ends a forward pass once the wanted values have been seen."""


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    depth = getattr(model.config, "num_hidden_layers", None)
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth and depth:
            return name, module
    raise UserError(
        f"Found no list of transformer blocks in {type(model).__name__}, so there is nothing to "
        "quantize. Use a decoder-only model such as Llama, Mistral, Qwen or GPT-2."
    )


def batches(rows: int, length: int) -> list[slice]:
    size = max(1, _BATCH_TOKENS // length)
    return [slice(start, start + size) for start in range(0, rows, size)]


def spans(length: int) -> list[slice]:
    return [slice(s, min(s + _LOGIT_TOKENS, length)) for s in range(0, length, _LOGIT_TOKENS)]


class Network:
    """A model and a source of its weights. With no `fetch`, the model holds them itself.

    "States" are the residual stream, float32 [rows, length, width].
    """

    def __init__(
        self,
        model: Any,
        fetch: Fetch | None = None,
        precision: Precision = "fp32",
        inputs: Inputs | None = None,
    ) -> None:
        self.model, self.precision, self._inputs = model, precision, inputs or {}
        self.prefix, self.blocks = find_blocks(model)
        self._fetch: Fetch = fetch or (lambda block: {})
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}  # by length

    @cached_property
    def _outer(self) -> dict[str, Tensor]:
        return self._fetch(None)

    def enter(self, ids: Tensor) -> Tensor:
        """The states that go into the first block, for `ids` [rows, length]."""
        entering, calls = [], []

        def record(index: int, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if index == 0:
                entering.append(states)
            if index == len(self.blocks) - 1:
                raise _Stop
            return states

        # One row at a time, so that the recorded masks broadcast over any batch.
        for row in ids:
            calls.clear()
            with contextlib.suppress(_Stop):
                self._around_blocks(row[None], record)
        self._calls[ids.shape[1]] = calls
        return torch.cat(entering).float()

    def like(self, other: "Network") -> "Network":
        """Take over what `enter` has learned in another network of the same model."""
        self._calls = other._calls
        return self

    def block(self, index: int) -> Callable[[Tensor], Tensor]:
        """Fetch a block and return it as a function of states. `enter` must have run."""
        prefix = f"{self.prefix}.{index}."
        parameters = {k.removeprefix(prefix): v for k, v in self._fetch(index).items()}

        def run(states: Tensor) -> Tensor:
            args, kwargs = self._calls[states.shape[1]][index]
            with fast_products(self.precision), quantizing(self.model, self._inputs, prefix):
                output = functional_call(self.blocks[index], parameters, (states, *args), kwargs)
            return output.float()

        return run

    @torch.no_grad()
    def advance(self, index: int, states: Tensor) -> None:
        """Pass `states` through one block, in place."""
        run = self.block(index)
        for batch in batches(*states.shape[:2]):
            states[batch] = run(states[batch])

    @torch.no_grad()
    def final_states(self, ids: Tensor, what: str, entering: list[Tensor] | None = None) -> Tensor:
        """The last block's output. `entering` collects each block's input."""
        states = self.enter(ids)
        for index in progress(range(len(self.blocks)), what):
            if entering is not None:
                entering.append(states.clone())
            self.advance(index, states)
        return states

    def logits(self, states: Tensor) -> Tensor:
        """Float32 [tokens, vocab] from the last block's output [tokens, width]."""
        ids = torch.zeros(1, len(states), dtype=torch.long)
        return self._around_blocks(ids, lambda *_, **__: states[None]).logits[0].float()

    def head_inputs(self, states: Tensor) -> Tensor:
        """What the head multiplies, [tokens, width]. No logits are made."""
        seen = []

        def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0][0])
            raise _Stop

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(stop), contextlib.suppress(_Stop):
            self.logits(states)
        return seen[0]

    def parameters(self) -> dict[str, Tensor]:
        """Every weight at once. Empty if the model holds its own."""
        parameters = dict(self._outer)
        for index in range(len(self.blocks)):
            parameters |= self._fetch(index)
        return parameters

    def whole(self) -> Callable[..., Any]:
        """The model's own `forward`, with every weight in memory."""
        return partial(self._call, self.parameters())

    @torch.enable_grad()
    def head_gradient(self, states: Tensor, loss: Loss, what: str) -> Tensor:
        """The gradient of the summed `loss` at the last block's output."""
        gradient = torch.empty_like(states)
        for row in progress(range(len(states)), what):
            for span in spans(states.shape[1]):
                leaf = states[row, span].clone().requires_grad_()
                value = loss(self.logits(leaf), row, span)
                gradient[row, span] = torch.autograd.grad(value, leaf)[0]
        return gradient

    @torch.enable_grad()
    def retreat(self, index: int, entering: Tensor, gradient: Tensor) -> None:
        """Pass `gradient` back through one block, in place, running it again on `entering`."""
        run = self.block(index)
        for batch in batches(*entering.shape[:2]):
            leaf = entering[batch].clone().requires_grad_()
            gradient[batch] = torch.autograd.grad(run(leaf), leaf, gradient[batch])[0]

    def _call(self, parameters: dict[str, Tensor], ids: Tensor, **kwargs: Any) -> Any:
        with fast_products(self.precision), quantizing(self.model, self._inputs):
            return functional_call(self.model, parameters, (ids,), kwargs, tie_weights=False)

    def _around_blocks(self, ids: Tensor, stand_in: Callable[..., Tensor]) -> Any:
        outer = self._outer  # first: fetching may itself run the model, to round a weight
        with self._replaced(stand_in):
            return self._call(outer, ids, use_cache=False)

    @contextlib.contextmanager
    def _replaced(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        for index, block in enumerate(self.blocks):
            vars(block)["forward"] = partial(stand_in, index)
        try:
            yield
        finally:
            for block in self.blocks:
                del vars(block)["forward"]
