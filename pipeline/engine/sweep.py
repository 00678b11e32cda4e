"""Run a model's own `forward` over many batches, with one block's weights loaded at a time.

Each batch runs in a greenlet, which waits whenever it reaches a block. The sweep takes the earliest
block that some batch waits at, loads it, and runs it for those batches. Nothing is recorded and
replayed, so a block gets just what the model hands it, be that inputs of its own or shared state.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from pipeline.models.layers import Block
from pipeline.models.network import Network, spans
from pipeline.models.taps import Tap, Visit
from pipeline.models.tasks import Predictions
from pipeline.support.console import progress

_ACTIVATIONS_PER_STATE = 12  # bytes at the peak of a block's run, for each byte of its input
_PADDED_COPIES = 4


@dataclass
class _Call:
    """A block's `forward`, and the arguments with which a batch is about to call it."""

    block: int
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Sweep:
    """Yields each block while it is loaded and batches wait at it. `run` passes them through it.

    `visit` sees the products of the layers outside the blocks, the head's among them.
    """

    def __init__(
        self, network: Network, batches: Sequence[Any], what: str, visit: Visit | None = None
    ) -> None:
        self.network, self._batches, self._what = network, batches, what
        self._taps = [visit and Tap(network, number, visit) for number in range(len(batches))]
        self._waiting: dict[int, _Call] = {}  # by batch
        self._current: list[int] = []  # the batches at the block that was yielded
        self._outputs: list[Any] | None = None
        self._finished: dict[int, Predictions] = {}

    def __iter__(self) -> Iterator[Block]:
        network, blocks = self.network, self.network.model.blocks
        threads = [greenlet(partial(network.predict, batch)) for batch in self._batches]
        pauses = {block.name: partial(_pause, index) for index, block in enumerate(blocks)}
        with network.intercepted(pauses), contextlib.ExitStack() as clean_up:
            for number, thread in enumerate(threads):
                clean_up.callback(thread.throw)  # unwinds a batch if the sweep is left early
                self._resume(number, thread)
            ticks = iter(progress(blocks, self._what))
            while self._waiting:
                next(ticks, None)
                index = min(call.block for call in self._waiting.values())
                self._current = sorted(k for k, c in self._waiting.items() if c.block == index)
                self._outputs = None
                network.hold(blocks[index])
                yield blocks[index]
                outputs = self._outputs or self.run()
                for number in self._current:
                    self._resume(number, threads[number], outputs.pop(0))
                network.placement.tidy()
            list(ticks)
            network.let_go()

    def run(self, visit: Visit | None = None) -> list[Any]:
        """The current block's outputs. It may be run again, and the last outputs are passed on."""
        return list(self.run_each(visit))

    @torch.no_grad()
    def run_each(self, visit: Visit | None = None) -> Iterator[Any]:
        """Those outputs, each as soon as its batch has run."""
        self._outputs, outputs = None, []
        for place in range(len(self._current)):
            outputs.append(self._spilled(self._run_one(place, visit)))
            yield outputs[-1]
        self._outputs = outputs

    def forget_outputs(self) -> None:
        """After the block's weights have changed."""
        self._outputs = None

    def _run_one(self, place: int, visit: Visit | None = None) -> Any:
        """The current block's output for one of the batches at it."""
        call = self._waiting[number := self._current[place]]
        args = tree_map_only(Tensor, Tensor.clone, call.args)  # a block may work in place
        with self.network.running(visit and Tap(self.network, number, visit)):
            return call.forward(*args, **call.kwargs)

    def device_bytes(self) -> int:
        """About what the network and the batches take of a GPU while the current block is run."""
        calls = list(self._waiting.values())
        given = [x for c in calls for x in tree_leaves((c.args, c.kwargs)) if isinstance(x, Tensor)]
        # Experts that run at once are padded to the busiest one's tokens, which may be all.
        experts = max(map(len, self.network.loaded.values()), default=1) - 1
        activations = _ACTIVATIONS_PER_STATE + _PADDED_COPIES * experts
        # A block's outputs stand beside its inputs, and one batch's activations beside both.
        states = sum(x.nbytes for x in given) * (2 + activations / max(len(calls), 1))
        return self.network.held_bytes() + round(states)

    def finish(self) -> list[Predictions]:
        """Each batch's predictions. A sweep that has not been iterated over is run to its end."""
        if not self._finished:
            list(self)
        return [self._finished[number] for number in range(len(self._batches))]

    @torch.no_grad()
    def _resume(self, number: int, thread: greenlet, *output: Any) -> None:
        """Greenlets share torch's modes, so these are entered here and not inside a batch."""
        self._waiting.pop(number, None)
        with self.network.running(tap := self._taps[number]):
            reached = thread.switch(*output)
        if not thread.dead:
            self._waiting[number] = reached
            self._spilled(reached.args)
            return
        predictions = reached[0]
        self._finished[number] = Predictions(
            **tree_map_only(Tensor, lambda x: self._spilled(x.cpu()), vars(predictions))
        )
        if tap and self.network.model.tail:  # the pass ended before the head's product
            for span in spans(len(predictions.values)):
                tap.visit(tap.product(self.network.model.head, predictions.values[span]))

    def _spilled(self, values: Any) -> Any:
        """What waiting batches hold adds up, so a streamed run moves it into mapped files."""
        for value in tree_leaves(values):
            if isinstance(value, Tensor):
                self.network.placement.spill(value)
        return values


