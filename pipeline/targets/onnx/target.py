"""`target=onnx`: a folder with a graph that stock onnxruntime runs, for encoders."""

import functools
import importlib.metadata
import math
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.files import atomic, digest, write_json
from pipeline.support.notes import Note, caveat
from pipeline.targets.base import Encoder, Preset, Schemes, Target, Tensors
from pipeline.targets.onnx.reader import DATA, GRAPH, OnnxFile, OnnxSession, require_onnx
from pipeline.targets.timing import Speed, encoding_speed

_VERSION = 3  # of the code that traces a graph: raise it when the result changes
_INTEGER_PRODUCTS = ("W7A8", "W7A8-static", "W8A8-static", "W8A8-batch")
# Not W8A8-batch, with which a text's result depends on the other texts of its batch.
DEFAULTS = (
    *("int2-g32-asym", "int4-g128-asym", "int4-g64-asym", "int4-g32-asym", "int4-g16-asym"),
    *("int8-channel-sym", "int8-g64-sym", "W7A8", "F16"),
)
_GROUPS = (16, 32, 64, 128)


def stores(scheme: Scheme, cols: int) -> bool:
    if scheme.is_float or scheme in map(parse_scheme, _INTEGER_PRODUCTS):
        return True
    if not (isinstance(scheme, IntScheme) and scheme.bits in (2, 4, 8)):
        return False
    if scheme.group == "channel":
        return scheme.symmetric and cols % _GROUPS[0] == 0
    return scheme.group in _GROUPS and scheme.fits(cols)


class Onnx(Target):
    name = "onnx"
    reader = OnnxFile
    snippet = (
        f'python\nimport onnxruntime\n\nsession = onnxruntime.InferenceSession("model/{GRAPH}")'
    )
    default_bits = 8.5  # which leaves room for the fastest products everywhere
    presets = (Preset("W7A8", "int4-g32-asym"),)
    usual_ns: ClassVar = {"int7-*": 0.0034, "int2-*": 0.012, "int*": 0.007, "*": 0.006}

    def prepare(self) -> None:
        source = self.source
        if source.task.writes_text:
            raise UserError(
                f"This is a model for {source.task.name}, and target=onnx takes encoders. Use "
                "target=native, which takes any model."
            )
        self._require_task()
        require_onnx()
        from pipeline.targets.onnx.writer import GraphWriter

        self._graph = GraphWriter(source, self._traced())
        self._layer_size = functools.cache(self._graph.layer_size)
        if source.task.embeds:
            self.snippet = (
                "python\nfrom sentence_transformers import SentenceTransformer\n\n"
                'model = SentenceTransformer("model", backend="onnx")'
            )
        if plain := [x.kind for x in source.layers if x.parameter in self._graph.plain]:
            self.notes.append(
                caveat(
                    f"{', '.join(dict.fromkeys(plain))} stays in floating point, since onnxruntime "
                    "has no operator for it that takes our codes."
                )
            )

    def _traced(self) -> bytes:
        from pipeline.targets.onnx.graph import trace

        source, cache = self.source, self.options.cache
        if cache is None:
            return trace(source).SerializeToString()
        path = cache / f"{digest(self.identity())}.onnx"
        if not path.is_file():
            log.info("torch's exporter is tracing the model's graph")
            with atomic(path) as scratch:
                scratch.write_bytes(trace(source).SerializeToString())
        return path.read_bytes()

    def identity(self) -> Any:
        source = self.source
        versions = [importlib.metadata.version(x) for x in ("torch", "transformers", "onnxscript")]
        model = [type(source.module).__name__, source.task.name, source.config.to_dict()]
        return [
            _VERSION,
            versions,
            model,
            list(source.untouched),
            super().identity(),
        ]

    def defaults(self) -> list[Scheme]:
        return list(map(parse_scheme, DEFAULTS))

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if layer.name not in self._graph.uses or layer.parameter in self._graph.plain:
            return scheme == layer.original
        return stores(scheme, layer.cols) and (layer.owns_input or not scheme.activations)

    def input_span(self, scheme: Scheme) -> int | None:
        """For the predictions, 32 stands for the wider blocks too."""
        return 32 if isinstance(scheme, IntScheme) and scheme.group in _GROUPS[1:] else None

    def caveats(self, schemes: Schemes) -> list[Note]:
        if parse_scheme("W8A8-batch") not in schemes.values():
            return []
        return [caveat("With W8A8-batch, a result depends on the other inputs of its batch.")]

    def learnable(self) -> list[str]:
        return [name for name in super().learnable() if name in self._graph.plain]

    def fixed_bytes(self) -> int:
        return self._graph.file_bytes(()) + 4  # the graph's length may take five bytes

    def tensor_bytes(self, layer: Layer, scheme: Scheme) -> int:
        arrays = list(self._graph.layout(layer, scheme).values())
        if layer.parameter in self._graph.plain:
            arrays.append((layer.original.dtype, (layer.parameters,)))
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in arrays)

    def overhead_bytes(self, layer: Layer, scheme: Scheme) -> int:
        return sum(self._layer_size(layer, scheme)) - self.tensor_bytes(layer, scheme)

    def file_bytes(self, schemes: Schemes) -> int:
        sizes = (self._layer_size(layer, schemes[layer.name]) for layer in self.source.layers)
        return self._graph.file_bytes(sizes)

    def _write(self, path: Path, schemes: Schemes, encoder: Encoder, tensors: Tensors) -> None:
        source = self.source
        assert source.checkpoint
        self._graph.write(path / GRAPH, schemes, encoder, tensors)
        source.checkpoint.copy_companions(path)
        # transformers.js finds a graph's file by its type, and this one adds nothing to the name.
        javascript = {"dtype": "fp32", "use_external_data_format": self._graph.is_split}
        own = {
            "architectures": [type(source.module).__name__],
            "transformers.js_config": javascript,
        }
        write_json(path / "config.json", source.checkpoint.settings | own)

    def read(self, path: Path) -> OnnxFile:
        return OnnxFile(path, self.source.tensor)

    def load(self, path: Path) -> nn.Module:
        return OnnxSession(path / GRAPH)

    def speed(self, path: Path, batch: Any, runs: int) -> Speed:
        return encoding_speed("onnxruntime", functools.partial(self.load, path), batch, runs)

    def weight_files(self, path: Path) -> list[Path]:
        return [path / GRAPH, *(path / GRAPH).parent.glob(DATA)]
