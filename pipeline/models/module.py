"""Any `torch.nn.Module` as a subject, held whole in memory."""

import copy
import hashlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from pipeline.errors import UserError
from pipeline.formats.schemes import FLOAT_SCHEMES
from pipeline.models import tasks
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.layers import find_layers
from pipeline.models.products import Precision, fast_products
from pipeline.models.subject import Inputs, Subject, Tensors, Weights, quantizing

Runner = Callable[[Any], tasks.Predictions]  # from a batch


class ModuleSource(Subject):
    """Works on a float32 copy on the CPU, in eval mode. The caller's model is never changed."""

    def __init__(self, model: nn.Module, task: str, checkpoint: Checkpoint | None = None) -> None:
        self.layers, self.task, self.checkpoint = find_layers(model), task, checkpoint
        if not self.layers:
            raise UserError(
                f"{type(model).__name__} has no Linear, Conv1D, Conv2d, embedding or expert "
                "weights, so there is nothing to quantize."
            )
        state = model.state_dict(keep_vars=True)
        self._types = {name: t.dtype for name, t in state.items() if isinstance(t, Tensor)}
        seen = {id(state[layer.parameter]) for layer in self.layers}
        self.untouched, self._counters = {}, {}
        for name in self._types:
            if id(tensor := state[name]) in seen:
                continue
            seen.add(id(tensor))
            if tensor.dtype in FLOAT_SCHEMES:
                self.untouched[name] = FLOAT_SCHEMES[tensor.dtype]
            else:
                self._counters[name] = tensor.detach().cpu().clone()
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.size_bytes = sum(state[name].nbytes for name in self.untouched) + sum(
            layer.original.size_bytes(layer.rows, layer.cols) for layer in self.layers
        )
        self.depth = 1 + max(-1 if layer.block is None else layer.block for layer in self.layers)
        self.device = state[self.layers[0].parameter].device
        self.model = copy.deepcopy(model).to("cpu", torch.float32).eval().requires_grad_(False)
        self.model.zero_grad()
        if any(layer.expert is not None for layer in self.layers) and hasattr(
            self.model, "set_experts_implementation"
        ):
            self.model.set_experts_implementation("eager")  # one product for each expert
        self._state = self.model.state_dict()

    @property
    def counters(self) -> dict[str, Tensor]:
        return self._counters

    @cached_property
    def weights_id(self) -> str:
        digest = hashlib.sha256()
        for layer in self.layers:
            digest.update(self.weight(layer).numpy().data)
        return digest.hexdigest()[:20]

    @property
    def left_alone(self) -> list[str]:
        """Matrices that are no layer of a kind that we know."""
        return [name for name in self.untouched if sum(n > 1 for n in self.shape(name)) > 1]

    def tensor(self, name: str) -> Tensor:
        return self._state[name].to(self._types[name])

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._state[name].shape)

    def replacements(self, weights: Weights | None, tensors: Tensors | None) -> dict[str, Tensor]:
        found = {name: tensors(name).float() for name in self.untouched} if tensors else {}
        for layer in self.layers if weights else ():
            if layer.parameter not in found:
                found[layer.parameter] = torch.empty_like(self._state[layer.parameter])
            layer.store(found[layer.parameter], weights(layer))  # type: ignore[misc]
        return found

    def network(
        self,
        weights: Weights | None = None,
        precision: Precision = "fp32",
        tensors: Tensors | None = None,
        inputs: Inputs | None = None,
    ) -> Runner:
        return partial(self.run, self.replacements(weights, tensors), inputs or {})

    def run(self, replacements: dict[str, Tensor], inputs: Inputs, batch: Any) -> tasks.Predictions:
        def call(*args: Any, **kwargs: Any) -> Any:
            return functional_call(self.model, replacements, args, kwargs)

        with quantizing(self.model, inputs), fast_products():
            return tasks.predict(self.model, self.task, batch, call)

    def rebuilt(self, weights: Weights, tensors: Tensors, inputs: Inputs) -> nn.Module:
        """A model of its own with these values, in the types and on the device of the original."""
        model, values = copy.deepcopy(self.model), self.replacements(weights, tensors)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in self._types:
                tensor.data = values.get(name, self._counters.get(name, tensor.data)).to(
                    self._types[name]
                )
        for name, quantizer in inputs.items():
            model.get_submodule(name).register_forward_pre_hook(quantizer)
        return model.to(self.device)
