"""The short table that ends a run."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from pipeline.report import advice
from pipeline.report.figures import side_by_side, task_table
from pipeline.report.findings import Findings


def render(findings: Findings, model: Path, report: Path) -> str:
    lines = [*_first(findings), "", findings.comparison().to_string(index=False), ""]
    if findings.config["evaluate"]["full"]:
        lines += [findings.breakdown().to_string(index=False), ""]
    if tasks := findings.metrics["tasks"]:
        runtime = findings.metrics["tasks_runtime"]
        lines += [task_table(tasks).to_string(index=False), f"The tasks ran in {runtime}.", ""]
    facts = (findings.routing(), findings.speed(), findings.memory(), findings.proof())
    lines += filter(None, facts)
    lines += [advice.grade(findings), f"Model:  {model}", f"Report: {report}"]
    if launch := findings.launch(model):
        lines.append(f"Run it: {launch}")
    if warning := findings.warning():
        lines += ["", warning]
    return "\n".join(lines)


def _first(findings: Findings) -> list[str]:
    return ["", broken] if (broken := findings.broken()) else []


def lineup_table(sizes: Mapping[str, Findings]) -> pd.DataFrame:
    first, measured = next(iter(sizes.values())), {k: own.metrics for k, own in sizes.items()}
    return side_by_side(measured, first.original(), first.metrics["divergence"])


def _proofs(sizes: Mapping[str, Findings]) -> list[str]:
    """Said once, if it holds for all sizes."""
    proofs = {name: own.proof() for name, own in sizes.items()}
    if len(alike := set(proofs.values())) == 1:
        return list(alike)
    return [f"{name}: {proof}" for name, proof in proofs.items()]


def render_lineup(sizes: Mapping[str, Findings], reports: Path) -> str:
    lines = _first(next(iter(sizes.values())))
    lines += ["", lineup_table(sizes).to_string(index=False), "", *_proofs(sizes)]
    lines += [f"{name}: {warning}" for name, own in sizes.items() if (warning := own.warning())]
    launches = (own.launch(reports.with_name(name)) for name, own in sizes.items())
    lines += [f"Run it: {launch}" for launch in launches if launch]
    return "\n".join([*lines, f"Reports: {reports}"])
