"""The table of families in docs/targets.md. To rewrite it, in tests/:

python -m support.family_table
"""

import re
from pathlib import Path

from pipeline.targets.llamacpp.families import PROVED
from pipeline.targets.mlx.families import FAMILIES as IN_MLX
from pipeline.targets.vllm.families import FAMILIES as IN_VLLM
from support import compressed, families

PAGE = Path(__file__).parents[2] / "docs/targets.md"


def _in_llama_cpp():
    uses = {}
    for family in PROVED:
        name, _, use = family.partition(" ")
        uses.setdefault(name, []).append(use or "yes")
    return {name: ", ".join(own) for name, own in uses.items()}


def _tested(names, refused):
    return {name: "refused" if name in refused else "yes" for name in names}


def table():
    columns = {
        "llamacpp": _in_llama_cpp(),
        "mlx": dict.fromkeys(IN_MLX, "yes"),
        "transformers": _tested(families.DECODERS, compressed.REFUSED),
        "vllm": {
            name: "yes" if own.sglang is None else "yes, SGLang" for name, own in IN_VLLM.items()
        },
    }
    rows = [["Family", *(f"`{target}`" for target in columns)], ["---"] * (1 + len(columns))]
    for name in sorted(set().union(*columns.values())):
        rows.append([f"`{name}`", *(column.get(name, "") for column in columns.values())])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(text):
    fresh, count = re.subn(r"^\| Family \|.*\n(\|.*\n)+", table(), text, flags=re.MULTILINE)
    assert count == 1
    return fresh


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8")
