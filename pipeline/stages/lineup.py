"""`objective.bits=[3,4,5]` makes a lineup of sizes, in a folder that can be published."""

import filecmp
import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.engine.chain import Results
from pipeline.engine.job import Job
from pipeline.engine.steps import PLAN
from pipeline.report import card, page
from pipeline.report.findings import Findings
from pipeline.stages.publication import FAILED, METRICS, REPORT, REPORTS, UNCHECKED
from pipeline.support.files import json_text

# `hf upload` leaves these out too.
_NOT_PUBLISHED = f"/{REPORTS}/\n/{FAILED}/\n/{UNCHECKED}/\n.bitbudget-manifest.*\n"


def patterns(job: Job, folder: Path) -> list[str]:
    """Globs for all that the lineup may write, less what the folder holds already."""
    stem = _stem(job)
    names = [f"{stem}-*bpw*.gguf", f"mmproj-{stem}*.gguf", f"{stem}-*bpw/*.*", "Modelfile"]
    for file in _licences(job):
        if not ((folder / file.name).is_file() and filecmp.cmp(file, folder / file.name, False)):
            names.append(glob.escape(file.name))
    return [*names, ".gitignore", f"{REPORTS}/*bpw/*"]


def contents(
    everything: Sequence[Results], sizes: Sequence[Findings]
) -> tuple[dict[str, Path | str], dict[str, Findings]]:
    """The folder's files, and each size's findings by the name of its file."""
    job, named = everything[0].job, {}
    files: dict[str, Path | str] = {".gitignore": _NOT_PUBLISHED}
    for results, findings in zip(everything, sizes, strict=True):
        size = _size_label(findings)
        export = _export_files(job, results.folders["quantize"], f"{_stem(job)}-{size}", findings)
        files |= export
        named[next(iter(export))] = findings
        files[f"{REPORTS}/{size}/{PLAN}"] = results.folders["search"] / PLAN
        files[f"{REPORTS}/{size}/{REPORT}"] = page.render(findings)
        files[f"{REPORTS}/{size}/{METRICS}"] = json_text(findings.metrics)
    files["README.md"] = card.render_lineup(named)
    files |= job.target.launch_files({name: own.metrics["bits"] for name, own in named.items()})
    return files | {file.name: file for file in _licences(job)}, named


def _licences(job: Job) -> list[Path]:
    assert job.model.checkpoint
    return [file for file in job.model.checkpoint.companions if file.name.startswith("LICENSE")]


def _export_files(job: Job, written: Path, name: str, findings: Findings) -> dict[str, Any]:
    """By their published names. The first is the one that a runtime is given."""
    if (export := written / job.target.file).is_dir():
        return {name: export, f"{name}/README.md": card.render(findings)}
    commonest = findings.layers.groupby("scheme").parameters.sum().idxmax()
    # Sizes share a tower that stays in floating point.
    tower = name if job.options.search.vision else _stem(job)
    names = {"model": f"{name}-{commonest}", "mmproj": f"mmproj-{tower}"}
    return {
        re.sub("^(model|mmproj)", lambda match: names[match[0]], file.name): file
        for file in job.target.weight_files(export)
    }


def _stem(job: Job) -> str:
    name = Path(job.model.name).name.removesuffix(".gguf")
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"


def _size_label(findings: Findings) -> str:
    """The bits that were asked for, unless the file is clearly smaller."""
    asked, metrics = findings.config["objective"]["bits"], findings.metrics
    fills_budget = metrics["bytes"] > 0.97 * metrics["budget_bytes"]
    return f"{asked if fills_budget else round(min(asked, metrics['bits']), 1)}bpw"
