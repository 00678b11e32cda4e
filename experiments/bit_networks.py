"""Binary and ternary kernels and networks, beside torch and llama.cpp."""

import argparse
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import pipeline
from bitkernels.xnor import BitMatrix, pack_signs, xnor_product
from experiments.bench import best_seconds, show
from experiments.runtime_speed import SIDE, cycled, llama_cpp_speeds, packed_maker, speeds
from pipeline.algorithms.fake import Simulated, fitted
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.gradients.workloads import digit_images
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.layers import Layer, find_layers
from pipeline.models.pretrained import open_checkpoint
from pipeline.support import console
from pipeline.targets.llamacpp.target import LlamaCpp


def products(args: argparse.Namespace) -> None:
    x, rows = torch.randn(1, SIDE), {}
    make, size = packed_maker("TQ2_0")
    rows["ternary, matrix-vector"] = cycled(partial(make, x), size, 1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        weight = torch.randn(SIDE, SIDE, dtype=dtype)
        dense = partial(lambda w: partial(nn.functional.linear, x.to(w), w.clone()), weight)
        rows[f"{dtype}, matrix-vector"] = cycled(dense, weight.nbytes, 1)
    a, b = 2.0 * torch.randint(2, (2, 2048, 2048)) - 1
    words, matrix = pack_signs(a.numpy() > 0), BitMatrix.of(pack_signs(b.numpy() > 0))
    product = partial(xnor_product, words, matrix, 2048, torch.get_num_threads())
    rows["binary, 2048 cubed"] = best_seconds(product, 20)
    rows["torch.float32, 2048 cubed"] = best_seconds(lambda: a @ b.T)
    assert (product() == (a @ b.T).numpy()).all()
    show({name: {"ms": 1000 * seconds} for name, seconds in rows.items()})


def llama(args: argparse.Namespace) -> None:
    """Random weights: 12 blocks of width 1024, and a tied Q8_0 table."""
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **shape, **heads)
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        source, file = open_checkpoint(find_checkpoint(folder)), Path(folder) / "model.gguf"
        plan = {x.name: parse_scheme("Q8_0" if x.lookup else "TQ2_0") for x in source.layers}

        def encoder(layer: Layer) -> Encoded:
            weight = source.weight(layer)
            return Simulated(fitted(weight, plan[layer.name])).encoded(weight)

        LlamaCpp(source).write(file, plan, encoder)
        theirs = llama_cpp_speeds(args.peer_python, file)
        show({"llama.cpp": theirs, "ours": speeds(pipeline.load(file))})


def convolutions(args: argparse.Namespace) -> None:
    """The sixteen 3 x 3 convolutions of ResNet-18, each with its batch norm and a sign."""
    widths, layers = [64] + [w for w in (64, 128, 256, 512) for _ in range(4)], [pipeline.Sign()]
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, after // before, 1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), pipeline.Sign()]
    model = pipeline.export(pipeline.simulate(nn.Sequential(*layers[:-1]), "binary")).model
    # The rival is the float network that these shapes come from, in torch's faster layout.
    plain = nn.Sequential(*(nn.ReLU() if type(m) is pipeline.Sign else m for m in layers)).eval()
    rows = []
    for batch in (1, 16):
        x = torch.randn(batch, 64, 56, 56)
        rival = min(
            best_seconds(partial(plain.to(memory_format=form), x.contiguous(memory_format=form)), 3)  # type: ignore[call-overload]
            for form in (torch.contiguous_format, torch.channels_last)
        )
        row = {"batch": batch, "torch fp32, ms": 1000 * rival}
        for level in ("none", "fused", "reuse"):
            compiled = pipeline.Backend(level).compile(model, x)
            row[f"{level}, ms"] = 1000 * best_seconds(partial(compiled, x))
        rows.append(row)
    show(rows)


def _digit_network(activation: type[nn.Module]) -> nn.Module:
    def block(before: int, after: int, stride: int) -> tuple[nn.Module, ...]:
        return (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
            activation(),
        )

    blocks = (*block(1, 64, 1), *block(64, 64, 2), *block(64, 128, 2))
    head = (nn.Linear(512, 128, bias=False), nn.BatchNorm1d(128), activation(), nn.Linear(128, 10))
    return nn.Sequential(*blocks, nn.Flatten(), *head)


@torch.enable_grad()
def _fit(model: nn.Module, images: Tensor, labels: Tensor, steps: int = 600) -> nn.Module:
    optimizer = torch.optim.Adam(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for batch in torch.randint(len(images), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def digits(args: argparse.Namespace) -> None:
    """Both low-bit networks have binary activations. The first and last layers keep 8 bits."""
    train, (images, labels) = digit_images()
    torch.manual_seed(0)
    model = _fit(_digit_network(nn.ReLU), *train)
    size = sum(4 * layer.parameters for layer in find_layers(model))
    rows = {"float": {"accuracy": float((model(images).argmax(1) == labels).float().mean())}}
    for scheme in ("binary", "ternary"):
        plan = {"*": scheme} | dict.fromkeys(("0", "13"), "int8-channel-sym")
        model = _fit(pipeline.simulate(_digit_network(pipeline.Sign), plan), *train)
        result = pipeline.export(model)
        predicted = pipeline.Backend().compile(result.model)(images).argmax(1)
        rows[scheme] = {
            "accuracy": float((predicted == labels).float().mean()),
            "float weights / whole file": size / result.metrics["bytes"],
            "predictions unlike the simulation's": int(
                (predicted != model(images).argmax(1)).sum()
            ),
        }
    show(rows)


def main() -> None:
    parts = {part.__name__: part for part in (products, llama, convolutions, digits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--peer-python", required=True, help="a Python that has llama_cpp")
    args = parser.parse_args()
    console.configure()
    with torch.no_grad():
        for name in args.only:
            parts[name](args)


if __name__ == "__main__":
    main()
