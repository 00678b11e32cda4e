"""Charts, as SVG images that a page can hold inline."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from pipeline.report.findings import Findings

OURS, OTHER, FAINT = "#0b6bcb", "#d9480f", "#868e96"
_MOST_LINES = 10  # as many as there are colours
_STYLE: Any = {
    "text.parse_math": False,  # a `$` in a name is just a `$`
    "svg.hashsalt": "bitbudget",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


def svg(draw: Callable[[Sequence[Axes]], None], panels: int = 1, height: float = 3.8) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, height), layout="constrained")
        draw(list(figure.subplots(1, panels, squeeze=False)[0]))
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def data_uri(image: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()


def log_scale(axes: Axes) -> None:
    """A logarithmic y axis with plain numbers, unless there is nothing above zero to show."""
    if axes.dataLim.y1 > 0:
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        if high < 3 * low:
            axes.set_ylim(low / 1.6, high * 1.6)


def label_size_and_kl(axes: Axes, divergence: str = "KL") -> None:
    loss = "KL from the original (nats a token)" if divergence == "KL" else divergence
    axes.set(xlabel="file size (MB)", ylabel=loss)
    log_scale(axes)


def frontier(findings: Findings) -> bytes:
    search, metrics = findings.search, findings.metrics
    uniform = metrics["uniform"]
    uniform_label = "uniform, predicted" if uniform and uniform.get("predicted") else "uniform"

    def draw(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        series = [
            (findings.anchored_curve(), "--", FAINT, 0, "predicted from this result"),
            (search["frontier"], "o-", OURS, 4, "measured frontier (search split)"),
            ([t for t in search["trials"] if not t["culled"]], "x", FAINT, 5, "trials"),
            ([uniform] if uniform else [], "s", OTHER, 7, uniform_label),
            ([like] if (like := metrics.get("like")) else [], "D", "#000", 6, "the other file"),
            ([metrics], "*", OURS, 14, "this result"),
        ]
        for points, style, colour, size, label in series:
            if points:
                x, y = [p["bytes"] / 1e6 for p in points], [p["kl"] for p in points]
                axes.plot(x, y, style, color=colour, markersize=size, label=label)
        label_size_and_kl(axes, metrics["divergence"])
        axes.legend()

    return svg(draw)


def memory(findings: Findings) -> bytes | None:
    """A bar for each memory, of the parts that the runtime holds in it."""
    if not (memories := findings.memories()):
        return None
    parts = pd.DataFrame(memories).T / 1e6

    def draw(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        starts = parts.cumsum(axis=1) - parts
        for part, colour in zip(parts, (OURS, OTHER, "#2b8a3e", FAINT), strict=True):
            if parts[part].any():
                axes.barh(parts.index, parts[part], left=starts[part], color=colour, label=part)
        axes.set(xlabel="MB")
        axes.invert_yaxis()
        axes.figure.legend(loc="outside upper center", ncols=4)

    return svg(draw, height=1.2 + 0.4 * len(parts))


def by_depth(blocks: pd.DataFrame, columns: dict[str, str]) -> bytes:
    """A panel for each column and its title, with a line for each of the largest kinds of layer."""
    kinds = blocks.groupby("kind").parameters.sum().nlargest(_MOST_LINES).index

    def draw(panels: Sequence[Axes]) -> None:
        for axes, (column, title) in zip(panels, columns.items(), strict=True):
            for kind, rows in blocks[blocks.kind.isin(kinds)].groupby("kind", sort=False):
                values = rows[column].astype(float)
                axes.plot(rows.block.astype(int), values, ".-", linewidth=1, label=str(kind))
            axes.set(xlabel="block", title=title)
            axes.locator_params(axis="x", integer=True)
            log_scale(axes)
        handles, labels = panels[0].get_legend_handles_labels()
        panels[0].figure.legend(handles, labels, loc="outside lower center", ncols=4)

    return svg(draw, len(columns))
