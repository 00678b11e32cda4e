"""The IQ1, IQ2 and IQ3 types beside llama.cpp's own quantizer: output error, and time."""

import argparse
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.algorithms.linalg import gram, using_threads
from pipeline.algorithms.rounding import row_losses
from pipeline.algorithms.solver import Solver, SolverOptions
from pipeline.formats.codebooks import CODEBOOK_SCHEMES
from pipeline.formats.ggml_blocks import SUPER_BLOCK
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer, find_layers
from pipeline.support import machine

LENGTH = 512  # tokens in a row


class Ggml:
    """llama.cpp's quantizer. Each thread takes a run of rows, as in `llama-quantize`."""

    def __init__(self, library: Path, threads: int) -> None:
        self.threads, self.function = threads, ctypes.CDLL(str(library)).ggml_quantize_chunk
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        self.function.argtypes = [ctypes.c_int, pointer, pointer, number, number, number, pointer]

    def quantize(self, weight: Tensor, scheme: Scheme, importance: Tensor) -> np.ndarray:
        """The blocks, uint8 [rows, bytes]."""
        weight, importance, (rows, cols) = (
            weight.contiguous(),
            importance.contiguous(),
            weight.shape,
        )
        blocks = np.empty((rows, scheme.size_bytes(1, cols)), np.uint8)
        places = gguf.GGMLQuantizationType[scheme.name], weight.data_ptr(), blocks.ctypes.data

        def sixteen_rows(row: int) -> None:
            self.function(*places, row * cols, min(16, rows - row), cols, importance.data_ptr())

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(sixteen_rows, range(0, rows, 16)))
        return blocks

    def rounded(self, weight: Tensor, scheme: Scheme, importance: Tensor) -> Tensor:
        blocks = self.quantize(weight, scheme, importance)
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[scheme.name]))


def hessians(model: Any, layers: list[Layer], rows: Tensor) -> dict[Layer, Tensor]:
    """The mean of x xᵀ over each layer's inputs."""
    sums = {layer: torch.zeros(layer.cols, layer.cols) for layer in layers}

    def add(layer: Layer, module: nn.Module, inputs: tuple[Tensor]) -> None:
        sums[layer] += gram(inputs[0].flatten(0, -2)) / rows.numel()

    hooks = [model.get_submodule(x.name).register_forward_pre_hook(partial(add, x)) for x in layers]
    for row in rows:
        model.base_model(row[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return sums


@torch.no_grad()
def compare_errors(ggml: Ggml, args: argparse.Namespace) -> None:
    """Our squared output error over llama.cpp's, on the calibration rows and on as many others."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = args.calibration.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    rows = torch.tensor(ids[: 2 * args.samples * LENGTH]).view(2, args.samples, LENGTH)
    layers = [x for x in find_layers(model) if x.block in args.blocks and x.cols % SUPER_BLOCK == 0]
    fitted, held_out = (hessians(model, layers, half) for half in rows)
    records = []
    for layer in layers:
        weight = layer.matrix(model.get_parameter(layer.parameter))
        weight = weight[:: max(1, len(weight) // args.rows)].contiguous()
        solver = Solver(fitted[layer], SolverOptions())
        for scheme in CODEBOOK_SCHEMES:
            ours = solver.solve(weight, scheme).decode() - weight
            theirs = ggml.rounded(weight, scheme, fitted[layer].diagonal()) - weight
            for name, hessian in (("calibration", fitted[layer]), ("held out", held_out[layer])):
                ratio = float(row_losses(ours, hessian).sum() / row_losses(theirs, hessian).sum())
                records.append((name, layer.name, scheme.name, ratio))
    frame = pd.DataFrame(records, columns=["text", "layer", "type", "ratio"])
    for name, part in frame.groupby("text"):
        table = part.pivot(index="layer", columns="type", values="ratio")
        table.loc["mean"] = table.mean()
        print(f"On the {name} rows:\n{table.round(3).to_string()}\n")


def compare_times(ggml: Ggml, args: argparse.Namespace) -> None:
    """Seconds from a matrix to its blocks. A first call compiles, factorizes and builds tables."""
    generator = torch.Generator().manual_seed(0)
    weight = 0.02 * torch.randn(args.size, args.size, generator=generator)
    hessian = gram(torch.randn(2 * args.size, args.size, generator=generator)) / (2 * args.size)
    solver = Solver(hessian, SolverOptions())
    tools: dict[str, Callable[[Tensor, Scheme], object]] = {
        "bitbudget": lambda matrix, scheme: scheme.pack(solver.solve(matrix, scheme)),
        "llama.cpp": lambda matrix, scheme: ggml.quantize(matrix, scheme, hessian.diagonal()),
    }
    for scheme in map(parse_scheme, args.types):
        for name, quantize in tools.items():
            quantize(weight[:16], scheme)
            start = time.perf_counter()
            quantize(weight, scheme)
            print(f"{scheme.name:8} {name:10} {time.perf_counter() - start:6.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, required=True, help="llama.cpp's libggml-base.so")
    parser.add_argument("--threads", type=int, default=machine.cores())
    commands = parser.add_subparsers(required=True)
    errors = commands.add_parser("error", help=compare_errors.__doc__)
    errors.add_argument("--calibration", type=Path, required=True, help="a text file")
    errors.add_argument("--model", default="openai-community/gpt2")
    errors.add_argument("--samples", type=int, default=32, help=f"rows of {LENGTH} tokens")
    errors.add_argument("--blocks", type=int, nargs="+", default=[1, 6, 10])
    errors.add_argument("--rows", type=int, default=256, help="about so many of each layer")
    errors.set_defaults(compare=compare_errors)
    times = commands.add_parser("time", help=compare_times.__doc__)
    times.add_argument("--size", type=int, default=4096)
    times.add_argument("--types", nargs="+", default=["IQ2_XS", "IQ3_XXS"])
    times.set_defaults(compare=compare_times)
    args = parser.parse_args()
    with using_threads(args.threads):
        args.compare(Ggml(args.ggml, args.threads), args)


if __name__ == "__main__":
    main()
