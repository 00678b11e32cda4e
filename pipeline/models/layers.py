"""The matrices of a model that can be quantized, and the blocks that hold them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.schemes import FLOAT_SCHEMES, FloatScheme
from pipeline.support.errors import UserError

_NUMBERED = re.compile(r"(.+?)\.(\d+)\.(.+)")  # a stack of blocks, a place in it, and the rest


@dataclass(frozen=True)
class Layer:
    """One weight matrix, seen as [rows, cols]: outputs by inputs, or tokens by width."""

    name: str  # of its module; or of its parameter, and then its expert's number
    kind: str  # the name without its block's prefix, such as "mlp.up_proj"
    block: int | None  # its block's place in their stack
    rows: int
    cols: int
    original: FloatScheme  # how the source stores it
    transposed: bool = False  # the source stores [cols, rows], as GPT-2's Conv1D does
    lookup: bool = False  # an embedding
    head: str | None = None  # the module that turns states into logits with this matrix
    aliases: tuple[str, ...] = ()  # further modules that share the matrix
    bare: str | None = None  # its parameter, if no module of its own multiplies by it
    expert: int | None = None  # its place in a parameter that fuses several
    router: bool = False  # it chooses among experts
    vision: bool = False  # in a language model's tower for pictures or sound, or its projector

    @property
    def parameters(self) -> int:
        return self.rows * self.cols

    @property
    def parameter(self) -> str:
        return self.bare or f"{self.name}.weight"

    @property
    def modules(self) -> tuple[str, ...]:
        """Every module that uses the matrix: two for a tied embedding."""
        if self.head and self.lookup:
            return (self.name, self.head, *self.aliases)
        return (self.name, *self.aliases)

    @property
    def product(self) -> str | None:
        """The module that multiplies by the matrix. A mere lookup table has none."""
        return self.head if self.lookup else self.name

    @property
    def owns_input(self) -> bool:
        """Whether one module takes the layer's input, so that it can be quantized."""
        return not (self.lookup or self.bare or self.aliases)

    def matrix(self, parameter: Tensor) -> Tensor:
        """A view of the parameter where its layout allows."""
        part = parameter if self.expert is None else parameter[self.expert]
        return part.T if self.transposed else part.flatten(1)

    def store(self, parameter: Tensor, matrix: Tensor) -> None:
        part = parameter if self.expert is None else parameter[self.expert]
        part.copy_(matrix.T if self.transposed else matrix.reshape(part.shape))

    def matches(self, pattern: str) -> bool:
        """Whether a glob matches a run of whole dotted parts of the layer's name."""
        globs = pattern.split(".")
        names = [f"{module}.weight".split(".") for module in self.modules]
        return any(
            all(map(fnmatchcase, parts[start : start + len(globs)], globs))
            for parts in names
            for start in range(len(parts) - len(globs) + 1)
        )


def assembled(layers: Sequence[Layer], matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """The parameter that holds these layers, with a gradient towards their matrices."""
    parts = [matrix.T if layers[0].transposed else matrix for matrix in matrices]
    return (parts[0] if len(parts) == 1 else torch.stack(parts)).reshape(*shape)


@dataclass(frozen=True)
class Block:
    """A module whose layers are loaded, measured and rounded together."""

    name: str
    layers: tuple[Layer, ...]


def is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D, known by name so that other models need not import transformers."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def find_layers(model: nn.Module) -> tuple[Layer, ...]:
    """Linear, Conv1D, Conv2d, embeddings, attention's input projection and fused experts."""
    by_weight: dict[tuple[int, int | None], Layer] = {}
    for prefix, module in model.named_modules():
        for own_name, parameter in module.named_parameters(recurse=False):
            for layer in _layers_of(prefix, module, own_name, parameter):
                key = (id(parameter), layer.expert)
                by_weight[key] = _shared(by_weight[key], layer) if key in by_weight else layer
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    matches = [_NUMBERED.fullmatch(layer.kind) for layer in by_weight.values()]
    one_stack = len({match[1] for match in matches if match}) == 1
    layers, towers, mixtures = [], set(map(id, tower_parameters(model))), expert_counts(model)
    for ((identity, _), layer), match in zip(by_weight.items(), matches, strict=True):
        if match:
            kind = match[3] if one_stack else f"{match[1]}.*.{match[3]}"
            kind = re.sub(r"\bexperts\.\d+\.", "experts.*.", kind)  # a list of modules
            layer = replace(layer, kind=kind, block=int(match[2]))
        if layer.owns_input and model.get_submodule(layer.name) is head:
            layer = replace(layer, head=layer.name)
        router = is_router(layer.name, layer.rows, mixtures)
        layers.append(replace(layer, router=router, vision=identity in towers))
    return tuple(layers)


def tower_parameters(model: Any) -> list[Tensor]:
    """Those of a vision-language model that text alone never reaches."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "get_text_config") or config.is_encoder_decoder:
        return []
    if config.get_text_config() is config or not model.can_generate():
        return []
    language = [*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()]
    reached = set(map(id, language))
    return [parameter for parameter in model.parameters() if id(parameter) not in reached]


def expert_counts(model: nn.Module) -> dict[str, int]:
    """By the name of each module that holds `experts`, be they fused or a list of modules."""
    counts = {}
    for name, module in model.named_modules():
        experts = getattr(module, "experts", None)
        if isinstance(experts, nn.ModuleList | nn.ModuleDict):
            counts[name] = len(experts)
        elif isinstance(experts, nn.Module):
            fused = [len(weight) for weight in experts.parameters() if weight.dim() == 3]
            counts[name] = max(fused, default=0)
    return counts


def is_router(name: str, rows: int, mixtures: dict[str, int]) -> bool:
    """A matrix beside the experts with a row for each of them, or a shared expert's gate."""
    owner = name
    while owner and owner not in mixtures:
        owner = owner.rpartition(".")[0]
    inside = name.removeprefix(owner).lstrip(".")
    return owner in mixtures and rows in (1, mixtures[owner]) and "experts" not in inside


def find_blocks(model: nn.Module, layers: Sequence[Layer]) -> list[Block]:
    """The members of a `ModuleList` that transformers marks as safe to run a second time.

    A matrix that is also used outside its block belongs to none.
    """
    names: list[str] = []
    for prefix, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not prefix.startswith(tuple(names)):
            names += [f"{prefix}.{k}." for k, child in module.named_children() if _is_block(child)]
    owners: dict[int, set[str | None]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        block = next(filter(name.startswith, names), None)
        owners.setdefault(id(parameter), set()).add(block)
    members: dict[str | None, list[Layer]] = {}
    for layer in layers:
        block, *others = owners[id(model.get_parameter(layer.parameter))]
        members.setdefault(None if others else block, []).append(layer)
    return [Block(name[:-1], tuple(members[name])) for name in names if name in members]


def _is_block(module: nn.Module) -> bool:
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def _shared(first: Layer, second: Layer) -> Layer:
    if second.lookup and not first.lookup:  # a table names the layer, wherever it stands
        return replace(second, head=first.name, aliases=first.aliases)
    if first.lookup and not second.lookup and not first.head:
        return replace(first, head=second.name)
    return replace(first, aliases=(*first.aliases, second.name))


def _layers_of(prefix: str, module: nn.Module, own_name: str, weight: Tensor) -> Iterator[Layer]:
    parameter = f"{prefix}.{own_name}".lstrip(".")
    usual = own_name == "weight" and (
        isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding) or is_conv1d(module)
    )
    fused = weight.dim() == 3 and "expert" in f"{parameter} {type(module).__name__}".lower()
    attention = isinstance(module, nn.MultiheadAttention) and own_name.endswith("proj_weight")
    if not (usual or fused or attention) or not weight.numel():
        return
    if weight.dtype not in FLOAT_SCHEMES:
        raise UserError(f"{parameter} is {weight.dtype}. Start from bf16, fp16 or fp32 weights.")
    transposed = is_conv1d(module) or (fused and getattr(module, "is_transposed", False))
    shape = weight.shape[1:] if fused else weight.shape
    rows, cols = shape[0], math.prod(shape[1:])
    if transposed:
        rows, cols = cols, rows
    # Attention multiplies by its output projection's weight without calling that module.
    called = usual and prefix and type(module).__name__ != "NonDynamicallyQuantizableLinear"
    for expert in range(len(weight)) if fused else [None]:
        name = prefix if usual and prefix else parameter + (f".{expert}" if fused else "")
        yield Layer(
            name=name,
            kind=parameter if fused else name,
            block=None,
            rows=rows,
            cols=cols,
            original=FLOAT_SCHEMES[weight.dtype],
            transposed=transposed,
            lookup=isinstance(module, nn.Embedding),
            bare=None if called else parameter,
            expert=expert,
        )
