"""Random blocks of Llama-3-8B's shape: all five stages beside llm-compressor's one pass.

The vocabulary is that of `--model`, whose tokenizer they take. Neither tool rounds the embedding.
"""

import sys
from functools import partial

from transformers import AutoTokenizer

from experiments.bench import PEERS, Bench, Record, arguments, show
from experiments.large_models import dry_run, measure
from experiments.random_models import llama, save_model


def main() -> None:
    parser = arguments(__doc__, scored=False)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--samples", type=int, default=64, help="rows of 512 tokens")
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    args = parser.parse_args()
    bench = Bench(args, f"wide-blocks-{args.blocks}-{args.samples}")
    source, peers = bench.folder / "source", bench.folder / "peer"

    def save() -> Record:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        save_model(source, llama(args.blocks, 4096, 14336, 32, 8, len(tokenizer)))
        tokenizer.save_pretrained(source)
        return {}

    def ours() -> Record:
        size = sum(file.stat().st_size for file in peers.glob("*.safetensors"))
        overrides = [f"model.path={source}", bench.text, f"data.samples={args.samples}"]
        overrides += [f"store={bench.folder / 'store'}", f"output={bench.folder / 'ours'}"]
        overrides += [f"objective.max_bytes={size}", "search.skip=[model.embed_tokens,lm_head]"]
        # As in the whole model, which is too large for these by default.
        overrides += ["evaluate.uniform=false", "evaluate.speed=false", *args.overrides]
        command = [sys.executable, "-m", "pipeline", *overrides]
        return dry_run(overrides) | measure(command, bench.folder)

    bench.step("source", save)
    peer = [args.peer_python, PEERS / "llm_compressor.py", source, args.calibration, peers]
    peer += ["--samples", args.samples]
    theirs = partial(measure, list(map(str, peer)), bench.folder)
    show({"peer": bench.step("peer", theirs), "ours": bench.step("ours", ours)})


if __name__ == "__main__":
    main()
