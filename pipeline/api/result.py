"""A compressed model in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from pipeline.algorithms.biases import rounded_bias
from pipeline.allocate.plan import Plan
from pipeline.console import reporting_to
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.module import ModuleSource
from pipeline.outputs import save_model
from pipeline.targets.base import TargetOptions
from pipeline.targets.native import Native

if TYPE_CHECKING:
    from pipeline.api.session import Session


@dataclass
class Result:
    source: ModuleSource = field(repr=False)
    encoded: Mapping[str, Encoded] = field(repr=False)
    int8_biases: bool = False
    notes: list[str] = field(default_factory=list)  # fallbacks, and what was left alone
    measured: dict[str, Any] = field(default_factory=dict, repr=False)
    changed: list[str] = field(default_factory=list, repr=False)  # the layers that `adjust` moved
    session: "Session | None" = field(default=None, repr=False)

    @cached_property
    def model(self) -> nn.Module:
        """An ordinary module that computes what the saved file does, with expanded weights."""
        return self.source.rebuilt(self._weights, self._tensor, self._inputs)

    @cached_property
    def plan(self) -> Plan:
        layers = {name: found.whole_scheme for name, found in self.encoded.items()}
        name, untouched = type(self.source.model).__name__, self._target.untouched()
        return Plan(name, self.source.weights_id, Native.name, layers, untouched)

    @property
    def metrics(self) -> dict[str, Any]:
        """The saved file's exact size, and whatever was measured."""
        size, source = self._target.file_bytes(self.plan.layers), self.source
        shares = {"ratio": source.size_bytes / size, "bits": 8 * size / source.parameters}
        return {"bytes": size, **shares, **self.measured}

    def network(self) -> Any:
        return self.source.network(self._weights, tensors=self._tensor, inputs=self._inputs)

    def save(self, path: str | Path) -> Path:
        """Write a folder, or one file if the name ends in .safetensors. Other files are kept."""

        def write(scratch: Path) -> None:
            self._target.write(scratch, self.plan.layers, lambda layer: self.encoded[layer.name])
            if scratch.is_dir():
                self.plan.save(scratch / "bitbudget_plan.json")

        place = Path(path).expanduser().absolute()
        with reporting_to(None):
            save_model(place, write)
        return place

    @cached_property
    def _target(self) -> Native:
        return Native(self.source, TargetOptions(int8_biases=self.int8_biases))

    def _weights(self, layer: Layer) -> Tensor:
        return self.encoded[layer.name].decode()

    def _tensor(self, name: str) -> Tensor:
        tensor = self.source.tensor(name)
        return rounded_bias(name, tensor.float()) if self.int8_biases else tensor

    @property
    def _inputs(self) -> dict[str, Any]:
        return {name: found.inputs for name, found in self.encoded.items() if found.inputs}
