"""The backward pass, cached apart from the table because it serves every target and scheme."""

from pathlib import Path

import torch
from torch import Tensor

from pipeline.algorithms.linalg import gram
from pipeline.console import log
from pipeline.errors import UserError
from pipeline.files import digest
from pipeline.models.curvature import Curvature
from pipeline.models.fisher import block_factors, head_factors, table_gradient
from pipeline.models.layers import Layer
from pipeline.models.source import Source
from pipeline.resume import block_file, forget_progress, resumable
from pipeline.stages import calibrate
from pipeline.stages.run import Run
from pipeline.tensorfiles import find_tensor, load_tensor, load_tensors, save_tensors

VERSION = 2
_HEAD_CLUSTERS = 96
_CLUSTER_ROWS = 128  # the fewest that a cluster should have


def key(run: Run) -> str:
    return digest(VERSION, calibrate.key(run), run.config.seed)


def head_clusters(rows: int) -> int:
    return min(_HEAD_CLUSTERS, 1 + rows // _CLUSTER_ROWS)


def measured(run: Run) -> Curvature:
    """Reads both passes' results, a factor at a time."""
    forward = backward = calibrate.execute(run)  # a model that is held whole makes both at once
    if isinstance(source := run.source, Source):
        backward = run.store.build("curvature", key(run), lambda path: _measure(run, source, path))
    statistics = calibrate.statistics(run)

    def read(layer: Layer, part: str) -> Tensor | None:
        if part == "plain":
            return load_tensor(block_file(forward, layer.block), statistics[layer.name]["hessian"])
        return find_tensor(block_file(backward, layer.block), f"{layer.name}/{part}")

    return Curvature(read)


def _measure(run: Run, source: Source, folder: Path) -> None:
    network = source.network(precision=run.precision)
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
        clusters = head_clusters(source.head.rows)
        factors, gradient = head_factors(source, network, ids, states(None), clusters, generator)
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
