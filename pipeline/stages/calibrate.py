"""Stage 1: split the text three ways, and take each layer's input statistics from the first."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline.algorithms import devices
from pipeline.console import log, progress
from pipeline.data.sampled import sampled_rows, waves
from pipeline.errors import UserError
from pipeline.files import digest, read_json, write_json
from pipeline.models import whole
from pipeline.models.activations import Recorder
from pipeline.models.divergence import Reference
from pipeline.models.module import ModuleSource
from pipeline.models.network import spans
from pipeline.models.source import Source
from pipeline.models.tasks import IGNORED, with_answers
from pipeline.resume import block_file, forget_progress, resumable
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, load_tensors, save_tensors

VERSION = 1
TOKENS, STATISTICS, STATES = "tokens.safetensors", "statistics.json", "states"
_BATCH_TOKENS, _BATCH_IMAGES = 1024, 4
_ANSWERED_AT_ONCE = 32


def key(run: Run) -> str:
    data = run.config.data.model_dump(exclude={"path", "report_path"}, exclude_none=True)
    text: list[Any] = [] if run.config.data.path else ["sampled", run.config.seed]
    for fields in run.splits.rows.values():
        text += [(k, hashlib.sha256(v.numpy()).hexdigest()) for k, v in fields.items()]
    held_whole = [] if isinstance(run.source, Source) else [run.task, run.config.seed]
    gpu = [] if devices.current.passes == devices.CPU else ["gpu"]  # its sums differ a little
    return digest(VERSION, run.model_id, text, data, run.precision, *held_whole, *gpu)


def execute(run: Run) -> Path:
    build: Any = _calibrate if isinstance(run.source, Source) else _calibrate_whole
    return run.store.build("calibrate", key(run), lambda folder: build(run, run.source, folder))


def statistics(run: Run) -> dict[str, dict[str, Any]]:
    """By layer: its input's min, max, mean and std, its calls, and whose Hessian it shares."""
    return read_json(execute(run) / STATISTICS)["layers"]


def batches(run: Run, split: str) -> list[dict[str, Tensor]]:
    """For a model that is held whole."""
    return _batches(load_tensors(execute(run) / TOKENS), split)


