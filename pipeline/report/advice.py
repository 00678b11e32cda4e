"""Whether a result is good, and what to try next. The grades are rules of thumb."""

from bisect import bisect

from pipeline.report.findings import Findings
from pipeline.support.console import megabytes

_GRADES = (
    "This is very close to the original, and few users could tell the two apart.",
    "This is close to the original, and suits most uses.",
    "This is usable, but a careful user will notice the loss.",
    "This is clearly worse than the original. Use it only if nothing larger fits.",
)
# Where each of the first three grades ends.
_KL_LIMITS, _COSINE_LIMITS, _DISORDER_LIMITS = (
    (0.01, 0.05, 0.2),
    (0.002, 0.01, 0.04),
    (0.01, 0.03, 0.08),
)


def grade(findings: Findings) -> str:
    metrics = findings.metrics
    if findings.broken():
        return "With a broken original, this result cannot be graded."
    if (level := _level(findings)) is None:
        return f"Judge {metrics['divergence']} against the size of this model's own outputs."
    return _GRADES[level]


def next_steps(findings: Findings) -> list[str]:
    metrics, config, level, steps = findings.metrics, findings.config, _level(findings), []
    if findings.broken():
        return []
    curve = findings.anchored_curve()
    if level == 0 and (sizes := [p["bytes"] for p in curve if p["kl"] <= 3 * metrics["kl"]]):
        if min(sizes) < 0.97 * metrics["bytes"]:
            steps.append(
                f"There is room to shrink: {_budget(min(sizes))} should at most triple the loss."
            )
    elif sizes := [p["bytes"] for p in curve if p["kl"] <= metrics["kl"] / 2]:
        steps.append(f"A larger file, {_budget(min(sizes))}, should at least halve the loss.")
    if level != 0 and not findings.curve:
        steps.append("+experiment=best comes closer at the same size, in a much longer run.")
    if not config["data"]["path"]:
        steps.append("With data.path, both the rounding and these figures suit your own inputs.")
    uniform = metrics["uniform"]
    if uniform and not uniform.get("predicted") and uniform["kl"] < metrics["kl"]:
        remedy = (
            "Raise data.search_samples" if config["search"]["trials"] else "Set search.trials=3"
        )
        steps.append(
            f"The uniform plan did better on these rows. {remedy}, so that the search can tell, or "
            f"take it with search.schemes=[{uniform['scheme']}]."
        )
    if metrics["kl_stderr"] > 0.2 * metrics["kl"]:
        steps.append("The standard error is wide. More data.report_samples would narrow it.")
    return steps


def _level(findings: Findings) -> int | None:
    metrics = findings.metrics
    if "neighbours" in metrics:
        return bisect(_COSINE_LIMITS, metrics["kl"])
    if "rank_agreement" in metrics:
        return bisect(_DISORDER_LIMITS, 1 - metrics["rank_agreement"])
    return bisect(_KL_LIMITS, metrics["kl"]) if "top1" in metrics else None


def _budget(size_bytes: float) -> str:
    return f"objective.max_bytes={megabytes(size_bytes).replace(',', '').replace(' ', '')}"
