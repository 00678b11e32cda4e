"""The schemes open to each layer, once target, hardware and user have had their say.

Nothing here needs a measurement, so every mistake in these settings is found before the work.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pipeline.allocate.hardware import Hardware
from pipeline.allocate.plan import Assignment
from pipeline.formats.fp8 import Fp8Scheme
from pipeline.formats.inputs import InputFormat
from pipeline.formats.schemes import FLOAT_SCHEMES, Activated, Scheme
from pipeline.models.layers import Layer
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError, suggestion
from pipeline.support.notes import Note, caveat
from pipeline.targets.base import Target


@dataclass(frozen=True)
class Unit:
    """Layers that share a scheme."""

    layers: tuple[Layer, ...]
    schemes: tuple[Scheme, ...]
    fixed: bool = False  # skipped, pinned or kept in float


@dataclass(frozen=True)
class Constraints:
    schemes: Sequence[Scheme] | None = None
    bits: Sequence[int] | None = None
    skip: Sequence[str] = ()
    pins: Mapping[str, Scheme] = field(default_factory=dict)
    hardware: Hardware | None = None
    activations: str = "none"  # or dynamic, static: joined to each candidate that names none
    vision: bool = False  # whether a language model's tower for pictures is searched


@dataclass(frozen=True)
class Choices:
    target: Target
    units: tuple[Unit, ...]
    notes: tuple[Note, ...] = ()

    def cost(self, layers: Sequence[Layer], scheme: Scheme) -> int:
        return sum(self.target.cost(layer, scheme) for layer in layers)

    def reach(self) -> tuple[int, int]:
        """The budgets that the smallest and the largest plan need."""
        costs = [[self.cost(unit.layers, s) for s in unit.schemes] for unit in self.units]
        largest = self.target.fixed_bytes() + sum(map(max, costs))
        return self.target.file_bytes(self.smallest_plan()), largest

    def smallest_plan(self) -> dict[str, Scheme]:
        plan: dict[str, Scheme] = {}
        for unit in self.units:
            scheme = min(unit.schemes, key=partial(self.cost, unit.layers))
            plan |= {layer.name: scheme for layer in unit.layers}
        return {layer.name: plan[layer.name] for layer in self.target.source.layers}

    def float_tower(self) -> list[Unit]:
        """The units of a vision tower that the search may not touch."""
        tower = [unit for unit in self.units if unit.layers[0].vision]
        return tower if all(u.fixed and u.schemes[0].is_float for u in tower) else []

    def nearest_to(self, scheme: Scheme) -> dict[str, Scheme]:
        """`scheme` for each unit that may have it, and the next larger choice for the rest."""
        plan = {}
        for unit in self.units:
            chosen = scheme if scheme in unit.schemes else next_larger(scheme, unit.schemes)
            plan.update({layer.name: chosen for layer in unit.layers})
        return plan


def density(scheme: Scheme) -> float:
    """Bits a weight, scales included, for a matrix of ordinary width."""
    return 8 * scheme.size_bytes(32, 3072) / (32 * 3072)


def next_larger(scheme: Scheme, options: Sequence[Scheme]) -> Scheme:
    larger = [option for option in options if density(option) >= density(scheme)]
    return min(larger, key=density) if larger else max(options, key=density)


def find_choices(target: Target, constraints: Constraints) -> Choices:
    layers = target.source.layers
    for pattern in [*constraints.skip, *constraints.pins]:
        if not any(layer.matches(pattern) for layer in layers):
            modules = [module for layer in layers for module in layer.modules]
            kinds = list(dict.fromkeys(layer.kind for layer in layers))
            raise UserError(
                f"The pattern {pattern!r} matches no layer.{suggestion(pattern, modules + kinds)} "
                f"Patterns match whole dotted parts of names such as {layers[:2][-1].name}; the "
                f"kinds of layer are {', '.join(kinds)}."
            )
    listed = _listed(target, constraints)
    units: list[Unit] = []
    notes: list[Note] = []
    if constraints.vision and not any(layer.vision for layer in layers):
        raise UserError("search.vision needs a vision-language model. Leave it out.")
    replaced = Counter[tuple[str, str]]()  # layers, by kind and stand-in scheme
    for group in target.units():
        if fixed := _fixed(target, group, constraints, notes):
            units.append(Unit(group, (fixed,), fixed=True))
            continue
        original, hardware = group[0].original, constraints.hardware
        if any(x.router or (x.vision and not constraints.vision) for x in group):
            # A router is tiny, and an error in it sends a token to another expert.
            floats = _legal(target, group, [original, *FLOAT_SCHEMES.values()], None)
            units.append(Unit(group, (floats[0] if floats else original,), fixed=True))
            continue
        offered = _with_activations(target, group, listed, constraints)
        may_stay = constraints.schemes is None and (
            constraints.bits is None or original.bits in constraints.bits
        )
        legal = _legal(target, group, [*offered, original] if may_stay else offered, hardware)
        if not legal:
            others = _legal(target, group, [*target.defaults(), original], hardware) or [original]
            legal = [next_larger(min(listed, key=density), others)]
        if not set(legal) & set(offered) and target.tensor_bytes(group[0], legal[0]):
            replaced.update((layer.kind, legal[0].name) for layer in group)
        units.append(Unit(group, tuple(legal)))
    quantizes_inputs = any(scheme.activations for unit in units for scheme in unit.schemes)
    if constraints.activations != "none" and not quantizes_inputs:
        raise UserError(
            f"target={target.name} can quantize the activations of no layer with these schemes. "
            "Use W8A8 or FP8 with target=transformers, vllm or native, or activations=none."
        )
    for (kind, name), count in replaced.items():
        notes.append(Note(f"No candidate scheme can store {kind} ({count} of them): using {name}."))
    choices = Choices(target, tuple(units), tuple(notes))
    if tower := choices.float_tower():
        size = megabytes(sum(choices.cost(unit.layers, unit.schemes[0]) for unit in tower))
        note = caveat(
            f"The vision tower stays in float, in {size}. A budget in bytes, memory or a ratio "
            "counts it, and one in bits is for the other weights. search.vision=true searches it."
        )
        choices = replace(choices, notes=(*notes, note))
    return choices


def _with_activations(
    target: Target, group: Sequence[Layer], listed: list[Scheme], constraints: Constraints
) -> list[Scheme]:
    """Tables and heads keep weight-only schemes."""
    if constraints.activations == "none" or not all(x.owns_input and not x.head for x in group):
        return listed
    static = constraints.activations == "static"
    extra = [] if constraints.schemes or constraints.bits else [Fp8Scheme("channel")]
    joined = [
        s if s.is_float or s.activations else Activated(s, InputFormat.of(s.input_type, static))
        for s in [*listed, *extra]
    ]
    legal = _legal(target, group, joined, constraints.hardware)
    return legal if any(scheme.activations for scheme in legal) else listed


def _legal(
    target: Target, layers: Sequence[Layer], schemes: Sequence[Scheme], hardware: Hardware | None
) -> list[Scheme]:
    return [
        scheme
        for scheme in dict.fromkeys(schemes)
        if all(target.allows(layer, scheme) for layer in layers)
        and (hardware is None or hardware.runs(scheme))
    ]


def _listed(target: Target, constraints: Constraints) -> list[Scheme]:
    """The candidates. One that the user named must suit at least one layer."""
    layers, hardware = target.source.layers, constraints.hardware
    where = f"target={target.name}" + (f" on {hardware.name}" if hardware else "")

    def usable(schemes: Sequence[Scheme]) -> list[Scheme]:
        return [s for s in schemes if any(_legal(target, [x], [s], hardware) for x in layers)]

    known = usable([*target.defaults(), target.source.stored_as, *target.on_request()])
    offer = ", ".join(scheme.name for scheme in known) or "none"
    listed = usable(constraints.schemes or target.defaults())
    for scheme in constraints.schemes or ():
        if scheme not in listed:
            raise UserError(
                f"{where} can store no layer of this model as {scheme.name}. "
                f"{target.advice(scheme)}Try {offer}."
            )
    if constraints.bits:
        listed = [scheme for scheme in listed if scheme.bits in constraints.bits]
        for bits in constraints.bits:
            of_width = [s for s in constraints.schemes or known if s.bits == bits]
            if not of_width:
                widths = ", ".join(map(str, sorted({s.bits for s in constraints.schemes or known})))
                raise UserError(f"{where} has no {bits}-bit candidate. Its widths are {widths}.")
            if not set(of_width) & set(listed):
                listed += of_width
    if not listed:
        raise UserError(
            f"{where} can quantize no layer of this model. Choose another target or hardware "
            "profile, or list schemes that fit the layers' widths in search.schemes."
        )
    return listed


def _fixed(
    target: Target, group: tuple[Layer, ...], constraints: Constraints, notes: list[Note]
) -> Scheme | None:
    """The scheme that a skip or a pin gives the group. Of a layer's pins, the last counts."""
    asked: dict[str, Scheme] = {}
    for layer in group:
        pins = [scheme for pattern, scheme in constraints.pins.items() if layer.matches(pattern)]
        if any(map(layer.matches, constraints.skip)):
            asked[layer.name] = layer.original
        elif pins:
            asked[layer.name] = pins[-1]
    if not asked:
        return None
    scheme, together = next(iter(asked.values())), _together(group)
    if len(set(asked.values())) > 1:
        raise UserError(f"{target.name} fuses {together}. Pin or skip them all alike.")
    hardware = None if scheme == group[0].original else constraints.hardware
    if not _legal(target, group, [scheme], hardware):
        legal = _legal(target, group, [*target.defaults(), group[0].original], hardware)
        raise UserError(
            f"{together} cannot be pinned to {scheme.name} with target={target.name}. "
            f"Try {', '.join(option.name for option in legal)}."
        )
    if len(asked) < len(group):
        notes.append(caveat(f"{target.name} fuses {together}, so all of them are {scheme.name}."))
    return scheme


def _together(group: Sequence[Layer]) -> str:
    """Fused experts go by the name of their parameter."""
    return ", ".join(dict.fromkeys(x.name if x.expert is None else x.parameter for x in group))


def check_assignment(target: Target, schemes: Assignment, origin: str) -> None:
    """Refuse a saved or edited plan that the target could not write."""
    known = dict.fromkeys(layer.name for layer in target.source.layers)
    for name in schemes:
        if name not in known:
            raise UserError(f"{origin} names {name}, which is no layer.{suggestion(name, known)}")
    if missing := [name for name in known if name not in schemes]:
        raise UserError(f"{origin} has no scheme for {missing[0]}. Add one.")
    for group in target.units():
        pins = {layer.name: schemes[layer.name] for layer in group}
        try:
            _fixed(target, group, Constraints(pins=pins), [])
        except UserError as error:
            raise UserError(f"In {origin}: {error}") from None
