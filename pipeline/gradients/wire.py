"""The collectives of one step: every tensor's requests of a round travel together."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.gradients.base import Exchange

Parts = tuple[Tensor, ...]


class Wire:
    def __init__(self, group: Any, timeout_s: float | None) -> None:
        self.group, self.timeout_s = group, timeout_s
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self.sent_bytes = 0  # all that this rank has handed to a collective

    def run(self, exchanges: Sequence[Exchange], varies: bool) -> list[tuple[Tensor, Tensor]]:
        """Drive the exchanges to their ends. `varies`: packets may differ in size by rank."""
        results: dict[int, tuple[Tensor, Tensor]] = {}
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
            answers = dict(zip(summed, self.means([*summed.values()]), strict=True))
            answers |= zip(gathered, self.gather([*gathered.values()], varies), strict=True)
        return [results[index] for index in range(len(exchanges))]

    def means(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In float32, where a sum of fp16 values neither overflows nor a mean underflows."""
        if not tensors:  # on every rank alike, so nobody waits for the call
            return []
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        self._call(dist.all_reduce, flat)
        pieces = flat.div_(self.ranks).split([tensor.numel() for tensor in tensors])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]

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
        everyone: list[list[Parts]] = [[] for _ in packets]
        for rank, theirs in enumerate(self._everyones(flat)):
            pieces = iter(theirs[: sum(lengths[rank])].split(lengths[rank]))
            for packet, found in zip(packets, everyone, strict=True):
                mine = rank == self.rank
                found.append(packet if mine else tuple(_as(next(pieces), x) for x in packet))
        return everyone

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


def _as(raw: Tensor, like: Tensor) -> Tensor:
    """Bytes as the type of `like`. They are copied, as they may not be aligned for it."""
    return raw.clone().view(like.dtype) if len(raw) else like.new_empty(0)
