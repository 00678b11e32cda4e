"""From a float GGUF of a model to the blueprint of its export: only the matrices are replaced."""

import functools
import math
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import torch
from filelock import FileLock
from torch import Tensor

from pipeline.models.model import Model, by_parameter
from pipeline.support import memory
from pipeline.support.console import log
from pipeline.support.errors import UserError
from pipeline.support.files import atomic, digest, write_text
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import CONFIG_KEY, FLOAT_TYPES, Container, record
from pipeline.targets.lineage import lineage_of
from pipeline.targets.llamacpp.builtin import config_text
from pipeline.targets.llamacpp.converter import (
    FETCH,
    Converter,
    converter_input,
    find_converter,
    unknown_family,
)
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.pieces import TRACE_KEY, Piece, named_piece, parse_trace, trace_text
from pipeline.targets.llamacpp.tracing import differing, trace
from pipeline.targets.llamacpp.vocabulary import Vocabulary
from pipeline.targets.llamacpp.writer import Blueprint, Entry
from pipeline.targets.names import prediction_heads

_VERSION = 1  # of the code that makes and traces a template: raise it when the result changes
# What llama-quant.cpp never quantizes: routers, convolutions, tables of positions and the like.
_STAYS_FLOAT = re.compile(
    r"_norm\.|ffn_gate_inp|ffn_router_|engram_gate|altup|laurel|per_layer_model_proj|hc_|"
    r"conv\dd|conv_dw|conv_grp|[._]conv\.weight|"
    r"position_embd|pos_embd|token_types|rel_pos|attn_rel_b|patch_embd|patch_merger|sam\.ne|"
    r"indexer\.(\w_proj|proj)|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)|codebook|code_embd"
)
_DROPPED = ("general.alignment", "split.")  # they describe the template's own layout


@dataclass(frozen=True)
class Template:
    file: Container
    pieces: list[Piece]
    origin: str  # a digest of all that it was made from


def template_blueprints(
    model: Model, options: LlamaCppOptions
) -> tuple[list[Blueprint], list[Note]]:
    """The model's file and, if it has a tower, the projector's; and notes."""
    converter, given = find_converter(options.converter), _given_templates(model, options)
    for file in given.values():
        _check_header(file, converter)
    has_tower = any(layer.vision for layer in model.layers)
    parts = ["model", "mmproj"] if has_tower else ["model"]
    if any(part not in given for part in parts):
        _check_converter(model, converter, given)
    if options.dry_run:
        note = caveat("A dry run makes and traces no template, so the file's sizes are estimates.")
        return [_estimate(model)], [note]
    scratch = options.cache or Path(tempfile.mkdtemp(prefix="bitbudget-"))
    if not options.cache:
        weakref.finalize(model, shutil.rmtree, scratch, ignore_errors=True)
    templates = [_template(model, part, given.get(part), converter, scratch) for part in parts]
    partial = _partly_traced(model, [piece for t in templates for piece in t.pieces])
    assert model.checkpoint
    notes = list(lineage_of(model.checkpoint).notes)
    return [_blueprint(model, t, partial, has_tower, notes) for t in templates], notes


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
                "ranks": model.task.ranks,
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
    return Template(file, parse_trace(traced.read_text(), traced)[0], folder.name)


def _pre_tokenizer(model: Model) -> str:
    """llama.cpp's name for the tokenizer's splitting rules, if they are among those we know."""
    try:
        vocabulary = Vocabulary(model)
    except UserError:
        return ""
    return vocabulary.pre_tokenizer if vocabulary.byte_level else ""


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


def _partly_traced(model: Model, pieces: Sequence[Piece]) -> set[str]:
    """The parameters with rows that were not found. A table may have lost its last tokens."""
    rows = defaultdict(list)
    for piece in pieces:
        rows[piece.parameter].append(piece.rows)
    tables = {x.parameter for x in model.layers if x.lookup or x.head}
    widths, partial = {piece.parameter: piece.width for piece in pieces}, set()
    for name, indices in rows.items():
        found = torch.cat([index.values() for index in indices]).unique()
        count = (
            int(found[-1]) + 1 if name in tables else math.prod(model.shape(name)) // widths[name]
        )
        if len(found) < count:
            partial.add(name)
    return partial


