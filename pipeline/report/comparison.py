"""The jobs of a multirun, or the files that `compare` measured, side by side."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import pandas as pd
from matplotlib.axes import Axes

from pipeline.report import charts
from pipeline.report.figures import broken_down, side_by_side
from pipeline.report.page import fill

_FIGURES = ("bytes", "ratio", "bits", "kl", "kl_stderr", "top1", "perplexity")
_QUOTES = "'\""
_STATUS = {0: "ok", 3: "past a limit"}


def table(receipts: list[dict[str, Any]]) -> pd.DataFrame:
    rows = [
        {
            "job": receipt["job"],
            "settings": " ".join(words),
            **{name: receipt.get("metrics", {}).get(name) for name in _FIGURES},
            "status": _STATUS.get(receipt["exit_code"], "failed"),
        }
        for receipt, words in zip(receipts, _swept(receipts), strict=True)
    ]
    return pd.DataFrame(rows).astype({"bytes": "Int64"})


def _swept(receipts: list[dict[str, Any]]) -> list[list[str]]:
    """Each job's overrides, less those that all have."""
    settings = [receipt["overrides"] for receipt in receipts]
    common = set.intersection(*map(set, settings))
    return [[word for word in words if word not in common] for words in settings]


def _label(words: list[str]) -> str:
    """`objective.bits=5` is `bits=5`, and a path is its last part."""
    pairs = (word.lstrip("+").partition("=") for word in words)
    return ", ".join(
        f"{k.rpartition('.')[2]}={PurePath(v.strip(_QUOTES)).name}" for k, _, v in pairs
    )


def render(receipts: list[dict[str, Any]], folder: Path) -> str:
    """For a page that lies in the folder."""
    jobs, labels = table(receipts), list(map(_label, _swept(receipts)))
    divergence = next(own["metrics"]["divergence"] for own in receipts if "metrics" in own)

    def draw(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        for job, label in zip(jobs.to_dict("records"), labels, strict=True):
            if pd.isna(job["kl"]):
                continue
            x, colour = job["bytes"] / 1e6, charts.OURS if job["status"] == "ok" else charts.OTHER
            axes.errorbar(x, job["kl"], job["kl_stderr"], fmt="o", color=colour, capsize=3)
            axes.annotate(label, (x, job["kl"]), xytext=(6, 4), textcoords="offset points")
        axes.margins(x=0.15)
        charts.label_size_and_kl(axes, divergence)

    links = [
        quote(Path(os.path.relpath(own["report"], folder)).as_posix()) if "report" in own else None
        for own in receipts
    ]
    return fill("comparison.html.j2", jobs=jobs, links=links, chart=charts.svg(draw))


def files_table(
    scores: Mapping[str, Mapping[str, Any]], size_bytes: int, parameters: int, divergence: str
) -> pd.DataFrame:
    first = next(iter(scores.values()))
    original = {
        k.removeprefix("original_"): v for k, v in first.items() if k.startswith("original_")
    }
    original |= {"bytes": size_bytes, "bits": 8 * size_bytes / parameters}
    return side_by_side(scores, original, divergence)


def render_files(
    model: str,
    files: pd.DataFrame,
    scores: Mapping[str, Mapping[str, Any]],
    divergence: str,
    notes: Sequence[str],
    broken: str | None = None,
) -> str:
    def draw(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        bars = [
            axes.errorbar(own["bytes"] / 1e6, own["kl"], own["kl_stderr"], fmt="o", capsize=3)
            for own in scores.values()
        ]
        charts.label_size_and_kl(axes, divergence)
        axes.legend(bars, list(scores))

    values = {"model": model, "files": files, "divergence": divergence, "notes": notes}
    is_full = any("kind" in own.get("breakdown", {}) for own in scores.values())
    values |= {"breakdown": broken_down(scores), "full": is_full}
    return fill("files.html.j2", chart=charts.svg(draw), broken=broken, **values)
