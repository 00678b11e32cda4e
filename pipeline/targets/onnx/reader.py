"""An ONNX file, opened in onnxruntime, or read for the codes that we wrote into it."""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.network import Opaque
from pipeline.support.errors import UserError, gist
from pipeline.support.files import read_json
from pipeline.targets.stored import Stored

GRAPH = "model.onnx"
STORED = ".stored"  # ends the name of a tensor that is no layer's


def require_onnx() -> None:
    """The modules that import these libraries are themselves imported only after this."""
    for library in ("onnx", "onnxruntime", "onnxscript"):
        if not importlib.util.find_spec(library):
            raise UserError(f"ONNX files need {library}. Run: pip install 'bitbudget[onnx]'")


class OnnxSession(Opaque):
    """Anyone's graph, called as the transformers model that it was made from."""

    def __init__(self, graph: Path | bytes) -> None:
        super().__init__()
        require_onnx()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its types have no base of their own
            raise UserError(
                f"onnxruntime cannot load the graph ({gist(error)}). Upgrade it, or export again."
            ) from None

    def forward(self, input_ids: Tensor | None = None, **given: Any) -> Tensor:
        if input_ids is not None:
            usual = {"attention_mask": torch.ones_like(input_ids), "token_type_ids": 0 * input_ids}
            given = usual | given | {"input_ids": input_ids}
        names = [value.name for value in self._session.get_inputs()]
        if lacking := [name for name in names if name not in given]:
            raise UserError(f"The graph takes {lacking[0]}. Give a graph with no attention cache.")
        first, *_ = self._session.run(None, {name: given[name].numpy() for name in names})
        return torch.from_numpy(first)


class OnnxFile(Stored):
    """`unused` gives the tensors that the graph has no use for, such as a bare encoder's pooler."""

    def __init__(self, path: Path, unused: Callable[[str], Tensor] | None = None) -> None:
        super().__init__(path.parent if path.is_file() else path)
        require_onnx()
        import onnx

        self._graph, self._unused = path if path.is_file() else path / GRAPH, unused
        proto = onnx.load(self._graph, load_external_data=False)
        if proto.producer_name != "bitbudget":
            raise UserError(f"{self._graph} is another tool's graph. Run it in onnxruntime.")
        self._tensors = {tensor.name: tensor for tensor in proto.graph.initializer}

    def schemes(self) -> dict[str, str]:
        tensors = self._tensors.items()
        return {k.removesuffix(".codes"): t.doc_string for k, t in tensors if t.doc_string}

    def skeleton(self, model: nn.Module | None) -> Any:
        if model is None:
            self.architecture = read_json(self.path / "config.json")["architectures"][0]
        built = super().skeleton(model)
        if "pooler.dense.codes" not in self._tensors and hasattr(built, "pooler"):
            built.pooler = None
        return built

    def encoded(self, layer: Layer) -> Encoded:
        from pipeline.targets.onnx.layers import from_arrays, layout, values

        if (codes := self._tensors.get(f"{layer.name}.codes")) is None:
            return self.unquantized(layer)
        scheme = parse_scheme(codes.doc_string)
        names = layout(scheme, layer.rows, layer.cols)
        arrays = {name: values(self._tensors[f"{layer.name}.{name}"]) for name in names}
        return from_arrays(scheme, arrays, layer.cols)

    def tensor(self, name: str) -> Tensor:
        from pipeline.targets.onnx.layers import values

        if name + STORED in self._tensors:
            return values(self._tensors[name + STORED])
        if self._unused is None:
            raise UserError(f"{self._graph} lacks {name}. Run it in onnxruntime.")
        return self._unused(name)
