"""The source as rounding sees it: with its outliers smoothed, if activations are quantized."""

from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from pipeline.console import progress
from pipeline.files import digest, read_json, write_json
from pipeline.models.curvature import Curvature, Scaling
from pipeline.models.smoothing import balance, find_folds
from pipeline.models.source import Source
from pipeline.models.subject import Subject
from pipeline.stages import calibrate, curvature
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensors, save_tensors

VERSION = 1
_FILE, _NOTES = "factors.safetensors", "notes.json"


def _wanted(run: Run) -> bool:
    return run.config.quantize.smoothing and bool(run.input_formats)


def _kept(run: Run) -> list[str]:
    """Skipped layers stay as they are, to the bit."""
    return [x.name for x in run.source.layers if any(map(x.matches, run.config.search.skip))]


def key(run: Run) -> str:
    return digest(VERSION, curvature.key(run), _wanted(run) and (_kept(run),))


def smoothed(run: Run) -> tuple[Subject, Curvature, list[str]]:
    """The source, its curvature, and notes on what could not be smoothed."""
    source, found = run.source, curvature.measured(run)
    if not _wanted(run):
        return source, found, []
    if not isinstance(source, Source):
        return source, found, ["Outliers are not smoothed: that needs a dense decoder."]
    folder = run.store.build("smoothing", key(run), lambda path: _find(run, source, found, path))
    sides = load_tensors(folder / _FILE)  # `<parameter>/<the fold's maker>`
    factors: dict[str, Tensor] = {}
    scalings: dict[str, Scaling] = {}
    by_parameter = {layer.parameter: layer for layer in source.layers}
    for name, factor in sides.items():
        parameter, maker = name.split("/")
        factors[parameter] = factors.get(parameter, 1) * factor
        if layer := by_parameter.get(parameter):
            rows, cols = scalings.get(layer.name, (None, None))
            made = maker == layer.name
            scalings[layer.name] = (factor.flatten(), cols) if made else (rows, factor.flatten())
    return source.rescaled(factors), Curvature(found.read, scalings), read_json(folder / _NOTES)


def _find(run: Run, source: Source, found: Curvature, folder: Path) -> None:
    statistics, kept = calibrate.statistics(run), set(_kept(run))
    factors: dict[str, Tensor] = {}
    missed: dict[str, None] = {}
    known: list[str] = []
    for block in progress(range(source.depth), "smoothing"):
        by_input = groupby(source.layers_in(block), lambda x: statistics[x.name]["hessian"])
        groups = [list(layers) for _, layers in by_input]
        folds = find_folds(source, block, groups, known)
        known = [fold.maker.rpartition(".")[2] for fold in folds]
        folds = [f for f in folds if not kept & {f.maker, *(layer.name for layer in f.users)}]
        for fold in folds:
            own = fold.factors(source, balance(fold, source.weight, found))
            factors |= {f"{name}/{fold.maker}": torch.clone(f) for name, f in own.items()}
        users = {layer for fold in folds for layer in fold.users}
        missed |= dict.fromkeys(x.kind for x in source.layers_in(block) if x not in users)
    save_tensors(folder / _FILE, factors)
    notes = [f"No stock tensor can smooth the input of {', '.join(missed)} in every block."]
    write_json(folder / _NOTES, notes if missed else [])
