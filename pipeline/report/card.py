"""The model card that goes with each export. It is made to be shared, so it names no local path."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from pipeline.report.findings import Findings
from pipeline.report.summary import lineup_proofs, lineup_table
from pipeline.targets.lineage import lineage_of
from pipeline.targets.publishing import is_hub_name, public_name


def render(findings: Findings) -> str:
    counts = findings.layers.scheme.value_counts()
    paragraphs = [
        *_failures(findings),
        _text(findings.verdict()),
        _table(findings.comparison()),
        _method(findings),
        _text(findings.proof()),
        "Layers by scheme: " + ", ".join(f"{n} {scheme}" for scheme, n in counts.items()) + ".",
        *_notes(findings),
        f"```{findings.snippet}\n```",
    ]
    return _card(findings, paragraphs)


def render_lineup(sizes: Mapping[str, Findings]) -> str:
    """`sizes` holds each size by the name of its file or folder."""
    name, last = list(sizes.items())[-1]
    file = re.escape(last.metrics["file"])  # as a quoted path, or as the value of an option
    snippet = re.sub(rf'("|-m |--model ){file}', lambda match: match[1] + name, last.snippet)
    paragraphs = [
        "Each size has its own choice of bits for each layer.",
        _table(lineup_table(sizes)),
        _method(last),
        *map(_text, lineup_proofs(sizes)),
        *(f"{_text(name)}: {failure}" for name, own in sizes.items() for failure in _failures(own)),
        *dict.fromkeys(note for own in sizes.values() for note in _notes(own)),
        f"```{snippet}\n```",
    ]
    return _card(last, paragraphs)


def _card(findings: Findings, paragraphs: list[str]) -> str:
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
    front = "\n".join(
        ["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]
    )
    title = f"# {_text(public_name(model))}, compressed with bitbudget"
    first = [f"**{broken}**"] if (broken := findings.broken()) else []
    return "\n\n".join([front, title, *first, *paragraphs, terms]) + "\n"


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


def _notes(findings: Findings) -> list[str]:
    return [_text(note) for note in findings.metrics["notes"] if note.public]


def _table(table: pd.DataFrame) -> str:
    return "\n".join(map(_row, (table.columns, ["---"] * table.shape[1], *table.values)))


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(_text, cells)) + " |"


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#])", r"\\\1", text)
