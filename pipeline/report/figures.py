"""The tables in which measured models stand side by side."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

# Each figure that some task has: its heading and its form.
_COLUMNS = {
    "top1": ("top-1", ".1%"),
    "neighbours": ("neighbours kept", ".1%"),
    "score_error": ("score error", ".3g"),
    "rank_agreement": ("pairs in order", ".1%"),
    "perplexity": ("perplexity", ".5g"),
    "accuracy": ("accuracy", ".1%"),
}
_OF_THE_ORIGINAL = {"ratio": 1, "top1": 1, "neighbours": 1, "score_error": 0, "rank_agreement": 1}
# Each table of a breakdown: its rows' heading, and whether they hold shares or a loss.
_BREAKDOWN = {
    "kind": ("KL on {}", False),
    "position": ("KL at positions {}", False),
    "long_position": ("KL in long rows, at {}", False),
    "same_for": ("answers alike up to token {}", True),
    "answers": ("{}", True),
}
_CONDUCT = {
    "ends": "answers that end",
    "loops": "answers that loop",
    "good_call": "tool calls that parse",
    "bad_call": "tool calls that do not parse",
}
_SAME_SIZE = 0.01  # two files that differ by more are not like for like


def loss_name(divergence: str) -> str:
    """Short enough for a heading."""
    return divergence if len(divergence) < 12 else "loss"


def side_by_side(
    measured: Mapping[str, Mapping[str, Any]], original: Mapping[str, Any], divergence: str
) -> pd.DataFrame:
    """As text. `original` has its bytes and bits, and any perplexity or accuracy."""
    loss, first, rows = loss_name(divergence), next(iter(measured.values())), []
    for name, own in (*measured.items(), ("original", _OF_THE_ORIGINAL | dict(original))):
        row = {"": name, "bytes": f"{own['bytes']:,}"}
        row |= {key: f"{own[key]:.2f}" for key in ("ratio", "bits")}
        if own.get("predicted"):
            rows.append(row | {loss: f"{own['kl']:.2g}, predicted"})
            continue
        row |= {loss: _with_error(own, "kl"), f"{loss} p99": f"{own.get('kl_p99', 0):.3g}"}
        if "kl_pictures" in first:
            row["KL with pictures"] = _with_error(own, "kl_pictures")
        row |= {title: format(own[k], form) for k, (title, form) in _COLUMNS.items() if k in first}
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def broken_down(measured: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """As text: a row for each figure, and a column for each model that has a `breakdown`."""
    columns: dict[str, dict[str, str]] = {}
    originals: dict[str, str] = {}
    for name, own in measured.items():
        for table, (heading, is_share) in _BREAKDOWN.items():
            for row, figure in own.get("breakdown", {}).get(table, {}).items():
                title = heading.format(_CONDUCT.get(row, row))
                columns.setdefault(name, {})[title] = _figure(figure, is_share)
                if "original" in figure:
                    originals[title] = _figure(figure["original"], is_share)
    titles = list(dict.fromkeys(title for column in columns.values() for title in column))
    table = pd.DataFrame(columns | ({"original": originals} if originals else {}), index=titles)
    return table.fillna("").reset_index(names="")


def task_table(tasks: Mapping[str, Mapping[str, float]]) -> pd.DataFrame:
    """As text."""
    rows = []
    for name, own in tasks.items():
        row = {"task": name} | {key: f"{own[key]:.4g}" for key in ("original", "compressed")}
        error = f" ± {own['stderr']:.2g}" if "stderr" in own else ""
        row |= {"difference": f"{own['difference']:+.3g}{error}"}
        rows.append(row | {k: f"{own[k]:,}" for k in ("examples", "lost", "gained") if k in own})
    return pd.DataFrame(rows).fillna("")


def _figure(figure: Mapping[str, float], is_share: bool) -> str:
    value, error = figure["value"], figure["stderr"]
    return f"{value:.0%} ± {error:.0%}" if is_share else f"{value:.3g} ± {error:.2g}"


def size_caveat(size_bytes: int, baseline_bytes: int) -> str:
    """Ends a sentence that compares a result with a baseline."""
    if abs(excess := baseline_bytes / size_bytes - 1) <= _SAME_SIZE:
        return ", at the same size."
    direction = "larger" if excess > 0 else "smaller"
    return f", which is {abs(excess):.0%} {direction}, so the two are not like for like."


def _with_error(figures: Mapping[str, Any], key: str) -> str:
    return f"{figures[key]:.4g} ± {figures[f'{key}_stderr']:.2g}" if key in figures else "0"
