"""A module's parameters as the tensors of a checkpoint, each made when it is loaded."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pipeline.models.checkpoint import Checkpoint, StoredTensor
from pipeline.support.tensorfiles import TYPE_NAMES


def with_parameters(
    checkpoint: Checkpoint,
    module: Any,
    groups: Iterable[Mapping[str, Tensor]],
    read: Callable[[str], Tensor],
    own_keys: Mapping[str, str] | None = None,
) -> Checkpoint:
    """The checkpoint with these parameters, in the layout that `save_pretrained` gives them.

    A group holds the parameters that are stored as one tensor, so mostly one, on the meta device.
    Those in `own_keys` are stored as they are, under that key.
    """
    keys = own_keys or {}

    def stored(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if parameters.keys() <= keys.keys():
            return {keys[name]: tensor for name, tensor in parameters.items()}
        return revert_weight_conversion(module, dict(parameters))

    tensors, made_from = dict(checkpoint.tensors), {}
    for group in groups:
        for key, empty in stored(group).items():
            made_from[key], dtype = tuple(group), TYPE_NAMES[empty.dtype]
            tensors[key] = StoredTensor(checkpoint.folder, tuple(empty.shape), dtype)

    @functools.lru_cache(1)  # fused experts are stored apart, and may be asked for one by one
    def make(names: tuple[str, ...]) -> dict[str, Tensor]:
        return stored({name: read(name) for name in names})

    def load(wanted: Sequence[str]) -> dict[str, Tensor]:
        made = {key: make(made_from[key])[key].contiguous() for key in wanted if key in made_from}
        return made | checkpoint.load([key for key in wanted if key not in made])

    return replace(checkpoint, tensors=tensors, reader=load)
