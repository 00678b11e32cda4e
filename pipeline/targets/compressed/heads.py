"""A head that drafts further tokens, in a compressed-tensors folder.

transformers does not load it with the model, so it has no calibration. The model checks each
drafted token, so the head's errors cost some speed and no quality.
"""

import re
from collections.abc import Iterator

from torch import Tensor

from pipeline.algorithms.rounding import encode_plainly
from pipeline.formats.integer import IntScheme
from pipeline.models.model import Model
from pipeline.support.tensorfiles import Slot
from pipeline.targets.compressed.layout import module_slots, module_tensors
from pipeline.targets.names import prediction_heads

SCHEME = IntScheme(4, 32)
# A block's feed-forward part, a matrix or a stack of experts in it, and their projections.
_FEED_FORWARD = re.compile(r"(.*\.mlp)(\..+)?\.(gate_up|gate|up|down)_proj(\.weight)?")


class DraftHead:
    def __init__(self, model: Model, ranks: int | None) -> None:
        """For so many `ranks` of a server, its feed-forward matrices are packed. None: copied."""
        assert model.checkpoint
        self._checkpoint, self.keys = model.checkpoint, sorted(prediction_heads(model))
        found = {key: match for key in self.keys if (match := _FEED_FORWARD.fullmatch(key))}
        sides = [side for key in found for side in self._shape(key)]
        fits = ranks and not any(side % (ranks * SCHEME.span(side)) for side in sides)
        self._packed = found if fits else {}

    @property
    def copied(self) -> list[str]:
        return [key for key in self.keys if key not in self._packed]

    @property
    def packed(self) -> list[str]:
        """The modules whose projections are packed."""
        return list(dict.fromkeys(match[1] for match in self._packed.values()))

    def slots(self) -> dict[str, Slot]:
        stored = self._checkpoint.tensors
        slots = {key: (stored[key].dtype, stored[key].shape) for key in self.copied}
        for key in self._packed:
            own = module_slots(SCHEME, *self._shape(key), lookup=False)
            slots |= {f"{x}.{name}": own[name] for x in self._modules(key) for name in own}
        return slots

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What fills the `slots`."""
        for key in self.copied:
            yield from self._checkpoint.load([key]).items()
        for key in self._packed:
            matrices = self._checkpoint.load([key])[key].reshape(-1, *self._shape(key))
            for module, weight in zip(self._modules(key), matrices, strict=True):
                own = module_tensors(encode_plainly(weight, SCHEME), False, None)
                yield from ((f"{module}.{name}", tensor) for name, tensor in own.items())

    def _shape(self, key: str) -> tuple[int, int]:
        """Of one projection."""
        rows, cols = self._checkpoint.tensors[key].shape[-2:]
        return rows // len(_projections(key)), cols

    def _modules(self, key: str) -> list[str]:
        """Each expert's projections are stored apart."""
        owner = key.removesuffix(".weight").rpartition(".")[0]
        *stack, _, _ = self._checkpoint.tensors[key].shape
        owners = [f"{owner}.{expert}" for expert in range(stack[0])] if stack else [owner]
        return [f"{each}.{name}" for each in owners for name in _projections(key)]


def _projections(key: str) -> list[str]:
    name = key.removesuffix(".weight").rpartition(".")[2]
    return ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
