"""Run any decoder-only transformer a block at a time, on weights fetched as they are needed.

Nothing here knows an architecture. What happens before the first block, what each block is
passed, and what happens after the last are all found by running the model's own `forward` with
its blocks replaced by stand-ins.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from pipeline import memory
from pipeline.algorithms import devices
from pipeline.console import log, progress
from pipeline.errors import UserError
from pipeline.models.products import Precision, fast_products
from pipeline.models.subject import Inputs, quantizing
from pipeline.resume import forget_progress, resumable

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

    "States" are the residual stream, float32 [rows, length, width]. They stay on the CPU, and a
    GPU is lent one block and one batch at a time.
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
        self.device = devices.current.passes if fetch else devices.CPU
        self._calls: dict[int, list[tuple[tuple[Any, ...], dict[str, Any]]]] = {}  # by length

    @cached_property
    def _outer(self) -> dict[str, Tensor]:
        return self._placed(self._fetch(None), self.model)

    def _placed(self, parameters: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
        if self.device == devices.CPU:
            return parameters
        return {
            k: v.to(self.device) for k, v in (dict(module.named_buffers()) | parameters).items()
        }

    def enter(self, ids: Tensor) -> Tensor:
        """The states that go into the first block, for `ids` [rows, length]."""
        entering, calls = [], []

        def record(index: int, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if index == 0:
                entering.append(states.float().cpu())
            if index == len(self.blocks) - 1:
                raise _Stop
            return states

        # One row at a time, so that the recorded masks broadcast over any batch.
        for number, row in enumerate(ids):
            calls.clear()
            with contextlib.suppress(_Stop):
                self._around_blocks(row[None], record)
            if not number:
                found = memory.empty(*ids.shape, entering[0].shape[2])
            found[number] = entering.pop()[0]
        self._calls[ids.shape[1]] = calls
        return found

    def like(self, other: "Network") -> "Network":
        """Take over what `enter` has learned in another network of the same model."""
        self._calls = other._calls
        return self

    def block(self, index: int) -> Callable[[Tensor], Tensor]:
        """Fetch a block and return it as a function of states. `enter` must have run."""
        prefix = f"{self.prefix}.{index}."
        parameters = {k.removeprefix(prefix): v for k, v in self._fetch(index).items()}
        parameters = self._placed(parameters, self.blocks[index])

        def run(states: Tensor) -> Tensor:
            args, kwargs = self._calls[states.shape[1]][index]
            given = (states.to(self.device), *args)
            with (
                fast_products(self.precision, self.device),
                quantizing(self.model, self._inputs, prefix),
            ):
                return functional_call(self.blocks[index], parameters, given, kwargs).float().cpu()

        return run

    @torch.no_grad()
    def advance(self, index: int, states: Tensor) -> None:
        """Pass `states` through one block, in place."""
        run = self.block(index)
        for batch in batches(*states.shape[:2]):
            states[batch] = run(states[batch])

    @torch.no_grad()
    def final_states(
        self,
        ids: Tensor,
        what: str,
        entering: list[Tensor] | None = None,
        folder: Path | None = None,
    ) -> Tensor:
        """The last block's output. `entering` collects each block's input.

        With a `folder` for its progress, a killed pass carries on from its block.
        """
        states, blocks = self.enter(ids), range(len(self.blocks))
        if folder:
            state = resumable(
                folder, what, blocks, lambda: {"x": states}, lambda i, s: self.advance(i, s["x"])
            )
            forget_progress(folder)
            return state["x"]
        for index in progress(blocks, what):
            if entering is not None:
                entering.append(memory.floats(states, cold=True))
            self.advance(index, states)
        return states

    def logits(self, states: Tensor) -> Tensor:
        """Float32 [tokens, vocab] from the last block's output [tokens, width]."""
        ids = torch.zeros(1, len(states), dtype=torch.long)
        last = states[None].to(self.device)
        return self._around_blocks(ids, lambda *_, **__: last).logits[0].float().cpu()

    def head_inputs(self, states: Tensor) -> Tensor:
        """What the head multiplies, [tokens, width]. No logits are made."""
        seen = []

        def stop(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0][0].cpu())
            raise _Stop

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(stop), contextlib.suppress(_Stop):
            self.logits(states)
        return seen[0]

    def parameters(self) -> dict[str, Tensor]:
        """Every weight at once, on the CPU. Empty if the model holds its own."""
        parameters = dict(self._outer if self.device == devices.CPU else self._fetch(None))
        for index in range(len(self.blocks)):
            parameters |= self._fetch(index)
        return parameters

    def whole(self) -> Callable[..., Any]:
        """The model's own `forward`, with every weight in memory: the GPU's, if they fit."""
        parameters = self.parameters()
        if not devices.holds(self.device, sum(tensor.nbytes for tensor in parameters.values())):
            log.warning("The whole model does not fit the GPU, so it writes text on the CPU.")
            return partial(self._call, parameters, devices.CPU)
        return partial(self._call, self._placed(parameters, self.model), self.device)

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

    def _call(
        self, parameters: dict[str, Tensor], device: torch.device, ids: Tensor, **kwargs: Any
    ) -> Any:
        with fast_products(self.precision, device), quantizing(self.model, self._inputs):
            given = (ids.to(device),)
            return functional_call(self.model, parameters, given, kwargs, tie_weights=False)

    def _around_blocks(self, ids: Tensor, stand_in: Callable[..., Tensor]) -> Any:
        outer = self._outer  # first: fetching may itself run the model, to round a weight
        with self._replaced(stand_in):
            return self._call(outer, self.device, ids, use_cache=False)

    @contextlib.contextmanager
    def _replaced(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        for index, block in enumerate(self.blocks):
            vars(block)["forward"] = partial(stand_in, index)
        try:
            yield
        finally:
            for block in self.blocks:
                del vars(block)["forward"]
