"""Stage 1: split the text three ways, and take each layer's input statistics from the first."""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline.console import log
from pipeline.data.sampled import sampled_rows, waves
from pipeline.data.text import text_rows
from pipeline.errors import UserError
from pipeline.files import digest, read_json, write_json
from pipeline.models.activations import Recorder
from pipeline.models.divergence import Reference
from pipeline.models.network import spans
from pipeline.stages.resume import block_file, forget_progress, resumable
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, save_tensors

VERSION = 1
TOKENS, STATISTICS, STATES = "tokens.safetensors", "statistics.json", "states"


def key(run: Run) -> str:
    data = run.config.data.model_dump(exclude={"path"})
    text = run.text_id or ("sampled", run.config.seed)
    return digest(VERSION, run.model_id, text, data, run.precision)


def execute(run: Run) -> Path:
    return run.store.build("calibrate", key(run), lambda folder: _calibrate(run, folder))


def statistics(run: Run) -> dict[str, dict[str, Any]]:
    """By layer: its input's min, max, mean and std, its calls, and whose Hessian it shares."""
    return read_json(execute(run) / STATISTICS)["layers"]


def reference(run: Run, split: Literal["search", "report"]) -> Reference:
    """The original's answers on a held-out split, always in float32."""
    ids, network = load_tensor(execute(run) / TOKENS, split), run.source.network()

    def build(folder: Path) -> None:
        states = network.final_states(ids, f"the original on the {split} split")
        save_tensors(folder / "states.safetensors", {STATES: states})

    folder = run.store.build("reference", digest(key(run), split), build)
    return Reference(network, ids, load_tensor(folder / "states.safetensors", STATES))


def _tokens(run: Run, folder: Path) -> dict[str, Tensor]:
    data, source = run.config.data, run.source
    counts = {"fit": data.samples, "search": data.search_samples, "report": data.report_samples}
    rows = sum(counts.values())
    if data.path:
        ids = text_rows(Path(data.path), source.tokenizer, rows, data.length)
    else:
        sizes = list(waves(source, rows, data.length))
        files = [folder / f"sampled-{wave}.safetensors" for wave in range(len(sizes))]
        for wave, file in enumerate(files):
            if not file.exists():
                seed = int(digest(run.config.seed, wave)[:8], 16)
                what = f"writing text, part {wave + 1} of {len(files)}"
                part = sampled_rows(source, sizes[wave], data.length, seed, run.precision, what)
                save_tensors(file, {"ids": part})
        ids = torch.cat([load_tensor(file, "ids") for file in files])
    if int(ids.max()) >= source.embedding.rows:
        raise UserError(
            f"The tokenizer gives id {int(ids.max())}, but the embedding has "
            f"{source.embedding.rows} rows. Use the tokenizer that belongs to this model."
        )
    return dict(zip(counts, (part.clone() for part in ids.split([*counts.values()])), strict=True))


def _calibrate(run: Run, folder: Path) -> None:
    source, network = run.source, run.source.network(precision=run.precision)
    tokens = _tokens(run, folder)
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
        recorder.add(source.embedding, source.weight(source.embedding)[ids])
    save(None, recorder, state[STATES][:kept])

    layers: dict[str, dict[str, Any]] = {}
    for block in (None, *range(source.depth)):
        layers |= read_json(block_file(folder, block, ".json"))
    for layer in source.layers:
        layers[layer.name]["calls"] = (
            layers[layer.name]["tokens"] / ids.numel() * len(layer.modules)
        )
    header = {"format": "bitbudget-statistics", "version": 1, "tokens": ids.numel()}
    write_json(folder / STATISTICS, header | {"layers": layers})
    forget_progress(folder)
