"""The packed runtime beside llama.cpp, transformers and torch's own low-bit kernels."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from experiments.bench import PEERS, Record, answer, best_seconds, show
from pipeline.algorithms.fake import Simulated, fitted
from pipeline.formats.registry import parse_scheme
from pipeline.models.generation import cache_argument
from pipeline.models.layers import find_layers
from pipeline.models.tasks import Classification
from pipeline.runtime.matrix import PackedMatrix
from pipeline.runtime.modules import PackedLinear, weight_bytes
from pipeline.runtime.profiling import measure_machine
from pipeline.support import console
from pipeline.targets.native.target import Native
from pipeline.targets.timing import time_tokens

SIDE, PROMPT, CONTEXT, STEPS = 4096, 512, 16, 64
_CYCLED_BYTES = 400_000_000  # of weights: far more than any cache holds


def speeds(model: Any, steps: int = STEPS, repeats: int = 3) -> Record:
    ids = 5 + torch.arange(PROMPT)[None] % 200
    prompt = min(time_tokens(model, ids, 1)[0] for _ in range(repeats))
    step = min(time_tokens(model, ids[:, :CONTEXT], steps)[1] for _ in range(repeats))
    return {"decoding": 1 / step, "prompt": PROMPT / prompt}


def llama_cpp_speeds(python: str, file: Path) -> Record:
    sizes = (torch.get_num_threads(), PROMPT, CONTEXT, STEPS)
    return answer(python, PEERS / "llama_cpp_speed.py", file, *sizes)


def whole_model(args: argparse.Namespace) -> None:
    packed = pipeline.load(args.gguf)
    rows = {"llama.cpp": llama_cpp_speeds(args.peer_python, args.gguf), "ours": speeds(packed)}
    for dtype in (torch.bfloat16, torch.float32):
        stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        rows[f"transformers, {dtype}"] = speeds(stock, 8, 2)
    show(rows)
    text = args.text.read_text("utf-8")[:50_000]
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    dense = pipeline.load(args.gguf, packed=False)

    def by_steps(row: torch.Tensor) -> torch.Tensor:
        outputs = [packed(row[:, :1], use_cache=True)]
        cache = {(name := cache_argument(packed)): outputs[0][name]}
        outputs += [packed(token, **cache) for token in row[:, 1:].split(1, 1)]
        return torch.cat([output.logits for output in outputs], 1)

    models = {
        "decoding": by_steps,
        "prompt": lambda x: packed(x).logits,
        "float": lambda x: dense(x).logits,
    }
    kls, divergence = {name: {"KL": 0.0} for name in models}, Classification().divergence
    for row in torch.tensor(ids[: 4 * PROMPT]).view(4, 1, PROMPT):
        original = stock(row).logits[0]
        for name, model in models.items():
            kls[name]["KL"] += float(divergence(original, model(row)[0]).mean()) / 4
    show(kls)
    print(f"weights in memory / file: {weight_bytes(packed) / args.gguf.stat().st_size:.3f}")


def bandwidth() -> float:
    """Bytes a second: the faster of a sum and a matrix-vector product."""
    data = torch.ones(_CYCLED_BYTES // 4 // SIDE, SIDE)
    return data.nbytes / min(
        best_seconds(data.sum), best_seconds(lambda: data.numpy() @ data[0].numpy())
    )


def cycled(make: Callable[[], Callable[[], object]], size: int, batch: int) -> float:
    """Seconds for one product, over enough copies that weights come from memory."""
    products = [make() for _ in range(_CYCLED_BYTES // size if batch < 100 else 1)]
    return best_seconds(lambda: [product() for product in products], 2 + (batch < 9)) / len(
        products
    )


def packed_maker(scheme: str) -> tuple[Callable[..., Callable[[], object]], int]:
    weight = torch.randn(SIDE, SIDE)
    matrix = PackedMatrix(Simulated(fitted(weight, parse_scheme(scheme))).encoded(weight))
    return lambda x: partial(copy.deepcopy(matrix).multiply, x), matrix.nbytes


def products(args: argparse.Namespace) -> None:
    aten, memory = torch.ops.aten, bandwidth()
    codes = torch.randint(16, (SIDE, SIDE), dtype=torch.int32)
    nibbles, octets = aten._convert_weight_to_int4pack_for_cpu(codes, 1), codes.to(torch.int8)
    grid, scales = torch.rand(SIDE // 32, SIDE, 2).bfloat16(), torch.rand(SIDE).bfloat16()
    makers = {
        "ours, Q4_1": packed_maker("Q4_1"),
        "torch int4": (
            lambda x: partial(
                aten._weight_int4pack_mm_for_cpu, x.bfloat16(), nibbles.clone(), 32, grid.clone()
            ),
            nibbles.nbytes + grid.nbytes,
        ),
        "ours, int8": packed_maker("int8-channel-sym"),
        "torch int8": (
            lambda x: partial(aten._weight_int8pack_mm, x.bfloat16(), octets.clone(), scales),
            octets.nbytes,
        ),
    }
    rows = {}
    for name, (make, size) in makers.items():
        times = {n: cycled(partial(make, torch.randn(n, SIDE)), size, n) for n in (1, 16, 512)}
        rows[name] = {f"ms at {n}": 1000 * seconds for n, seconds in times.items()}
        rows[name]["share of bandwidth at 1"] = size / times[1] / memory
    show(rows)
    print(f"memory bandwidth: {memory / 1e9:.1f} GB/s")


def latency(args: argparse.Namespace) -> None:
    """A profile from made-up models, against the real file."""
    model = pipeline.load(args.gguf)
    schemes = {
        n: parse_scheme(m.scheme) for n, m in model.named_modules() if type(m) is PackedLinear
    }
    hardware = measure_machine("here", Native, list(set(schemes.values())))
    layers = find_layers(AutoModelForCausalLM.from_pretrained(args.model))
    predicted = sum(
        hardware.latency_ms(x, schemes[x.product], len(x.modules)) or 0 for x in layers if x.product
    )
    show([{"predicted ms": predicted, "measured ms": 1000 / speeds(model)["decoding"]}])


def observer(args: argparse.Namespace) -> None:
    from torch.ao.quantization import HistogramObserver

    values = torch.randn(2**24)
    ways = {"torch": HistogramObserver(), "ours": pipeline.Observer("entropy").observe}
    show({name: {"ms": 1000 * best_seconds(partial(way, values))} for name, way in ways.items()})


def main() -> None:
    parts = {part.__name__: part for part in (whole_model, products, latency, observer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--gguf", type=Path, required=True, help="an export of that model")
    parser.add_argument("--text", type=Path, required=True, help="to measure KL on")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama_cpp")
    args = parser.parse_args()
    console.configure()
    with torch.no_grad():
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
