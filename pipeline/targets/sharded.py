"""What the targets share whose export is a Hugging Face folder of safetensors shards."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

from torch import Tensor

from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.files import write_json
from pipeline.support.tensorfiles import Slot, data_bytes, file_size, index_bytes, stream_tensors
from pipeline.targets.base import Schemes, Target

_PREAMBLE_BYTES = 64  # of a safetensors file: the header's length, metadata, braces and padding
_SHARD_WEIGHTS, _MOST_SHARDS = 500_000_000, 32


class Sharded(Target):
    framework = "pt"  # as a shard's metadata names it
    _fixed_slots: dict[str, Slot]  # of the tensors that are no layer's. `prepare` sets them

    @abstractmethod
    def _slots(self, layer: Layer, scheme: Scheme) -> dict[str, Slot]:
        """The layer's tensors in the file."""

    def fixed_bytes(self) -> int:
        index = index_bytes(self._fixed_slots, self._largest_offset)
        return _PREAMBLE_BYTES * len(self._shards) + index + data_bytes(self._fixed_slots)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return index_bytes(self._slots(layer, scheme), self._largest_offset)

    def file_bytes(self, schemes: Schemes) -> int:
        return sum(file_size(slots, self.framework) for slots in self._shard_slots(schemes))

    @cached_property
    def _largest_offset(self) -> int:
        return 4 * self.source.parameters + data_bytes(self._fixed_slots)

    @cached_property
    def _shards(self) -> list[list[Layer]]:
        """By the model alone, so that a file's size depends on neither plan nor memory."""
        total = sum(layer.parameters for layer in self.source.layers)
        step, seen = max(_SHARD_WEIGHTS, total // _MOST_SHARDS + 1), 0
        shards: dict[int, list[Layer]] = {}
        for layer in self.source.layers:
            shards.setdefault(seen // step, []).append(layer)
            seen += layer.parameters
        return list(shards.values())

    def _shard_slots(self, schemes: Schemes) -> list[dict[str, Slot]]:
        first, *rest = [
            {key: slot for x in layers for key, slot in self._slots(x, schemes[x.name]).items()}
            for layers in self._shards
        ]
        return [first | self._fixed_slots, *filter(None, rest)]

    def _write_shards(
        self, path: Path, schemes: Schemes, stream: Iterator[tuple[str, Tensor]]
    ) -> None:
        """`stream` gives the fixed tensors, and then the layers' in their order."""
        shards, places = self._shard_slots(schemes), dict[str, str]()
        for number, slots in enumerate(shards, 1):
            part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            own = stream if number == len(shards) else islice(stream, len(slots))
            stream_tensors(path / f"model{part}.safetensors", slots, own, self.framework)
            places |= dict.fromkeys(slots, f"model{part}.safetensors")
        if len(shards) > 1:
            index = {"metadata": {"total_size": sum(map(data_bytes, shards))}, "weight_map": places}
            write_json(path / "model.safetensors.index.json", index)
