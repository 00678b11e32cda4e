"""A run's sizes. `objective.bits=[3,4,5]` makes a family, in a folder that can be published."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import manifest, outputs
from pipeline.allocate.plan import Plan
from pipeline.config import Config, Stage
from pipeline.files import json_text
from pipeline.report import card, ollama, page, summary
from pipeline.report.findings import Findings
from pipeline.stages import chain, output
from pipeline.stages.inputs import Inputs

REPORTS = "reports"
# `hf upload` leaves these out too. A report names local paths.
_NOT_PUBLISHED = f"/{REPORTS}/\n.bitbudget-manifest.*\n"


def check(inputs: Inputs) -> None:
    """Before any work, refuse if a file of the user's has a name that the family may take."""
    patterns = [f"{_stem(inputs)}-*bpw*.gguf", f"{_stem(inputs)}-*bpw/*.*", "Modelfile"]
    patterns += [".gitignore", f"{REPORTS}/*bpw/*"]
    manifest.check(Path(inputs.config.output), "run", patterns)


def run_stages(members: Sequence[Inputs], last: Stage) -> list[chain.Results]:
    """All the plans are rounded in one sweep."""
    if members[1:] and last in ("quantize", "evaluate"):
        searched = [chain.run_stages(member, "search").folders["search"] for member in members]
        plans = [Plan.load(folder / chain.PLAN).layers for folder in searched]
        chain.calibrate_stage(members[0]).rounder.round(*plans)
    return [chain.run_stages(member, last) for member in members]


def conclude(
    config: Config, members: Sequence[Inputs], results: Sequence[chain.Results]
) -> tuple[list[Findings], str]:
    """Write the output folder. Also returns what it printed."""
    if not config.is_family:
        findings, table = output.conclude(members[0], results[0])
        return [findings], table
    first, folder = members[0], Path(config.output)
    everything = [output.gather_findings(*pair) for pair in zip(members, results, strict=True)]
    contents: dict[str, Path | str] = {".gitignore": _NOT_PUBLISHED}
    named: dict[str, Findings] = {}
    for member, made, findings in zip(members, results, everything, strict=True):
        size, written = _size_label(findings), made.folders["quantize"]
        files = _export_files(member, written, f"{_stem(first)}-{size}", findings)
        contents |= files
        named[next(iter(files))] = findings
        reports: dict[str, Path | str] = {
            chain.PLAN: made.folders["search"] / chain.PLAN,
            output.REPORT: page.render(findings),
        }
        contents |= {f"{REPORTS}/{size}/{name}": content for name, content in reports.items()}
        contents[f"{REPORTS}/{size}/{output.METRICS}"] = json_text(findings.metrics)
    contents["README.md"] = card.render_family(named)
    if first.target.name == "llamacpp" and first.model.task.continues_text:
        tokens = first.model.tokenizer.convert_ids_to_tokens(first.model.stop_tokens)
        contents["Modelfile"] = ollama.modelfile(named, list(filter(None, tokens)))
    assert first.model.checkpoint
    contents |= {f.name: f for f in first.model.checkpoint.folder.glob("LICENSE*") if f.is_file()}
    outputs.publish(folder, "evaluate", contents, output.kept_inputs(first))
    print(table := summary.render_family(named, folder, folder / REPORTS), flush=True)
    return everything, table


def _export_files(inputs: Inputs, written: Path, name: str, findings: Findings) -> dict[str, Any]:
    """By their published names. The first is the one that a runtime is given."""
    if (export := written / inputs.target.file).is_dir():
        return {name: export, f"{name}/README.md": card.render(findings)}
    commonest = findings.layers.groupby("scheme").parameters.sum().idxmax()
    # Sizes share a tower that stays in floating point.
    tower = name if inputs.config.search.vision else _stem(inputs)
    names = {"model": f"{name}-{commonest}", "mmproj": f"mmproj-{tower}"}
    return {
        re.sub("^(model|mmproj)", lambda match: names[match[0]], file.name): file
        for file in inputs.target.weight_files(export)
    }


def _stem(inputs: Inputs) -> str:
    name = Path(inputs.model.name).name.removesuffix(".gguf")
    return re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model"


def _size_label(findings: Findings) -> str:
    """The bits that were asked for, unless the file is clearly smaller."""
    asked, metrics = findings.config["objective"]["bits"], findings.metrics
    fills_budget = metrics["bytes"] > 0.97 * metrics["budget_bytes"]
    return f"{asked if fills_budget else round(min(asked, metrics['bits']), 1)}bpw"
