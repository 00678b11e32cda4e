"""What the search and the targets need of a model, however its weights are held."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from pipeline import memory
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.schemes import FloatScheme
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.layers import Layer
from pipeline.models.products import Precision

Weights = Callable[[Layer], Tensor]  # a layer's float32 [rows, cols]
Tensors = Callable[[str], Tensor]  # any other tensor, by name
Inputs = Mapping[str, InputQuantizer]  # by layer name


class Subject(ABC):
    model: Any
    checkpoint: Checkpoint | None
    task: str
    layers: tuple[Layer, ...]
    untouched: dict[str, FloatScheme]  # norms, biases, position tables: how each is stored
    parameters: int
    depth: int

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """As the source stores it."""

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def network(
        self,
        weights: Weights | None = None,
        precision: Precision = "fp32",
        tensors: Tensors | None = None,
        inputs: Inputs | None = None,
    ) -> Any:
        """The model, perhaps with other `weights` for its layers and `tensors` for the rest."""

    def stored_network(self, stored: Any) -> tuple[Any, Weights]:
        """From what has `encoded(layer)` and `tensor(name)`. Layers are decoded as they run."""

        def weights(layer: Layer) -> Tensor:
            return stored.encoded(layer).decode()

        owners = (layer for layer in self.layers if layer.owns_input)
        inputs = {x.name: found for x in owners if (found := stored.encoded(x).inputs)}
        return self.network(weights, tensors=stored.tensor, inputs=inputs), weights

    @property
    def counters(self) -> dict[str, Tensor]:
        """State that is not a weight, such as batch norm's count of batches."""
        return {}

    @property
    def left_alone(self) -> list[str]:
        return []

    @property
    def stored_as(self) -> FloatScheme:
        return max(self.layers, key=lambda layer: layer.parameters).original

    def layers_in(self, block: int | None) -> list[Layer]:
        return [layer for layer in self.layers if layer.block == block]

    def weight(self, layer: Layer) -> Tensor:
        return memory.floats(layer.matrix(self.tensor(layer.parameter)))


@contextlib.contextmanager
def quantizing(model: Any, inputs: Inputs, prefix: str = "") -> Iterator[None]:
    """Round the inputs of those layers whose names start with the prefix."""
    with contextlib.ExitStack() as hooks:
        for name, quantizer in inputs.items():
            if name.startswith(prefix):
                hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(quantizer))
        yield
