"""One weight's low-rank update, which peft merges in a model that has only that layer."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.sources.lora import LAYER_OPTIONS, TARGET_OPTIONS, Adapter
from pipeline.support.errors import gist

FACTORS = ("lora_A.weight", "lora_B.weight")


@dataclass(frozen=True)
class Update:
    adapter: Adapter
    path: str  # as the adapter names the layer, since its patterns match that
    keys: Mapping[str, str]  # the adapter's, by their names in peft's layer
    module: nn.Module | None  # on the meta device. None where peft adapts a bare parameter.
    inputs_first: bool  # whether a matrix is stored as [in, out]

    def check(self, weight: Tensor) -> float:
        """Refuse factors that do not fit this weight, and give their scale. No values are read."""
        import peft

        factors = {
            name: torch.empty(self.adapter.shape(key), device="meta")
            for name, key in self.keys.items()
        }
        if self._is_fused(weight):
            weight, factors = weight[0], _of_expert(factors, 0, len(weight))
        if getattr(self.module, "groups", 1) != 1:
            raise self.adapter.refusal(f"{self.path} is a grouped convolution")
        model = self._adapted(weight.mT if self.inputs_first else weight)
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        needed = {key.removeprefix(f"{self.path}."): tuple(t.shape) for key, t in state.items()}
        given = {name: tuple(tensor.shape) for name, tensor in factors.items()}
        if given != needed:
            raise self.adapter.refusal(
                f"the tensors of {self.path} are not those that its config asks for: it has "
                f"{given}, and needs {needed}"
            )
        layer: Any = model.get_submodule(self.path)
        return layer.scaling["default"]

    def __call__(self, weight: Tensor) -> Tensor:
        """Merged in float32, and rounded once."""
        factors = {name: self.adapter.tensor(key).float() for name, key in self.keys.items()}
        if not self._is_fused(weight):
            return self._merged(weight, factors)
        merged = torch.empty_like(weight)
        for expert, matrix in enumerate(weight):
            merged[expert] = self._merged(matrix, _of_expert(factors, expert, len(weight)))
        return merged

    def _is_fused(self, weight: Tensor) -> bool:
        return weight.dim() == 3 and not isinstance(self.module, nn.Conv1d)

    def _merged(self, weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        import peft

        model = self._adapted(weight.mT if self.inputs_first else weight)
        peft.set_peft_model_state_dict(model, {f"{self.path}.{k}": t for k, t in factors.items()})
        layer: Any = model.get_submodule(self.path)
        with torch.no_grad():
            layer.merge()
        merged = layer.get_base_layer().weight.detach().to(weight.dtype)
        return merged.mT if self.inputs_first else merged

    def _adapted(self, weight: Tensor) -> nn.Module:
        """A model with a float32 copy of the weight at `path`, and new factors from peft."""
        import peft

        model = _plain_layer(self.module, weight.to(torch.float32, copy=True))
        for name in reversed(self.path.split(".")):
            child, model = model, nn.Module()
            model.add_module(name, child)
        given = self.adapter.options
        options = {key: given[key] for key in LAYER_OPTIONS if given.get(key) is not None}
        # peft repeats these two starts when it loads an adapter, since they change the base.
        if weight.is_meta or options.get("init_lora_weights") not in ("pissa", "olora"):
            options["init_lora_weights"] = True
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
                config = peft.LoraConfig(target_modules=[self.path], **options)
                return peft.inject_adapter_in_model(config, model)
        except (ValueError, TypeError) as error:
            raise self.adapter.refusal(f"peft rejects its config ({gist(error)})") from None


def is_targeted(adapter: Adapter, *paths: str) -> bool:
    """Whether peft would adapt the module with one of these names. If not, it loads no factors."""
    import peft
    from peft.tuners.tuners_utils import check_target_module_exists

    config = peft.LoraConfig(**{key: adapter.options.get(key) for key in TARGET_OPTIONS})
    if config.target_modules in (None, "all-linear"):  # the model decides
        return True
    return any(check_target_module_exists(config, path) for path in paths)


def _of_expert(factors: Mapping[str, Tensor], expert: int, experts: int) -> dict[str, Tensor]:
    """Fused experts' A is [experts · rank, in], and their B is [out, rank · experts]."""
    a, b = (factors[name] for name in FACTORS)
    own = a.unflatten(0, (experts, -1))[expert], b.unflatten(1, (-1, experts))[..., expert]
    return {**factors, **dict(zip(FACTORS, own, strict=True))}


def _plain_layer(module: nn.Module | None, weight: Tensor) -> nn.Module:
    """A layer of the module's kind around this weight, whose size may not be the module's."""
    layer: Any
    if isinstance(module, nn.Embedding):
        return nn.Embedding.from_pretrained(weight)
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        layer = copy.deepcopy(module)
    else:
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(weight.new_zeros(len(weight)))
    return layer
