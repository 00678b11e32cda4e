"""What `quantize` does for one plan, past the rounding that all plans share."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pipeline.algorithms import devices
from pipeline.algorithms.correction import regress
from pipeline.algorithms.linalg import matmul
from pipeline.allocate.plan import Assignment, assignment_digest
from pipeline.console import log
from pipeline.files import digest, read_json, write_json
from pipeline.formats.schemes import Encoded, FloatScheme
from pipeline.models.layers import Layer
from pipeline.models.module import ModuleSource
from pipeline.models.pretrained import load_whole
from pipeline.models.source import Source
from pipeline.resume import block_file, forget_progress, resumable
from pipeline.stages import calibrate, rounder
from pipeline.stages.run import Run
from pipeline.tensorfiles import load_tensor
from pipeline.training.distillation import distil
from pipeline.training.simulation import encodings, simulated

VERSION = 1
_NOTES = "notes.json"
_TRAINING_TOKENS = 1024  # in a step


def key(run: Run) -> str:
    options = run.config.quantize.model_dump(include={"correction", "train_steps", "train_rate"})
    return digest(VERSION, rounder.key(run), options)


class Refined:
    """A plan's layers: each from the last step that changed it."""

    def __init__(self, run: Run, schemes: Assignment) -> None:
        self.rounding, self._run, self._schemes = rounder.Rounder(run), run, schemes
        self._folders: list[Path] = []
        options, name = run.config.quantize, assignment_digest(schemes)
        self.rounding.spread(schemes)
        if options.correction:
            corrected = digest(VERSION, rounder.key(run), name)
            self._folders.append(run.store.build("corrected", corrected, self._correct))
        if options.train_steps:
            self._folders.append(run.store.build("trained", digest(key(run), name), self._train))

    @cached_property
    def notes(self) -> list[str]:
        return [note for folder in self._folders for note in read_json(folder / _NOTES)]

    def encoded(self, layer: Layer) -> Encoded:
        scheme = self._schemes[layer.name]
        if path := self._latest(layer):
            return self.rounding.with_inputs(
                rounder.load_encoded(path, layer, scheme), layer, scheme
            )
        return self.rounding.encoded(layer, scheme)

    def fallback(self, layer: Layer) -> str:
        path = self._latest(layer)
        return (
            rounder.load_fallback(path)
            if path
            else self.rounding.fallback(layer, self._schemes[layer.name])
        )

    def _latest(self, layer: Layer) -> Path | None:
        paths = [_file(folder, layer) for folder in self._folders]
        return next((path for path in reversed(paths) if path.exists()), None)

    @torch.no_grad()
    def _correct(self, folder: Path) -> None:
        """Refit each block's last layer, so that the block's output is the original's again."""
        run, rounding, source = self._run, self.rounding, self.rounding.source
        if not isinstance(source, Source):
            write_json(folder / _NOTES, ["quantize.correction needs a dense decoder: left out."])
            return
        calibration, plain = calibrate.execute(run), rounding.weights(self._schemes)
        ids = load_tensor(calibration / calibrate.TOKENS, "fit")[: run.config.data.gradient_samples]
        lasts = [source.layers_in(block)[-1] for block in range(source.depth)]
        additive = _adds_to_output(source, lasts[0], ids[:1, :8])
        fitted = {x for x in lasts * additive if not isinstance(self._schemes[x.name], FloatScheme)}
        # A fitted layer is left out of the pass, and added once it is known.
        network = rounding.network(
            self._schemes, lambda x: torch.zeros(x.rows, x.cols) if x in fitted else plain(x)
        )
        entering = network.enter(ids)

        def step(block: int, state: dict[str, Tensor]) -> None:
            layer, states, seen = lasts[block], state["states"], []
            module = source.model.get_submodule(layer.name)
            # A forward hook sees the input after any quantizer.
            with module.register_forward_hook(
                lambda _, args, out: seen.append(args[0].flatten(0, 1).cpu())
            ):
                network.advance(block, states)
            if layer not in fitted:
                return
            following = block_file(calibration, block + 1 if block + 1 < source.depth else None)
            x, weight, found = torch.cat(seen).float(), source.weight(layer), rounding.curvature
            wanted = (load_tensor(following, calibrate.STATES) - states).flatten(0, 1)
            factors = (found.token_stakes(layer), found.hessian(layer), found.rows(layer))
            change = regress(x, wanted - matmul(x, weight.T), *factors, rounding.options.damping)
            encoded = rounding.solve(
                layer, self._schemes[layer.name], weight + change, _file(folder, layer)
            )
            states += matmul(x, encoded.decode().T).view_as(states)

        blocks = range(source.depth if fitted else 0)
        resumable(folder, "quantize, correcting", blocks, lambda: {"states": entering}, step)
        note = (
            f"quantize.correction is left out: {lasts[0].kind} is not added to its block's output."
        )
        write_json(folder / _NOTES, [] if additive else [note])
        forget_progress(folder)

    def _train(self, folder: Path) -> None:
        """Distil from the original under the plan, and keep the result only if it is better."""
        run, source, options = self._run, self.rounding.source, self._run.config.quantize
        start = {layer.name: self.encoded(layer) for layer in source.layers}
        if isinstance(source, ModuleSource):
            teacher, batches = source, calibrate.batches(run, "fit")
        else:
            teacher = load_whole(run.checkpoint, "causal-lm")
            teacher.model.load_state_dict(source.network().parameters(), strict=False)
            ids = load_tensor(calibrate.execute(run) / calibrate.TOKENS, "fit")
            batches = list(ids.split(max(1, _TRAINING_TOKENS // ids.shape[1])))
        student = simulated(teacher, start).to(devices.current.passes)
        distil(
            student,
            batches,
            options.train_steps,
            options.train_rate,
            weights_only=True,
            seed=run.config.seed,
        )
        trained, reference = encodings(student), calibrate.reference(run, "search")

        def kl(found: dict[str, Encoded]) -> float:
            network = self.rounding.network(self._schemes, lambda x: found[x.name].decode())
            return float(reference.compare(network, "quantize, checking").kl.mean())

        before, after = kl(start), kl(trained)
        log.info(f"quantize: training took KL on the search split from {before:.4g} to {after:.4g}")
        for layer in source.layers if after < before else ():
            if not isinstance(self._schemes[layer.name], FloatScheme):
                rounder.save_encoded(
                    _file(folder, layer), trained[layer.name], self.fallback(layer)
                )
        note = f"Training raised KL to {after:.4g}, so it is left out. Lower quantize.train_rate."
        write_json(folder / _NOTES, [] if after < before else [note])


def _file(folder: Path, layer: Layer) -> Path:
    return folder / f"{layer.name}.safetensors"


def _adds_to_output(source: Source, layer: Layer, ids: Tensor) -> bool:
    if layer.rows != source.embedding.cols:
        return False
    whole, seen = source.network(), []
    without = source.network(lambda x: source.weight(x) * (x != layer))
    states = whole.enter(ids)
    with source.model.get_submodule(layer.name).register_forward_pre_hook(
        lambda _, args: seen.append(args[0].cpu())
    ):
        difference = whole.block(0)(states) - without.like(whole).block(0)(states)
    expected = seen[0] @ source.weight(layer).T
    return bool((difference - expected).norm() <= 1e-3 * expected.norm())
