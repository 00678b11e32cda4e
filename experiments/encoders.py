"""target=onnx beside onnxruntime's own quantizers, each file measured in onnxruntime."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor

from experiments.bench import Bench, Record, arguments, show
from pipeline.models.batches import values_of
from pipeline.support import console
from pipeline.targets.onnx.reader import GRAPH, OnnxSession

MODELS = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "reranking": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "tagging": "dslim/bert-base-NER",
}
_SENTENCES, _BATCH, _ROUNDS = 512, 16, 5
_DATA = ("data.samples=512", "data.length=64", "data.search_samples=128", "data.report_samples=128")

Batch = dict[str, Tensor]


def sentences(text: Path) -> list[str]:
    joined = text.read_text("utf-8").replace("\n", " ").replace(" . ", ". ")
    return [sentence for sentence in joined.split(". ") if 40 < len(sentence) < 300]


def held_out_batches(model: str, task: str, text: Path) -> list[Batch]:
    """A reranker's query is the start of its passage, or of the next one."""
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(model), sentences(text)
    columns = [texts[:_SENTENCES]]
    if task == "reranking":
        asked = [texts[at + shift] for at, shift in zip(range(_SENTENCES), cycle((0, 1)))]
        columns.insert(0, [" ".join(text.split()[:8]) for text in asked])
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    starts = range(0, _SENTENCES, _BATCH)
    return [dict(encode(*(column[at : at + _BATCH] for column in columns))) for at in starts]


def float_graph(module: Any, example: Batch, path: Path) -> Record:
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    torch.onnx.export(
        module, (), path, kwargs=example, dynamic_shapes=axes, opset_version=21, external_data=False
    )
    graph = onnx.load(path)
    for part in (
        *graph.graph.node,
        *graph.graph.initializer,
    ):  # the peers' files should be no larger for them
        part.ClearField("metadata_props")
    graph.graph.ClearField("value_info")
    onnx.save(graph, path)
    return {"bytes": path.stat().st_size}


def peer_int8(source: Path, path: Path) -> Record:
    """Without VNNI, sums of signed weights saturate. Unsigned ones do not, but are slower."""
    kind = QuantType.QUInt8 if path.stem == "uint8" else QuantType.QInt8
    quantize_dynamic(source, path, per_channel=True, weight_type=kind)
    return {"bytes": path.stat().st_size}


def peer_4_bits(source: Path, path: Path) -> Record:
    options = {"block_size": 32, "is_symmetric": False, "accuracy_level": 4}
    quantizer = MatMulNBitsQuantizer(
        onnx.load(source), op_types_to_quantize=("MatMul", "Gather"), **options
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return {"bytes": path.stat().st_size}


def outputs(model: Callable[..., Any], batches: list[Batch], task: str) -> Tensor:
    parts = []
    for batch in batches:
        values, real = values_of(model(**batch)), batch["attention_mask"].bool()
        if task == "embedding":
            values = torch.nn.functional.normalize((values * real[..., None]).sum(1))
        parts.append(values[real] if task == "tagging" else values)
    return torch.cat(parts)


def distances(original: Tensor, changed: Tensor, task: str) -> Record:
    if task == "embedding":
        before, after = ((x @ x.T).topk(11).indices[:, 1:] for x in (original, changed))
        kept = (before[:, :, None] == after[:, None]).any(2).float().mean()
        return {
            "1 - cosine": 1 - float((original * changed).sum(1).mean()),
            "neighbours": float(kept),
        }
    if task == "reranking":
        alike = (original > original.T) == (changed > changed.T)
        error = (original - changed).square().mean().sqrt()
        return {"score error": float(error), "pairs in order": float(alike.float().mean())}
    p, q = original.log_softmax(1), changed.log_softmax(1)
    top1 = (p.argmax(1) == q.argmax(1)).float().mean()
    return {"kl": float((p.exp() * (p - q)).sum(1).mean()), "top1": float(top1)}


def speeds(files: dict[str, Path], batches: list[Batch]) -> Record:
    """Sentences a second: the median of several rounds, in which the files take turns."""
    sessions, rates = {name: OnnxSession(path) for name, path in files.items()}, list[Record]()
    for _ in range(_ROUNDS):
        rates.append(own := {})
        for name, session in sessions.items():
            started = time.perf_counter()
            for batch in batches:
                session(**batch)
            own[name] = _SENTENCES / (time.perf_counter() - started)
    return {name: statistics.median(own[name] for own in rates) for name in files}


@torch.no_grad()
def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--task", choices=MODELS, default="embedding")
    parser.add_argument("--overrides", nargs="*", default=[], help="for the pipeline")
    args = parser.parse_args()
    console.configure()
    args.model, task, rows = MODELS[args.task], args.task, {}
    bench, batches = (
        Bench(args, f"encoders-{task}"),
        held_out_batches(args.model, task, args.evaluation),
    )
    kind = getattr(
        transformers, transformers.AutoConfig.from_pretrained(args.model).architectures[0]
    )
    module = kind.from_pretrained(
        args.model, **({"add_pooling_layer": False} if task == "embedding" else {})
    )
    files = {name: bench.folder / f"{name}.onnx" for name in ("float", "int8", "uint8", "4-bit")}
    bench.step("float", partial(float_graph, module, batches[0], files["float"]))
    peers = (
        {"int8": peer_int8, "4-bit": peer_4_bits} if task == "embedding" else {"int8": peer_int8}
    )
    (text := bench.folder / "sentences.txt").write_text(
        "\n".join(sentences(args.calibration)), "utf-8"
    )
    base = [f"data.path={text}", "target=onnx", *_DATA, "stop_after=quantize", *args.overrides]

    def ours(name: str, *overrides: str) -> None:
        if bench.step(name, partial(bench.compress, name, *base, *overrides)):
            files[name] = bench.folder / name / "model" / GRAPH

    for name, quantize in peers.items():
        bench.step(name, partial(quantize, files["float"], files[name]))
        ours(f"ours-{name}", f"objective.max_bytes={files[name].stat().st_size}")
    bench.step("uint8", partial(peer_int8, files["float"], files["uint8"]))
    if task == "embedding":
        ours("ours-default")
        size = f"objective.max_bytes={files['int8'].stat().st_size}"
        ours("ours-closest", size, "search.keep_speed=false")
    files, original = (
        {k: path for k, path in files.items() if path.exists()},
        outputs(module, batches, task),
    )
    rates = bench.step("speeds", partial(speeds, files, batches))
    for name, path in files.items():
        if name != "float":
            rows[name] = distances(original, outputs(OnnxSession(path), batches, task), task)
        rows[name] = {"bytes": path.stat().st_size, "a second": rates.get(name)} | rows.get(
            name, {}
        )
    show(rows)


if __name__ == "__main__":
    main()