def _blueprint(
    model: Model, template: Template, partial: set[str], has_tower: bool, notes: list[Note]
) -> Blueprint:
    file, by_tensor, layers = template.file, defaultdict(list), by_parameter(model.layers)
    for piece in template.pieces:
        if piece.certain:
            by_tensor[piece.tensor].append(piece)
    entries, heads = [], []
    for name, shape in file.shapes.items():
        pieces, kind = by_tensor[name], file.types[name]
        if pieces and pieces[0].parameter in layers:
            is_free = _takes_blocks(file, name) and all(
                piece.width == shape[-1] and not piece.transposed and piece.parameter not in partial
                for piece in pieces
            )
            is_free = is_free and not any(layers[p.parameter][0].router for p in pieces)
            entries.append(Entry(name, shape, None if is_free else kind, pieces))
        elif sum(len(piece.places) for piece in pieces) == math.prod(shape):
            entries.append(Entry(name, shape, kind, pieces))
        elif _predicts_further(file, name) and _takes_blocks(file, name) and shape[-1] % 32 == 0:
            entries.append(Entry(name, shape, "Q8_0", given=functools.partial(_q8, file, name)))
            heads.append(name)
        else:
            entries.append(Entry(name, shape, kind, given=functools.partial(file.data, name)))
    if heads:
        notes.append(
            caveat(
                f"transformers does not run the head that predicts further tokens, so its "
                f"{len(heads)} matrices are rounded plainly to Q8_0, and not measured."
            )
        )
    facts = {
        "class": type(model.module).__name__,
        "tied": any(layer.lookup and layer.head for layer in model.layers),
        "projector": has_tower and file.architecture != "clip",
        "partial": sorted(partial),
    }
    records = {k: v for k, v in file.records().items() if not k.startswith(_DROPPED)}
    records |= {
        gguf.Keys.General.FILE_TYPE: record(0),  # until the plan is known
        gguf.Keys.General.QUANTIZED_BY: record("bitbudget"),
        gguf.Keys.General.QUANTIZATION_VERSION: record(gguf.GGML_QUANT_VERSION),
        CONFIG_KEY: record(config_text(model)),
        TRACE_KEY: record(trace_text(template.pieces, **facts)),
    }
    return Blueprint(model, records, entries, file, template.origin)


def _takes_blocks(file: Container, name: str) -> bool:
    """Whether llama.cpp can multiply by this tensor in a quantized type."""
    if len(file.shapes[name]) < 2 or not name.endswith(".weight"):
        return False
    if file.types[name] not in FLOAT_TYPES or _STAYS_FLOAT.search(name):
        return False
    # A 16-bit template has F32 only where the converter knows that llama.cpp needs it.
    return file.types[name] != "F32" or not {"F16", "BF16"} & set(file.types.values())


def _predicts_further(file: Container, name: str) -> bool:
    """Whether the tensor is in a block of a multi-token prediction head, which come last."""
    block, kind = re.match(r"blk\.(\d+)\.", name), file.architecture
    heads = file.field(f"{kind}.nextn_predict_layers")
    return bool(block and heads and int(block[1]) >= file.field(f"{kind}.block_count") - heads)


def _q8(file: Container, name: str) -> Tensor:
    blocks = file.data(name).view(-1, 32)
    parts = (blocks[chunk].float().numpy() for chunk in memory.chunks(blocks.shape))
    kind = gguf.GGMLQuantizationType.Q8_0
    return torch.cat([torch.from_numpy(gguf.quantize(part, kind)) for part in parts])


def _estimate(model: Model) -> Blueprint:
    """For a dry run: each parameter as a tensor of its own, and a guess at the metadata."""
    assert model.checkpoint
    entries = [Entry(name, model.shape(name), "F32") for name in model.untouched]
    for name in prediction_heads(model):
        entries.append(Entry(name, model.checkpoint.tensors[name].shape, "Q8_0"))
    for name, layers in by_parameter(model.layers).items():
        first = layers[0]
        shape = (len(layers) * first.rows, first.cols)
        is_float = first.router or (first.expert is None and len(model.shape(name)) > 2)
        piece = named_piece(name, name, shape, first.cols)
        entries.append(Entry(name, shape, "F32" if is_float else None, [piece]))
    token_bytes = 36  # its text, its type and a merge
    return Blueprint(model, {"tokenizer": bytes(token_bytes * model.embedding.rows)}, entries)
