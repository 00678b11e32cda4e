"""The choices joined with the table: turns a size and a set of multipliers into a full plan."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from pipeline.allocate import knapsack
from pipeline.allocate.choices import Choices, Unit, density
from pipeline.allocate.plan import Assignment
from pipeline.allocate.table import Table
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat

Multipliers = Mapping[str, float]  # on predicted KL, by layer name; 1 where absent
Price = Callable[[Layer, Scheme], float]  # a cost in nats, weighed against KL

HIGH_PRECISION_BITS = 8
# Measured over predicted KL. Rounding fits the very tokens that the prediction is made on.
USUAL_EXCESS = 2


class Problem:
    def __init__(self, choices: Choices, table: Table, protect_above: float | None = None) -> None:
        self.predicted, self._from_runtime = table.predicted(), table.predicted("runtime_kl")
        self.notes: list[Note] = []
        self._idle_experts: list[str] = []
        self._sensitivity, self.calls = table.by_layer("sensitivity"), table.by_layer("calls")
        units = [self._protected(self._measured(unit), protect_above) for unit in choices.units]
        self.notes = list(dict.fromkeys(self.notes))
        if self._idle_experts:
            self.notes.append(
                caveat(
                    "These experts never ran during calibration, so they are rounded with the "
                    f"pooled statistics of their layer: {', '.join(self._idle_experts)}."
                )
            )
        self.choices = replace(choices, units=tuple(units))
        self.layers = choices.target.source.layers
        self.smallest, self.largest = self.choices.reach()
        self._fixed = choices.target.fixed_bytes()
        self._sizes = [np.array([choices.cost(u.layers, s) for s in u.schemes]) for u in units]

    def solve(
        self, size_bytes: int, multipliers: Multipliers | None = None, price: Price | None = None
    ) -> dict[str, Scheme]:
        """The plan of least predicted KL, plus its price, within the size."""

        def loss(layer: Layer, scheme: Scheme) -> float:
            kl = self.loss({layer.name: scheme}, multipliers)
            return kl + price(layer, scheme) if price else kl

        units = self.choices.units
        losses = [np.array([sum(loss(x, s) for x in u.layers) for s in u.schemes]) for u in units]
        # A plan's exact size can be a few header bytes below the bound that the knapsack counts.
        if size_bytes - self._fixed < sum(sizes.min() for sizes in self._sizes):
            return self.choices.smallest_plan()
        chosen = knapsack.solve(self._sizes, losses, size_bytes - self._fixed)
        picks = {x.name: u.schemes[i] for u, i in zip(units, chosen, strict=True) for x in u.layers}
        return {layer.name: picks[layer.name] for layer in self.layers}

    def predict(self, schemes: Assignment, multipliers: Multipliers | None = None) -> float:
        return sum(self._kl(name, scheme, multipliers) for name, scheme in schemes.items())

    def loss(self, schemes: Assignment, multipliers: Multipliers | None = None) -> float:
        """What the knapsack minimizes: with what the runtime's rounding of inputs should add."""
        added = sum(self._from_runtime[name, scheme.name] for name, scheme in schemes.items())
        return self.predict(schemes, multipliers) + added / USUAL_EXCESS

    def size(self, schemes: Assignment) -> int:
        return self.choices.target.file_bytes(schemes)

    def smallest_below(self, kl: float, most_bytes: int, multipliers: Multipliers) -> Assignment:
        """The smallest plan predicted to lose at most `kl`; failing that, the best that fits."""
        low, high = self.smallest, most_bytes
        if self.loss(plan := self.solve(low, multipliers), multipliers) <= kl:
            return plan
        while high - low > max(1, high // 1000):
            middle = (low + high) // 2
            if self.loss(self.solve(middle, multipliers), multipliers) <= kl:
                high = middle
            else:
                low = middle
        return self.solve(high, multipliers)

    def uniform(self, size_bytes: int) -> tuple[str, Assignment] | None:
        """The best plan that fits with one scheme wherever that scheme is legal, and its name."""
        free = [unit for unit in self.choices.units if not unit.fixed] or self.choices.units
        plans = {}
        for scheme in dict.fromkeys(scheme for unit in free for scheme in unit.schemes):
            plan = self.choices.nearest_to(scheme)
            if self.size(plan) <= size_bytes:
                plans[scheme.name] = plan
        return min(plans.items(), key=lambda item: self.loss(item[1]), default=None)

    def narrowest(self, bits: int) -> Assignment:
        """Each layer in its smallest scheme of at least `bits`, or else in its largest."""
        units = self.choices.units
        return {x.name: min(_at_least(u, bits), key=density) for u in units for x in u.layers}

    def _kl(self, layer: str, scheme: Scheme, multipliers: Multipliers | None) -> float:
        return self.predicted[layer, scheme.name] * (multipliers or {}).get(layer, 1.0)

    def _measured(self, unit: Unit) -> Unit:
        """A table from another run may lack some of this run's schemes."""
        known = [
            scheme
            for scheme in unit.schemes
            if all((layer.name, scheme.name) in self.predicted for layer in unit.layers)
        ]
        missing = ", ".join(scheme.name for scheme in unit.schemes if scheme not in known)
        if not known:
            raise UserError(
                f"The sensitivity table has no figure for {unit.layers[0].name} in {missing}. "
                "Measure it with the same search.schemes and pins, or leave sensitivity.table out."
            )
        if missing:
            self.notes.append(
                caveat(
                    f"The sensitivity table lacks {missing} for some layers, which cannot have it."
                )
            )
        return replace(unit, schemes=tuple(known))

    def _protected(self, unit: Unit, threshold: float | None) -> Unit:
        if unit.fixed:
            return unit
        any_ran = any(self.calls[layer.name] for layer in unit.layers)
        for layer in unit.layers:
            if not self.calls[layer.name] and layer.expert is not None and any_ran:
                self._idle_experts.append(layer.name)  # it must not hold a whole stack back
                continue
            if not self.calls[layer.name]:
                reason = "never ran during calibration, or never reached the output"
            elif threshold is not None and self._sensitivity[layer.name] > threshold:
                reason = f"has sensitivity {self._sensitivity[layer.name]:.3g}"
            else:
                continue
            self.notes.append(caveat(f"{layer.name} {reason}, so it keeps high precision."))
            return replace(unit, schemes=_at_least(unit, HIGH_PRECISION_BITS))
        return unit


def _at_least(unit: Unit, bits: int) -> tuple[Scheme, ...]:
    wide = tuple(scheme for scheme in unit.schemes if scheme.bits >= bits)
    return wide or (max(unit.schemes, key=density),)
