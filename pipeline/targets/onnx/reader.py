"""An ONNX file, opened in onnxruntime, or read for the codes that we wrote into it."""

import copy
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.formats.inputs import Rounding, to_int8_levels
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded, Scheme
from pipeline.models.batches import moved, split
from pipeline.models.layers import Layer
from pipeline.models.network import Opaque
from pipeline.support.errors import MismatchError, UserError, gist
from pipeline.support.files import read_json
from pipeline.targets.stored import Outputs, Stored

GRAPH = "onnx/model.onnx"  # where transformers.js, sentence-transformers and Optimum look
DATA = "model.onnx_data"  # beside a graph that is too large to hold its tensors
STORED = ".stored"  # ends the name of a tensor that is no layer's
_PROOF_BATCHES = 2
_TOLERANCE = 0.01  # of the outputs' norm, besides what the rounding of inputs explains


def find_graph(place: Path) -> Path | None:
    """The file itself, or a folder's. Optimum and version 1 of our format put it at the top."""
    graphs = [place] if place.suffix.lower() == ".onnx" else []
    return next(filter(Path.is_file, [*graphs, place / GRAPH, place / "model.onnx"]), None)


def require_onnx() -> None:
    """The modules that import these libraries are themselves imported only after this."""
    for library in ("onnx", "onnxruntime", "onnxscript"):
        if not importlib.util.find_spec(library):
            raise UserError(f"ONNX files need {library}. Run: pip install 'bitbudget[onnx]'")


class OnnxSession(Opaque):
    """Anyone's graph, called as the transformers model that it was made from."""

    def __init__(self, graph: Path | bytes, folder: Path | None = None) -> None:
        """`folder` holds the data of a graph that is given as bytes."""
        super().__init__()
        require_onnx()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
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
        self._graph, self._unused = find_graph(path) or path / GRAPH, unused
        folder = self._graph.parent
        super().__init__(folder if (folder / "config.json").exists() else folder.parent)
        require_onnx()
        import onnx

        self._proto = proto = onnx.load(self._graph, load_external_data=False)
        if proto.producer_name != "bitbudget":
            raise UserError(f"{self._graph} is another tool's graph. Run it in onnxruntime.")
        self._tensors = {tensor.name: tensor for tensor in proto.graph.initializer}

    @staticmethod
    def input_rounding(layer: Layer, scheme: Scheme) -> Rounding | None:
        """MatMulNBits rounds each block of inputs to int8, where it has a kernel for that."""
        from pipeline.targets.onnx.layers import block_size

        if scheme.is_float or scheme.activations:
            return None
        span = block_size(scheme, layer.cols)
        return None if (scheme.bits, span) == (2, 16) else partial(to_int8_levels, span=span)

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
        from pipeline.targets.onnx.layers import from_arrays, layout

        if (codes := self._tensors.get(f"{layer.name}.codes")) is None:
            return self.unquantized(layer)
        scheme = parse_scheme(codes.doc_string)
        names = layout(scheme, layer.rows, layer.cols)
        arrays = {name: self._values(f"{layer.name}.{name}") for name in names}
        return from_arrays(scheme, arrays, layer.cols)

    def tensor(self, name: str) -> Tensor:
        if name + STORED in self._tensors:
            return self._values(name + STORED)
        if self._unused is None:
            raise UserError(f"{self._graph} lacks {name}. Run it in onnxruntime.")
        return self._unused(name)

    def prove(self, ours: Outputs, batches: Sequence[Any]) -> str | None:
        """Inputs that lie near a tie round either way, so what their rounding costs is allowed."""
        import onnxruntime

        runtime, batches = f"onnxruntime {onnxruntime.__version__}", batches[:_PROOF_BATCHES]

        def outputs(run: Outputs) -> Tensor:
            return torch.cat([_without_padding(run(batch), batch) for batch in batches])

        def in_onnxruntime(graph: Path | bytes) -> Tensor:
            session = OnnxSession(graph, self._graph.parent if isinstance(graph, bytes) else None)
            return outputs(partial(_called, session))

        expected = outputs(ours)
        if not expected.isfinite().all():
            return None  # the measurement refuses such a file, and says why
        try:
            theirs = in_onnxruntime(self._graph)
        except Exception as error:  # its types have no base of their own
            raise MismatchError(
                f"{runtime} cannot run the export ({gist(error)}). Use target=native."
            ) from None
        gap, allowed = (theirs - expected).norm(), _TOLERANCE * expected.norm()
        if gap > allowed:
            allowed += 3 * (theirs - in_onnxruntime(self._with_exact_inputs())).norm()
        if not gap <= allowed:
            raise MismatchError(
                f"In {runtime}, the export's outputs differ by {gap / expected.norm():.1%} from "
                "those that its weights give in transformers. Use target=native."
            )
        return runtime

    def _with_exact_inputs(self) -> bytes:
        from pipeline.targets.onnx.layers import with_exact_inputs

        exact = copy.deepcopy(self._proto)
        exact.graph.ClearField("node")
        exact.graph.node.extend(with_exact_inputs(self._proto.graph.node))
        return exact.SerializeToString()

    def _values(self, name: str) -> Tensor:
        from onnx import external_data_helper

        from pipeline.targets.onnx.layers import values

        if external_data_helper.uses_external_data(tensor := self._tensors[name]):
            tensor = copy.deepcopy(tensor)
            external_data_helper.load_external_data_for_tensor(tensor, str(self._graph.parent))
        return values(tensor)


def _called(session: OnnxSession, batch: Any) -> Tensor:
    args, kwargs, _ = split(session, moved(batch))
    return session(*args, **kwargs)


def _without_padding(outputs: Tensor, batch: Any) -> Tensor:
    """Flat. No user reads the states of padding, and runtimes differ in them."""
    if outputs.dim() == 3 and isinstance(batch, Mapping) and "attention_mask" in batch:
        outputs = outputs[batch["attention_mask"].bool()]
    return outputs.flatten()
