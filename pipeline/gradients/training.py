"""Train a workload on one rank, and start the ranks."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn.parallel import DistributedDataParallel

from pipeline.algorithms.linalg import using_threads
from pipeline.gradients.statistics import Statistics
from pipeline.gradients.workloads import Exercise
from pipeline.support.machine import cores

Curve = list[dict[str, float]]
Hook = Callable[[DistributedDataParallel], Statistics | None]


def train(make: Callable[[], Exercise], hook: Hook, steps: int, seed: int, points: int) -> Curve:
    """`points` measurements along the way. Their `train_seconds` leave validation out."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        work = make()
    # One bucket: under Gloo, torch's own PowerSGD hook deadlocks on several.
    model = DistributedDataParallel(work.model, bucket_cap_mb=1000)
    statistics, optimizer = hook(model), work.optimizer(model.parameters())
    # A short rise, then a straight fall.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    curve, seconds, (inputs, labels) = [], 0.0, work.train
    for step in range(1, steps + 1):
        started = time.perf_counter()
        batch = torch.randint(len(inputs), (work.batch,), generator=generator)
        optimizer.zero_grad()
        loss = work.loss(model(inputs[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
        seconds += time.perf_counter() - started
        if step * points // steps > (step - 1) * points // steps:
            point = {"step": step, "train_seconds": seconds, "loss": loss.item()}
            curve.append(point | work.validate() | (statistics.summary() if statistics else {}))
    return curve


def on_ranks(ranks: int, work: Callable[..., None], *arguments: Any) -> None:
    """Run `work` in a Gloo group: the one that `torchrun` describes, or new local processes."""
    if "RANK" in os.environ:
        _rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", work, arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        meeting = (Path(folder) / "meeting").as_uri()
        torch.multiprocessing.spawn(_rank, (ranks, meeting, work, arguments), ranks)


def _rank(rank: int, ranks: int, meeting: str, work: Callable[..., None], arguments: Any) -> None:
    dist.init_process_group("gloo", meeting, rank=rank, world_size=ranks)
    try:
        with using_threads(max(1, cores() // ranks)):
            work(*arguments)
    finally:
        dist.destroy_process_group()
