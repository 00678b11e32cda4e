"""Hold a file to llama.cpp: run a few short rows in it, and compare its outputs with ours."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
import transformers
from torch import Tensor

from pipeline.support.errors import MismatchError
from pipeline.targets.gguf_container import Container, parts_of
from pipeline.targets.llamacpp import programs
from pipeline.targets.stored import Outputs

SHORT, LONG = 48, 256  # tokens in a row, at most
_TEXT = (
    "The river leaves the hills in March, when the snow melts, and by June it is 40 metres wide. "
    "Why do farmers plant so close to it? Because each flood leaves new soil, and they can sell "
    "two harvests a year. def area(width, height): return width * height. "
)
# Rounding inputs to 8 or 16 bits gives about 0.01, and a lost tensor or a wrong setting 0.05 to 1.
_TOLERANCE = 0.03


@dataclass(frozen=True)
class _Run(ABC):
    """One use of a file. Outputs are [predictions, width], from us and from llama.cpp alike."""

    path: Path
    length: int
    program: ClassVar[str]
    # Two sets of options that differ only in how llama.cpp rounds.
    usual: ClassVar[tuple[object, ...]]
    otherwise: ClassVar[tuple[object, ...]]
    # A build with BLAS rounds no inputs in a batch of 32 tokens or more.
    in_small_batches: ClassVar[tuple[object, ...]] = ()

    @abstractmethod
    def theirs(self, *options: object) -> tuple[list[Tensor], Tensor]:
        """The ids of each row, and the outputs."""

    @abstractmethod
    def ours(self, outputs: list[Tensor]) -> Tensor:
        """From what the model's `forward` gives for each row."""

    def difference(self, one: Tensor, other: Tensor) -> float:
        """Relative, and the median, since rounding may send a token to another expert."""
        return float(((one - other).norm(dim=1) / other.norm(dim=1).clamp(min=1e-12)).median())


class _Predicting(_Run):
    program = programs.PREDICTS
    usual, otherwise = ("-fa", "off"), ("-fa", "off", "-ctk", "f32", "-ctv", "f32")
    in_small_batches = ("-ub", 16)

    def theirs(self, *options: object) -> tuple[list[Tensor], Tensor]:
        text = _TEXT * (1 + self.length // 16)
        ids, values = programs.log_probabilities(self.path, text, self.length, 1, *options)
        return [ids], _centred(values[0])

    def ours(self, outputs: list[Tensor]) -> Tensor:
        return _centred(outputs[0][0, self.length // 2 : -1])


def _centred(logits: Tensor) -> Tensor:
    kept = logits.clamp(min=logits.amax(1, keepdim=True) - programs.LOG_RANGE)
    return kept - kept.mean(1, keepdim=True)


class _Embedding(_Run):
    """Each token's state, which shows more than their pooling does."""

    program, pooling, rows = programs.EMBEDS, "none", 2
    usual, otherwise = ("-fa", "off"), ("-fa", "on")

    def theirs(self, *options: object) -> tuple[list[Tensor], Tensor]:
        size = self.length // 2  # characters, each of which may be a token
        texts = [(_TEXT * self.rows)[row * size :][:size].strip() for row in range(self.rows)]
        options += ("-c", self.length)
        runs = [programs.embeddings(self.path, text, self.pooling, *options) for text in texts]
        return [ids for ids, _ in runs], torch.cat([self._shaped(*run) for run in runs])

    def _shaped(self, ids: Tensor, values: Tensor) -> Tensor:
        return values.view(ids.numel(), -1)

    def ours(self, outputs: list[Tensor]) -> Tensor:
        return torch.cat([states[0] for states in outputs])


class _Ranking(_Embedding):
    pooling, rows = "rank", 3

    def _shaped(self, ids: Tensor, values: Tensor) -> Tensor:
        return values[None, :1]  # after the score comes whatever its buffer held

    def ours(self, outputs: list[Tensor]) -> Tensor:
        return torch.cat(outputs)

    def difference(self, one: Tensor, other: Tensor) -> float:
        """A score is a logit, which may well be near 0."""
        return float(((one - other).abs() / other.abs().clamp(min=1)).mean())


def _run_of(model_class: str | None) -> type[_Run]:
    if model_class is None or hasattr(getattr(transformers, model_class), "generate"):
        return _Predicting
    return _Ranking if model_class.endswith("Classification") else _Embedding


def prover(model_class: str | None) -> str | None:
    """The release of llama.cpp that can run a model of this class here, if any."""
    return programs.version(_run_of(model_class).program)


def prove(path: Path, model_class: str | None, ours: Outputs, length: int = SHORT) -> str | None:
    """llama.cpp's version, or None where it is absent. With no class, it is a language model.

    Few bits and an outlier can make the rounding of inputs matter as much as a wrong setting. So a
    large difference is held against the one between two runs of llama.cpp itself.
    """
    if not (release := prover(model_class)):
        return None
    file = Container(path)
    context = file.field(f"{file.architecture}.context_length") or length
    run = _run_of(model_class)(parts_of(path)[0], min(length, context))
    # Repacking would copy the weights, which are otherwise only mapped.
    on_cpu = ("-ngl", 0, "--no-warmup", "--no-repack", "-t", torch.get_num_threads())
    is_causal = file.field(f"{file.architecture}.attention.causal") is not False
    rows, theirs = run.theirs(*on_cpu, *run.usual, *(run.in_small_batches if is_causal else ()))
    expected = run.ours([ours({"input_ids": ids}) for ids in rows])
    # A converter may leave out the rows that pad a vocabulary.
    difference = run.difference(theirs, expected[:, : theirs.shape[1]])
    if difference <= _TOLERANCE:
        return release
    noise = run.difference(theirs, run.theirs(*on_cpu, *run.otherwise)[1])
    if difference <= _TOLERANCE + 2 * noise:
        return release
    raise MismatchError(
        f"{release} computes something else with {path.name} than transformers does: their outputs "
        f"differ by {difference:.0%}, and rounding explains {noise:.0%}. llama.cpp lacks one of "
        "this model's settings or tensors. Use target=native."
    )
