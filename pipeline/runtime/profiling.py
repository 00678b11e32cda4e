"""Measure a runtime on this machine into a hardware profile, on models that are made up."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, LlamaConfig, PreTrainedTokenizerFast

from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.allocate.hardware import Hardware
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import FLOAT_SCHEMES, Encoded, Scheme
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer
from pipeline.models.pretrained import empty_model, open_checkpoint
from pipeline.runtime import speed
from pipeline.support.console import progress, reporting_to
from pipeline.support.errors import UserError
from pipeline.support.files import remove
from pipeline.support.tensorfiles import file_head, file_size
from pipeline.targets.base import Target
from pipeline.targets.onnx.target import Onnx

WIDTH = 1024  # at which the decoder is larger than a processor's caches
_NARROW, _DEPTH, _TOKENS = 64, 16, 512
_SAMPLE_ROWS, _RUNS = 16, 6
_PROMPT, _SENTENCES = (1, 32), (16, 32)  # the rows and tokens of a batch


def measure_machine(
    name: str, kind: type[Target], schemes: Sequence[Scheme] | None, width: int = WIDTH
) -> Hardware:
    """By default for the target's own candidates.

    A wide model gives each scheme's time for a weight. A narrow decoder gives what a product adds,
    which in an encoder's batch is nothing to speak of.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder, encodes = Path(scratch), issubclass(kind, Onnx)
        wide = _made_up(kind, folder / "wide", _encoder(width) if encodes else _decoder(width))
        products = [layer for layer in wide.source.layers if layer.product]
        schemes = schemes or [*wide.defaults(), *wide.on_request()]
        for scheme in schemes:
            if not (scheme.is_float or wide.allows(products[0], scheme)):
                usual = ", ".join(own.name for own in wide.defaults())
                raise UserError(f"target={kind.name} cannot store {scheme.name}. Try {usual}.")
        fixed = 0.0
        if not encodes:
            narrow = _made_up(kind, folder / "narrow", _decoder(_NARROW))
            fixed = _seconds(narrow, next(s for s in narrow.defaults() if s.fits(_NARROW)), folder)
        weights, rates = sum(layer.parameters for layer in products), {}
        slower = [parse_scheme(kind.repacked[s.name]) for s in schemes if s.name in kind.repacked]
        # A latency is weighed against the original's, so the float types are always timed.
        timed = dict.fromkeys([*FLOAT_SCHEMES.values(), *schemes, *slower])
        for scheme in progress(timed, "timing"):
            seconds = max(_seconds(wide, scheme, folder) - fixed, 1e-7)
            rates[scheme.name] = float(f"{seconds * 1e9 / weights:.4g}")
    per_call = round(fixed * 1e6 / len(products), 2)
    return Hardware(name=name, runtime=kind.name, ns_per_weight=rates, us_per_call=per_call)


def _seconds(target: Target, scheme: Scheme, folder: Path) -> float:
    """For one token, with every layer that may have the scheme in it."""
    source, path = target.source, folder / target.file
    schemes = {x.name: scheme if target.allows(x, scheme) else x.original for x in source.layers}

    def encoded(layer: Layer) -> Encoded:
        sample = _sample(schemes[layer.name], layer.cols)
        rows = torch.arange(layer.rows) % _SAMPLE_ROWS
        return sample.map(lambda tensor: tensor[rows])

    with reporting_to(None):
        target.write(path, schemes, encoded, lambda name: source.tensor(name) + 1)
    ids = torch.ones(_PROMPT if source.task.continues_text else _SENTENCES, dtype=torch.long)
    measured = speed.measure(target, target.export(folder), {"input_ids": ids}, _RUNS)
    remove(path)
    if measured is None:
        raise UserError(f"The runtime of target={target.name} is not here. {target.install}")
    return 1 / (measured.tokens_per_second or (measured.rows_per_second or 0) * ids.shape[1])


@functools.cache
def _sample(scheme: Scheme, cols: int) -> Encoded:
    weight = 0.02 * torch.randn(_SAMPLE_ROWS, cols, generator=torch.Generator().manual_seed(0))
    encoded = encode(weight, scheme.weights, plain_feedback(torch.eye(cols)), search=False)
    if form := scheme.activations:
        return replace(encoded, inputs=InputQuantizer(form, 1 / 32 if form.static else None))
    return encoded


def _decoder(width: int) -> Any:
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=_TOKENS,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=_DEPTH,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 256),
    )


def _encoder(width: int) -> Any:
    return BertConfig(
        architectures=["BertForTokenClassification"],
        vocab_size=_TOKENS,
        hidden_size=width // 2,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=width // 128,
    )


def _made_up(kind: type[Target], folder: Path, config: Any) -> Target:
    """Its source's weights are zeros: a hole in their file."""
    config.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = {token: number for number, token in enumerate([*alphabet, "th"])}
    tokenizer = Tokenizer(models.BPE(tokens, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    state = empty_model(config, config.architectures[0], folder).state_dict()
    slots = {name: ("BF16", tuple(tensor.shape)) for name, tensor in state.items()}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(file_head(slots, None)[0])
        file.truncate(file_size(slots))
    return kind(open_checkpoint(find_checkpoint(str(folder))))
