"""Learn codes, scales, offsets and norms end to end, on KL from the original, within a budget.

Where the state of all layers does not fit, windows of blocks learn in turn, each on its part of the
budget. The norms and biases learn throughout.
"""

import math
import statistics
import time
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.algorithms.learning import STATE_BYTES
from pipeline.algorithms.scales import learning_rate
from pipeline.engine.replicas import Hook, Replicas
from pipeline.engine.rounder import Rounded, entry, entry_name
from pipeline.engine.splits import count_tokens
from pipeline.engine.student import Student
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.support.console import progress, reporting_to
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache

_SECONDS_BETWEEN_SAVES = 300
_GROWTH = 2  # after n batches, a step takes √n / 2 of them
_STATE = "@learning"  # the cache's entry

Curve = list[tuple[int, float]]  # the tokens seen before each step, and the KL on its batches


@dataclass(frozen=True)
class Budget:
    """Learning ends with the first of those that are set."""

    tokens: int = 0
    batches: int = 0
    minutes: float = 0

    def share(self, spent: "Budget") -> float:
        limits = vars(self).items()
        return max(getattr(spent, unit) / limit for unit, limit in limits if limit)


@dataclass(frozen=True)
class Learning:
    budget: Budget
    text: Callable[[int], Any]  # a batch, by its number
    rate: float
    room_bytes: int  # for the state of the layers that learn at one time
    hook: Hook | None = None
    keeps_activations: bool = False  # of all blocks, for the backward pass


@dataclass(frozen=True)
class Learnt:
    rounded: Rounded
    vectors: Mapping[str, Tensor]
    curve: Curve = field(default_factory=list)

    def encoded(self, layer: Layer) -> Encoded:
        return self.rounded.encoded(layer)

    def tensor(self, name: str) -> Tensor:
        original = self.rounded.tensor(name)
        return self.vectors[name].to(original.dtype) if name in self.vectors else original


def windows_of(rounded: Rounded, room_bytes: int) -> list[list[Layer]]:
    """The quantized layers in runs of whole blocks. A layer outside them counts as a block."""
    model, windows = rounded.model, list[list[Layer]]()
    for layers in [
        *(block.layers for block in model.blocks),
        *((x,) for x in model.outside.layers),
    ]:
        if own := [layer for layer in layers if not rounded.plan[layer.name].is_float]:
            held = sum(layer.parameters for layer in (*own, *(windows[-1] if windows else ())))
            if not windows or STATE_BYTES * held > room_bytes:
                windows.append([])
            windows[-1] += own
    return windows


def learn(
    rounded: Rounded,
    placement: Placement,
    vector_names: Sequence[str],
    learning: Learning,
    cache: TensorCache,
) -> Learnt:
    """The `cache` keeps each finished window, and the state of the current one."""
    windows, budget = windows_of(rounded, learning.room_bytes), learning.budget
    course = _Course(rounded, placement, vector_names, learning, cache)
    status = [""]
    for percent in progress(range(1, 101), "learning", status):
        while course.window < len(windows) and budget.share(course.spent) < percent / 100:
            with reporting_to(None):
                course.step(windows[course.window], len(windows))
            status[0] = f", KL {statistics.fmean(kl for _, kl in course.curve[-10:]):.4g}"
    return Learnt(course.rounded, course.vectors, course.curve)


class _Course:
    def __init__(
        self,
        start: Rounded,
        placement: Placement,
        vector_names: Sequence[str],
        learning: Learning,
        cache: TensorCache,
    ) -> None:
        self._start, self._placement, self._learning, self._cache = (
            start,
            placement,
            learning,
            cache,
        )
        self.rounded = replace(start, entries=ChainMap(cache, start.entries))  # type: ignore[arg-type]
        self._current: Replicas | None = None
        self._saved, self._saved_at = cache.get(_STATE, {}), time.monotonic()
        self.vectors = {k: self._saved.get(f"vector.{k}", start.tensor(k)) for k in vector_names}
        window, tokens, batches, minutes = self._saved.get("place", torch.zeros(4)).tolist()
        self.window, self.spent = int(window), Budget(int(tokens), int(batches), minutes)
        points = self._saved.get("curve", torch.zeros(0)).tolist()
        self.curve: Curve = [(int(tokens), kl) for tokens, kl in points]

    def step(self, layers: list[Layer], windows: int) -> None:
        """For the current window's layers. The `windows` have equal parts of the budget."""
        started, learning, spent = time.monotonic(), self._learning, self.spent
        replicas = self._current = self._current or self._replicas(layers)
        devices = len(replicas.students)
        count = devices * max(1, round(math.sqrt(spent.batches) / _GROWTH / devices))
        batches = [learning.text(spent.batches + number) for number in range(count)]
        share = min(max(windows * learning.budget.share(spent) - self.window, 0), 1)
        # Adam's step has one size however many tokens it follows, and their noise falls as a root.
        rate = learning.rate * math.sqrt(count) * learning_rate(share)
        self.curve.append((spent.tokens, replicas.learn(batches, rate)))
        self.spent = Budget(
            spent.tokens + sum(map(count_tokens, batches)),
            spent.batches + count,
            spent.minutes + (time.monotonic() - started) / 60,
        )
        if learning.budget.share(self.spent) >= (self.window + 1) / windows:
            self._close(layers)
        elif time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save({f"student.{k}": x for k, x in replicas.students[0].state().items()})

    def _replicas(self, layers: list[Layer]) -> Replicas:
        for layer in layers:  # what a run left that was killed as it closed this window
            self._cache.pop(entry_name(layer, self._start.plan[layer.name]), None)
        placement, students = self._placement, []
        state = {k.removeprefix("student."): x for k, x in self._saved.items() if "student." in k}
        for device in (placement.device, *placement.other_devices):
            own = replace(placement, device=device)
            keeps = self._learning.keeps_activations
            students.append(Student(self.rounded, own, layers, self.vectors, keeps))
            if state:
                students[-1].restore(state)
        self._saved = {}
        return Replicas(students, self._learning.hook)

    def _close(self, layers: list[Layer]) -> None:
        """Keep what the window has learnt, and drop its state."""
        assert self._current
        student, self._current = self._current.students[0], None
        for layer in layers:
            encoded = student.encoded(layer)
            packed = entry(encoded.scheme.pack(encoded), self._start.fallback(layer))
            self._cache[entry_name(layer, encoded.scheme)] = packed
        self.vectors = {name: vector.detach().cpu() for name, vector in student.vectors.items()}
        self.window += 1
        self._save({})

    def _save(self, student: dict[str, Tensor]) -> None:
        self._cache[_STATE] = student | {
            "place": torch.tensor([self.window, *vars(self.spent).values()], dtype=torch.float64),
            "curve": torch.tensor(self.curve, dtype=torch.float64),
            **{f"vector.{name}": vector.clone() for name, vector in self.vectors.items()},
        }
        self._saved_at = time.monotonic()
