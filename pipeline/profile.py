"""`python -m pipeline.profile`: measure this machine into a hardware profile."""

import argparse
import re
import shlex
import sys
from pathlib import Path

from omegaconf import OmegaConf

from pipeline import console, manifest
from pipeline.errors import UserError, exit_code_of

# A scheme, and a glob over the names of those that run at its speed. The first match counts.
_SCHEMES = {
    **{name: name for name in ("BF16", "F16", "F32", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")},
    **{name: name for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")},
    "IQ4_NL": "IQ4_*",
    "TQ2_0": "T*",  # the ternary schemes too
    "binary-channel-sym": "binary-*",
    **{f"int{bits}-g64-asym": f"int{bits}-*" for bits in range(2, 9)},
}


def measure(folder: Path, name: str, wanted: list[str] | None) -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
        raise UserError(f"--name {name!r} must be a word of letters, digits, - and _.")
    path = folder / "hardware" / f"{name}.yaml"
    manifest.check(path.parent, path.name, [path.name])
    from pipeline.formats.registry import parse_scheme
    from pipeline.runtime.profiling import measure_machine

    # A latency is weighed against the original's, so the float types are always timed.
    names = dict.fromkeys(["BF16", "F16", "F32", *(wanted or _SCHEMES)])
    schemes = [parse_scheme(scheme).weights for scheme in names]
    profile = measure_machine(name, schemes).model_dump()
    rates = {_SCHEMES.get(scheme, scheme): ns for scheme, ns in profile["ns_per_weight"].items()}
    if not wanted:
        rates["*"] = rates["F32"]  # what has no kernel is expanded
    manifest.write_text(path, OmegaConf.to_yaml(profile | {"ns_per_weight": rates}))
    use = ["python", "-m", "pipeline", "--config-dir", str(folder), f"+hardware={name}"]
    print(f"Wrote {path}. To use it:\n  {shlex.join(use)} +model=llama objective.cost_weight=0.2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("my-conf"), help="of your own configs")
    parser.add_argument("--name", default="this-machine")
    parser.add_argument("--schemes", nargs="+", help="by default all that have a kernel")
    args = parser.parse_args()
    console.configure()
    sys.exit(exit_code_of(lambda: measure(args.folder, args.name, args.schemes)))
