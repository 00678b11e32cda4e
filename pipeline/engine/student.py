"""Student: what learns of a quantized model on one device, and one step of its learning."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.algorithms.learning import STATE_BYTES, Learner
from pipeline.algorithms.linalg import row_squares
from pipeline.engine.reference import Reference
from pipeline.engine.rounder import Rounded
from pipeline.engine.sweep import backward
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.network import Network
from pipeline.models.taps import Product
from pipeline.models.tasks import Predictions
from pipeline.support.placement import Placement

# Of a step on one batch at rate 1. Adam's are a share of the relative error that rounding has left,
# and a code's is in levels. The more weights share a token's loss, the less it tells of each. So
# the first two are for a million weights, and fall with the root of their count.
_SCALE_STEP, _CODE_STEP, _VECTOR_STEP = 0.007, 0.033, 0.006
_FEWEST_MILLIONS = 0.5
_SAMPLED = 15  # the curve needs the KL of one prediction in so many


class _Learning(nn.Module):
    """All that takes steps."""

    def __init__(self, learners: Iterable[Learner], vectors: Iterable[Tensor]) -> None:
        super().__init__()
        self.learners, self.vectors = nn.ModuleList(learners), nn.ParameterList(vectors)

    def forward(self, matrices: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tensor:
        """A number with these gradients. Through its backward pass, DDP averages them."""
        terms = [own(gradient) for own, gradient in zip(self.learners, matrices, strict=True)]
        terms += [own.dot(gradient) for own, gradient in zip(self.vectors, vectors, strict=True)]
        return torch.stack(terms).sum()


class Student:
    """The `rounded` weights, of which the `layers` and the norms and biases in `vectors` learn."""

    def __init__(
        self,
        rounded: Rounded,
        placement: Placement,
        layers: Sequence[Layer],
        vectors: Mapping[str, Tensor],
        keeps_activations: bool = False,
    ) -> None:
        self._rounded, self._keeps_activations = rounded, keeps_activations
        self._learners = {layer: Learner(rounded.encoded(layer)) for layer in layers}
        copies = (vector.to(torch.float32, copy=True) for vector in vectors.values())
        self.module = _Learning(self._learners.values(), copies).to(placement.device)
        self.vectors = dict(zip(vectors, self.module.vectors, strict=True))
        state_bytes = STATE_BYTES * sum(layer.parameters for layer in layers)
        self.placement = replace(placement, device_bytes=placement.device_bytes - state_bytes)
        quantized = [x for x in rounded.model.layers if not rounded.plan[x.name].is_float]
        self._pace = max(sum(x.parameters for x in quantized) / 1e6, _FEWEST_MILLIONS) ** -0.5
        self.optimizer = torch.optim.Adam(self._groups(), eps=1e-16)

    def _groups(self) -> list[dict[str, Any]]:
        """A layer's `peak` follows its own rounding error, so one rate suits 2 bits and 8."""
        groups, errors = [], []
        for layer, learner in self._learners.items():
            weight = self._rounded.model.weight(layer, self.placement).to(self.placement.device)
            noise = row_squares(learner.encoded().decode(self.placement).sub_(weight)).sum()
            errors.append(float(noise / row_squares(weight).sum().clamp(min=1e-30)) ** 0.5)
            peak = self._pace * _SCALE_STEP * errors[-1]
            groups.append({"params": [*learner.log_gains.values()], "peak": peak})
        typical = float(torch.tensor(errors).median())
        for vector in self.vectors.values():
            size = float(vector.detach().abs().median())
            groups.append({"params": [vector], "peak": _VECTOR_STEP * typical * size})
        return groups

    def encoded(self, layer: Layer) -> Encoded:
        learner = self._learners.get(layer)
        return self._rounded.encoded(layer) if learner is None else learner.encoded()

    def tensor(self, name: str) -> Tensor:
        original = self._rounded.tensor(name)
        return self.vectors[name].detach().to(original.dtype) if name in self.vectors else original

    def learn(self, batches: Sequence[Any], rate: float, shared: Callable[..., Tensor]) -> float:
        """One step. `shared` is the `module`, or DDP around it. Returns the KL before the step."""
        matrices, vectors, kl = self._gradients(batches)
        total = shared(matrices, vectors)
        del matrices  # so that each is freed once the backward pass has copied it
        total.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["peak"]
        self.optimizer.step()
        for learner in self._learners.values():
            learner.move_codes(rate * self._pace * _CODE_STEP)
        self.module.zero_grad()
        return kl

    def _gradients(self, batches: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], float]:
        model, placement = self._rounded.model, self.placement
        teacher = Reference.measure(model, placement, batches, precision=placement.precision)
        network = Network(model, placement, self, placement.precision)
        leaves = [network.tensor(name).requires_grad_() for name in self.vectors]
        matrices = {x: torch.zeros(x.rows, x.cols, device=placement.device) for x in self._learners}
        kls: list[Tensor] = []

        def visit(product: Product) -> None:
            if product.layer in matrices:
                product.add_weight_gradient(matrices[product.layer], placement.dtype)

        def direction(original: Predictions, logits: Tensor, span: slice) -> Tensor:
            expected = teacher.logits(original, span)
            kls.append(model.task.divergence(expected[::_SAMPLED], logits[::_SAMPLED]))
            return model.task.gradient(expected, logits)

        for number, (batch, original) in enumerate(zip(batches, teacher.predictions, strict=True)):
            own = partial(direction, original)
            backward(network, batch, number, visit, own, keeps=self._keeps_activations)
        vectors = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        return [*matrices.values()], vectors, float(torch.cat(kls).mean()) if kls else 0.0

    def state(self) -> dict[str, Tensor]:
        """All that changes, Adam's moments too."""
        moments = self.optimizer.state_dict()["state"].items()
        state = {f"adam.{n}.{name}": x for n, own in moments for name, x in own.items()}
        return {
            name: x.to("cpu", copy=True) for name, x in (state | self.module.state_dict()).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.module.load_state_dict({name: state[name] for name in self.module.state_dict()})
        saved = self.optimizer.state_dict()
        for key in (key for key in state if key.startswith("adam.")):
            _, number, name = key.split(".")
            saved["state"].setdefault(int(number), {})[name] = state[key].clone()
        self.optimizer.load_state_dict(saved)
