"""report.html: one page with no scripts and nothing fetched, so it shows inside MLflow too."""

import json
import textwrap
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex

from pipeline.report import advice, charts
from pipeline.report.figures import task_table
from pipeline.report.findings import Findings
from pipeline.support.notes import Note

_MOST_ROWS, _MOST_NOTES, _LONGEST_NOTE = 1500, 40, 1000  # that keep a page readable


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(cell=_cell, image=charts.data_uri)
    return environment.get_template(template).render(**values)


def render(findings: Findings, with_paths: bool = False) -> str:
    findings = findings if with_paths else findings.public()
    layers, blocks, search = findings.layers, findings.by_block(), findings.search
    trials = [
        {
            "trial": trial["slot"],
            "plan": trial["label"],
            "bytes": trial["bytes"],
            "predicted KL": trial["predicted_kl"],
            "measured KL": trial["kl"],
            "": "culled early" if trial["culled"] else "chosen" if trial["chosen"] else "",
        }
        for trial in search["trials"]
    ]
    points = [
        {"bytes": p["bytes"], "KL": p["kl"], "export it with": f"search.plan=OUTPUT/{p['plan']}"}
        for p in search["frontier"]
    ]
    risk = {
        "sensitivity": "sensitivity (KL at 4 bits)",
        "predicted_kl": "predicted KL in this plan",
    }
    errors = {"scale_mean": "mean scale", "output_error": "relative output error"}
    return fill(
        "report.html.j2",
        findings=findings,
        metrics=findings.metrics,
        grade=advice.grade(findings),
        next_steps=advice.next_steps(findings),
        notes=_brief(findings.metrics["notes"]),
        every_layer=_every_layer(layers, blocks),
        frontier=charts.frontier(findings),
        memory=charts.memory(findings),
        points=pd.DataFrame(points),
        trials=pd.DataFrame(trials),
        tasks=task_table(findings.metrics["tasks"]),
        bit_map=_bit_map(blocks),
        experts=findings.expert_tokens(),
        ends=[_tile(row) for row in layers[layers.block.isna()].itertuples()],
        sensitivities=charts.by_depth(blocks, risk),
        errors=charts.by_depth(blocks, errors),
        most_sensitive=layers.nlargest(8, "sensitivity")[["layer", "sensitivity", "scheme"]],
        config=json.dumps(findings.config, indent=2, ensure_ascii=False),
    )


def _every_layer(layers: pd.DataFrame, blocks: pd.DataFrame) -> pd.DataFrame:
    """A block's experts count as one."""
    if layers.expert.notna().any() or len(layers) > _MOST_ROWS:
        layers = pd.concat([layers[layers.block.isna()], blocks])[blocks.columns]
    return layers.drop(columns=["kind", "block", "expert"], errors="ignore")


def _brief(notes: list[Note]) -> list[Note]:
    """The warnings come first."""
    shown = sorted(notes, key=lambda note: note.severity != "warning")[:_MOST_NOTES]
    brief = [Note(textwrap.shorten(x, _LONGEST_NOTE, placeholder=" …"), x.severity) for x in shown]
    if len(notes) > _MOST_NOTES or any(len(note) > _LONGEST_NOTE for note in notes):
        brief.append(Note(f"metrics.json has all {len(notes):,} notes in full.", "info"))
    return brief


def _bit_map(blocks: pd.DataFrame) -> dict[str, list[dict[str, Any] | None]]:
    """For each kind of layer, a tile for each block."""
    rows: dict[str, list[dict[str, Any] | None]] = {}
    for row in blocks.itertuples():
        rows.setdefault(row.kind, [None] * (blocks.block.max() + 1))[row.block] = _tile(row)
    return rows


def _tile(row: Any) -> dict[str, Any]:
    depth = min(max((row.bits - 2) / 7, 0.0), 1.0)  # 2 to 9 bits span the colours
    colours = {"fill": to_hex(colormaps["YlGnBu"](depth)), "ink": "#fff" if depth > 0.5 else "#000"}
    return {"layer": row.layer, "scheme": row.scheme, "bits": f"{row.bits:.1f}", **colours}


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    if pd.api.types.is_integer(value):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
