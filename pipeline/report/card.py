"""The model card that goes with each export. It is made to be shared, so it names no local path."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.report.findings import Findings


def render(findings: Findings) -> str:
    model = findings.provenance["model"]
    local = Path(model).is_absolute()
    name = _text(Path(model).name if local else model)
    header = [] if local else [f"base_model: {json.dumps(model)}", "base_model_relation: quantized"]
    table, data = findings.comparison(), findings.config["data"]
    counts = findings.layers.scheme.value_counts()
    text = "the author's data" if data["path"] else "generated or stand-in data"
    paragraphs = [
        "\n".join(["---", *header, "tags: [bitbudget, quantized]", "---"]),
        f"# {name}, compressed with bitbudget",
    ]
    if breaches := findings.metrics["gate"]["breaches"]:
        paragraphs.append(f"**Failed its quality gate:** {_text('; '.join(breaches))}.")
    if warning := findings.warning():
        paragraphs.append(f"**{warning}**")
    paragraphs += [
        findings.verdict(),
        "\n".join(_row(row) for row in (table.columns, ["---"] * table.shape[1], *table.values)),
        f"Calibrated on {data['samples']} rows of {text}, and measured "
        f"on {data['report_samples']} further rows. KL is from the original, in nats a prediction.",
        "Layers by scheme: " + ", ".join(f"{n} {scheme}" for scheme, n in counts.items()) + ".",
        *(_text(_without_paths(note, data, model)) for note in findings.metrics["notes"]),
        f"```{findings.snippet}\n```",
        "The original model's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _without_paths(note: str, data: dict[str, Any], model: str) -> str:
    """A note on how data was read starts with its path."""
    for key, name in (("path", "The data"), ("report_path", "The report data")):
        if data[key] and note.startswith(f"{data[key]}: "):
            return name + note.removeprefix(data[key])
    return note.replace(model, Path(model).name)


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#])", r"\\\1", text)
