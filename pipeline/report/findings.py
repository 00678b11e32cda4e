"""Everything that a finished run has to tell, as plain values."""

import copy
import functools
import operator
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.divergence import broken_warning, useless_warning
from pipeline.models.tasks import Task
from pipeline.report.figures import broken_down, side_by_side, size_caveat
from pipeline.report.proofs import proof_sentence
from pipeline.support.console import megabytes, shell_command
from pipeline.targets.base import Target
from pipeline.targets.publishing import public_name

_PRIVATE = ("data.path", "data.report_path", "data.column", "cluster.", "tracking.")


@dataclass(frozen=True)
class Written:
    """Where the store holds a run's files."""

    files: list[Path]  # the export. A runtime is given the first
    reports: list[Path]  # the plan and the table
    checkpoint: Checkpoint  # the original
    task: Task
    target: Target


@dataclass(frozen=True)
class Findings:
    metrics: dict[str, Any]  # metrics.json
    layers: pd.DataFrame  # one row a layer: scheme, bits, sensitivity, errors, scales, inputs
    search: dict[str, Any]  # trials, frontier and the predicted curve
    worst_tokens: list[dict[str, Any]]
    generations: list[dict[str, Any]]
    config: dict[str, Any]
    command: str
    snippet: str  # see `Target.snippet`
    provenance: dict[str, str]
    seconds: dict[str, float]  # by stage
    export: Written
    curve: Sequence[tuple[int, float]] = ()  # of learning: tokens seen, and KL

    def public(self) -> "Findings":
        """For what gets shared. A setting that names a place or the data is shown by its key."""
        model, config = self.provenance["model"], copy.deepcopy(self.config)
        hidden = {}
        for key, value in flatten(self.config).items():
            if isinstance(value, str) and (key.startswith(_PRIVATE) or Path(value).is_absolute()):
                hidden[key] = key.upper().replace(".", "_")
                *sections, name = key.split(".")
                functools.reduce(operator.getitem, sections, config)[name] = hidden[key]
        words = [word.partition("=") for word in shlex.split(self.command)]
        return replace(
            self,
            config=config,
            command=shell_command([key + sign + hidden.get(key, old) for key, sign, old in words]),
            provenance=self.provenance | {"model": public_name(model)},
        )

    def scalars(self) -> dict[str, float]:
        """The metrics that are numbers, under flat names."""
        return {
            name: value
            for name, value in flatten(self.metrics).items()
            if isinstance(value, int | float) and name != "version"
        }

    def comparison(self) -> pd.DataFrame:
        """The result beside the uniform plan, any other tool's file and the original, as text."""
        return side_by_side(self._measured(), self.original(), self.metrics["divergence"])

    def breakdown(self) -> pd.DataFrame:
        return broken_down(self._measured())

    def _measured(self) -> dict[str, Any]:
        metrics, measured = self.metrics, {"bitbudget": self.metrics}
        if uniform := metrics["uniform"]:
            measured[f"uniform {uniform['scheme']}"] = uniform
        if like := metrics.get("like"):
            measured[f"like {like['name']}"] = like
        return measured

    def original(self) -> dict[str, Any]:
        original = self.metrics["original"]
        return original | {"bits": 8 * original["bytes"] / original["parameters"]}

    def anchored_curve(self) -> list[dict[str, float]]:
        """The predicted curve, scaled so that it passes through the measured result."""
        curve = [point for point in self.search["curve"] if point["kl"] > 0]
        if not curve or not self.metrics["kl"] > 0:
            return curve
        sizes, logs = [point["bytes"] for point in curve], np.log([point["kl"] for point in curve])
        factor = self.metrics["kl"] / float(np.exp(np.interp(self.metrics["bytes"], sizes, logs)))
        return [point | {"kl": factor * point["kl"]} for point in curve]

    def speed(self) -> str | None:
        if runtime := self.metrics["runtime"]:
            ours, original = _measured_speed(runtime), _measured_speed(runtime["original"])
            return f"On this machine, in {runtime['name']}: {ours}. The original: {original}."
        if not self.export.target.stays_packed:
            return "transformers expands the weights, so it gains neither speed nor memory."
        return None

    def memories(self) -> dict[str, dict[str, int]]:
        """The bytes that the runtime holds, by memory and by part."""
        memory = self.metrics.get("memory") or {}
        names = {"device": "card" if memory.get("host") else "memory", "host": "host"}
        return {names[name]: parts for name, parts in memory.items() if parts}

    def memory(self) -> str | None:
        if not (memories := self.memories()):
            return None
        places = {"memory": "", "card": " on the card", "host": " on the host"}
        held = [
            f"{megabytes(sum(parts.values()))}{places[name]} ("
            + ", ".join(f"{part} {megabytes(size)}" for part, size in parts.items() if size)
            + ")"
            for name, parts in memories.items()
        ]
        context = self.metrics["serving"]["context"]
        tokens = f" for {context:,} tokens" if self.export.task.continues_text else ""
        original = megabytes(1e6 * self.metrics["original"]["memory_mb"])
        return f"Memory{tokens}: {', and '.join(held)}. The original needs {original}."

    def launch(self, model: Path) -> str | None:
        """The command that runs the export in this place, if it is run by a command."""
        language, code = self.snippet.split("\n", 1)
        if language != "sh":
            return None
        names = [self.metrics["file"], *(x for x in shlex.split(code) if x.endswith(".gguf"))]
        beside = {name: model.with_name(name) for name in names}
        return shell_command([str(beside.get(word, word)) for word in shlex.split(code)])

    def broken(self) -> str | None:
        """It is said before anything else, since it robs every figure of its meaning."""
        return broken_warning({f"original_{k}": v for k, v in self.metrics["original"].items()})

    def proof(self) -> str:
        return proof_sentence(self.metrics["proved_by"], self.export.files[0])

    def warning(self) -> str | None:
        return useless_warning(self.metrics)

    def routing(self) -> str | None:
        if "routing_agreement" not in self.metrics:
            return None
        return (
            f"Routing keeps {self.metrics['routing_agreement']:.1%} of the original's choices of "
            f"expert, and all of a token's in a block {self.metrics['routing_unchanged']:.1%} of "
            "the time."
        )

    def expert_tokens(self) -> pd.DataFrame:
        """For each block, how many tokens of the backward pass its experts saw."""
        experts = self.layers.dropna(subset=["block", "expert"])
        tokens = experts.groupby(["block", "expert"]).tokens.max().groupby("block")
        figures = {"experts": "size", "fewest tokens": "min", "median": "median", "most": "max"}
        return tokens.agg(**figures).astype(int).reset_index()

    def by_block(self) -> pd.DataFrame:
        """A row for each kind of layer in each block, so that experts count as one."""
        sums = dict.fromkeys(("parameters", "bytes", "sensitivity", "predicted_kl"), "sum")
        means = dict.fromkeys(("scale_mean", "weight_error", "output_error"), "mean")
        inner = self.layers.dropna(subset="block").astype(dict.fromkeys(means, float))
        names = {"layer": "first", "scheme": lambda s: ", ".join(s.unique())}
        rows = inner.groupby(["kind", "block"], sort=False).agg(names | sums | means).reset_index()
        return rows.assign(bits=8 * rows.bytes / rows.parameters)

    def verdict(self) -> str:
        m = self.metrics
        text = f"{megabytes(m['bytes'])}, {m['ratio']:.2f} times smaller, with "
        if "assistant_tokens" in m:
            text = f"{text.removesuffix(', with ')}. On the assistant's tokens it has "
        if "top1" in m:
            text += f"KL {m['kl']:.3g} and the original's top choice {m['top1']:.1%} of the time."
        else:
            text += f"a loss of {m['kl']:.3g}, which for this model is {m['divergence']}."
        if (like := m.get("like")) and like["kl"] > 0:
            share, size = m["kl"] / like["kl"], size_caveat(m["bytes"], like["bytes"])
            return f"{text} That is {share:.0%} of the loss of {like['name']}{size}"
        if (uniform := m["uniform"]) and uniform["kl"] > 0:
            share, size = m["kl"] / uniform["kl"], size_caveat(m["bytes"], uniform["bytes"])
            loss = "predicted loss" if uniform.get("predicted") else "loss"
            return (
                f"{text} That is {share:.0%} of the {loss} of the best uniform plan that fits{size}"
            )
        return text if self.search["uniform"] else f"{text} No uniform plan fits this size."


def _measured_speed(speed: dict[str, Any]) -> str:
    units = {
        "tokens_per_second": "tokens a second decoding",
        "prompt_tokens_per_second": "on a prompt",
        "rows_per_second": "rows a second",
    }
    rates = [f"{speed[key]:,.{int(speed[key] < 10)}f} {units[key]}" for key in units if speed[key]]
    return ", ".join([*rates, f"{megabytes(1e6 * speed['resident_mb'])} resident"])


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        nested = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat
