"""What vLLM does to a model's layers: which it may fuse, and which side it splits among ranks."""

import re
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.layers import Layer
from pipeline.models.model import Model, state_of, with_tensors
from pipeline.support.console import log, silenced
from pipeline.support.errors import gist

# What the servers call the layers that they fuse, by the first of them.
_FUSED = {
    "q_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj_with_mqa",
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_b": "in_proj_ba",
    "w1": "gate_up_proj",
}
_NESTING = r"(model\.|language_model\.)*"


def server_pattern(modules: Iterable[str]) -> str:
    """Matches these modules of a language model's blocks, fused or not, and none of a tower's.

    SGLang nests the blocks in its own way for each family, and looks for a fused module's name
    unless the family's class lists its parts.
    """
    stems = []
    for module in modules:
        parent, dot, own = re.sub(f"^{_NESTING}", "", module).rpartition(".")
        stems += [parent + dot + name for name in (own, _FUSED.get(own, own))]
    return f"re:{_NESTING}({'|'.join(map(re.escape, dict.fromkeys(stems)))})$"


def tower_patterns(tower: Iterable[str], others: Iterable[str]) -> list[str]:
    """They match all that is in the model's parts that hold the first modules and no others."""

    def parts(modules: Iterable[str]) -> set[str]:
        return {re.sub(f"^{_NESTING}", "", module).partition(".")[0] for module in modules}

    return [rf"re:{_NESTING}{part}(\.|$)" for part in sorted(parts(tower) - parts(others))]


def experts_of(layer: Layer) -> str | None:
    """The module that holds the layer among other experts, be they stacked or a list."""
    if layer.expert is not None:
        return layer.parameter.rpartition(".")[0]
    match = re.match(r"(.*\.experts)\.\d+\.", layer.name)
    return match[1] if match else None


def layer_inputs(model: Model) -> dict[str, Hashable]:
    """For each layer, a value that is equal for layers that are handed the same tensor.

    Two tokens pass through the model with no weights: each matrix answers with zeros. Layers that
    text does not reach, as in a vision tower, are taken to share an input if they are as wide.
    """
    zero = torch.zeros(())
    floats = {k: t for k, t in state_of(model.module).items() if t.is_floating_point()}
    values = {name: zero.expand(tensor.shape) for name, tensor in floats.items()}
    module: Any = with_tensors(model.module, values | model.counters)
    inputs: dict[str, Tensor] = {}  # they are kept, so that no two have one address

    def answer(layer: Layer, name: str, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if layer.lookup and name != layer.head:
            return torch.zeros(*x.shape, layer.cols)
        inputs.setdefault(layer.name, x)
        return torch.zeros(*x.shape[:-1], layer.rows)

    for layer in model.layers:
        if layer.expert is not None:
            module.get_submodule(layer.parameter.rpartition(".")[0]).forward = _no_experts
        elif not layer.bare and not layer.router:
            for name in layer.modules:
                if isinstance(module.get_submodule(name), nn.Linear | nn.Embedding):
                    module.get_submodule(name).forward = partial(answer, layer, name)
    try:
        with silenced(), torch.no_grad():
            module(torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        log.debug(f"tracing the layers' inputs: {gist(error)}")
    addresses = {name: x.untyped_storage().data_ptr() for name, x in inputs.items()}
    return {layer.name: (layer.cols, addresses.get(layer.name)) for layer in model.layers}


def _no_experts(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros_like(x)


def head_counts(model: Model) -> list[tuple[int, int]]:
    """Each block's query heads and key-value heads. Zeros with no attention."""
    counts = []
    for config in model.config.get_text_config().per_layer_config:
        queries = getattr(config, "num_attention_heads", 0)
        counts.append((queries, getattr(config, "num_key_value_heads", None) or queries))
    return counts


def rank_shape(model: Model, layer: Layer, ranks: int) -> tuple[float, float]:
    """The rows and columns that one rank holds, by the model's own tensor-parallel plan.

    Where transformers keeps a layer's output whole or has no plan, vLLM still splits it: by rows,
    or perhaps by columns if it writes to the residual stream. Then both sides count as split.
    """
    style = model.module.tp_plan.get(re.sub(r"\.\d+\.", ".*.", layer.name), "")
    if style.startswith("rowwise"):
        return layer.rows, layer.cols / ranks
    writes_stream = layer.rows == model.embedding.cols or layer.vision
    if style != "colwise" and writes_stream:
        return layer.rows / ranks, layer.cols / ranks
    return layer.rows / ranks, layer.cols
