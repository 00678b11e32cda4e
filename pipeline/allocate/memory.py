"""The memories that a runtime has to fit in, and how to start it so that it does."""

import math
from dataclasses import dataclass, replace

from pipeline.allocate.plan import Assignment
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError
from pipeline.targets.base import Target
from pipeline.targets.serving import FLOAT_CACHE, Footprints, MemoryModel, Offload, Serving

_BUFFER_SHARE = 0.05  # of what the program leaves, past which prompts run in smaller batches
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class MemoryBudget:
    context: int = 0  # tokens
    caches: tuple[str, ...] = (FLOAT_CACHE,)  # the types to choose from, the finest first
    setting: str = ""  # as the user wrote it
    device_bytes: int | None = None
    host_bytes: int | None = None  # if the device is a card
    # The host takes a share only so that the file reaches this size. None: whatever its size.
    spill_bytes: int | None = None

    @property
    def is_one_limit(self) -> bool:
        """Whether one memory holds it all, as where a processor runs the model."""
        return bool(self.device_bytes and not self.host_bytes)

    def serving(self, target: Target, schemes: Assignment, cache: str) -> Serving:
        """The fastest way that fits, or else the one that comes nearest."""
        memory = target.memory(schemes)
        ways = self._ways(target, cache, self._batch(target, memory))
        ways += self._ways(target, cache, target.batches[-1])
        fitting = (way for way in ways if not self._excess(memory(way)))
        return next(fitting, None) or min(ways, key=lambda way: self._excess(memory(way)))

    def fits(self, target: Target, schemes: Assignment, cache: str, spills: bool = True) -> bool:
        """At the usual batch. Unless it `spills`, all blocks are on the device."""
        memory = target.memory(schemes)
        ways = self._ways(target, cache, self._batch(target, memory))
        return any(
            not self._excess(memory(way)) for way in ways if spills or not any(way.offload or ())
        )

    def lacking(self, target: Target, schemes: Assignment, cache: str) -> int:
        """The bytes that the memories are short of."""
        return self._excess(target.memory(schemes)(self.serving(target, schemes, cache)))

    def usual(self, target: Target, schemes: Assignment, cache: str) -> Footprints:
        """With all blocks on the device, at the batch that the room is reckoned for."""
        memory = target.memory(schemes)
        return memory(self._way(cache, self._batch(target, memory)))

    def room(self, target: Target, smallest: Assignment, cache: str) -> int:
        """The bytes that the file may have: exactly in one memory, and at most in two."""
        return target.file_bytes(smallest) + self._spare(self.usual(target, smallest, cache))

    def most_room(self, target: Target, smallest: Assignment) -> int:
        """No file is larger, with any cache and any batch."""
        least = target.memory(smallest)(self._way(self.caches[-1], target.batches[-1]))
        return target.file_bytes(smallest) + self._spare(least)

    def check(self, target: Target, smallest: Assignment) -> None:
        """Refuse memories in which nothing fits, and say what would help."""
        cache = self.caches[-1]
        if not self.device_bytes or not (lacking := self.lacking(target, smallest, cache)):
            return
        device, host = target.memory(smallest)(self.serving(target, smallest, cache))
        wants = [f"{key} to {size}" for key, size in self._enough(Footprints(device, host))]
        remedies = [f"Raise {' and '.join(wants)}"]
        if context := self._longest_context(target, smallest, cache):
            remedies.append(f"set objective.context={context}")
        if target.offloads() and not self.host_bytes:
            remedies.append("give hardware.host_memory_mb, if the device is a card")
        parts = [sum(vars(own)[part] for own in (device, host) if own) for part in vars(device)]
        weights, held, buffers, program = map(megabytes, parts)
        raise UserError(
            f"{self.setting} is {megabytes(lacking)} short of what the smallest possible model "
            f"needs: {weights} of weights, {held} of cache for {self.context:,} tokens, {buffers} "
            f"of buffers and {program} for the program. {', or '.join(remedies)}. A model that "
            "only just fits is a poor one, so leave more room if you can."
        )

    def _enough(self, needed: Footprints) -> list[tuple[str, str]]:
        keys = (self.setting.partition("=")[0], "hardware.host_memory_mb")
        return [
            (key, f"{math.ceil(own.total / 1e4) / 100:.10g}")
            for key, own, most in zip(keys, needed, self._sizes, strict=True)
            if own and most and own.total > most
        ]

    def _longest_context(self, target: Target, schemes: Assignment, cache: str) -> int:
        """0 if none fits."""
        low, high = 0, math.ceil(self.context / _CONTEXT_STEP)
        while high - low > 1:
            middle = (low + high) // 2
            shorter = replace(self, context=middle * _CONTEXT_STEP)
            low, high = (low, middle) if shorter.lacking(target, schemes, cache) else (middle, high)
        return low * _CONTEXT_STEP

    @property
    def _sizes(self) -> tuple[int | None, int | None]:
        return self.device_bytes, self.host_bytes

    def _excess(self, needed: Footprints) -> int:
        pairs = zip(needed, self._sizes, strict=True)
        return sum(max(own.total - most, 0) for own, most in pairs if own and most)

    def _spare(self, needed: Footprints) -> int:
        pairs = zip(needed, self._sizes, strict=True)
        return max(sum(most - own.total for own, most in pairs if own and most), 0)

    def _way(self, cache: str, batch: int) -> Serving:
        offload = Offload() if self.host_bytes else None
        return Serving(self.context, batch, cache, offload, self.device_bytes)

    def _batch(self, target: Target, memory: MemoryModel) -> int:
        """The largest whose buffers leave nearly all of the device to the model."""
        for batch in target.batches:
            held = memory(self._way(FLOAT_CACHE, batch)).device
            if held.buffers <= _BUFFER_SHARE * ((self.device_bytes or math.inf) - held.program):
                break
        return batch

    def _ways(self, target: Target, cache: str, least_batch: int) -> list[Serving]:
        """From the fastest."""
        offloads = target.offloads() if self.host_bytes else [None]
        return [
            replace(self._way(cache, batch), offload=offload)
            for offload in offloads
            for batch in target.batches
            if batch >= least_batch
        ]
