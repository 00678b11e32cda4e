"""The model card that goes with each export. It is made to be shared, so it names no local path."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from pipeline.report.findings import Findings
from pipeline.targets.registry import TARGETS


def render(findings: Findings) -> str:
    model, target = findings.provenance["model"], findings.config["target"]["name"]
    local = Path(model).is_absolute()
    name = _text(Path(model).name if local else model)
    header = [] if local else [f"base_model: {json.dumps(model)}", "base_model_relation: quantized"]
    table, data = findings.comparison(), findings.config["data"]
    counts = findings.layers.scheme.value_counts()
    gate = findings.metrics["gate"]
    warning = f"**Failed its quality gate:** {_text('; '.join(gate['breaches']))}."
    text = "the author's data" if data["path"] else "generated or stand-in data"
    paragraphs = [
        "\n".join(["---", *header, "tags: [bitbudget, quantized]", "---"]),
        f"# {name}, compressed with bitbudget",
        *([] if gate["passed"] else [warning]),
        findings.verdict(),
        "\n".join(_row(row) for row in (table.columns, ["---"] * table.shape[1], *table.values)),
        f"Calibrated on {data['samples']} rows of {text}, and measured "
        f"on {data['report_samples']} further rows. KL is from the original, in nats a prediction.",
        "Layers by scheme: " + ", ".join(f"{n} {scheme}" for scheme, n in counts.items()) + ".",
        *(_text(note) for note in findings.metrics["notes"]),
        f"```{TARGETS[target].snippet}\n```",
        "The original model's licence applies.",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|#])", r"\\\1", text)
