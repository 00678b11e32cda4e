"""The points that `dvc plots` draws."""

from collections.abc import Sequence
from typing import Any

from pipeline.report.findings import Findings


def sizes(sizes: Sequence[Findings]) -> list[dict[str, float]]:
    """Each file that was written, as it was measured."""
    return [{"megabytes": own.metrics["bytes"] / 1e6, "kl": own.metrics["kl"]} for own in sizes]


def blocks(sizes: Sequence[Findings]) -> list[dict[str, Any]]:
    """Of the first size. The layers outside the blocks count as block -1."""
    layers = sizes[0].layers
    sums = layers.groupby(layers.block.fillna(-1))[["bytes", "parameters"]].sum()
    bits = 8 * sums.bytes / sums.parameters
    return [{"block": int(block), "bits": float(value)} for block, value in bits.items()]
