"""Learn on every device at once: a student on each, in a thread of its own, under torch's DDP."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pipeline.engine.student import Student

T = TypeVar("T")
Hook = Callable[[DistributedDataParallel], object]  # attaches a way to exchange gradients


class Replicas:
    """The `students` start alike, and stay alike, since they take the same steps."""

    def __init__(self, students: Sequence[Student], hook: Hook | None) -> None:
        self.students, store = students, dist.HashStore()

        def shared(rank: int) -> Callable[..., torch.Tensor]:
            student = students[rank]
            if len(students) == 1:
                return student.module
            group = _group(store, rank, len(students), student.placement.device)
            ddp = DistributedDataParallel(
                student.module, process_group=group, broadcast_buffers=False, init_sync=False
            )
            if hook:
                hook(ddp)
            return ddp

        self._shared = self._on_each(shared)

    def learn(self, batches: Sequence[Any], rate: float) -> float:
        """One step, on a share of the batches each. Returns the KL before it."""

        def step(rank: int) -> float:
            own = batches[rank :: len(self.students)]
            return self.students[rank].learn(own, rate, self._shared[rank])

        return statistics.fmean(self._on_each(step))

    def _on_each(self, work: Callable[[int], T]) -> list[T]:
        if len(self.students) == 1:
            return [work(0)]
        pool = ThreadPoolExecutor(len(self.students))
        started = [pool.submit(copy_context().run, work, n) for n in range(len(self.students))]
        pool.shutdown(wait=False)
        for finished in wait(started, return_when=FIRST_EXCEPTION).done:
            finished.result()  # the others would wait for one that has failed
        return [each.result() for each in started]


def _group(store: dist.Store, rank: int, size: int, device: torch.device) -> dist.ProcessGroup:
    """`init_process_group` gives a process one rank, and here each thread has its own."""
    types, group = dist.ProcessGroup.BackendType, dist.ProcessGroup(store, rank, size)
    backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
    if device.type == "cuda":
        kind, options = types.NCCL, backend.Options()
    else:
        kind, options = types.GLOO, backend._Options()
        options._devices = [backend.create_device(hostname="127.0.0.1")]
    group._register_backend(torch.device(device.type), kind, backend(store, rank, size, options))
    group._set_default_backend(kind)
    return group
