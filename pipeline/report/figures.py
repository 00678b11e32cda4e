"""The table in which measured models stand side by side."""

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


def _with_error(figures: Mapping[str, Any], key: str) -> str:
    return f"{figures[key]:.4g} ± {figures[f'{key}_stderr']:.2g}" if key in figures else "0"
