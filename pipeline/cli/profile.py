"""`bitbudget profile`: time a runtime on this machine into a hardware profile."""

import argparse
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pipeline.allocate.hardware import PROFILED
from pipeline.support import console, manifest
from pipeline.support.errors import UserError

_TARGETS = {"packed": "native", **{name: name for name in PROFILED}}  # by their runtime
# The packed runtime takes every scheme. These are timed, and each stands for a glob over the names
# of those that run at its speed. The first match counts.
_PACKED = {
    **{name: name for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")},
    **{name: name for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")},
    "IQ4_NL": "IQ4_*",
    "TQ2_0": "T*",  # the ternary schemes too
    "binary-channel-sym": "binary-*",
    **{f"int{bits}-g64-asym": f"int{bits}-*" for bits in range(2, 9)},
}


def measure(folder: Path, name: str, wanted: list[str] | None, runtime: str = "packed") -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise UserError(f"--name {name!r} must be a word of letters, digits, - and _.")
    path = folder / "hardware" / f"{name}.yaml"
    manifest.check(path.parent, path.name, [path.name])
    manifest.write_text(path, OmegaConf.to_yaml(_profile(name, wanted, runtime)))
    use = ["bitbudget", "--config-dir", str(folder), f"+hardware={name}"]
    use.append(f"target={_TARGETS[runtime]}")
    print(f"Wrote {path}. To use it, add a model to:\n  {console.shell_command(use)}")


def _profile(name: str, wanted: list[str] | None, runtime: str) -> dict[str, Any]:
    from pipeline.formats.registry import parse_scheme
    from pipeline.runtime.profiling import measure_machine
    from pipeline.targets.registry import TARGETS

    globs = _PACKED if _TARGETS[runtime] == "native" else {}
    schemes = list(map(parse_scheme, wanted or globs))
    profile = measure_machine(name, TARGETS[_TARGETS[runtime]], schemes).model_dump()
    rates = {globs.get(scheme, scheme): ns for scheme, ns in profile["ns_per_weight"].items()}
    if globs and not wanted:
        rates["*"] = rates["F32"]  # what has no kernel is expanded
    if runtime == "mlx":  # a name may end in the type of the scales
        rates = {f"{scheme}*": ns for scheme, ns in rates.items()}
    return profile | {"ns_per_weight": rates}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget profile", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("my-conf"), help="of your own configs")
    parser.add_argument("--name", default="this-machine")
    parser.add_argument("--schemes", nargs="+", help="by default the runtime's usual ones")
    parser.add_argument("--runtime", choices=_TARGETS, default="packed")
    args = parser.parse_args(arguments)
    measure(args.folder, args.name, args.schemes, args.runtime)
