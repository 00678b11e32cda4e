"""The user's objectives as numbers that a plan, and then the written file, is held to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.allocate.choices import Choices
from pipeline.allocate.memory import MemoryBudget
from pipeline.models.divergence import Divergence
from pipeline.models.model import Model
from pipeline.support.errors import UserError

# Two standard errors of the gap between the search split and a report split of the same size.
_MARGIN = 2 * math.sqrt(2)


@dataclass(frozen=True)
class Limits:
    sizes: Mapping[str, int]  # each setting that bounds the file -> the bytes that it allows
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    max_kl: float | None = None
    max_perplexity_rise: float | None = None
    cost_weight: float | None = None
    min_tokens_per_s: float | None = None

    @property
    def max_bytes(self) -> int | None:
        return min(self.sizes.values(), default=None)

    @property
    def quality_nats(self) -> float | None:
        """The tighter quality limit. A rise in log perplexity is close to the KL."""
        rise = None if self.max_perplexity_rise is None else math.log1p(self.max_perplexity_rise)
        return min((limit for limit in (self.max_kl, rise) if limit is not None), default=None)

    def check_reach(self, smallest: int, model: Model) -> None:
        for setting, allowed in self.sizes.items():
            if allowed >= smallest:
                continue
            figures = f"{8 * smallest / model.parameters:.2f} bits a weight"
            figures += f", ratio {model.size_bytes / smallest:.2f}"
            raise UserError(
                f"{setting} allows {max(allowed, 0):,} bytes, but the smallest possible file has "
                f"{smallest:,} ({figures}). Raise the budget; skip, pin or protect fewer layers; "
                "or give narrower schemes, in a list or in the plan."
            )

    def strain(self, measured: Divergence) -> float:
        """The loss with its margin, as a share of the quality limits. At most 1 passes."""
        kl, shares = float(measured.kl.mean()), [0.0]
        if self.max_kl is not None:
            shares.append((kl + _MARGIN * measured.standard_error(measured.kl)) / self.max_kl)
        if self.max_perplexity_rise is not None:
            rise = measured.loss - measured.original_loss
            high = max(kl, float(rise.mean())) + _MARGIN * measured.standard_error(rise)
            shares.append(high / math.log1p(self.max_perplexity_rise))
        return max(shares)

    def breaches(self, metrics: Mapping[str, float]) -> list[str]:
        """The limits that the written file is past."""
        found = [
            f"the file has {metrics['bytes']:,} bytes, and {setting} allows {most:,}"
            for setting, most in self.sizes.items()
            if metrics["bytes"] > most
        ]
        for name, limit in (("kl", self.max_kl), ("perplexity_rise", self.max_perplexity_rise)):
            if limit is not None and not metrics[name] <= limit:
                found.append(f"{name} is {metrics[name]:.4g}, above objective.max_{name}={limit:g}")
        return found


def size_limits(
    choices: Choices, max_bytes: int | None, ratio: float | None, bits: float | None
) -> dict[str, int]:
    """For `Limits.sizes`."""
    model, sizes = choices.target.source, {}
    if max_bytes:
        sizes[f"objective.max_bytes={max_bytes}"] = math.floor(max_bytes)
    if ratio:
        sizes[f"objective.ratio={ratio:g}"] = math.floor(model.size_bytes / ratio)
    if bits:
        # Counted in, a tower that stays in float could use up a small model's whole budget.
        tower = choices.float_tower()
        others = model.parameters - sum(x.parameters for unit in tower for x in unit.layers)
        extra = sum(choices.cost(unit.layers, unit.schemes[0]) for unit in tower)
        sizes[f"objective.bits={bits:g}"] = math.floor(bits * others / 8) + extra
    return sizes
