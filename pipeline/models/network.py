"""Network: a copy of the model that can run, and holds one block's weights at a time."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.formats.schemes import Encoded
from pipeline.models import tasks
from pipeline.models.batches import moved, split, values_of
from pipeline.models.experts import at_once
from pipeline.models.layers import Block, Layer
from pipeline.models.model import Model, Weights, by_parameter
from pipeline.models.products import fast_products
from pipeline.support.placement import CPU, Placement, Precision

_LOGIT_ROWS = 256  # logits exist for this many predictions at a time
_MOST_PINNED_BYTES = 1 << 30
_WEIGHTS_SHARE = 0.8  # of a GPU's memory: the most that a whole model may take

# A parameter as it is read: the original's fused experts, or its layers.
_Unloaded = Tensor | dict[Layer, Encoded]


class _ReachedHead(Exception):
    """Ends a forward pass before it makes any logits. Its argument is the head's input."""


class Opaque(nn.Module):
    """A model in another runtime. It can only be called whole, and gives what `forward` would."""


def spans(count: int) -> list[slice]:
    return [slice(start, start + _LOGIT_ROWS) for start in range(0, count, _LOGIT_ROWS)]


class Network:
    def __init__(
        self,
        model: Model,
        placement: Placement,
        weights: Weights | nn.Module | None = None,
        precision: Precision = "fp32",
    ) -> None:
        """`weights` are by default the original's. A loaded module may stand for them."""
        self.model, self.placement, self.precision = model, placement, precision
        self.loaded: dict[int, list[Layer]] = {}  # by the identity of their parameter
        self.attention: Any = contextlib.nullcontext()  # a mode in which it attends otherwise
        self._current: Block | None = None
        self._ahead: tuple[Block, Future[list[_Unloaded]]] | None = None
        self._quantizing: set[str] = set()
        if isinstance(weights, nn.Module):
            self.module: Any = weights
            self.device, self._resident = CPU, True
        else:
            self.module, self._weights = copy.deepcopy(model.module), weights or model
            self.device, self._resident = placement.device, False
            self._fill()
        for part in self.module.modules():  # a block that runs twice would write to a cache twice
            if hasattr(getattr(part, "config", None), "use_cache"):
                part.config.use_cache = False

    def _fill(self) -> None:
        """Everything but the blocks' matrices."""
        tensors = dict(self.module.named_parameters(remove_duplicate=False))
        tensors |= self.module.named_buffers(remove_duplicate=False)
        names: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            names.setdefault(id(tensor), []).append(name)
        self._aliases = {name: names[id(tensor)] for name, tensor in tensors.items()}
        values = {name: buffer for name, buffer in tensors.items() if not buffer.is_meta}
        values |= {name: self._weights.tensor(name) for name in self.model.untouched}
        for name, value in (values | self.model.counters).items():
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            self.put(name, value.to(self.device, dtype, copy=True))
        for block in self.model.blocks:
            self._release(block)
        self._load(self.model.outside)
        for table in self.module.modules():
            if isinstance(table, nn.Embedding):  # the residual stream starts there, in float32
                table.register_forward_hook(_as_float32)

    def hold(self, block: Block) -> None:
        """Load this block's matrices in place of the last one's.

        While a GPU works on it, the host reads the next one in the direction that we are going.
        """
        if self._resident or block is self._current:
            return
        last, blocks, ahead = self._current, self.model.blocks, self._ahead
        if last:
            self._release(last)
        self._load(block, ahead[1].result() if ahead and ahead[0] is block else None)
        self._current, self._ahead = block, None
        if self.device != CPU and block in blocks:
            place = blocks.index(block)
            place += -1 if last and last in blocks[place:] else 1
            if 0 <= place < len(blocks):
                reader = ThreadPoolExecutor(1)
                self._ahead = blocks[place], reader.submit(list, self._read(blocks[place]))
                reader.shutdown(wait=False)

    def let_go(self) -> None:
        """Of the block that is held."""
        if self._current and not self._resident:
            self._release(self._current)
        self._current = self._ahead = None

    @property
    def fits_whole(self) -> bool:
        if self.device == CPU:
            return not self.placement.streamed
        size = self._itemsize * self.model.parameters
        return size <= _WEIGHTS_SHARE * self.placement.device_bytes

    @property
    def _itemsize(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def hold_all(self) -> "Network":
        if not self._resident:
            for block in self.model.blocks:
                self._load(block)
            self._resident = True
        return self

    def held_bytes(self) -> int:
        return self._itemsize * sum(x.parameters for own in self.loaded.values() for x in own)

    def free_bytes(self) -> int:
        """Of the GPU's budget, beside the weights that are held."""
        return self.placement.device_bytes - self.held_bytes()

    def moved(self, tensor: Tensor) -> Tensor:
        """To the network's device, without waiting for that device's work."""
        return tensor.to(self.device, non_blocking=True)

    def _read(self, block: Block) -> Iterator[_Unloaded]:
        """Each parameter on the host, in its stored type. It is decoded on the device."""
        for name, layers in by_parameter(block.layers).items():
            if self._weights is self.model and layers[0].expert is not None:
                yield self._pinned(self.model.tensor(name))
            else:
                yield {x: self._weights.encoded(x).map(self._pinned) for x in layers}

    def _pinned(self, tensor: Tensor) -> Tensor:
        """A GPU copies from pinned memory while the host goes on."""
        pins = self.device.type == "cuda" and tensor.nbytes <= _MOST_PINNED_BYTES
        return tensor.contiguous().pin_memory() if pins else tensor

    def _load(self, block: Block, read: Iterable[_Unloaded] | None = None) -> None:
        parameters = by_parameter(block.layers).items()
        for (name, layers), stored in zip(parameters, read or self._read(block), strict=True):
            if self.precision == "bf16" and (floats := _floats(stored)) is not None:
                parameter = self.moved(floats).view(self.model.shape(name))
            elif isinstance(stored, Tensor):
                parameter = self.placement.empty(*stored.shape, device=self.device)
                parameter.copy_(self.moved(stored))
            else:
                parameter = self.model.parameter(
                    layers, partial(self._encoded, stored), self.placement
                )
            # Autocast would round it again at every call.
            self.put(name, parameter.bfloat16() if self.precision == "bf16" else parameter, layers)

    def _encoded(self, stored: Mapping[Layer, Encoded], layer: Layer) -> Encoded:
        """A layer as it is loaded. If its scheme says so, its input is rounded from then on."""
        encoded = stored[layer]
        if encoded.inputs and layer.name not in self._quantizing:
            self.module.get_submodule(layer.name).register_forward_pre_hook(encoded.inputs)
            self._quantizing.add(layer.name)
        return encoded.map(self.moved)

    def _release(self, block: Block) -> None:
        """What stands in takes no memory, and spoils any result that is computed from it."""
        nan = torch.full((), torch.nan, device=self.device)
        for name in by_parameter(block.layers):
            self.put(name, nan.expand(self.model.shape(name)))

    def tensor(self, name: str) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        return getattr(self.module.get_submodule(owner), attribute)

    def put(self, name: str, value: Tensor, layers: list[Layer] | None = None) -> None:
        """Set a parameter or buffer under each of its names. `layers` are those that it holds."""
        if not value.requires_grad:
            value = value.detach()  # no longer a view, so that views of it lead back to it
        self.loaded.pop(id(self.tensor(name)), None)
        if layers:
            self.loaded[id(value)] = layers
        for alias in self._aliases[name]:
            owner, _, attribute = alias.rpartition(".")
            module = self.module.get_submodule(owner)
            held = module._parameters if attribute in module._parameters else module._buffers
            held[attribute] = value

    def untie_head(self, weight: Tensor) -> None:
        self.module.get_output_embeddings()._parameters["weight"] = weight.to(self.device)

    @contextlib.contextmanager
    def replaced(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Try other values for some parameters."""
        before = {name: self.tensor(name) for name in values}
        layers = {name: self.loaded.get(id(tensor)) for name, tensor in before.items()}
        for name, value in values.items():
            self.put(name, value.to(self.device), layers[name])
        try:
            yield
        finally:
            for name, value in before.items():
                self.put(name, value, layers[name])

    @contextlib.contextmanager
    def intercepted(self, calls: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
        """Each named module calls `call(its own forward, *its arguments)` when it is run."""
        modules = [self.module.get_submodule(name) for name in calls]
        before = [vars(module).get("forward") for module in modules]
        for module, call in zip(modules, calls.values(), strict=True):
            module.forward = partial(call, module.forward)
        try:
            yield
        finally:
            for module, forward in zip(modules, before, strict=True):
                del module.forward
                if forward:
                    module.forward = forward

    def experts_at_once(self) -> contextlib.AbstractContextManager[None]:
        """On a GPU. A CPU would pay for the padding, and pays nothing for a launch."""
        return self.intercepted({} if self.device == CPU else at_once(self.module))

    @contextlib.contextmanager
    def running(self, tap: Any = None) -> Iterator[None]:
        """Enter it around anything that computes with the weights."""
        with (
            fast_products(self.precision, self.device),
            tap or contextlib.nullcontext(),
            self.attention,
        ):
            yield

    def predict(self, batch: Any) -> tuple[tasks.Predictions, Any]:
        """The model's own `forward`. If the model has a tail, the values are its head's inputs."""
        call = self._up_to_head if self.model.tail else None
        return tasks.predict(self.module, self.model.task, moved(batch, self.device), call)

    def _up_to_head(self, *args: Any, **kwargs: Any) -> Tensor:
        def stop(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _ReachedHead(inputs[0])

        # Batches that wait in one sweep each have such a hook. Whichever is first stops any.
        with self.module.get_output_embeddings().register_forward_pre_hook(stop, prepend=True):
            try:
                self.module(*args, **kwargs)
            except _ReachedHead as reached:
                return reached.args[0]
        raise AssertionError("a model with a tail calls its head")

    def logits(self, values: Tensor) -> Tensor:
        """From some rows of `predict`'s values, on the network's device.

        The model's `forward` is called once more, with its blocks skipped and these values handed
        to its head. So whatever it does to logits, such as scaling or capping them, is done.
        """
        if not (tail := self.model.tail):
            return values.to(self.device)
        outputs = tree_map_only(Tensor, lambda x: x.to(self.device), dict(tail.outputs))
        skipped = {name: partial(_returning, output) for name, output in outputs.items()}
        args, kwargs, _ = split(self.module, moved(tail.batch, self.device))
        head, inputs = self.module.get_output_embeddings(), values[None].to(self.device)
        with (
            self.intercepted(skipped),
            head.register_forward_pre_hook(partial(_returning, inputs), prepend=True),
        ):
            return values_of(self.module(*args, **kwargs))[0].float()


def _floats(stored: _Unloaded) -> Tensor | None:
    """The parameter itself, if it needs no decoding."""
    if isinstance(stored, Tensor):
        return stored
    (layer, encoded), *others = stored.items()
    if others or encoded.inputs or not encoded.scheme.is_float:
        return None
    return encoded.codes.T if layer.transposed else encoded.codes


def _as_float32(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def _returning(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value
