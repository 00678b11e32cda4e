"""Hardware profiles: what a device runs, and how fast."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipeline.support import machine
from pipeline.support.sizes import Megabytes, Memories

if TYPE_CHECKING:  # the config imports this module, and must load without torch
    from pipeline.formats.schemes import Scheme
    from pipeline.models.layers import Layer

PROFILED = ("native", "llamacpp", "mlx", "onnx")  # the targets whose runtimes can be timed
# What `memory_mb: this` leaves to a display and, of the host's memory, to everything else.
_CARD_SHARE, _HOST_SHARE = 0.95, 0.75


class Hardware(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = "the hardware profile"
    runtime: str | None = None  # the target in whose runtime the times were measured
    bits: list[PositiveInt] | None = None  # the widths that it runs; None for any
    formats: list[str] | None = None  # globs over scheme names; None for any
    memory_mb: Memories | None = None
    host_memory_mb: Megabytes | None = None  # if `memory_mb` is a card's
    bandwidth_gb_s: PositiveFloat | None = None
    host_bandwidth_gb_s: PositiveFloat | None = None
    # Arithmetic time for one weight, by a glob over scheme names. The first match counts.
    ns_per_weight: dict[str, PositiveFloat] | None = None
    us_per_call: NonNegativeFloat | None = None  # what each product adds, whatever its size

    @model_validator(mode="before")
    @classmethod
    def _read_this_machine(cls, given: Any) -> Any:
        """It takes totals and not what is free, so that the same job gives the same file."""
        if not isinstance(given, dict) or given.get("memory_mb") != "this":
            return given
        card, host = _CARD_SHARE * machine.card_bytes(), _HOST_SHARE * machine.total_bytes()
        beside = given.get("host_memory_mb") or (host // 1e6 if card else None)
        return given | {"memory_mb": (card or host) // 1e6, "host_memory_mb": beside}

    def runs(self, scheme: Scheme) -> bool:
        named = self.formats is None or any(_matches(scheme, glob) for glob in self.formats)
        return named and (self.bits is None or scheme.bits in self.bits)

    @property
    def has_latency(self) -> bool:
        return bool(self.bandwidth_gb_s or self.ns_per_weight)

    def latency_ms(self, layer: Layer, scheme: Scheme, calls: float) -> float | None:
        """For one token: each product takes the longer of its reading and its arithmetic.

        None if the profile has no figure for the scheme. Looking up one row is free.
        """
        rates = [ns for glob, ns in (self.ns_per_weight or {}).items() if _matches(scheme, glob)]
        times_ns = [rates[0] * layer.parameters] if rates else []
        if self.bandwidth_gb_s:
            times_ns.append(scheme.size_bytes(layer.rows, layer.cols) / self.bandwidth_gb_s)
        if not times_ns:
            return None
        products = max(calls - 1, 0) if layer.lookup else calls
        return products * (max(times_ns) / 1e6 + (self.us_per_call or 0) / 1e3)


def _matches(scheme: Scheme, glob: str) -> bool:
    return fnmatchcase(scheme.name.lower(), glob.lower())
