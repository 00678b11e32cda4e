"""An export, opened without expanding its weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import transformers
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig

from pipeline.formats.inputs import Rounding
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.pretrained import empty_model
from pipeline.support.errors import UserError, gist
from pipeline.support.files import read_json
from pipeline.support.notes import Note

# From a batch, the logits or states that the model's `forward` gives with the file as we read it.
Outputs = Callable[[Any], Tensor]
Pair = tuple[list[int], list[int]]  # the ids of a context, and of what follows it


class Responder(Protocol):
    """A language model in some runtime."""

    @property
    def name(self) -> str:
        """Of the runtime, with its version."""

    def log_likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """Of what follows each context, and whether greedy decoding would write that."""

    def continued(
        self, prompts: Sequence[list[int]], count: int, until: Sequence[str]
    ) -> list[list[int]]:
        """At most `count` greedy tokens after each. It may stop at one of the texts in `until`."""


def saved_architecture(folder: Path) -> str | None:
    """The class that config.json names, if transformers has it and it has its head."""
    saved = str((read_json(folder / "config.json").get("architectures") or [""])[0])
    return saved if hasattr(transformers, saved) and not saved.endswith("Model") else None


class Stored(ABC):
    architecture: str | None = None  # the model's class, if it may be no causal language model

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[Note] = []  # what this reader leaves out
        self.lacking: list[str] = []  # tensors that were asked of anyone's file, and given as NaN

    @abstractmethod
    def schemes(self) -> dict[str, str]:
        """The name of each matrix's scheme, by the file's own name for the matrix."""

    @abstractmethod
    def encoded(self, layer: Layer) -> Encoded: ...

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """One that is not a layer, by the model's name for it."""

    @staticmethod
    def input_rounding(layer: Layer, scheme: Scheme) -> Rounding | None:
        """What this format's runtime does, of its own accord, to the input of such a layer.

        The search and every measurement of a file do the same.
        """
        return None

    def prove(self, ours: Outputs, batches: Sequence[Any]) -> str | None:
        """Run a few rows in the runtime that this format is for, and hold it to our reading.

        Returns the runtime's name and version, or None where it is not installed. A mismatch is a
        `MismatchError`. `batches` are held-out ones, which it may use.
        """
        return None

    def serve(
        self, context: int, cache: str, tokenizer: Any
    ) -> AbstractContextManager[Responder | None]:
        """The file in this format's runtime, for `context` tokens in that type of cache.

        None where the runtime is absent.
        """
        return nullcontext()

    def own_head(self) -> Encoded | None:
        """For a model whose table is tied: the head, if the file holds it a second time."""
        return None

    def skeleton(self, model: nn.Module | None) -> Any:
        """What to fill: `model`, or else the empty transformers model that the export describes."""
        if model is not None:
            return model
        try:
            config = AutoConfig.from_pretrained(self.path, trust_remote_code=False)
        except Exception as error:  # config validation raises types of its own
            raise UserError(
                f"Cannot read the config in {self.path} ({gist(error)}). Export again."
            ) from None
        vars(config).pop("quantization_config", None)
        built = empty_model(config, self.architecture, self.path)
        if (self.path / "generation_config.json").exists():
            built.generation_config = GenerationConfig.from_pretrained(self.path)
        return built

    def unquantized(self, layer: Layer) -> Encoded:
        """A layer that is stored as an ordinary tensor."""
        weight = self.tensor(layer.parameter)
        if weight.dtype not in FLOAT_SCHEMES:
            raise UserError(f"{layer.name} is {weight.dtype} and has no scale. Export again.")
        return Encoded(FLOAT_SCHEMES[weight.dtype], layer.matrix(weight), {})
