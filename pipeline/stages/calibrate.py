"""Stage 1: split the text three ways, and take each layer's input statistics from the first."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline.algorithms import devices
from pipeline.console import log, progress
from pipeline.data.examples import example_rows
from pipeline.data.places import locate
from pipeline.data.sampled import sampled_rows, waves
from pipeline.data.text import text_rows
from pipeline.errors import UserError
from pipeline.files import digest, read_json, write_json
from pipeline.models import whole
from pipeline.models.activations import Recorder
from pipeline.models.divergence import Reference
from pipeline.models.module import ModuleSource
from pipeline.models.network import spans
from pipeline.models.source import Source
from pipeline.resume import block_file, forget_progress, resumable
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor, load_tensors, save_tensors

VERSION = 1
TOKENS, STATISTICS, STATES = "tokens.safetensors", "statistics.json", "states"
_BATCH_TOKENS, _BATCH_IMAGES = 1024, 4


def key(run: Run) -> str:
    data = run.config.data.model_dump(exclude={"path", "report_path"}, exclude_none=True)
    text = run.text_id or ("sampled", run.config.seed)
    held_whole = [] if isinstance(run.source, Source) else [run.task, run.config.seed]
    gpu = [] if devices.current.passes == devices.CPU else ["gpu"]  # its sums differ a little
    return digest(
        VERSION, run.model_id, text, data, run.precision, *held_whole, *run.report_id, *gpu
    )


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


def _splits(run: Run, read: Callable[[str | None, int], dict[str, Tensor]]) -> dict[str, Tensor]:
    """`<split>/<field>`, from a function that gives the first rows of a path."""
    data = run.config.data
    counts = {"fit": data.samples, "search": data.search_samples, "report": data.report_samples}
    parts = [(data.report_path, {"report": counts.pop("report")})] if data.report_path else []
    found: dict[str, Tensor] = {}
    for path, sizes in [*parts, (data.path, counts)]:
        for field, rows in read(path, sum(sizes.values())).items():
            pieces = rows.split([*sizes.values()])
            found |= {f"{split}/{field}": p.clone() for split, p in zip(sizes, pieces, strict=True)}
    return found


def _tokens(run: Run, source: Source, folder: Path, path: str | None, rows: int) -> Tensor:
    data = run.config.data
    if path:
        ids = text_rows(locate(path), source.tokenizer, rows, data.length, data.column)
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
    return ids


def _calibrate_whole(run: Run, source: ModuleSource, folder: Path) -> None:
    """Both passes at once, for a model that is held whole."""
    data = run.config.data

    def read(path: str | None, rows: int) -> dict[str, Tensor]:
        place = locate(path) if path else None
        return example_rows(
            source, run.task, place, rows, data.length, data.column, run.config.seed
        )

    examples = _splits(run, read)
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
    splits = _splits(run, lambda path, rows: {"": _tokens(run, source, folder, path, rows)})
    tokens = {name.removesuffix("/"): ids for name, ids in splits.items()}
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
