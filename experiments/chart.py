"""The README's chart, from the results.json files that against_llamacpp wrote."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from pipeline.report import charts
from pipeline.support.files import read_json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/kl-against-bytes.svg"))
    args = parser.parse_args()

    def draw(panels: Sequence[Axes]) -> None:
        for axes, results in zip(panels, map(read_json, args.results), strict=True):
            rows = pd.DataFrame(results["rows"]).sort_values("bytes")
            theirs, ours = rows[rows.tool == "llama.cpp"], rows[rows.tool == "bitbudget"]
            label = "llama.cpp, importance matrix"
            axes.plot(theirs.bytes / 1e6, theirs.kl, "s-", color=charts.OTHER, label=label)
            axes.plot(ours.bytes / 1e6, ours.kl, "o-", color=charts.OURS, label="bitbudget")
            for row in theirs.itertuples():
                point = (row.bytes / 1e6, row.kl)
                axes.annotate(row.preset, point, (5, 4), textcoords="offset points", fontsize=8)
            axes.margins(x=0.12, y=0.1)
            charts.label_size_and_kl(axes)
            axes.set_title(Path(results["model"]).name)
        panels[0].legend(loc="lower left")

    args.output.write_bytes(charts.svg(draw, len(args.results)))


if __name__ == "__main__":
    main()
