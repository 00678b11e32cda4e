"""llama.cpp at its strongest: the embedding's and the tensors' types are tuned to a size.

The largest mixes that fit are scored on the end of the calibration text, and the best of them on
the evaluation text.
"""

import math
from functools import partial
from itertools import product
from pathlib import Path

from experiments.against_llamacpp import importance_matrix
from experiments.bench import Bench, Record, arguments, show
from pipeline.targets.gguf_container import Container, block_of, size_bytes

EMBEDDING = ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0")
# The MLP's last matrix is the widest, so in a narrow model it alone takes blocks of 256.
DOWN = ("IQ3_XXS", "IQ3_S", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K")
VALUES = ("IQ4_NL", "Q5_1", "Q8_0")
REST = ("IQ4_NL", "Q5_0")
_TUNING_WINDOWS = 2

Mix = tuple[str, ...]  # a type from each of the lists above


def types_of(original: Container, mix: Mix) -> dict[str, str]:
    """The type of each matrix."""
    parts = dict(zip(("token_embd", "ffn_down", "attn_v", ""), mix, strict=True))
    matrices = [name for name, shape in original.shapes.items() if len(shape) > 1]
    return {name: next(parts[part] for part in parts if part in name) for name in matrices}


def mixes_within(original: Container, budget: int) -> list[Mix]:
    """Those in which no one type could be a step larger."""
    matrices = {name: shape for name, shape in original.shapes.items() if len(shape) > 1}
    values = {name: math.prod(shape) for name, shape in matrices.items()}
    fixed = original.path.stat().st_size
    fixed -= sum(size_bytes(original.types[name], count) for name, count in values.items())

    def fits(mix: Mix) -> bool:
        kinds = types_of(original, mix)
        legal = all(matrices[name][1] % block_of(kind)[0] == 0 for name, kind in kinds.items())
        return legal and fixed + sum(size_bytes(kinds[k], n) for k, n in values.items()) <= budget

    lists = (EMBEDDING, DOWN, VALUES, REST)
    ranks = {mix: list(map(tuple.index, lists, mix)) for mix in product(*lists) if fits(mix)}
    return [
        mix
        for mix, own in ranks.items()
        if not any(other != own and all(map(int.__ge__, other, own)) for other in ranks.values())
    ]


def quantize(bench: Bench, original: Path, matrix: Path, mix: Mix) -> Record:
    """Every matrix is named, because `--pure` would switch `--tensor-type` off."""
    path, kinds = bench.folder / f"{'-'.join(mix)}.gguf", types_of(Container(original), mix)
    command = [bench.args.llama_cpp / "llama-quantize", "--imatrix", matrix]
    command += ["--token-embedding-type", mix[0]]
    for name, kind in kinds.items():
        command += ["--tensor-type", f"{name}={kind}"]
    timed = bench.timed([*command, original, path, mix[-1]])
    if not kinds.items() <= Container(path).types.items():
        raise SystemExit(f"llama-quantize chose other types for {path}")
    return timed


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="folder of its programs")
    parser.add_argument("--sizes", type=int, nargs="+", default=[77_570_816, 91_726_592])
    args = parser.parse_args()
    bench, rows = Bench(args, f"llamacpp-{Path(args.model).name}"), {}
    original, matrix = importance_matrix(bench)
    (tuning := bench.folder / "tuning.txt").write_text(
        args.calibration.read_text("utf-8")[-20_000:], "utf-8"
    )
    for budget in args.sizes:
        tried = {}
        for mix in mixes_within(Container(original), budget + 1024):  # the header varies a little
            name = "-".join(mix)
            bench.step(name, partial(quantize, bench, original, matrix, mix))
            options = ("--text", tuning, "--windows", _TUNING_WINDOWS)
            tried[name] = bench.score(f"{name}-tuning", bench.folder / f"{name}.gguf", *options)
        show(tried)
        best = min(tried, key=lambda name: tried[name]["kl"])
        rows[best] = bench.score(best, bench.folder / f"{best}.gguf")
    show(rows)


if __name__ == "__main__":
    main()
