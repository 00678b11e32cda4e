"""Measures plans on the search split, each once."""

from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.allocate.plan import Assignment, assignment_digest
from pipeline.files import digest, read_json, write_json
from pipeline.models.divergence import Divergence
from pipeline.stages import calibrate, rounder
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensors, save_tensors

VERSION = 2


class StoredJudge:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def _first(self) -> int:
        return max(1, len(self._reference) // 4)

    @cached_property
    def _reference(self) -> Any:
        return calibrate.reference(self._run, "search")

    @cached_property
    def _rounder(self) -> rounder.Rounder:
        return rounder.Rounder(self._run)

    def glance(self, schemes: Assignment) -> Divergence:
        return self._compare(schemes, slice(0, self._first))

    def measure(self, schemes: Assignment) -> Divergence:
        rest = self._compare(schemes, slice(self._first, None))
        return self.glance(schemes).followed_by(rest)

    def attribute(self, schemes: Assignment) -> dict[str, float]:
        def build(folder: Path) -> None:
            # The rows that `glance` culls on stay unseen.
            reference = self._reference.rows(slice(self._first, None))
            shares = reference.attribute(self._rounder.source, self._rounder.weights(schemes))
            write_json(folder / "shares.json", shares)

        folder = self._run.store.build("trials", self._key(schemes, "shares"), build)
        return read_json(folder / "shares.json")

    def _compare(self, schemes: Assignment, rows: slice) -> Divergence:
        def build(folder: Path) -> None:
            network, kept = self._rounder.network(schemes), self._run.progress_in(folder)
            measured = self._reference.rows(rows).compare(network, "search, measuring a plan", kept)
            save_tensors(folder / "divergence.safetensors", vars(measured))

        folder = self._run.store.build("trials", self._key(schemes, rows.start), build)
        return Divergence(**load_tensors(folder / "divergence.safetensors"))

    def _key(self, schemes: Assignment, part: object) -> str:
        return digest(VERSION, rounder.key(self._run), assignment_digest(schemes), part)
