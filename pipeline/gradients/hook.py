"""The DistributedDataParallel hook.

Buckets are collected, and exchanged together once the last is ready. So state belongs to
parameters, whatever DDP does to its buckets; a step is skipped or taken as a whole; and a step
costs one to three collectives. The price is that the exchange does not overlap the backward pass.
"""

import math
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.gradients import adaptive
from pipeline.gradients.base import Compressor, cast, check_count, flat_values, is_finite
from pipeline.gradients.dense import Uncompressed
from pipeline.gradients.layers import Codecs
from pipeline.gradients.registry import compressor as make_compressor
from pipeline.gradients.statistics import Statistics
from pipeline.gradients.wire import Wire
from pipeline.support.errors import UserError, parsing
from pipeline.support.files import check_format, check_replaceable
from pipeline.support.tensorfiles import load_with_header, read_header, save_tensors

FORMAT, VERSION = "bitbudget-hook", 1
_LARGEST_STATE = ("powersgd", {"rank": 16})  # of the adaptive candidates


def attach(model: nn.Module, compressor: str = "adaptive", **settings: Any) -> "HookState":
    """Compress a DDP model's gradients. Call it on every rank; see `HookState` for the settings."""
    if not isinstance(model, DistributedDataParallel):
        raise UserError("attach needs the DistributedDataParallel wrapper, not the model in it.")
    state = HookState(model.module, compressor, group=model.process_group, **settings)
    model.register_comm_hook(state, compression_hook)
    return state


def compression_hook(state: "HookState", bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    if bucket.buffer().is_sparse:
        raise UserError("Sparse gradients cannot be compressed. Make the embedding sparse=False.")
    buffer = bucket.buffer()
    future: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=None if buffer.is_cpu else [buffer.device]
    )
    if bucket.index() == 0:
        state.waiting.clear()  # what a failed backward pass left
    state.waiting.append((future, buffer, bucket.parameters(), bucket.gradients()))
    if bucket.is_last():
        waiting, state.waiting = state.waiting, []
        state.step({p: g for *_, ps, gs in waiting for p, g in zip(ps, gs, strict=True)})
        for pending, filled, *_ in waiting:
            pending.set_result(filled)
    return future


