"""The files that earlier versions wrote."""

from pathlib import Path

from torch import nn

SAMPLES = Path(__file__).parents[1] / "samples/v1"


def skeleton():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(7)))
