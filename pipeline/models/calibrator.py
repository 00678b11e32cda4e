"""Observers for a whole model, attached by hooks."""

import copy
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pipeline.algorithms.observers import Observer
from pipeline.models.layers import is_conv1d
from pipeline.support.errors import UserError, parsing
from pipeline.support.files import check_format, read_json, save_state

FORMAT, VERSION = "bitbudget-calibrator", 1


class Calibrator:
    """Tracks tensors by name, each with an `Observer(method, dtype, **settings)`.

    After `freeze` the scales stay as they are, and further values count towards `drift`.
    """

    def __init__(self, method: str = "maxabs", dtype: str = "int8", **settings: Any) -> None:
        self._blank = Observer(method, dtype, **settings)
        self.observers: dict[str, Observer] = {}
        self.frozen = False
        self._live: dict[str, dict[str, float]] = {}
        self._hooks: list[Any] = []

    def attach(
        self, model: nn.Module, patterns: Iterable[str] | str = (), outputs: bool = False
    ) -> Self:
        """Watch the input, or the output, of each product or each module that a glob names."""
        globs = [patterns] if isinstance(patterns, str) else list(patterns)
        modules = dict(model.named_modules())
        for glob in globs:
            if not any(fnmatchcase(name, glob) for name in modules):
                raise UserError(
                    f"The pattern {glob!r} matches no module's whole name. Try '*{glob}'."
                )
        chosen = {
            name: module
            for name, module in modules.items()
            if any(fnmatchcase(name, glob) for glob in globs)
            or (not globs and (isinstance(module, nn.Linear | nn.Conv2d) or is_conv1d(module)))
        }
        if not chosen:
            raise UserError(
                "The model has no Linear, Conv1D or Conv2d. Name modules in `patterns`."
            )
        for name, module in chosen.items():
            if outputs:
                hook = module.register_forward_hook(partial(self._after, f"{name}.output"))
            else:
                hook = module.register_forward_pre_hook(partial(self._see, name), with_kwargs=True)
            self._hooks.append(hook)
        return self

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def observe(self, name: str, tensor: Tensor) -> None:
        observer = self._observer(name)
        if not (self.frozen and observer.count):
            observer.observe(tensor, name)
        elif tensor.numel():
            batch, (low, high) = Observer(), observer.range
            batch.observe(tensor, name)
            live = self._live.setdefault(name, {"values": 0, "clipped": 0, "max_abs": 0.0})
            live["values"] += tensor.numel()
            live["max_abs"] = max(live["max_abs"], batch.max_abs or 0.0)
            if batch.min < low or batch.max > high:
                live["clipped"] += int(((tensor < low) | (tensor > high)).sum())

    def scales(self) -> dict[str, float]:
        return {name: s for name, o in self.observers.items() if (s := o.scale) is not None}

    def freeze(self) -> None:
        self.frozen, self._live = True, {}

    def drift(self) -> dict[str, dict[str, float]]:
        """Since `freeze`, worst first: peak over the calibrated range, and share clipped."""
        drifts = {
            name: {
                "max_abs": live["max_abs"],
                "ratio": live["max_abs"] / max(map(abs, self.observers[name].range)),
                "clipped": live["clipped"] / live["values"],
            }
            for name, live in self._live.items()
        }
        return dict(sorted(drifts.items(), key=lambda item: -item[1]["ratio"]))

    def reset(self) -> None:
        self.observers, self.frozen, self._live = {}, False, {}

    def merge(self, other: "Calibrator") -> Self:
        copy.deepcopy(self._blank).merge(other._blank)  # refuses other settings before any change
        for name, theirs in other.observers.items():
            self._observer(name).merge(theirs)
        for name, live in other._live.items():
            own = self._live.get(name, dict.fromkeys(live, 0))
            self._live[name] = {key: own[key] + live[key] for key in live}
            self._live[name]["max_abs"] = max(own["max_abs"], live["max_abs"])
        return self

    def save(self, path: str | Path) -> None:
        state = {"format": FORMAT, "version": VERSION, "settings": self._blank.settings}
        state |= {"frozen": self.frozen, "live": self._live, "scales": self.scales()}
        observers = {name: observer.state_dict() for name, observer in self.observers.items()}
        save_state(Path(path), state | {"observers": observers})

    @classmethod
    def load(cls, path: str | Path) -> "Calibrator":
        state = read_json(Path(path))
        check_format(state, FORMAT, VERSION, Path(path))
        with parsing(path, "Save the calibrator again."):
            loaded = cls(**state["settings"])
            loaded.frozen, loaded._live = state["frozen"], dict(state["live"])
            for name, saved in state["observers"].items():
                loaded.observers[name] = Observer.from_state_dict(saved, path)
            loaded.drift()  # fails on counts that are not whole
        return loaded

    def _observer(self, name: str) -> Observer:
        if name not in self.observers:  # of two threads that get here, one's observer stays
            self.observers.setdefault(name, copy.deepcopy(self._blank))
        return self.observers[name]

    def _see(self, name: str, module: nn.Module, *values: Any) -> None:
        for value in tree_leaves(values):
            if isinstance(value, Tensor) and value.is_floating_point():
                self.observe(name, value)
                return

    def _after(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._see(name, module, output)
