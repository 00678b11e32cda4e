"""Before any work: does the sweep compute what the stock model does?"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.engine.sweep import Sweep, loading_blocks
from pipeline.models import tasks
from pipeline.models.batches import shows_pictures
from pipeline.models.layers import Block
from pipeline.models.model import Model, Tail
from pipeline.models.network import Network, spans
from pipeline.models.taps import Product, Tap
from pipeline.support.console import log, silenced
from pipeline.support.errors import UserError, gist, out_of_memory
from pipeline.support.placement import Placement

_TOLERANCE = 1e-3  # of the median prediction, since a tie may send one token to another expert


@torch.no_grad()
def verified(
    model: Model, placement: Placement, batches: Sequence[Any], with_tail: bool = True
) -> Model:
    """The model as it runs: with its blocks in their order and, if its head can run alone, a tail.

    One that cannot be run a block at a time has no blocks, and so is held whole.
    """
    if not model.blocks:
        return model
    network, order, bodies = Network(model, placement), list[Block](), dict[str, Any]()

    def reach(block: Block, module: nn.Module, args: Any) -> None:
        order.append(block)

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        bodies.setdefault(name, output)

    for block in model.blocks:
        network.module.get_submodule(block.name).register_forward_pre_hook(partial(reach, block))
    for name in _bodies(model):
        network.module.get_submodule(name).register_forward_hook(partial(record, name))
    with loading_blocks(network), network.running():
        expected = [network.predict(batches[0])[0].values.cpu()]
        first_order, first_bodies = list(order), dict(bodies)
        expected += [_predicted(network, batch) for batch in batches[1:]]
    del network
    if stock := _stock(model, placement):
        expected = [tasks.predict(stock, model.task, batch)[0].values for batch in batches]
        del stock
    if not all(values.amax(-1).isfinite().all() for values in expected):
        refuse_damage(model, placement, batches[0])

    # Blocks that these batches did not reach, as a vision tower's, feed those that they did.
    reached = {block.name for block in first_order}
    blocks = [block for block in model.blocks if block.name not in reached] + first_order
    ways = []
    if len(reached) == len(first_order):  # each runs once
        if with_tail and first_bodies:
            tail = Tail(batches[0], tree_map_only(Tensor, Tensor.cpu, first_bodies))
            ways.append(model.running_as(blocks, tail))
        ways.append(model.running_as(blocks))
    for way in ways:
        if _agrees(way, placement, batches, expected):
            return way
    whole = model.running_as([])
    if model.checkpoint and not _agrees(whole, placement, batches, expected):
        raise UserError(
            f"As read here, {model.name} does not compute what it does in transformers. Load it "
            "with `from_pretrained`, and pass it to `pipeline.compress`."
        )
    return whole


def _predicted(network: Network, batch: Any) -> Tensor:
    try:
        return network.predict(batch)[0].values.cpu()
    except (RuntimeError, ValueError) as error:
        if out_of_memory(error) or not shows_pictures(batch):
            raise
        raise UserError(
            f"{network.model.name} cannot run a row with pictures ({gist(error)}). Check "
            "data.processor, and that the processor in its folder is its own."
        ) from None


def _bodies(model: Model) -> list[str]:
    """The modules that hold blocks and not the head."""
    head = next((layer.head for layer in model.layers if layer.head), None)
    if head is None or model.task.needs_answers:  # whose labels would not fit other logits
        return []
    parts = [block.name.split(".") for block in model.blocks]
    holders = {".".join(names[:depth]) for names in parts for depth in range(1, len(names) - 1)}
    return sorted(name for name in holders if not head.startswith(f"{name}."))


def _stock(model: Model, placement: Placement) -> nn.Module | None:
    """A model that is streamed, or not in float safetensors, is checked against its `forward`."""
    if placement.streamed or not (model.checkpoint and model.checkpoint.plain):
        return None
    with silenced(), torch.random.fork_rng(devices=[]):
        return type(model.module).from_pretrained(model.checkpoint.folder, dtype=torch.float32)


def _agrees(
    model: Model, placement: Placement, batches: Sequence[Any], expected: Sequence[Tensor]
) -> bool:
    network = Network(model, placement)
    try:
        predictions = Sweep(network, batches, "checking the model").finish()
        with network.running():
            logits = [
                network.logits(p.values[s]).cpu() for p in predictions for s in spans(len(p.values))
            ]
        ours, theirs = torch.cat(logits).nan_to_num(torch.nan, 0, 0), torch.cat(list(expected))
        theirs = theirs.nan_to_num(0, 0, 0)
        return bool(((ours - theirs).norm(dim=1) - _TOLERANCE * theirs.norm(dim=1)).median() <= 0)
    except (RuntimeError, TypeError, ValueError, AttributeError, AssertionError) as error:
        if out_of_memory(error):
            raise
        log.debug(f"checking the model: {gist(error)}")
        return False


@torch.no_grad()
def refuse_damage(model: Model, placement: Placement, batch: Any) -> NoReturn:
    """For a model whose output is not finite: name the first layer that is handed inf or NaN."""
    remedy = "Check the data, and that the original model works."

    def visit(product: Product) -> None:
        if not product.input.isfinite().all():
            raise UserError(f"The input of {product.layer.name} holds inf or NaN. {remedy}")

    network = Network(model, placement)
    with loading_blocks(network), network.running(Tap(network, 0, visit)):
        network.predict(batch)
    raise UserError(f"The model's output holds inf or NaN. {remedy}")