class HookState:
    """One rank's compression. `options` go to the compressor, or to the adaptive `Goal`."""

    def __init__(
        self,
        model: nn.Module,
        compressor: str = "adaptive",
        *,
        error_feedback: bool = True,
        warmup_steps: int = 0,  # sent uncompressed
        memory_bytes: int | None = None,  # for residuals and warm starts
        scaler: Any = None,  # a GradScaler, so that residuals survive a change of its scale
        seed: int = 0,
        timeout_s: float | None = None,  # by default the process group's
        group: Any = None,
        **options: Any,
    ) -> None:
        self._parameters = {
            name: p for name, p in model.named_parameters() if p.requires_grad and p.numel()
        }
        self._wire, self._scaler = Wire(group, timeout_s), scaler
        shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._codecs = Codecs(shapes, seed, self._wire.rank)
        self.waiting: list[tuple[Any, Tensor, list[Tensor], list[Tensor]]] = []
        self.statistics, self.steps = Statistics(), 0
        self.settings: dict[str, Any] = {}
        self.configure(
            compressor,
            error_feedback=error_feedback,
            warmup_steps=warmup_steps,
            memory_bytes=memory_bytes,
            **options,
        )

    def configure(self, compressor: str | None = None, **changes: Any) -> None:
        """Change settings between two steps, alike on every rank. Residuals carry over."""
        own = ("error_feedback", "warmup_steps", "memory_bytes")
        name = (compressor or self.settings["compressor"]).lower()
        options = self.settings["options"] if name == self.settings.get("compressor") else {}
        if name == "adaptive" and changes.keys() & {"ratio", "tolerance"}:
            options = {key: value for key, value in options.items() if key == "every"}
        options = options | {key: value for key, value in changes.items() if key not in own}
        settings = self.settings | {key: changes[key] for key in own if key in changes}
        check_count("warmup_steps", settings["warmup_steps"], 0)
        goal = check_compressor(name, options)
        lossless = not goal and isinstance(make_compressor(name, **options), Uncompressed)
        # A lossless compressor needs no residual, but it does send one that is left over.
        feedback = settings["error_feedback"] and (not lossless or bool(self._codecs.feedback))
        largest = _LARGEST_STATE if goal else (name, options)
        self._residuals = self._codecs.residual_type(largest, feedback, settings["memory_bytes"])
        self.settings = settings | {"compressor": name, "options": options}
        self._goal, self._next_choice = goal, self.steps
        for parameter in self._parameters:
            choice = self._codecs.choices.get(parameter, ("none", {})) if goal else (name, options)
            self._codecs.assign(parameter, choice, self._residuals)

    @property
    def choices(self) -> dict[str, str]:
        """Each parameter's compressor."""
        return {name: adaptive.label(choice) for name, choice in self._codecs.choices.items()}

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._codecs.tensors().values())

    @torch.no_grad()
    def step(self, by_parameter: Mapping[Tensor, Tensor]) -> None:
        """Replace each gradient, in place, by the ranks' mean."""
        started, before = time.perf_counter(), self._wire.sent_bytes
        gradients = {
            name: _laid_out(by_parameter[p], p)
            for name, p in self._parameters.items()
            if p in by_parameter
        }
        if len(gradients) < sum(bool(p.numel()) for p in by_parameter):
            raise UserError("DDP holds parameters that this state's model lacks. Use `attach`.")
        calls = [(codec, codec.calls) for codec in self._codecs.inner.values()]
        try:
            with torch.autocast(next(iter(gradients.values())).device.type, enabled=False):
                self._exchange(gradients)
        except _NotFiniteError:
            for codec, count in calls:
                codec.calls = count
            for gradient in gradients.values():  # so that every rank's scaler skips the step
                gradient.fill_(math.nan)
            self.statistics.skipped_steps += 1
        self.statistics.sent_bytes += self._wire.sent_bytes - before
        self.statistics.seconds += time.perf_counter() - started

    def _exchange(self, gradients: Mapping[str, Tensor]) -> None:
        scale = self._scaler.get_scale() if self._scaler else 1
        values = {name: flat_values(gradient) for name, gradient in gradients.items()}
        if scale != 1:
            values = {name: flat.div_(scale) for name, flat in values.items()}
        # One pass gives the norm and shows NaN or inf. It can overflow where no value does.
        norm = torch.stack([flat @ flat for flat in values.values()]).double().sum()
        if broken := not norm.isfinite() and not all(map(is_finite, values.values())):
            values = {name: flat.zero_() for name, flat in values.items()}
        flag = norm.new_tensor([broken], dtype=torch.float32)
        raw_bytes = sum(gradient.nbytes for gradient in gradients.values())
        warming = self.steps < self.settings["warmup_steps"]
        if self._goal and not warming and self.steps >= self._next_choice:
            self._wire.run([_verdict(flag)], varies=False)
            self._choose(self._goal, values, raw_bytes)
        codecs: Any = dict.fromkeys(values, Uncompressed()) if warming else self._codecs
        exchanges = [_averaged(codecs[n], flat, gradients[n], scale) for n, flat in values.items()]
        varies = any(codec.varies for codec in self._codecs.inner.values())
        _, *errors = self._wire.run([_verdict(flag), *exchanges], varies)
        self.steps += 1
        self.statistics.steps += 1
        self.statistics.raw_bytes += raw_bytes
        self.statistics.squared_norm += float(norm)
        self.statistics.squared_error += float(torch.stack(errors).sum())

    def _choose(self, goal: adaptive.Goal, values: Mapping[str, Tensor], raw_bytes: int) -> None:
        shapes, device = self._codecs.shapes, next(iter(values.values())).device
        candidates = goal.candidates(self._wire.ranks)
        tensors = [flat.view(shapes[name]) for name, flat in values.items()]
        sizes, figures = adaptive.measure(tensors, candidates)
        (figures,) = self._wire.means([figures.to(device)])
        # The flag of each step, and the figures and the choice of each period, count too.
        control = 4 + (4 + figures.nbytes + len(values)) / goal.every
        room = raw_bytes / (goal.ratio or 1) - control
        picks = adaptive.choose(goal, sizes, figures, self._wire.ranks, room, candidates)
        agreed = self._wire.agree(torch.tensor(picks, dtype=torch.uint8, device=device))
        for name, pick in zip(values, agreed.tolist(), strict=True):
            self._codecs.assign(name, candidates[pick], self._residuals)
        self._next_choice = self.steps + goal.every

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, for this rank's part of a checkpoint."""
        return {
            "format": FORMAT,
            "version": VERSION,
            "rank": self._wire.rank,
            "ranks": self._wire.ranks,
            "seed": self._codecs.seed,
            "steps": self.steps,
            "next_choice": self._next_choice,
            "settings": self.settings,
            "statistics": dict(vars(self.statistics)),
            "parameters": self._codecs.describe(),
            "tensors": {name: tensor.clone() for name, tensor in self._codecs.tensors().items()},
        }

    def load_state_dict(self, saved: Mapping[str, Any], origin: Any = "The state") -> None:
        check_format(dict(saved), FORMAT, VERSION, origin)
        with parsing(origin, "Load an earlier checkpoint."):
            self._restore(saved, origin)

    def _restore(self, saved: Mapping[str, Any], origin: Any) -> None:
        rank, ranks, shapes = self._wire.rank, self._wire.ranks, self._codecs.shapes
        if (saved["rank"], saved["ranks"]) != (rank, ranks):
            raise UserError(
                f"{origin} is that of rank {saved['rank']} of {saved['ranks']}, and this is rank "
                f"{rank} of {ranks}. Each rank saves and loads its own."
            )
        if {name: torch.Size(p["shape"]) for name, p in saved["parameters"].items()} != shapes:
            raise UserError(f"{origin} is for a model with other parameters. Load that model's.")
        self._codecs, self.settings = Codecs(shapes, saved["seed"], rank), dict(saved["settings"])
        self.configure()
        if any(name.endswith("/residual") for name in saved["tensors"]):
            self._residuals = self._residuals or torch.float32
        self._codecs.restore(saved["parameters"], saved["tensors"], self._residuals)
        self.steps, self._next_choice = saved["steps"], saved["next_choice"]
        self.statistics = Statistics(**saved["statistics"])

    def save(self, folder: str | Path) -> None:
        """Write this rank's file into a folder that the ranks may share."""
        path, header = self._file(folder), self.state_dict()
        check_replaceable(path, FORMAT, lambda: read_header(path, FORMAT, VERSION))
        save_tensors(path, header.pop("tensors"), header)

    def load(self, folder: str | Path) -> None:
        tensors, header = load_with_header(self._file(folder), FORMAT, VERSION)
        self.load_state_dict(header | {"tensors": tensors}, self._file(folder))

    def _file(self, folder: str | Path) -> Path:
        return Path(folder) / f"hook-rank-{self._wire.rank}.safetensors"


