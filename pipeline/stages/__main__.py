"""DVC's way in: `python -m pipeline.stages STAGE` runs one stage of `params.yaml`.

DVC tracks a small manifest for each stage. The bulk stays in the store, which DVC never clears.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf

from pipeline import console, manifest
from pipeline.config import Stage, parse_config, resolved
from pipeline.errors import UserError, exit_code_of
from pipeline.files import json_text
from pipeline.stages.job import check_tracking, enforce_gate, find_model, prepare

MANIFESTS = Path("manifests")


def run_stage(name: Any) -> None:
    started = time.time()
    config = parse_config(resolved(OmegaConf.load("params.yaml")), Path.cwd())
    if config.repeat or config.dry_run or config.stop_after != "evaluate":
        raise UserError("repeat, dry_run and stop_after work with `python -m pipeline` only.")
    for file in {"inputs": ["inputs", "saved"], "evaluate": ["metrics"]}.get(name, [name]):
        manifest.check(MANIFESTS, f"{file}.json", [f"{file}.json"])
    if name == "inputs":
        check_tracking(config)
    inputs = prepare(config, find_model(config))
    from pipeline.stages import chain, output
    from pipeline.stages.inputs import model_key

    if name == "inputs":
        saved = [path for path in (config.sensitivity.table, config.search.plan) if path]
        _write("inputs", {"model": model_key(inputs.model), "text": inputs.splits.digest()})
        _write("saved", [inputs.store.content_digest(Path(path)) for path in saved])
        return
    results = chain.run_stages(inputs, name)
    if name == "evaluate":
        findings, _ = output.conclude(inputs, results)
        _write("metrics", findings.scalars())
        output.track(config, findings, started)
        enforce_gate(findings.metrics, config.output)
    else:
        _write(name, {"key": results.folders[name].name})


def _write(name: str, value: Any) -> None:
    manifest.write_text(MANIFESTS / f"{name}.json", json_text(value))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["inputs", *get_args(Stage)])
    console.configure()
    sys.exit(exit_code_of(lambda: run_stage(parser.parse_args().stage)))
