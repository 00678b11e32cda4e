"""The short table that ends a run."""

from pathlib import Path

from pipeline.report.findings import Findings


def render(findings: Findings, model: Path, report: Path) -> str:
    lines = ["", findings.comparison().to_string(index=False), ""]
    for name, scores in findings.metrics["tasks"].items():
        lines.append(f"{name}: {scores['compressed']:.4g} (original {scores['original']:.4g})")
    if speed := findings.speed():
        lines.append(speed)
    return "\n".join([*lines, f"Model:  {model}", f"Report: {report}"])
