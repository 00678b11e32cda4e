"""The short table that ends a run."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from pipeline.report import advice
from pipeline.report.figures import side_by_side
from pipeline.report.findings import Findings
from pipeline.support.console import shell_command


def render(findings: Findings, model: Path, report: Path) -> str:
    lines = ["", findings.comparison().to_string(index=False), ""]
    for name, scores in findings.metrics["tasks"].items():
        lines.append(f"{name}: {scores['compressed']:.4g} (original {scores['original']:.4g})")
    lines += filter(None, (findings.routing(), findings.speed()))
    lines += [advice.grade(findings), f"Model:  {model}", f"Report: {report}"]
    if warning := findings.warning():
        lines += ["", warning]
    return "\n".join(lines)


def lineup_table(sizes: Mapping[str, Findings]) -> pd.DataFrame:
    first, measured = next(iter(sizes.values())), {k: own.metrics for k, own in sizes.items()}
    return side_by_side(measured, first.original(), first.metrics["divergence"])


def render_lineup(sizes: Mapping[str, Findings], folder: Path, reports: Path) -> str:
    lines = ["", lineup_table(sizes).to_string(index=False), ""]
    lines += [f"{name}: {warning}" for name, own in sizes.items() if (warning := own.warning())]
    upload = shell_command(["hf", "upload", "OWNER/NAME", str(folder), "."])
    return "\n".join(
        [*lines, f"Reports: {reports}", f"To publish the files and their card: {upload}"]
    )
