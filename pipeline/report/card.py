"""The model card of a release. It is for those who download it, and names no local path."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pipeline.report.findings import Findings
from pipeline.report.summary import lineup_table
from pipeline.support.console import megabytes, shell_command
from pipeline.targets.lineage import lineage_of
from pipeline.targets.publishing import is_hub_name, public_name

_SETTING = re.compile(
    r"\b(model\.task|data|objective|target|hardware|search|quantize|evaluate)(\.\w|=)"
)
_MOST_NOTES = 8  # in plain view


def render(sizes: Mapping[str, Findings], inside: bool = False) -> str:
    """`sizes` are by the name of each one's file or folder. The card may lie `inside` the one."""
    last = list(sizes.values())[-1]
    target, broken = last.export.target, last.broken()
    title = target.chosen_name or public_name(last.provenance["model"])
    front, terms = _origin(last)
    paragraphs = [
        front,
        f"# {_text(title)}, compressed with bitbudget",
        broken and f"**{broken}**",
        *(f"{_text(name)}: {failure}" for name, own in sizes.items() for failure in _failures(own)),
        "## Which file fits",
        _table(_choices(sizes)),
        _memory(last),
        "## How to run it",
        *_commands(sizes, inside),
        "## How it was made",
        _text(last.verdict()) if len(sizes) == 1 else "",
        f"Each layer has bits of its own. {_method(last)}",
        _proofs(sizes),
        _notes(sizes.values()),
        terms,
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _origin(findings: Findings) -> tuple[str, str]:
    """The front matter, and a sentence on the licence."""
    model, target = findings.provenance["model"], findings.export.target
    checkpoint = findings.export.checkpoint
    lineage = lineage_of(checkpoint)
    header: dict[str, Any] = {key: text.split(",")[0] for key, text in lineage.licence.items()}
    terms, bases = "The original model's licence applies.", list(filter(is_hub_name, lineage.bases))
    if checkpoint.revision:
        header |= {"base_model": "/".join(model.split("/")[:2]), "base_model_relation": "quantized"}
    elif checkpoint.adapter and bases:
        header |= {"base_model": bases[0], "base_model_relation": "finetune"}
    if checkpoint.adapter:
        base = _text(bases[0]) if bases else "its base model"
        terms = f"This is an adapter merged into {base}. The licences of both apply."
    if tag := findings.export.task.hub_tag:
        header["pipeline_tag"] = tag
    header["tags"] = ["bitbudget", "quantized", target.hub_tag or target.name]
    lines = [f"{key}: {json.dumps(value)}" for key, value in header.items()]
    return "\n".join(["---", *lines, "---"]), terms


def _choices(sizes: Mapping[str, Findings]) -> pd.DataFrame:
    """The last row is the original's."""
    table, everything = lineup_table(sizes), list(sizes.values())
    measured = [*(own.metrics for own in everything), everything[0].original()]
    columns = {"file": list(table[""]), "size": [_size(own["bytes"]) for own in measured]}
    if all(needs := [own.metrics.get("memory_mb", 0) for own in everything]):
        columns["memory needed"] = [*(_size(1e6 * need) for need in needs), ""]
    if all(budgets := list(map(_memory_budget, everything))):
        asked = [f"{mb / 1000:g} GB" if mb >= 1000 else f"{mb:g} MB" for mb in budgets]
        columns["made for"] = [*asked, ""]
    figures = [name for name in table if name not in ("", "bytes", "ratio") and "p99" not in name]
    return pd.DataFrame(columns).join(table[figures])


def _memory_budget(findings: Findings) -> float:
    """In megabytes, or 0."""
    sections = (findings.config["objective"], findings.config["hardware"] or {})
    return min(filter(None, (section.get("memory_mb") for section in sections)), default=0)


def _size(size_bytes: float) -> str:
    """Gigabytes are rounded up, since the question is whether it fits."""
    if size_bytes < 1e9:
        return megabytes(size_bytes)
    return f"{math.ceil(size_bytes / 1e7) / 100:,.2f} GB"


def _memory(findings: Findings) -> str:
    advice = "The lower the loss, the closer a file is to the original."
    if not (findings.metrics.get("memory_mb") and findings.export.task.writes_text):
        return advice
    context, on_card = findings.metrics["serving"]["context"], findings.metrics["memory"]["host"]
    counted = "Memory is the card's, and" if on_card else "Memory"
    return f"{counted} is counted for a context of {context:,} tokens. {advice}"


def _commands(sizes: Mapping[str, Findings], inside: bool) -> list[str]:
    paragraphs = []
    for name, own in sizes.items():
        target = own.export.target
        if len(sizes) > 1:
            paragraphs.append(f"**{_text(name)}**")
        blocks = [own.snippet, target.import_snippet(name, alone=len(sizes) == 1)]
        if target.repository:
            others = [x for other in sizes if other != name for x in target.globs_of(other)]
            folder = name if inside else target.chosen_name
            words = ["hf", "download", target.repository, "--local-dir", str(folder)]
            download = shell_command([*words, *(f"--exclude={x}" for x in others)])
            blocks.insert(0, f"sh\n{download}" + ("" if inside else f"\ncd {folder}"))
        paragraphs += [f"```{block}\n```" for block in blocks if block]
        if _memory_budget(own) and (memory := own.memory()):
            paragraphs.append(memory)
    if inside and not target.repository:
        paragraphs.insert(0, f"With these files in a folder named `{name}`:")
    return paragraphs


def _failures(findings: Findings) -> list[str]:
    breaches, warning = findings.metrics["gate"]["breaches"], findings.warning()
    failed = [f"**Failed its quality gate:** {_text('; '.join(breaches))}."] if breaches else []
    return [*failed, f"**{warning}**"] if warning else failed


def _method(findings: Findings) -> str:
    data, divergence = findings.config["data"], findings.metrics["divergence"]
    text = "the author's data" if data["path"] else "generated or stand-in data"
    unit = " from the original, in nats a prediction" if divergence == "KL" else ""
    return (
        f"Calibrated on {data['samples']} rows of {text}, and measured on "
        f"{data['report_samples']} further rows. The loss is {divergence}{unit}."
    )


def _proofs(sizes: Mapping[str, Findings]) -> str:
    """How to have a file proved is for its author."""
    proofs = {
        name: own.proof() if own.metrics["proved_by"] else "No runtime has vouched for the file."
        for name, own in sizes.items()
    }
    if len(alike := set(proofs.values())) == 1:
        return _text(alike.pop())
    return _text(" ".join(f"{name}: {proof}" for name, proof in proofs.items()))


def _notes(sizes: Iterable[Findings]) -> str:
    """Without the sentences that tell the author which setting to change."""
    notes = (note for own in sizes for note in own.metrics["notes"] if note.public)
    parts = ([x for x in re.split(r"(?<=\.) ", note) if not _SETTING.search(x)] for note in notes)
    items = dict.fromkeys(f"- {_text(' '.join(own))}" for own in parts if own)
    if len(items) <= _MOST_NOTES:
        return "\n".join(items)
    return "\n".join([f"<details><summary>{len(items)} notes</summary>\n", *items, "\n</details>"])


def _table(table: pd.DataFrame) -> str:
    return "\n".join(map(_row, (table.columns, ["---"] * table.shape[1], *table.values)))


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(_text, cells)) + " |"


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#])", r"\\\1", text)
