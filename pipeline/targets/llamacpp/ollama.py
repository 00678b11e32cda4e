"""A Modelfile, from which `ollama create` imports one GGUF of several."""

from collections.abc import Mapping, Sequence

import gguf

from pipeline.targets.gguf_container import Records, number_of

_USUAL_BITS = 4.5
# Ollama's name for each of a GGUF's `general.sampling` keys.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def parameters(source: gguf.Metadata, records: Records) -> dict[str, float]:
    """The source's sampling, or else the file's. Ollama puts its own in place of what is unsaid."""
    found = {"repeat_penalty": 1.0}  # only Ollama penalizes repeats unasked
    for key, name in _PARAMETERS.items():
        if (value := getattr(source, f"sampling_{key}")) is not None:
            found[name] = value
        elif stored := records.get(f"general.sampling.{key}"):
            found[name] = number_of(stored)
    return found


def modelfile(
    bits: Mapping[tuple[str, ...], float], stops: Sequence[str], sampling: Mapping[str, float]
) -> str:
    """`bits` are by the files of a size. Ollama takes the chat template from the GGUF itself."""
    usual = min(bits, key=lambda names: abs(bits[names] - _USUAL_BITS))
    lines = ["# ollama create NAME -f Modelfile", *(f"FROM ./{name}" for name in usual)]
    for names in (names for names in bits if names != usual):
        lines += ["# Or, in place of the above:", *(f"# FROM ./{name}" for name in names)]
    lines += [f"PARAMETER {name} {round(value, 6)}" for name, value in sampling.items()]
    # A Modelfile has no escapes, and Ollama also stops at the tokens that the GGUF names.
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    return "\n".join(lines) + "\n"
