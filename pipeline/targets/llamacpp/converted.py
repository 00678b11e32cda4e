"""Templates that are float GGUFs on disk: the user's own, or those that the converter writes."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import gguf
from filelock import FileLock
from tokenizers import models, normalizers, pre_tokenizers

from pipeline.models.model import Model
from pipeline.support import memory
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.files import atomic, digest, write_text
from pipeline.targets.gguf_container import Container
from pipeline.targets.lineage import recorded_lineage
from pipeline.targets.llamacpp.converter import (
    FETCH,
    Converter,
    converter_input,
    find_converter,
    unknown_family,
)
from pipeline.targets.llamacpp.implied import implied_settings
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import Piece, parse_trace, trace_text
from pipeline.targets.llamacpp.template import Template, config_text
from pipeline.targets.llamacpp.tracing import differing, trace
from pipeline.targets.llamacpp.vocabulary import Vocabulary
from pipeline.targets.names import prediction_heads

_VERSION = 2  # of the code that makes and traces a template: raise it when the result changes


class Conversion:
    """Making one refuses a model that has neither a template nor a converter that knows it."""

    def __init__(self, model: Model, options: LlamaCppOptions) -> None:
        self._model, self._cache = model, options.cache
        self._converter = find_converter(options.converter)
        self._given = _given_templates(model, options)
        for file in self._given.values():
            _check_header(file, self._converter)
        self._parts = ["model", "mmproj"] if any(x.vision for x in model.layers) else ["model"]
        if any(part not in self._given for part in self._parts):
            _check_converter(model, self._converter, self._given)

    def templates(self) -> list[Template]:
        """The model's and, if it has a tower, the projector's."""
        scratch = self._cache or Path(tempfile.mkdtemp(prefix="bitbudget-"))
        if not self._cache:
            weakref.finalize(self._model, shutil.rmtree, scratch, ignore_errors=True)
        return [
            _template(self._model, part, self._given.get(part), self._converter, scratch)
            for part in self._parts
        ]


def _given_templates(model: Model, options: LlamaCppOptions) -> dict[str, Container]:
    """The user's, by part. A projector is taken from beside the template, if just one is there."""
    assert model.checkpoint
    own = None if model.in_memory else model.checkpoint.gguf
    if not (path := Path(options.template).expanduser() if options.template else own):
        return {}
    if not path.is_file():
        raise UserError(f"target.template={path} is not a file. Give a float GGUF of the model.")
    given, beside = {"model": Container(path)}, list(path.parent.glob("mmproj*.gguf"))
    if len(beside) == 1 and not options.converter and any(x.vision for x in model.layers):
        given["mmproj"] = Container(beside[0])
    return given


def _check_header(file: Container, converter: Converter | None) -> None:
    path, kind = file.path, file.architecture
    if (file.field("split.count") or 1) > 1:
        raise UserError(f"{path} is one part of a split GGUF. Join it: `llama-gguf-split --merge`.")
    quantized = {name for name in file.types.values() if not re.fullmatch(r"(B?F|I)\d+", name)}
    if quantized:
        raise UserError(
            f"{path} is already quantized ({', '.join(sorted(quantized))}). A template must be "
            "BF16, F16 or F32: convert the model with `--outtype bf16`."
        )
    if kind not in gguf.MODEL_ARCH_NAMES.values() and not (converter and converter.mentions(kind)):
        raise UserError(
            f"llama.cpp does not know the architecture {kind!r} of {path}. If a newer release "
            "does, give its checkout too, as target.converter=FOLDER."
        )


def _check_converter(
    model: Model, converter: Converter | None, given: dict[str, Container]
) -> None:
    if converter is None:
        other = "put a float mmproj.gguf beside the template" if given else "give target.template"
        raise UserError(
            f"target=llamacpp needs llama.cpp's converter for this {model.config.model_type} "
            f"model. Run `{FETCH}` once, or {other}. Otherwise use target=native."
        )
    configs = (model.config, model.config.get_text_config())
    classes = [type(model.module).__name__, *(n for c in configs for n in c.architectures or ())]
    if not any(map(converter.mentions, classes)):
        raise unknown_family(model)


def _template(
    model: Model, part: str, given: Container | None, converter: Converter | None, cache: Path
) -> Template:
    """Made and traced once for each content of the model, and of the converter or template."""
    assert model.checkpoint
    files = [*model.checkpoint.folder.glob("README.md"), *model.checkpoint.companions]
    contents = [model.weights_id, config_text(model), list(map(model.sha256, files))]
    origin = model.sha256(given.path) if given else converter and converter.identity
    names = [part, model.task.name, type(model.module).__name__, Path(model.name).name]
    folder = cache / digest(_VERSION, contents, origin, names)
    folder.mkdir(parents=True, exist_ok=True)
    made, traced = folder / f"{part}.gguf", folder / "trace.txt"
    with FileLock(folder / "lock"):
        if not given and not made.is_file():
            assert converter
            log.info(f"template: llama.cpp's converter is writing a float {part}.gguf")
            settings = {
                "pre_tokenizer": _pre_tokenizer(model),
                "has_heads": bool(prediction_heads(model)),
                "implied": implied_settings(model.config),
            }
            with converter_input(model, folder) as source, atomic(made) as scratch:
                converter.convert(model, source, scratch, part == "mmproj", **settings)
        file = given or Container(made)
        if not traced.is_file():
            pieces = trace(model, file)
            if given:
                _check_weights(model, file, pieces)
            write_text(traced, trace_text(pieces))
            memory.trim()
    return Template(
        file.architecture,
        file.records(),
        file.shapes,
        file.types,
        file.data,
        pieces=parse_trace(traced.read_text(), traced)[0],
        path=file.path,
        lineage=recorded_lineage(file),
        origin=folder.name,
    )


def _pre_tokenizer(model: Model) -> str:
    """llama.cpp's name for the tokenizer's splitting rules, if they are among those we know."""
    if _is_uncased_wordpiece(model):
        return "bert-bge"
    try:
        vocabulary = Vocabulary(model)
    except UserError:
        return ""
    return vocabulary.pre_tokenizer if vocabulary.byte_level else ""


def _is_uncased_wordpiece(model: Model) -> bool:
    """llama.cpp's WordPiece has the rules of the first BERT, whatever the file says."""
    backend = getattr(model.tokenizer, "backend_tokenizer", None)
    return (
        backend is not None
        and isinstance(backend.model, models.WordPiece)
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(rules := backend.normalizer, normalizers.BertNormalizer)
        and rules.lowercase
        and rules.handle_chinese_chars
        and rules.strip_accents is not False
    )


def _check_weights(model: Model, file: Container, pieces: Sequence[Piece]) -> None:
    layers = [x for x in model.layers if x.vision == (file.architecture == "clip")]
    found = {piece.parameter for piece in pieces}
    lost = [layer for layer in layers if layer.parameter not in found]
    others = differing(model, file, pieces)
    if others or 2 * len(lost) >= len(layers):
        raise UserError(
            f"{file.path} is a template of other weights: it does not hold the "
            f"{others[0] if others else lost[0].parameter} of {model.name}. Convert this model "
            f"again; or run `{FETCH}` and leave target.template out."
        )
