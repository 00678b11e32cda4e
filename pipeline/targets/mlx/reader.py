"""Where an MLX folder holds a model's tensors, and the reader of such a folder.

mlx-lm renames the original checkpoint's tensors as it loads them, so an export keeps those names.
Only experts move: mlx-lm would stack their weights and leave their scales behind.
"""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.affine import AffineScheme
from pipeline.formats.integer import from_words
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer, find_layers
from pipeline.support.errors import UserError
from pipeline.support.tensorfiles import load_tensor
from pipeline.targets.names import Names
from pipeline.targets.stored import Stored, saved_architecture

# The module that holds a block's stacked experts, where it is not `switch_mlp`.
_EXPERTS = {"gemma4_text": "experts.switch_glu", "gpt_oss": "experts"}
_ALTERNATING = ("gpt_oss",)  # in these a gate's rows alternate with the up projection's
ARRAYS = {"codes": "weight", "scale": "scales", "offset": "biases"}  # MLX's names for a scheme's

Place = tuple[str, slice]  # a stored name, and the outputs of the model's tensor that lie there


class MlxNames:
    def __init__(self, module: Any, keys: Iterable[str]) -> None:
        """`keys` name the tensors of the original checkpoint, or those of an export."""
        # transformers' rules know experts by that word.
        self._names = Names(module, (key.replace(".switch_mlp.", ".experts.0.") for key in keys))
        self._family = module.config.get_text_config().model_type

    def modules(self, layer: Layer) -> list[Place]:
        if layer.expert is not None:
            return self._projections(layer.parameter, layer.rows)
        return [(self._key(layer.parameter).removesuffix(".weight"), slice(None))]

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[Place]:
        """Of one that is no layer. Experts' biases are split as their rows are."""
        if ".experts." in name and name.endswith("_proj_bias"):
            places = self._projections(name.removesuffix("_bias"), shape[-1])
            return [(f"{module}.bias", outputs) for module, outputs in places]
        return [(self._key(name), slice(None))]

    def _key(self, name: str) -> str:
        if self._family == "gpt2":  # under its own names, mlx-lm would transpose the codes
            return f"model.{name.removeprefix('transformer.')}"
        return self._names.tensor(name)

    def _projections(self, parameter: str, rows: int) -> list[Place]:
        experts, _, own_name = parameter.rpartition(".")
        owner = self._names.tensor(experts).removesuffix("experts")
        stack = owner + _EXPERTS.get(self._family, "switch_mlp")
        if own_name != "gate_up_proj":
            return [(f"{stack}.{own_name}", slice(None))]
        gate, up = slice(0, rows // 2), slice(rows // 2, None)
        if self._family in _ALTERNATING:
            gate, up = slice(0, None, 2), slice(1, None, 2)
        return [(f"{stack}.gate_proj", gate), (f"{stack}.up_proj", up)]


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
            stored = self._load(f"{module}.{ARRAYS[name]}")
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
        if len(parts) == 1:
            return parts[0].reshape(shape)  # mlx-lm saves a convolution's axes in another order
        whole = parts[0].new_empty(shape)
        for (_, outputs), part in zip(places, parts, strict=True):
            whole[..., outputs] = part
        return whole

    def _load(self, key: str) -> Tensor:
        if key not in self._index:
            raise UserError(f"{self.path} lacks {key}. Give a whole export of this model.")
        return load_tensor(self._index[key].file, key)
