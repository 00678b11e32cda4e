"""Run a whole model with its binary and ternary parts on bit arithmetic, and the rest on torch."""

import threading
import timeit
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_flatten, tree_unflatten

from bitkernels.vectors import using_path
from pipeline.runtime.graph import Graph, capture
from pipeline.runtime.subgraph import LEVELS, Subgraph
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.sizes import parse_size

_GRAPHS = 8  # input shapes whose captured graphs a model keeps


@dataclass(frozen=True)
class Verdict:
    node: str
    operator: str
    taken: bool
    reason: str  # why not


class Backend:
    """Compiles models, and keeps their subgraphs in a cache of at most `cache_bytes`.

    `level` is "none", "fused" (norms and signs fold into thresholds, and activations stay packed)
    or "reuse" (buffers too). `vectors` is "portable", "avx2" or "vnni". `activations="int8"`
    rounds float inputs of low-bit layers; by default nothing is rounded.
    """

    def __init__(
        self,
        level: str = "reuse",
        cache_bytes: int | str = 64_000_000,
        vectors: str | None = None,
        activations: str = "float",
    ) -> None:
        if level not in LEVELS or activations not in ("float", "int8"):
            raise UserError(
                f"level must be one of {', '.join(LEVELS)}, and activations float or int8."
            )
        with using_path(vectors):
            self.level, self.vectors, self.int8 = level, vectors, activations == "int8"
        self.cache_bytes: int = parse_size(cache_bytes)
        self._cache: OrderedDict[Node, Subgraph] = OrderedDict()  # by first node
        self._counts = dict.fromkeys(("hits", "misses", "evictions"), 0)
        self._lock, self._warned = threading.Lock(), False  # calls share their buffers

    def compile(self, model: nn.Module, *inputs: Any) -> "Compiled":
        """The weights must not change afterwards. Each new shape of input is captured when met."""
        compiled = Compiled(self, model)
        if inputs:
            compiled(*inputs)
        return compiled

    def explain(self, model: nn.Module, *inputs: Any) -> list[Verdict]:
        graph = capture(model, inputs)
        return [
            Verdict(
                n.name,
                getattr(n.target, "__name__", ""),
                n not in graph.refusals,
                graph.refusals.get(n, ""),
            )
            for n in graph.nodes
        ]

    @torch.no_grad()
    def estimate(self, model: nn.Module, *inputs: Any, repeats: int = 5) -> dict[str, float]:
        """Time the model with and without the backend, on this machine and these inputs."""
        runs: list[Callable[..., Any]] = [model, self.compile(model, *inputs)]
        plain, packed = (
            min(timeit.repeat(partial(run, *inputs), number=1, repeat=repeats)) for run in runs
        )
        return {"torch_ms": 1000 * plain, "backend_ms": 1000 * packed, "speed_up": plain / packed}

    def memory(self) -> dict[str, int]:
        cached = self._cache.values()
        return {
            "subgraphs": len(cached),
            "bytes": sum(part.nbytes for part in cached),
            "limit_bytes": self.cache_bytes,
            "weight_bytes": sum(part.weight_bytes for part in cached),
            "buffer_bytes": sum(part.buffers.nbytes for part in cached),
            "allocations": sum(part.buffers.allocations for part in cached),
            "reuses": sum(part.buffers.reuses for part in cached),
            **self._counts,
        }

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def run(self, graph: Graph, nodes: list[Node], values: dict[Node, Any]) -> dict[Node, Any]:
        with self._lock, using_path(self.vectors):
            part = self._cache.pop(nodes[0], None)
            self._counts["hits" if part else "misses"] += 1
            part = part or Subgraph(graph, nodes, self.level, self.int8)
            results = part(values)
            if part.nbytes <= self.cache_bytes:
                self._cache[nodes[0]] = part
            elif not self._warned:
                self._warned = True
                log.warning(
                    f"A subgraph of {part.nbytes:,} bytes is past cache_bytes, so every call "
                    "compiles it."
                )
            while sum(kept.nbytes for kept in self._cache.values()) > self.cache_bytes:
                self._cache.popitem(last=False)
                self._counts["evictions"] += 1
        return results


class Compiled(nn.Module):
    def __init__(self, backend: Backend, model: nn.Module) -> None:
        super().__init__()
        self.backend, self.model, self.training = backend, model, False
        self._graphs: OrderedDict[str, Graph] = OrderedDict()

    @torch.no_grad()
    def forward(self, *inputs: Any) -> Any:
        leaves, structure = tree_flatten(inputs)
        kinds = [
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves
        ]
        key = repr((structure, kinds))
        graph = self._graphs[key] = self._graphs.get(key) or capture(self.model, inputs)
        self._graphs.move_to_end(key)
        if len(self._graphs) > _GRAPHS:
            self._graphs.popitem(last=False)
        values = graph.constants | dict(zip(graph.inputs, leaves, strict=True))
        for refused, run in groupby(graph.nodes, graph.refusals.__contains__):
            nodes: list[Any] = list(run)
            if not refused:
                values |= self.backend.run(graph, nodes, values)
            for node in nodes if refused else ():
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        outputs = map_arg(graph.program.graph.output_node().args[0], values.__getitem__)
        return tree_unflatten(outputs, graph.program.call_spec.out_spec)
