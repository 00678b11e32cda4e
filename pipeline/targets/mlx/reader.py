"""An MLX folder, read for its codes or run in mlx-lm."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.affine import AffineScheme
from pipeline.formats.integer import from_words
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded
from pipeline.models.batches import token_ids
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer, find_layers
from pipeline.support.errors import UserError
from pipeline.support.tensorfiles import load_tensor
from pipeline.targets.mlx.names import MlxNames, array_key
from pipeline.targets.mlx.proof import prove_in_mlx
from pipeline.targets.mlx.served import served_folder
from pipeline.targets.stored import Outputs, Responder, Stored, saved_architecture


class MlxFolder(Stored):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index, self.architecture = (
            find_checkpoint(str(path)).tensors,
            saved_architecture(path),
        )
        self._given: nn.Module | None = None

    def skeleton(self, model: nn.Module | None) -> Any:
        self._given = super().skeleton(model)
        return self._given

    @cached_property
    def _module(self) -> Any:
        return self.skeleton(self._given)

    @cached_property
    def _names(self) -> MlxNames:
        return MlxNames(self._module, self._index)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self._module.state_dict().items()}

    def schemes(self) -> dict[str, str]:
        names = {}
        for layer in find_layers(self._module):
            for module, outputs in self._names.modules(layer) if not layer.expert else ():
                rows = len(range(layer.rows)[outputs])
                names[module] = self._encoded(module, layer, rows).scheme.name
        return names

    def encoded(self, layer: Layer) -> Encoded:
        places, numbers = self._names.modules(layer), torch.arange(layer.rows)
        parts = [self._encoded(module, layer, len(numbers[rows])) for module, rows in places]
        order = torch.cat([numbers[rows] for _, rows in places]).argsort()
        qparams = {
            k: torch.cat([part.qparams[k] for part in parts])[order] for k in parts[0].qparams
        }
        return Encoded(parts[0].scheme, torch.cat([part.codes for part in parts])[order], qparams)

    def _encoded(self, module: str, layer: Layer, rows: int) -> Encoded:
        def array(name: str) -> Tensor:
            stored = self._load(array_key(module, name))
            return (stored if layer.expert is None else stored[layer.expert]).reshape(rows, -1)

        if f"{module}.scales" not in self._index:
            return Encoded(FLOAT_SCHEMES[(weight := array("codes")).dtype], weight, {})
        if f"{module}.biases" not in self._index:
            raise UserError(f"{module} in {self.path} is not in MLX's affine mode. Run it in MLX.")
        words, qparams = array("codes"), {name: array(name) for name in ("scale", "offset")}
        bits, group = 32 * words.shape[1] // layer.cols, layer.cols // qparams["scale"].shape[1]
        codes = from_words(words.view(torch.int32), bits, layer.cols)
        return Encoded(AffineScheme(bits, group, qparams["scale"].dtype), codes, qparams)

    def tensor(self, name: str) -> Tensor:
        places = self._names.tensors(name, shape := self._shapes[name])
        parts = [self._load(key) for key, _ in places]
        if self._names.is_stored_plus_one(name):
            return parts[0] - 1
        if len(parts) == 1:
            return parts[0].reshape(shape)  # mlx-lm saves a convolution's axes in another order
        whole = parts[0].new_empty(shape)
        for (_, outputs), part in zip(places, parts, strict=True):
            whole[..., outputs] = part
        return whole

    def prove(self, ours: Outputs, batches: Sequence[Any]) -> str | None:
        return prove_in_mlx(self.path, ours, token_ids(batches[0])[0])

    def serve(
        self, context: int, cache: str, tokenizer: Any
    ) -> AbstractContextManager[Responder | None]:
        return nullcontext(served_folder(self.path))

    def _load(self, key: str) -> Tensor:
        if key not in self._index:
            raise UserError(f"{self.path} lacks {key}. Give a whole export of this model.")
        return load_tensor(self._index[key].file, key)
