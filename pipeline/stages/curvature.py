"""The backward pass, cached apart from the table because it serves every target and scheme."""

from pathlib import Path

import torch
from torch import Tensor

from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import digest
from pipeline.models.fisher import block_factors, head_factors, table_gradient
from pipeline.models.layers import Layer
from pipeline.quant.linalg import gram
from pipeline.quant.rounding import typical
from pipeline.stages import calibrate
from pipeline.stages.resume import block_file, forget_progress, resumable
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, load_tensors, save_tensors

VERSION = 1
_WEIGHTED_SHARE = 0.5


def key(run: Run) -> str:
    return digest(VERSION, calibrate.key(run), run.config.seed)


class Curvature:
    """Reads both passes' results, a layer at a time."""

    def __init__(self, run: Run) -> None:
        self._forward = calibrate.execute(run)
        self._backward = run.store.build("curvature", key(run), lambda path: _measure(run, path))
        self.statistics = calibrate.statistics(run)

    def plain(self, layer: Layer) -> Tensor:
        """The mean of x xᵀ over the fit split."""
        owner = self.statistics[layer.name]["hessian"]
        return load_tensor(block_file(self._forward, layer.block), owner)

    def rows(self, layer: Layer) -> Tensor:
        return self._factor(layer, "rows")

    def inputs(self, layer: Layer) -> Tensor:
        """The Fisher's input side. A tied table has two, as head and as embedding."""
        parts = ["inputs"] * bool(layer.product) + ["lookups"] * layer.lookup
        return torch.stack([self._factor(layer, part) for part in parts]).sum(0)

    def hessian(self, layer: Layer) -> Tensor:
        """What rounding minimizes.

        The Fisher's side is the right one but rests on few tokens, so it is mixed with the plain
        Hessian of them all, brought to the same scale.
        """
        inputs = self.inputs(layer)
        if not layer.product:
            return inputs
        weighted, plain = self._factor(layer, "inputs"), self.plain(layer)
        plain = plain * (typical(weighted.diagonal()) / typical(plain.diagonal()))
        return inputs + (1 - _WEIGHTED_SHARE) * (plain - weighted)

    def _factor(self, layer: Layer, part: str) -> Tensor:
        return load_tensor(block_file(self._backward, layer.block), f"{layer.name}/{part}")


def _measure(run: Run, folder: Path) -> None:
    source, network = run.source, run.source.network(precision=run.precision)
    forward = calibrate.execute(run)
    ids = load_tensor(forward / calibrate.TOKENS, "fit")[: run.config.data.gradient_samples]
    log.info(f"sensitivity: a backward pass over {ids.numel():,} tokens")
    with torch.no_grad():
        network.enter(ids[:1])

    def states(block: int | None) -> Tensor:
        return load_tensor(block_file(forward, block), calibrate.STATES)

    def save(block: int | None, factors: dict[str, Tensor]) -> None:
        for name, factor in factors.items():
            if not factor.isfinite().all():
                raise UserError(
                    f"The gradient at {name.split('/')[0]} holds inf or NaN. Check that the "
                    "original model generates text, or try calibrate.precision=fp32."
                )
        save_tensors(block_file(folder, block), factors)

    def start() -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(run.config.seed)
        factors, gradient = head_factors(source, network, states(None), generator)
        save(None, factors)
        return {"gradient": gradient}

    def step(block: int, state: dict[str, Tensor]) -> None:
        layers = source.layers_in(block)
        save(block, block_factors(network, layers, block, states(block), state["gradient"]))

    state = resumable(folder, "sensitivity", range(source.depth)[::-1], start, step)
    lookups = gram(table_gradient(source, network, ids, state["gradient"])) / ids.numel()
    ends = load_tensors(block_file(folder, None))
    save(None, ends | {f"{source.embedding.name}/lookups": lookups})
    forget_progress(folder)
