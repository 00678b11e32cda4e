"""Which runtime has vouched for a file, or why none has, in words."""

from pathlib import Path

from pipeline.targets.registry import format_of

_AGAIN = "and run the same command again."
_WHY_NOT = {
    "gguf": f"Install llama.cpp, with conda install -c conda-forge llama.cpp, {_AGAIN}",
    "mlx": f"Install mlx-lm, with pip install mlx-lm (and 'mlx[cpu]' on Linux), {_AGAIN}",
    "native": "Only bitbudget reads this format.",
    "compressed-tensors": (
        "vLLM is not run here, and transformers vouches only for a folder that is meant for it "
        "and fits in memory."
    ),
}


def proof_sentence(runtime: str | None, export: Path) -> str:
    if runtime and runtime.startswith("compressed-tensors"):  # a library, which runs no model
        return f"{runtime} expands a matrix of each scheme as it was measured. No runtime was run."
    if runtime:
        return f"Proved in {runtime}, which loads the file and computes what was measured."
    why = _WHY_NOT.get(format_of(export) or "compressed-tensors", "")
    return f"No runtime has vouched for the file. {why}".strip()
