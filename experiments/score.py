"""Score a checkpoint against its original, with stock loaders and none of the project's code.

Prints one JSON line: bytes of the weight files, mean KL from the original in nats a token, top-1
agreement and perplexity, all in float32 on the first consecutive windows of the text.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

Forward = Callable[[Tensor], Tensor]  # from ids [tokens] to logits [tokens, vocabulary]


def in_transformers(path: Path) -> Forward:
    folder, options = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)

    def to_float(module: nn.Module, args: object) -> None:
        nn.Module.float(module)

    # The first pass expands packed weights, and four-bit floats come out as bfloat16.
    with model.register_forward_pre_hook(to_float):
        model(torch.zeros(1, 1, dtype=torch.long))
    return lambda ids: model(ids[None]).logits[0]


def in_llamacpp(path: Path, length: int) -> Forward:
    """It needs llama-cpp-python. llama.cpp also rounds activations."""
    import llama_cpp

    model = llama_cpp.Llama(str(path), n_ctx=length, n_batch=length, logits_all=True, verbose=False)

    def logits(ids: Tensor) -> Tensor:
        model.reset()
        model.eval(ids.tolist())
        return torch.from_numpy(model.scores)

    return logits


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("checkpoint", type=Path, help="a folder or a .gguf file")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--runtime", choices=["transformers", "llamacpp"], default="transformers")
    args = parser.parse_args()

    path = args.checkpoint
    models = [
        in_transformers(args.original),
        in_llamacpp(path, args.length) if args.runtime == "llamacpp" else in_transformers(path),
    ]
    tokenizer = AutoTokenizer.from_pretrained(args.original)
    ids = tokenizer.encode(args.text.read_text("utf-8"), add_special_tokens=False)
    figures = []
    for window in torch.tensor(ids[: args.windows * args.length]).view(args.windows, args.length):
        before, after = (model(window)[:-1].log_softmax(-1) for model in models)
        kl = kl_div(after, before, reduction="batchmean", log_target=True)
        agreement = before.argmax(-1).eq(after.argmax(-1)).float().mean()
        figures.append(torch.stack([kl, agreement, cross_entropy(after, window[1:])]))
    kl, top1, loss = torch.stack(figures).mean(0)
    size = sum(f.stat().st_size for f in ([path] if path.is_file() else path.glob("*.safetensors")))
    print(
        json.dumps({"bytes": size, "kl": kl.item(), "top1": top1.item(), "ppl": loss.exp().item()})
    )


if __name__ == "__main__":
    main()
