"""The jobs of a sweep, side by side."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from pipeline.report import charts
from pipeline.report.page import fill

_FIGURES = ("bytes", "ratio", "bits", "kl", "top1", "perplexity")
_STATUS = {0: "ok", 3: "past a limit"}


def table(receipts: list[dict[str, Any]]) -> pd.DataFrame:
    settings = [receipt.get("overrides", []) for receipt in receipts]
    known = [set(words) for words in settings if words]  # a job with a bad config has none
    common = set.intersection(*known) if known else set()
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
