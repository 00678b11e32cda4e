"""The short table that ends a run."""

from pathlib import Path

from pipeline.report.findings import Findings


def render(findings: Findings, model: Path, report: Path) -> str:
    lines = ["", findings.comparison().to_string(index=False), ""]
    for name, scores in findings.metrics["tasks"].items():
        lines.append(f"{name}: {scores['compressed']:.4g} (original {scores['original']:.4g})")
    lines += filter(None, (findings.routing(), findings.speed()))
    lines += [f"Model:  {model}", f"Report: {report}"]
    if warning := findings.warning():
        lines += ["", warning]
    return "\n".join(lines)
