"""`bitbudget profile`: measure this machine into a hardware profile."""

import argparse
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from pipeline.support import console, manifest
from pipeline.support.errors import UserError

# A scheme, and a glob over the names of those that run at its speed. The first match counts.
_SCHEMES = {
    **{name: name for name in ("BF16", "F16", "F32", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")},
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
    profile = _onnx_profile(name, wanted) if runtime == "onnx" else _packed_profile(name, wanted)
    manifest.write_text(path, OmegaConf.to_yaml(profile))
    use = [
        "bitbudget",
        "--config-dir",
        str(folder),
        f"+hardware={name}",
        "objective.cost_weight=0.2",
    ]
    print(f"Wrote {path}. To use it, add a model to:\n  {console.shell_command(use)}")


def _packed_profile(name: str, wanted: list[str] | None) -> dict[str, Any]:
    from pipeline.formats.registry import parse_scheme
    from pipeline.runtime.profiling import measure_machine

    # A latency is weighed against the original's, so the float types are always timed.
    names = dict.fromkeys(["BF16", "F16", "F32", *(wanted or _SCHEMES)])
    schemes = [parse_scheme(scheme).weights for scheme in names]
    profile = measure_machine(name, schemes).model_dump()
    rates = {_SCHEMES.get(scheme, scheme): ns for scheme, ns in profile["ns_per_weight"].items()}
    if not wanted:
        rates["*"] = rates["F32"]  # what has no kernel is expanded
    return profile | {"ns_per_weight": rates}


def _onnx_profile(name: str, wanted: list[str] | None) -> dict[str, Any]:
    from pipeline.targets.onnx.reader import require_onnx

    require_onnx()
    from pipeline.runtime.onnx_profiling import measure_onnxruntime

    return measure_onnxruntime(name, wanted).model_dump()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("bitbudget profile", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("my-conf"), help="of your own configs")
    parser.add_argument("--name", default="this-machine")
    parser.add_argument("--schemes", nargs="+", help="by default all that have a kernel")
    parser.add_argument("--runtime", choices=["packed", "onnx"], default="packed")
    args = parser.parse_args(arguments)
    measure(args.folder, args.name, args.schemes, args.runtime)
