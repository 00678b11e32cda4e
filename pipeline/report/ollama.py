"""A Modelfile, from which `ollama create` imports one GGUF of a family."""

from collections.abc import Mapping, Sequence

from pipeline.report.findings import Findings

_USUAL_BITS = 4.5


def modelfile(family: Mapping[str, Findings], stops: Sequence[str]) -> str:
    """Ollama takes the chat template from the GGUF itself."""
    usual = min(family, key=lambda name: abs(family[name].metrics["bits"] - _USUAL_BITS))
    lines = ["# ollama create NAME -f Modelfile", f"FROM ./{usual}"]
    lines += [f"# FROM ./{name}" for name in family if name != usual]
    # A Modelfile has no escapes, and Ollama also stops at the tokens that the GGUF names.
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    return "\n".join(lines) + "\n"
