"""`objective.bits=[3,4,5]` makes a lineup of sizes, in a folder that can be published."""

import filecmp
import glob
from collections.abc import Sequence
from pathlib import Path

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
    names = job.target.lineup_globs()
    for file in _licences(job):
        if not ((folder / file.name).is_file() and filecmp.cmp(file, folder / file.name, False)):
            names.append(glob.escape(file.name))
    return [*names, ".gitignore", f"{REPORTS}/*bpw/*"]


def contents(
    everything: Sequence[Results], sizes: Sequence[Findings]
) -> tuple[dict[str, Path | str], dict[str, Findings]]:
    """The folder's files, and each size's findings by the name of its file."""
    job, named, bits = everything[0].job, {}, {}
    files: dict[str, Path | str] = {".gitignore": _NOT_PUBLISHED}
    for results, findings in zip(everything, sizes, strict=True):
        size = _size_label(findings)
        written = results.folders["quantize"]
        export = job.target.lineup_files(written, size, job.options.search.vision)
        first = next(iter(export))
        files |= export
        if export[first].is_dir():
            files[f"{first}/README.md"] = card.render(findings)
        named[first], bits[tuple(export)] = findings, findings.metrics["bits"]
        files[f"{REPORTS}/{size}/{PLAN}"] = results.folders["search"] / PLAN
        files[f"{REPORTS}/{size}/{REPORT}"] = page.render(findings)
        files[f"{REPORTS}/{size}/{METRICS}"] = json_text(findings.metrics)
    files["README.md"] = card.render_lineup(named)
    files |= job.target.launch_files(bits)
    return files | {file.name: file for file in _licences(job)}, named


def _licences(job: Job) -> list[Path]:
    assert job.model.checkpoint
    return [file for file in job.model.checkpoint.companions if file.name.startswith("LICENSE")]


def _size_label(findings: Findings) -> str:
    """The bits that were asked for, unless the file is clearly smaller."""
    asked, metrics = findings.config["objective"]["bits"], findings.metrics
    fills_budget = metrics["bytes"] > 0.97 * metrics["budget_bytes"]
    return f"{asked if fills_budget else round(min(asked, metrics['bits']), 1)}bpw"
