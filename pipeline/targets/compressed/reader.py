"""The reader of compressed-tensors folders, written by us or by another tool."""

import re
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, Scheme
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer
from pipeline.support.errors import MismatchError, UserError, gist
from pipeline.support.files import read_json
from pipeline.support.notes import caveat
from pipeline.support.tensorfiles import load_tensor, load_tensors
from pipeline.targets.compressed.groups import group_scheme
from pipeline.targets.compressed.layout import TENSORS, module_encoded
from pipeline.targets.names import Names, Part
from pipeline.targets.stored import Outputs, Stored, saved_architecture

_TOLERANCE = 0.01  # of a matrix's norm: the library multiplies in its scales' type, often bf16


class CompressedFolder(Stored):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._index = find_checkpoint(str(path)).tensors
        self._module: nn.Module | None = None
        self.settings = read_json(path / "config.json").get("quantization_config") or {}
        self.architecture = saved_architecture(path)
        if self.settings.get("kv_cache_scheme"):
            self.notes.append(
                caveat("The attention cache stays in fp32: its FP8 scales are not used.")
            )

    def skeleton(self, model: nn.Module | None) -> Any:
        self._module = super().skeleton(model)
        return self._module

    @cached_property
    def _names(self) -> Names:
        return Names(self.skeleton(self._module), self._index)

    def schemes(self) -> dict[str, str]:
        names = {}
        for key, stored in self._index.items():
            module, _, last = key.rpartition(".")
            if last in ("weight", "weight_packed") and f"{module}.weight_scale" in self._index:
                names[module] = self.scheme(module).name
            elif last == "weight" and len(stored.shape) == 2:
                names[module] = stored.dtype
        return names

    def _group(self, module: str) -> dict[str, Any]:
        def names(target: str) -> bool:
            return target == module or bool(target[:3] == "re:" and re.match(target[3:], module))

        groups = list(self.settings["config_groups"].values())
        listed = [group for group in groups if any(map(names, group["targets"]))]
        return (listed or [group for group in groups if "Linear" in group["targets"]])[0]

    def scheme(self, module: str) -> Scheme:
        """Of a module, by its stored name."""
        try:
            return group_scheme(self._group(module))
        except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
            raise UserError(
                f"{module} in {self.path} has a scheme that only transformers loads ({error})."
            ) from None

    def tensor(self, name: str) -> Tensor:
        return self._load(self._names.tensor(name))

    def _load(self, key: str) -> Tensor:
        if key not in self._index:
            raise UserError(f"{self.path} lacks {key}. Give a whole export of this model.")
        return load_tensor(self._index[key].file, key)

    def _present(self, keys: dict[str, str]) -> dict[str, Tensor]:
        """Those of the named tensors that the folder has. Opening a file is slow, so it is once."""
        files = {key: self._index[key].file for key in keys.values() if key in self._index}
        loaded: dict[str, Tensor] = {}
        for file in set(files.values()):
            loaded |= load_tensors(file, *(key for key in files if files[key] == file))
        return {name: loaded[key] for name, key in keys.items() if key in loaded}

    def encoded(self, layer: Layer) -> Encoded:
        parts = self._names.parts(layer)
        module = parts[0].module
        if self.settings.get("transform_config") or f"{module}.weight_g_idx" in self._index:
            raise UserError(
                f"{self.path} has transforms or reordered groups. Load it with transformers."
            )
        is_split = layer.expert is not None and f"{module}.weight" in self._index
        if f"{module}.weight_scale" not in self._index and not is_split:
            return self.unquantized(layer)
        first, *rest = [self._part(part, layer.cols) for part in parts]
        if not rest:
            return first
        pieces = (first, *rest)
        qparams = {k: torch.cat([piece.qparams[k] for piece in pieces]) for k in first.qparams}
        return Encoded(first.scheme, torch.cat([piece.codes for piece in pieces]), qparams)

    def _part(self, part: Part, cols: int) -> Encoded:
        keys = {name: f"{part.module}.{name}" for name in TENSORS}
        if keys["weight_scale"] not in self._index:
            weight = self._load(keys["weight"])
            return Encoded(FLOAT_SCHEMES[weight.dtype], weight, {})
        tensors = self._present(keys)
        rows = part.rows.stop - part.rows.start
        try:
            return module_encoded(self.scheme(part.module), tensors, rows, cols)
        except KeyError as missing:
            raise UserError(
                f"{self.path} lacks {keys[missing.args[0]]}. Give a whole export of this model."
            ) from None

    def prove(self, ours: Outputs, batches: Sequence[Any]) -> str | None:
        """The format's own library expands the smallest matrix of each scheme.

        Unlike transformers, that needs no more memory than a streamed model has.
        """
        scales = [key for key in self._index if key.endswith(".weight_scale")]
        scales.sort(key=lambda key: self._index[key].shape, reverse=True)
        modules = (key.removesuffix(".weight_scale") for key in scales)
        # Of a tied table's two modules, only one has the codes.
        samples = {
            self.scheme(module): module
            for module in modules
            if f"{module}.weight" in self._index or f"{module}.weight_packed" in self._index
        }
        for module in samples.values():
            theirs = self._decompressed(module)
            rows, cols = theirs.shape
            error = self._part(Part(module, slice(0, rows)), cols).decode() - theirs
            if not error.norm() <= _TOLERANCE * theirs.norm():
                raise MismatchError(
                    f"compressed-tensors expands {module} to other weights than we measured. "
                    "Use target=native, which reuses the calibration."
                )
        return f"compressed-tensors {version('compressed-tensors')}" if samples else None

    def _decompressed(self, module: str) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        keys = {name: f"{module}.{name}" for name in (*TENSORS, "weight_shape")}
        tensors = self._present(keys)
        group = self._group(module)
        try:
            compressor = BaseCompressor.get_value_from_registry(
                group.get("format") or self.settings["format"]
            )
            expanded = compressor.decompress(tensors, QuantizationScheme.model_validate(group))
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            raise MismatchError(
                f"compressed-tensors cannot expand {module} ({gist(error)}). Use target=native, "
                "which reuses the calibration."
            ) from None
        return expanded["weight"].float()
