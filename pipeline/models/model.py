"""Model: any `torch.nn.Module` without its weights, and a way to read each of them."""

import copy
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, FloatScheme
from pipeline.models.checkpoint import Checkpoint, load_tokenizer
from pipeline.models.hollow import whole_sha256
from pipeline.models.layers import Block, Layer, expert_counts, find_blocks, find_layers, is_router
from pipeline.models.tasks import Task
from pipeline.support.errors import UserError
from pipeline.support.files import digest, file_digest, read_json
from pipeline.support.notes import Note
from pipeline.support.placement import IN_MEMORY, Placement


class Weights(Protocol):
    """The values of a model's tensors: the original's, a plan's, or those in a written file."""

    def encoded(self, layer: Layer) -> Encoded: ...

    def tensor(self, name: str) -> Tensor:
        """Any tensor that is not a layer's matrix."""


@dataclass(frozen=True)
class Tail:
    """One recorded call, with which the model's head can be run without its blocks."""

    batch: Any
    outputs: Mapping[str, Any]  # of the modules that hold the blocks, by name


class Model:
    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[Layer],
        read: Callable[[str], Tensor],
        task: Task,
        checkpoint: Checkpoint | None = None,
        sha256: Callable[[Path], str] = file_digest,
    ) -> None:
        """`module` has its parameters on the meta device, in the types that `read` gives."""
        if not layers:
            raise UserError(
                f"{type(module).__name__} has no Linear, Conv1D, Conv2d, embedding or expert "
                "weights, so there is nothing to quantize."
            )
        self.module: Any = module.eval().requires_grad_(False)
        self.layers, self.tensor, self.task, self.checkpoint = tuple(layers), read, task, checkpoint
        choose_experts = getattr(module, "set_experts_implementation", None)
        if choose_experts and any(layer.expert is not None for layer in layers):
            choose_experts("eager")  # one product for each expert
        self.config: Any = getattr(module, "config", None)
        self.blocks = find_blocks(module, self.layers)
        self.parameters = sum(parameter.numel() for parameter in module.parameters())
        self.notes: list[Note] = []
        self.prompts: Sequence[str] = ()  # that an embedding model's users put before their texts
        self.unloaded: list[str] = []  # the checkpoint's tensors that the module has no place for
        self.sha256 = sha256  # a store's remembers unchanged files
        self.in_memory = False  # whether the weights are a module's, and not the checkpoint's
        self.home = torch.device("cpu")  # where the user's own copy of the model was
        self.tail: Tail | None = None  # see `running_as`

        self._state = state_of(module)
        matrices = {id(module.get_parameter(layer.parameter)) for layer in layers}
        self.untouched: dict[str, FloatScheme] = {}  # norms, biases and the like
        self.counters: dict[str, Tensor] = {}  # integers, such as batch norm's count of batches
        for name, tensor in self._state.items():
            if tensor.dtype not in FLOAT_SCHEMES:
                self.counters[name] = read(name)
            elif id(tensor) not in matrices:
                self.untouched[name] = FLOAT_SCHEMES[tensor.dtype]

    @classmethod
    def from_module(cls, module: nn.Module, task: Task) -> "Model":
        """The weights are copied, so the caller's module is never changed."""
        state = {name: t.detach().to("cpu", copy=True) for name, t in state_of(module).items()}
        empty = {name: parameter.detach().to("meta") for name, parameter in state.items()}
        for name, buffer in module.named_buffers():
            if name not in state:  # one that is not saved stays in the skeleton
                empty[name] = buffer.detach().to("cpu", copy=True)
        skeleton = with_tensors(module, empty)
        model = cls(skeleton, find_layers(skeleton), _reader(module, state), task)
        model.in_memory = True
        model.home = module.get_parameter(model.layers[0].parameter).device
        return model

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self._state[name] if name in self._state else self.module.get_parameter(name)
        return tuple(tensor.shape)

    def encoded(self, layer: Layer) -> Encoded:
        return Encoded(layer.original, layer.matrix(self.tensor(layer.parameter)), {})

    def weight(self, layer: Layer, placement: Placement = IN_MEMORY) -> Tensor:
        """Float32 [rows, cols]."""
        return self.encoded(layer).decode(placement)

    def parameter(
        self,
        layers: Sequence[Layer],
        encoded: Callable[[Layer], Encoded],
        placement: Placement = IN_MEMORY,
    ) -> Tensor:
        """The float32 parameter that holds these layers: one, or each of its fused experts."""
        first, shape = layers[0], self.shape(layers[0].parameter)
        if first.expert is None:
            matrix = encoded(first).decode(placement)
            return matrix.T if first.transposed else matrix.view(shape)
        parameter = placement.empty(*shape, device=placement.device)
        for layer in layers:
            layer.store(parameter, encoded(layer).decode())
        return parameter

    def changed(self, change: Callable[[str, Tensor], Tensor]) -> "Model":
        """The same model, with each tensor passed through `change` as it is read."""
        other = copy.copy(self)
        other.tensor = lambda name: change(name, self.tensor(name))
        return other

    def running_as(self, blocks: Sequence[Block], tail: Tail | None = None) -> "Model":
        """The same model, with its blocks in this order, and perhaps a head that can run alone."""
        other = copy.copy(self)
        other.blocks, other.tail = list(blocks), tail
        return other

    def rebuilt(self, weights: Weights, dtype: torch.dtype | None = None) -> nn.Module:
        """An ordinary module on the CPU with these weights, by default in the original's types."""
        values = {name: weights.tensor(name) for name in self.untouched}
        quantizers: dict[str, InputQuantizer] = {}
        for name, layers in by_parameter(self.layers).items():
            encoded = {layer: weights.encoded(layer) for layer in layers}
            values[name] = self.parameter(layers, encoded.__getitem__).contiguous()
            quantizers |= {layer.name: e.inputs for layer, e in encoded.items() if e.inputs}
        values = {k: v.to(dtype or self.tensor_type(k), copy=True) for k, v in values.items()}
        module = with_tensors(self.module, values | copy.deepcopy(self.counters))
        for name, quantizer in quantizers.items():
            module.get_submodule(name).register_forward_pre_hook(quantizer)
        return module

    def tensor_type(self, name: str) -> torch.dtype:
        if name in self.untouched:
            return self.untouched[name].dtype
        return self.module.get_parameter(name).dtype

    def layers_in(self, block: int | None) -> list[Layer]:
        return [layer for layer in self.layers if layer.block == block]

    @property
    def outside(self) -> Block:
        """The layers that belong to no block: all of them, in a module that has none."""
        inside = {layer.name for block in self.blocks for layer in block.layers}
        return Block("", tuple(layer for layer in self.layers if layer.name not in inside))

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else type(self.module).__name__

    @cached_property
    def weights_id(self) -> str:
        """Names the model in saved plans and tables."""
        if self.checkpoint and self.checkpoint.shards:
            return digest(
                [whole_sha256(shard) or self.sha256(shard) for shard in self.checkpoint.shards]
            )
        sha256 = hashlib.sha256()
        for layer in self.layers:
            sha256.update(self.weight(layer).numpy().data)
        return sha256.hexdigest()[:20]

    @cached_property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._state.values() if tensor.is_floating_point())

    @property
    def depth(self) -> int:
        return 1 + max(-1 if layer.block is None else layer.block for layer in self.layers)

    @property
    def stored_as(self) -> FloatScheme:
        return max(self.layers, key=lambda layer: layer.parameters).original

    @property
    def left_alone(self) -> list[str]:
        """Matrices that are no layer of a kind that we know. Routers stay in float anyway."""
        matrices = [name for name in self.untouched if sum(n > 1 for n in self.shape(name)) > 1]
        mixtures = expert_counts(self.module)
        return [name for name in matrices if not is_router(name, self.shape(name)[0], mixtures)]

    # The rest is for transformers' language models.

    @cached_property
    def tokenizer(self) -> Any:
        assert self.checkpoint
        return load_tokenizer(self.checkpoint)

    @property
    def embedding(self) -> Layer:
        return self.layer_of(self.module.get_input_embeddings())

    @property
    def head(self) -> Layer:
        return self.layer_of(self.module.get_output_embeddings())

    def layer_of(self, module: nn.Module) -> Layer:
        return next(
            x for x in self.layers if self.module.get_parameter(x.parameter) is module.weight
        )

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, key-value heads and the width of one head. Zeros with no attention."""
        config = self.config.get_text_config()
        if not (queries := getattr(config, "num_attention_heads", 0)):
            return 0, 0, 0
        shared = getattr(config, "num_key_value_heads", None) or queries
        return queries, shared, getattr(config, "head_dim", None) or config.hidden_size // queries

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end a generation."""
        assert self.checkpoint
        path = self.checkpoint.folder / "generation_config.json"
        ids = read_json(path).get("eos_token_id") if path.exists() else self.config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and saved buffer once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def _reader(module: nn.Module, values: Mapping[str, Tensor]) -> Callable[[str], Tensor]:
    """A tied tensor answers to each of its names."""
    state = module.state_dict(keep_vars=True)
    by_identity = {id(state[name]): value for name, value in values.items()}
    return {k: by_identity[id(t)] for k, t in state.items() if id(t) in by_identity}.__getitem__


def with_tensors(module: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    """A deep copy in which these tensors stand for the module's own, ties included."""
    state, replacements = dict(module.named_buffers()) | module.state_dict(keep_vars=True), {}
    for name, value in values.items():
        is_parameter = isinstance(state[name], nn.Parameter)
        replacements[id(state[name])] = nn.Parameter(value, False) if is_parameter else value
    return copy.deepcopy(module, replacements)


def by_parameter(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.parameter, []).append(layer)
    return groups
