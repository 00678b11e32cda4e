"""Everything that a finished run has to tell, as plain values."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from pipeline.console import megabytes
from pipeline.models.divergence import useless_warning


@dataclass(frozen=True)
class Findings:
    metrics: dict[str, Any]  # metrics.json
    layers: pd.DataFrame  # one row a layer: scheme, bits, sensitivity, errors, scales, inputs
    search: dict[str, Any]  # trials, frontier and the predicted curve
    worst_tokens: list[dict[str, Any]]
    generations: list[dict[str, str]]
    config: dict[str, Any]
    command: str
    snippet: str  # see `Target.snippet`
    provenance: dict[str, str]
    seconds: dict[str, float]  # by stage

    def scalars(self) -> dict[str, float]:
        """The metrics that are numbers, under flat names."""
        return {
            name: value
            for name, value in flatten(self.metrics).items()
            if isinstance(value, int | float) and name != "version"
        }

    def comparison(self) -> pd.DataFrame:
        """The result beside the uniform plan and the original, as text."""
        metrics, original = self.metrics, self.metrics["original"]
        measured = {"bitbudget": metrics}
        if uniform := metrics["uniform"]:
            measured[f"uniform {uniform['scheme']}"] = uniform
        score, form = ("accuracy", ".1%") if "accuracy" in metrics else ("perplexity", ".5g")
        rows = [
            {
                "": name,
                "bytes": f"{m['bytes']:,}",
                "ratio": f"{m['ratio']:.2f}",
                "bits": f"{m['bits']:.2f}",
                "KL": f"{m['kl']:.4g} ± {m['kl_stderr']:.2g}",
                "KL p99": f"{m['kl_p99']:.3g}",
            }
            for name, m in measured.items()
        ]
        size, bits = original["bytes"], 8 * original["bytes"] / original["parameters"]
        table = pd.DataFrame(rows)
        table.loc[len(table)] = ["original", f"{size:,}", "1.00", f"{bits:.2f}", "0", "0"]
        if "kl_pictures" in metrics:
            table["KL with pictures"] = [
                f"{m['kl_pictures']:.4g} ± {m['kl_pictures_stderr']:.2g}" for m in measured.values()
            ] + ["0"]
        if "top1" in metrics:
            table["top-1"] = [f"{m['top1']:.1%}" for m in measured.values()] + ["100.0%"]
        if score in metrics:
            table[score] = [format(m[score], form) for m in (*measured.values(), original)]
        return table

    def speed(self) -> str | None:
        if not (runtime := self.metrics["runtime"]):
            return None
        return (
            f"Packed, on this machine: {runtime['tokens_per_second']:,.0f} tokens a second "
            f"decoding, {runtime['prompt_tokens_per_second']:,.0f} on a prompt, "
            f"{runtime['resident_mb']:,.1f} MB resident."
        )

    def warning(self) -> str | None:
        return useless_warning(self.metrics)

    def routing(self) -> str | None:
        if "routing_agreement" not in self.metrics:
            return None
        return (
            f"Routing keeps {self.metrics['routing_agreement']:.1%} of the original's choices of "
            f"expert, and all of a token's in a block {self.metrics['routing_unchanged']:.1%} of "
            "the time."
        )

    def expert_tokens(self) -> pd.DataFrame:
        """For each block, how many tokens of the backward pass its experts saw."""
        experts = self.layers.dropna(subset=["block", "expert"])
        tokens = experts.groupby(["block", "expert"]).tokens.max().groupby("block")
        figures = {"experts": "size", "fewest tokens": "min", "median": "median", "most": "max"}
        return tokens.agg(**figures).astype(int).reset_index()

    def by_block(self) -> pd.DataFrame:
        """A row for each kind of layer in each block, so that experts count as one."""
        sums = dict.fromkeys(("parameters", "bytes", "sensitivity", "predicted_kl"), "sum")
        means = dict.fromkeys(("scale_mean", "weight_error", "output_error"), "mean")
        inner = self.layers.dropna(subset="block").astype(dict.fromkeys(means, float))
        names = {"layer": "first", "scheme": lambda s: ", ".join(s.unique())}
        rows = inner.groupby(["kind", "block"], sort=False).agg(names | sums | means).reset_index()
        return rows.assign(bits=8 * rows.bytes / rows.parameters)

    def verdict(self) -> str:
        m = self.metrics
        text = f"{megabytes(m['bytes'])}, {m['ratio']:.2f} times smaller, with KL {m['kl']:.3g}"
        if "top1" in m:
            text += f" and the original's top choice {m['top1']:.1%} of the time."
        else:
            text += ", which for this model's outputs is half their mean squared difference."
        if (uniform := m["uniform"]) and uniform["kl"] > 0:
            share = m["kl"] / uniform["kl"]
            return f"{text} That is {share:.0%} of the KL of the best uniform plan that fits."
        return text if self.search["uniform"] else f"{text} No uniform plan fits this size."


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