def watch(network: Network, batches: Sequence[Any], what: str, visit: Visit) -> None:
    """Show `visit` every product."""
    sweep = Sweep(network, batches, what, visit)
    for _ in sweep:
        sweep.run(visit)


def _pause(block: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scheduler = getcurrent().parent
    assert scheduler is not None
    return scheduler.switch(_Call(block, forward, args, kwargs))


Direction = Callable[[Tensor, slice], Tensor]  # from logits and their span, the gradient at them


@torch.enable_grad()
def backward(
    network: Network,
    batch: Any,
    number: int,
    visit: Visit,
    direction: Direction,
    loss: Callable[[Any, Any], Tensor] | None = None,
    keeps: bool = False,
) -> Predictions:
    """A forward and a backward pass over one batch. `visit` sees each product and its gradient.

    A `loss(output, batch)` takes the place of `direction`. A caller with room to spare `keeps` the
    activations, so that no block runs twice.
    """
    tap, model = Tap(network, number, visit, backward=True), network.model
    keeps = keeps and network.fits_whole
    with loading_blocks(network, None if keeps else tap), network.running(tap):
        predictions, output = network.predict(batch)
    values = predictions.values
    if not values.requires_grad:
        return predictions
    if loss:
        (loss(output, batch).mean() * len(values)).backward()
        return predictions
    leaf = values.detach().requires_grad_()
    for span in spans(len(leaf)):
        with network.running(tap if model.tail else None):
            logits = network.logits(leaf[span])
        logits.backward(direction(logits.detach(), span))
    if leaf.grad is not None:
        values.backward(leaf.grad)
    return predictions


def loading_blocks(network: Network, tap: Tap | None = None) -> Any:
    """A context in which `forward` runs through, uninterrupted.

    Where the whole model may not be held, each block is loaded as it is reached. A block keeps
    nothing for a backward pass, which runs it again: its activations would outweigh its weights.
    """
    if network.fits_whole:
        network.hold_all()
        if tap is None:
            return contextlib.nullcontext()

    def run(block: Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def loaded() -> Any:
            network.hold(block)
            network.placement.tidy()
            return forward(*args, **kwargs)

        modes = (contextlib.nullcontext(), network.running(tap))  # of the first run and the second
        return checkpoint(
            loaded, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: modes
        )

    return network.intercepted({block.name: partial(run, block) for block in network.model.blocks})
