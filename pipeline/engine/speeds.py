"""Time an export beside its original, in the runtime that its target is for."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from pipeline.engine.quantize import Export, plan_for
from pipeline.runtime import speed
from pipeline.support.console import log, reporting_to
from pipeline.support.errors import UserError
from pipeline.support.notes import Note
from pipeline.targets.base import Target

_RUNS = 2


def speeds(
    target: Target, written: Path, batch: Any, scratch: Path
) -> tuple[dict[str, Any] | None, list[Note]]:
    """The `written` folder's figures, with those of the `original`, which `scratch` gets."""
    log.info("evaluate: timing the runtime")
    try:
        if (ours := speed.measure(target, target.export(written), batch, _RUNS)) is None:
            absent = f"Speed is not measured: nothing here times this target={target.name} model."
            return None, [Note(f"{absent} {target.install}".strip(), "info")]
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _write_original(target, Path(folder))
            original = speed.measure(target, target.export(Path(folder)), batch, _RUNS)
    except UserError as error:
        log.warning(error)
        return None, [Note("Speed was not measured, for a reason that the log gives.")]
    assert original
    return asdict(ours) | {"original": asdict(original)}, []


def _write_original(target: Target, folder: Path) -> None:
    model = target.source
    plan = plan_for(target, {layer.name: layer.original for layer in model.layers})
    scales = dict.fromkeys(target.cache_scales, torch.ones(1, dtype=torch.bfloat16))
    with reporting_to(None):
        Export(target, plan, model, added=scales).write(folder / target.file)
