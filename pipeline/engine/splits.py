"""The fit, search and report splits as batches: what a job needs of its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.utils._pytree import tree_leaves

from pipeline.engine.estimates import Workload
from pipeline.models.model import Model
from pipeline.support.notes import Note
from pipeline.support.placement import Placement
from pipeline.support.tensorfiles import TensorCache, tensors_digest


@dataclass(frozen=True)
class Batches:
    fit: list[Any]
    search: list[Any]
    report: list[Any]
    gradient_batches: int  # how many of the first of `fit` the backward pass uses
    written_batches: int = 0  # the last of those, which `data.written_samples` has added

    @property
    def given(self) -> list[Any]:
        """The fit split without those."""
        end = self.gradient_batches
        return self.fit[: end - self.written_batches] + self.fit[end:]


class Data(Protocol):
    """Files that were read, or a caller's own batches."""

    work: Workload
    notes: list[Note]
    is_private: bool  # whether any of it is the user's
    shows_pictures: bool  # in the fit split
    writes_text: bool  # whether the model can write more of it, to learn from
    lacks_answers: bool  # so that the model must write some, for which all of it is held

    def examples(self) -> list[Any]:
        """A few small batches to check the model on."""

    def batches(self, model: Model, placement: Placement, cache: TensorCache) -> Batches:
        """What the data lacks, the model writes itself, and leaves in the `cache`."""


def batches_digest(batches: Sequence[Any]) -> str:
    return tensors_digest(
        {"": leaf} for leaf in tree_leaves(list(batches)) if isinstance(leaf, Tensor)
    )


def count_tokens(batch: Any) -> int:
    """Each integer of the first tensor that no mask hides; or else its images or vectors."""
    if isinstance(batch, Mapping) and "input_ids" in batch:
        mask = batch.get("attention_mask")
        return batch["input_ids"].numel() if mask is None else int(mask.sum())
    if isinstance(batch, Mapping) and "pixel_values" in batch:
        return len(batch["pixel_values"])
    first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)), None)
    if first is None:
        return 1
    return first.shape[:-1].numel() if first.is_floating_point() else first.numel()
