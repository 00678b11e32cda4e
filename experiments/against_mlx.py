"""target=mlx beside mlx-lm's default 4-bit conversion, at its size.

MLX multiplies slowly on a CPU, so mlx-lm decodes each folder and transformers runs the result.
"""

import sys
from functools import partial

from experiments.bench import Bench, arguments, show


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    args = parser.parse_args()
    bench, rows = Bench(args, "mlx"), {}
    convert = [sys.executable, "-m", "mlx_lm", "convert"]
    folders = {"mlx-lm": bench.folder / "mlx-lm", "ours": bench.folder / "ours" / "model"}

    def size(name: str) -> int:
        return sum(file.stat().st_size for file in folders[name].glob("*.safetensors"))

    peer = [*convert, "--hf-path", args.model, "--mlx-path", folders["mlx-lm"], "--quantize"]
    bench.step("mlx-lm", partial(bench.timed, peer))
    settings = [bench.text, "target=mlx", f"objective.max_bytes={size('mlx-lm')}", *args.overrides]
    bench.step("ours", partial(bench.compress, "ours", *settings, "stop_after=quantize"))
    for name, folder in folders.items():
        decoded = bench.folder / f"{name}-decoded"
        decode = [*convert, "--hf-path", folder, "--mlx-path", decoded, "--dequantize"]
        if bench.step(decoded.name, partial(bench.timed, decode)):
            rows[name] = bench.score(name, decoded) | {"bytes": size(name)}
    show(rows)


if __name__ == "__main__":
    main()