def _batches(examples: dict[str, Tensor], split: str) -> list[dict[str, Tensor]]:
    """At least two, so that the search can cull on the first."""
    own = {k.removeprefix(f"{split}/"): v for k, v in examples.items() if k.startswith(f"{split}/")}
    first = own.get("input_ids", own.get("pixel_values"))
    assert first is not None
    most = _BATCH_TOKENS // first.shape[1] if first.dim() == 2 else _BATCH_IMAGES
    size = max(1, min(most, len(first) // 2))
    return [{k: v[i : i + size] for k, v in own.items()} for i in range(0, len(first), size)]


def reference(run: Run, split: Literal["search", "report"]) -> Any:
    """The original's answers on a held-out split, always in float32."""
    if isinstance(run.source, ModuleSource):
        return whole.Batches(run.source, batches(run, split))
    ids, network = load_tensor(execute(run) / TOKENS, split), run.source.network()

    def build(folder: Path) -> None:
        states = network.final_states(
            ids, f"the original on the {split} split", folder=run.progress_in(folder)
        )
        save_tensors(folder / "states.safetensors", {STATES: states})

    folder = run.store.build("reference", digest(key(run), split), build)
    return Reference(network, ids, load_tensor(folder / "states.safetensors", STATES))


def _tokens(run: Run, source: Source, folder: Path) -> dict[str, Tensor]:
    data = run.config.data
    tokens = {split: fields["input_ids"] for split, fields in run.splits.rows.items()}
    counts = {"fit": data.samples, "search": data.search_samples, "report": data.report_samples}
    if counts := {split: count for split, count in counts.items() if split not in tokens}:
        sizes = list(waves(source, sum(counts.values()), data.length))
        files = [folder / f"sampled-{wave}.safetensors" for wave in range(len(sizes))]
        for wave, file in enumerate(files):
            if not file.exists():
                seed = int(digest(run.config.seed, wave)[:8], 16)
                what = f"writing text, part {wave + 1} of {len(files)}"
                part = sampled_rows(source, sizes[wave], data.length, seed, run.precision, what)
                save_tensors(file, {"ids": part})
        parts = torch.cat([load_tensor(file, "ids") for file in files]).split([*counts.values()])
        tokens |= {split: part.clone() for split, part in zip(counts, parts, strict=True)}
    ids = torch.cat(list(tokens.values()))
    if int(ids.max()) >= source.embedding.rows:
        raise UserError(
            f"The tokenizer gives id {int(ids.max())}, but the embedding has "
            f"{source.embedding.rows} rows. Use the tokenizer that belongs to this model."
        )
    return tokens


def _answered(model: Any, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    answers: list[Tensor] = []
    for start in progress(range(0, len(rows["input_ids"]), _ANSWERED_AT_ONCE), "writing answers"):
        batch = {name: field[start : start + _ANSWERED_AT_ONCE] for name, field in rows.items()}
        answers += with_answers(model, batch)["labels"]
    return rows | {"labels": torch.nn.utils.rnn.pad_sequence(answers, True, IGNORED)}


def _calibrate_whole(run: Run, source: ModuleSource, folder: Path) -> None:
    """Both passes at once, for a model that is held whole."""
    data = run.config.data
    examples: dict[str, Tensor] = {}
    for split, rows in run.splits.rows.items():
        if run.task == "seq2seq" and "labels" not in rows:
            rows = _answered(source.model, rows)
        examples |= {f"{split}/{name}": field for name, field in rows.items()}
    save_tensors(folder / TOKENS, examples)
    log.info(f"calibrate: {data.samples} examples")
    fit = progress(_batches(examples, "fit"), "calibrate")
    factors, layers = whole.measure(source, fit, run.config.seed)
    for block in (None, *range(source.depth)):
        names = {layer.name for layer in source.layers_in(block)}
        own = {k: v for k, v in factors.items() if k.rpartition("/")[0] in names}
        save_tensors(
            block_file(folder, block), {k.removesuffix("/plain"): v for k, v in own.items()}
        )
    mask = examples.get("fit/attention_mask")
    _write_statistics(folder, data.samples if mask is None else int(mask.sum()), layers)


def _write_statistics(folder: Path, tokens: int, layers: dict[str, dict[str, Any]]) -> None:
    header = {"format": "bitbudget-statistics", "version": 1, "tokens": tokens}
    write_json(folder / STATISTICS, header | {"layers": layers})


def _calibrate(run: Run, source: Source, folder: Path) -> None:
    network = source.network(precision=run.precision)
    tokens = _tokens(run, source, folder)
    save_tensors(folder / TOKENS, tokens)
    ids, kept = tokens["fit"], run.config.data.gradient_samples
    log.info(f"calibrate: {ids.numel():,} tokens in {run.precision}")
    with torch.no_grad():
        entering = network.enter(ids)

    def save(block: int | None, recorder: Recorder, states: Tensor) -> None:
        """`states` are a block's input, or the last one's output: the backward pass needs them."""
        save_tensors(block_file(folder, block), recorder.hessians() | {STATES: states})
        write_json(block_file(folder, block, ".json"), recorder.summaries())

    def step(block: int, state: dict[str, Tensor]) -> None:
        recorder, before = Recorder(), state[STATES][:kept].clone()
        with recorder.watching(source.model, source.layers_in(block)):
            network.advance(block, state[STATES])
        save(block, recorder, before)

    state = resumable(folder, "calibrate", range(source.depth), lambda: {STATES: entering}, step)
    recorder = Recorder()
    with torch.no_grad():
        for row in state[STATES]:
            for span in spans(len(row)):
                recorder.add(source.head, network.head_inputs(row[span]))
    if not source.head.lookup:  # a mere table has no input: record the rows that it gives
        for row in ids:
            recorder.add(source.embedding, source.tensor(source.embedding.parameter)[row])
    save(None, recorder, state[STATES][:kept])

    layers: dict[str, dict[str, Any]] = {}
    for block in (None, *range(source.depth)):
        layers |= read_json(block_file(folder, block, ".json"))
    for layer in source.layers:
        layers[layer.name]["calls"] = (
            layers[layer.name]["tokens"] / ids.numel() * len(layer.modules)
        )
    _write_statistics(folder, ids.numel(), layers)
    forget_progress(folder)
