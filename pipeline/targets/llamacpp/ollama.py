"""A Modelfile, from which `ollama create` imports one GGUF of several."""

from collections.abc import Mapping, Sequence

_USUAL_BITS = 4.5


def modelfile(bits: Mapping[str, float], stops: Sequence[str]) -> str:
    """`bits` are by file name. Ollama takes the chat template from the GGUF itself."""
    usual = min(bits, key=lambda name: abs(bits[name] - _USUAL_BITS))
    lines = ["# ollama create NAME -f Modelfile", f"FROM ./{usual}"]
    lines += [f"# FROM ./{name}" for name in bits if name != usual]
    # A Modelfile has no escapes, and Ollama also stops at the tokens that the GGUF names.
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    return "\n".join(lines) + "\n"
