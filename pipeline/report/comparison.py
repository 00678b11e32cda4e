"""The jobs of a multirun, or the files that `compare` measured, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pipeline.report import charts
from pipeline.report.figures import broken_down, side_by_side
from pipeline.report.page import fill

_FIGURES = ("bytes", "ratio", "bits", "kl", "top1", "perplexity")
_STATUS = {0: "ok", 3: "past a limit"}


def table(receipts: list[dict[str, Any]]) -> pd.DataFrame:
    settings = [receipt["overrides"] for receipt in receipts]
    common = set.intersection(*map(set, settings))
    rows = [
        {
            "job": receipt["job"],
            "settings": " ".join(word for word in words if word not in common),
            **{name: receipt.get("metrics", {}).get(name) for name in _FIGURES},
            "status": _STATUS.get(receipt["exit_code"], "failed"),
        }
        for receipt, words in zip(receipts, settings, strict=True)
    ]
    return pd.DataFrame(rows).astype({"bytes": "Int64"})


def render(jobs: pd.DataFrame) -> str:
    def draw(panels: Sequence[Axes]) -> None:
        for job in jobs.dropna(subset="kl").itertuples():
            point = (job.bytes / 1e6, job.kl)
            panels[0].plot(*point, "o", color=charts.OURS if job.status == "ok" else charts.OTHER)
            panels[0].annotate(str(job.job), point, xytext=(6, 4), textcoords="offset points")
        charts.label_size_and_kl(panels[0])

    return fill("comparison.html.j2", jobs=jobs, chart=charts.svg(draw))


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
