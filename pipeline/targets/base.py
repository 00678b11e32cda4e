"""Target: a runtime's rules and its file. The search sees only what a target allows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.layers import Layer
from pipeline.models.subject import Subject, Tensors, Weights

Encoder = Callable[[Layer], Encoded]


class Target(ABC):
    """Making one checks the model, and refuses it if the runtime could not load the result."""

    name: ClassVar[str]
    file: ClassVar[str]  # the export's name in the output folder
    stays_packed: ClassVar[bool]  # whether the runtime holds the weights as they are stored

    def __init__(self, source: Subject) -> None:
        self.source = source
        self.notes: list[str] = []  # what the export changes or leaves out, for log and report
        self.cache_scales: list[str] = []  # the tensors that an FP8 attention cache adds

    @abstractmethod
    def defaults(self) -> list[Scheme]:
        """The candidates when the user lists none. A layer may also stay as it is."""

    def on_request(self) -> list[Scheme]:
        """Further candidates, for widths that the user asks for by name."""
        return []

    @abstractmethod
    def allows(self, layer: Layer, scheme: Scheme) -> bool: ...

    def units(self) -> list[tuple[Layer, ...]]:
        """The layers, in sets that must share a scheme."""
        return [(layer,) for layer in self.source.layers]

    def untouched(self) -> dict[str, Scheme]:
        """How the tensors that are not layers are stored."""
        return dict(self.source.untouched)

    @abstractmethod
    def fixed_bytes(self) -> int:
        """What the file holds whatever the plan: at most this, and very nearly."""

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """The exact bytes of the layer's tensors."""
        return scheme.size_bytes(layer.rows, layer.cols)

    @abstractmethod
    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        """The layer's index entries and alignment: at most this."""

    def file_bytes(self, schemes: Mapping[str, Scheme]) -> int:
        """The exact size of the file. Override it where the bounds above are not exact."""
        sizes = (self.tensor_bytes, self.overhead_bytes)
        layers = self.source.layers
        return self.fixed_bytes() + sum(size(x, schemes[x.name]) for x in layers for size in sizes)

    @abstractmethod
    def write(
        self,
        path: Path,
        schemes: Mapping[str, Scheme],
        encoder: Encoder,
        tensors: Tensors | None = None,
    ) -> None:
        """`tensors` gives those that are not layers; by default the source does."""

    @abstractmethod
    def read(self, path: Path) -> tuple[Any, Weights]:
        """The written model in float32, like `source.network`, and its layers' weights."""

    def read_by_blocks(self, path: Path) -> tuple[Any, Weights]:
        """The same, for a model that does not fit in memory."""
        return self.read(path)

    @staticmethod
    def weight_files(path: Path) -> list[Path]:
        """The files that count towards a budget."""
        return [path] if path.is_file() else sorted(path.glob("*.safetensors"))
