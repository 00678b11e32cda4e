"""The collectives of one step: every tensor's requests of a round travel together."""

from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Parts = tuple[Tensor, ...]
T = TypeVar("T")

# Sums of up to this size over all ranks ride in a round's gather, which saves a round trip.
_RIDING_BYTES = 2**15


class Wire:
    def __init__(self, group: Any, timeout_s: float | None) -> None:
        self.group, self.timeout_s = group, timeout_s
        own = group or dist.group.WORLD
        assert own, "DDP has a process group"
        self.rank, self.ranks = own.rank(), own.size()
        self.sent_bytes = 0  # all that this rank has handed to a collective

    def run(self, exchanges: Sequence[Generator[Tensor | Parts, Any, T]], varies: bool) -> list[T]:
        """Drive the exchanges to their ends. `varies`: packets may differ in size by rank."""
        results: dict[int, T] = {}
        answers: dict[int, Any] = dict.fromkeys(range(len(exchanges)))
        while answers:
            summed, gathered = {}, {}
            for index in sorted(answers):
                try:
                    request = exchanges[index].send(answers[index])
                except StopIteration as stop:
                    results[index] = stop.value
                    continue
                if isinstance(request, Tensor):
                    summed[index] = request
                else:
                    gathered[index] = request
            answers = self._round(summed, gathered, varies)
        return [results[index] for index in range(len(exchanges))]

    def _round(
        self, summed: Mapping[int, Tensor], gathered: Mapping[int, Parts], varies: bool
    ) -> dict[int, Any]:
        tensors, packets = [*summed.values()], [*gathered.values()]
        if packets and 0 < self.ranks * sum(x.nbytes for x in tensors) <= _RIDING_BYTES:
            *found, riders = self.gather([*packets, (_joined(tensors),)], varies)
            means = _split(torch.stack([flat for (flat,) in riders]).mean(0), tensors)
        else:
            means, found = self.means(tensors), self.gather(packets, varies)
        return dict(zip([*summed, *gathered], [*means, *found], strict=True))

    def means(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In float32, where a sum of fp16 values neither overflows nor a mean underflows."""
        if not tensors:  # on every rank alike, so nobody waits for the call
            return []
        flat = _joined(tensors)
        self._call(dist.all_reduce, flat)
        return _split(flat.div_(self.ranks), tensors)

    def gather(self, packets: Sequence[Parts], varies: bool) -> list[list[Parts]]:
        """For each packet of flat parts, every rank's. This rank's own is the same object."""
        parts = [part for packet in packets for part in packet]
        if not parts:
            return []
        lengths = [[part.nbytes for part in parts]] * self.ranks
        if varies:
            own = torch.tensor(lengths[0], device=parts[0].device)
            lengths = [row.tolist() for row in self._everyones(own)]
        room = max(1, *map(sum, lengths)) - sum(lengths[self.rank])
        padding = parts[0].new_zeros(room, dtype=torch.uint8)
        flat = torch.cat([*(part.view(torch.uint8) for part in parts if len(part)), padding])
        everyone: list[Sequence[Parts]] = [packets] * self.ranks
        for rank, theirs in enumerate(self._everyones(flat)):
            if rank != self.rank:
                pieces = iter(theirs[: sum(lengths[rank])].split(lengths[rank]))
                everyone[rank] = [tuple(_as(next(pieces), x) for x in p) for p in packets]
        return [list(found) for found in zip(*everyone, strict=True)]

    def agree(self, tensor: Tensor) -> Tensor:
        """The first rank's value."""
        self._call(dist.broadcast, tensor, group_src=0)
        return tensor

    def _everyones(self, tensor: Tensor) -> list[Tensor]:
        found = [torch.empty_like(tensor) for _ in range(self.ranks)]
        self._call(dist.all_gather, found, tensor)
        return found

    def _call(self, collective: Callable[..., Any], *tensors: Any, **options: Any) -> None:
        self.sent_bytes += tensors[-1].nbytes
        limit = [] if self.timeout_s is None else [timedelta(seconds=self.timeout_s)]
        try:
            collective(*tensors, group=self.group, async_op=True, **options).wait(*limit)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} could not exchange gradients: another rank has died or stalled "
                f"({str(error)[:200]}). Restart the job from its last checkpoint."
            ) from None


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, like, strict=True)]


def _as(raw: Tensor, like: Tensor) -> Tensor:
    """Bytes as the type of `like`, copied if they are not aligned for it."""
    if not raw.numel():
        return like.new_empty(0)
    return (raw.clone() if raw.storage_offset() % like.itemsize else raw).view(like.dtype)