def check_compressor(name: str, options: Mapping[str, Any]) -> adaptive.Goal | None:
    """Refuse bad settings. Returns the goal if the compressor is the adaptive one."""
    if name != "adaptive":
        make_compressor(name, **options)
        return None
    if unknown := options.keys() - {"ratio", "tolerance", "every"}:
        raise UserError(f"adaptive has no option {unknown.pop()!r}. Use ratio, tolerance or every.")
    return adaptive.Goal(**options)


class _NotFiniteError(Exception):
    """Some rank's gradient holds NaN or inf."""


def _verdict(broken: Tensor) -> Generator[Any, Any, Tensor]:
    """As a step's first exchange, it stops the others before they keep anything."""
    if (yield broken):
        raise _NotFiniteError
    return broken


def _averaged(
    codec: Compressor, values: Tensor, gradient: Tensor, scale: float
) -> Generator[Any, Any, Tensor]:
    """It writes the mean as it ends, so that one tensor's scratch is alive at a time."""
    mean, error = yield from codec.average(values, gradient.shape)
    gradient.copy_(cast(mean if scale == 1 else mean * scale, gradient.dtype).view(gradient.shape))
    return error


def _laid_out(gradient: Tensor, parameter: Tensor) -> Tensor:
    """A bucket holds a dense parameter's gradient in that parameter's own memory order."""
    if parameter.is_contiguous() or torch.empty_like(parameter).stride() != parameter.stride():
        return gradient
    return gradient.as_strided(parameter.shape, parameter.stride())
