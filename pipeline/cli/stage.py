"""DVC's way in: `bitbudget stage STAGE` runs one stage of `params.yaml`.

DVC tracks a small manifest for each stage. The bulk stays in the store, which DVC never clears.
"""

import argparse
import time
from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf

from pipeline import __version__
from pipeline.cli.overrides import command_for, resolved
from pipeline.cli.run import check_tracking, enforce_gate, find_model, prepare
from pipeline.engine.cache import VERSIONS
from pipeline.engine.options import Stage
from pipeline.stages.config import parse_config
from pipeline.support import manifest
from pipeline.support.errors import UserError
from pipeline.support.files import json_text

MANIFESTS = Path("manifests")
_WRITTEN = {"inputs": ["inputs", "saved"], "evaluate": ["metrics", "sizes", "blocks"]}


def run_stage(name: Any) -> None:
    started = time.time()
    if not Path("params.yaml").is_file():
        raise UserError("This folder has no params.yaml. Run `bitbudget init` in it first.")
    config = parse_config(resolved(OmegaConf.load("params.yaml")), Path.cwd())
    if config.repeat or config.dry_run or config.stop_after != "evaluate":
        raise UserError("repeat, dry_run and stop_after work with `python -m pipeline` only.")
    for file in _WRITTEN.get(name, [name]):
        manifest.check(MANIFESTS, f"{file}.json", [f"{file}.json"])
    if name == "inputs":
        check_tracking(config)
    job = prepare(config, find_model(config))
    from pipeline.engine.chain import run_chain
    from pipeline.engine.job import model_key
    from pipeline.report import plots
    from pipeline.report.findings import flatten
    from pipeline.stages import output
    from pipeline.stages.inputs import file_data
    from pipeline.targets.foreign import weight_files

    if name == "inputs":
        given = (config.sensitivity.table, config.search.plan, config.evaluate.prompts)
        saved = [Path(path) for path in given if path]
        saved += weight_files(job.like) if job.like else []
        inputs = {"model": model_key(job.model), "text": file_data(job).splits.digest()}
        _write("inputs", inputs | {"code": [__version__, VERSIONS]})
        _write("saved", [job.cache.content_digest(path) for path in saved])
        return
    results = run_chain(job, name)
    if name != "evaluate":
        _write(name, {"key": " ".join(dict.fromkeys(made.folders[name].name for made in results))})
        return
    everything, _, _ = output.conclude(config, results, command_for)
    if key := config.listed_key:
        unit = key.partition(".")[2]
        _write("metrics", {f"{flatten(x.config)[key]} {unit}": x.scalars() for x in everything})
    else:
        _write("metrics", everything[0].scalars())
    _write("sizes", plots.sizes(everything))
    _write("blocks", plots.blocks(everything))
    output.track(config, everything, started)
    enforce_gate([findings.metrics for findings in everything])


def _write(name: str, value: Any) -> None:
    manifest.write_text(MANIFESTS / f"{name}.json", json_text(value))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget stage", description=__doc__)
    parser.add_argument("stage", choices=["inputs", *get_args(Stage)])
    run_stage(parser.parse_args(arguments).stage)
