"""`target=mlx`: a folder that `mlx_lm.load` reads. Writing it needs no MLX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.formats.affine import AFFINE_SCHEMES, AffineScheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Scheme
from pipeline.models.layers import Layer, tower_parameters
from pipeline.models.model import by_parameter
from pipeline.models.tasks import CausalLanguageModel
from pipeline.support.console import progress
from pipeline.support.files import write_json
from pipeline.support.notes import caveat
from pipeline.support.tensorfiles import TYPE_NAMES, Slot
from pipeline.targets.base import Encoder, Schemes, Tensors
from pipeline.targets.mlx.checks import check_model
from pipeline.targets.mlx.config import quantization, settings_for_mlx
from pipeline.targets.mlx.memory import MlxMemory
from pipeline.targets.mlx.names import MlxNames, array_key
from pipeline.targets.mlx.reader import MlxFolder
from pipeline.targets.mlx.served import served_folder
from pipeline.targets.serving import Footprints, MemoryModel, Serving
from pipeline.targets.sharded import Sharded
from pipeline.targets.timing import Speed, prompt_of

_REQUANTIZED = ("kv_b_proj",)  # mlx-lm splits and transposes it, and would round it a second time


class Mlx(Sharded):
    name = "mlx"
    reader = MlxFolder
    framework = "mlx"
    snippet = "sh\nmlx_lm.generate --model model --prompt Hello"
    install = "Run `pip install mlx-lm`."
    batches = (2048, 1024, 512, 256, 128, 64)

    def prepare(self) -> None:
        source = self.source
        self._require_task(CausalLanguageModel)
        assert source.checkpoint
        self.notes += check_model(source)
        self._names = MlxNames(source.module, source.checkpoint.tensors)
        self._stacks = by_parameter(source.layers)
        self._fixed_slots = {}
        for name, (dtype, shape) in self._untouched_slots().items():
            shape = self._names.shape(name, shape)
            for key, outputs in self._names.tensors(name, shape):
                last = [len(range(size)[outputs]) for size in shape[-1:]]
                self._fixed_slots[key] = (dtype, (*shape[:-1], *last))
        if any(layer.vision for layer in source.layers):
            self.notes.append(
                caveat("mlx-lm runs the language model alone, and passes over the tower.")
            )

    def defaults(self) -> list[Scheme]:
        """MLX computes in the type of the scales, so they have the model's own."""
        dtype = torch.bfloat16 if self.source.stored_as.dtype == torch.bfloat16 else torch.float16
        return [scheme for scheme in AFFINE_SCHEMES.values() if scheme.dtype == dtype]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if scheme.is_float:
            return scheme == layer.original
        is_matrix = len(self.source.shape(layer.parameter)) == 2 and not layer.bare
        quantizable = (is_matrix or layer.expert is not None) and not (
            layer.vision or layer.aliases
        )
        if not quantizable or layer.name.endswith(_REQUANTIZED):
            return False
        return scheme in self.defaults() and scheme.fits(layer.cols)

    def units(self) -> list[tuple[Layer, ...]]:
        return list(map(tuple, self._stacks.values()))

    def memory(self, schemes: Schemes) -> MemoryModel:
        """mlx-lm does not load a vision tower."""
        tower = sum(parameter.nbytes for parameter in tower_parameters(self.source.module))
        memory, size = MlxMemory(self.source), self.file_bytes(schemes) - tower
        return lambda serving: Footprints(memory.footprint(size, serving))

    def launch_options(self, serving: Serving) -> list[object]:
        return [] if serving.batch == self.batches[0] else ["--prefill-step-size", serving.batch]

    def speed(self, path: Path, batch: Any, runs: int) -> Speed | None:
        served = served_folder(path)
        return served.speed(prompt_of(batch)[0].tolist(), runs) if served else None

    def _slots(self, layer: Layer, scheme: Scheme) -> dict[str, Slot]:
        """A stack of experts belongs to the first of them."""
        if layer.expert:
            return {}
        stack = () if layer.expert is None else (len(self._stacks[layer.parameter]),)
        slots: dict[str, Slot] = {}
        for module, outputs in self._names.modules(layer):
            rows = len(range(layer.rows)[outputs])
            for name, (dtype, shape) in scheme.layout(rows, layer.cols).items():
                if scheme.is_float and len(whole := self.source.shape(layer.parameter)) == 4:
                    shape = whole  # a convolution
                kind = TYPE_NAMES[dtype] if dtype in FLOAT_SCHEMES else "U32"
                slots[array_key(module, name)] = (kind, (*stack, *shape))
        return slots

    def _tensors(self, layer: Layer, scheme: Scheme, encoder: Encoder) -> dict[str, Tensor]:
        """What fills `_slots`."""
        parts: dict[str, list[Tensor]] = {key: [] for key in self._slots(layer, scheme)}
        for encoded in map(encoder, self._stacks[layer.parameter] if parts else ()):
            for module, outputs in self._names.modules(layer):
                for name, array in scheme.to_arrays(encoded.take(outputs)).items():
                    parts[array_key(module, name)].append(array)
        tensors = {}
        for key, (kind, shape) in self._slots(layer, scheme).items():
            stacked = torch.stack(parts.pop(key)).reshape(shape)
            tensors[key] = stacked.view(torch.uint32) if kind == "U32" else stacked
        return tensors

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        source = self.source
        assert source.checkpoint

        def contents() -> Iterator[tuple[str, Tensor]]:
            for name in (*source.untouched, *source.counters):
                tensor = source.counters[name] if name in source.counters else tensors(name)
                tensor = tensor.reshape(self._names.shape(name, tuple(tensor.shape)))
                tensor = tensor + 1 if self._names.is_stored_plus_one(name) else tensor
                for key, outputs in self._names.tensors(name, tuple(tensor.shape)):
                    yield key, tensor[..., outputs] if tensor.dim() else tensor
            for layer in progress(source.layers, "quantize"):
                yield from self._tensors(layer, schemes[layer.name], encoder).items()

        self._write_shards(path, schemes, contents())
        source.checkpoint.copy_companions(path)
        write_json(path / "config.json", self._config(schemes))

    def _config(self, schemes: Schemes) -> dict[str, Any]:
        source = self.source
        modules = {
            module: scheme
            for layer in source.layers
            if isinstance(scheme := schemes[layer.name], AffineScheme)
            for module, _ in self._names.modules(layer)
        }
        keys = dict.fromkeys(("quantization", "quantization_config"), quantization(modules))
        return settings_for_mlx(source) | keys
