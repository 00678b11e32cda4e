"""A rank's compressors, one for each parameter: their settings, memory and saved state."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.gradients.adaptive import Choice
from pipeline.gradients.base import Compressor
from pipeline.gradients.feedback import ErrorFeedback
from pipeline.gradients.registry import compressor
from pipeline.support.console import log
from pipeline.support.errors import UserError


class Codecs:
    def __init__(self, shapes: Mapping[str, torch.Size], seed: int, rank: int) -> None:
        self.shapes, self.seed, self.rank = shapes, seed, rank
        self.choices: dict[str, Choice] = {}
        self.inner: dict[str, Compressor] = {}
        self.feedback: dict[str, ErrorFeedback] = {}

    def __getitem__(self, name: str) -> Compressor:
        return self.feedback.get(name) or self.inner[name]

    def assign(self, name: str, choice: Choice, residual_type: torch.dtype | None) -> None:
        """Set a parameter's compressor. A residual outlives the compressor that left it."""
        if self.choices.get(name) != choice or (name in self.feedback) != bool(residual_type):
            made = compressor(choice[0], **choice[1])
            # Summed packets need the ranks to draw alike. Gathered ones gain if they do not.
            made.seed = zlib.crc32(f"{self.seed} {name} {0 if made.sums else self.rank}".encode())
            self.inner[name] = made.contractive() if residual_type else made
            self.choices[name] = choice
        old = self.feedback.pop(name, None)
        if residual_type:
            self.feedback[name] = ErrorFeedback(self.inner[name], residual_type)
            self.feedback[name].inner = self.inner[name]
            if old and old.residual is not None:
                self.feedback[name].state["residual"] = old.residual.to(residual_type)

    def residual_type(
        self, largest: Choice, error_feedback: bool, memory_bytes: int | None
    ) -> torch.dtype | None:
        """The widest type in which residuals fit beside the `largest` compressor's own state."""
        codec = compressor(largest[0], **largest[1])
        types = (torch.float32, torch.bfloat16) if error_feedback else (None,)
        for dtype in types:
            sized = ErrorFeedback(codec, dtype) if dtype else codec
            needed = sum(map(sized.state_bytes, self.shapes.values()))
            if memory_bytes is None or needed <= memory_bytes:
                if dtype == torch.bfloat16:
                    log.warning(
                        f"Residuals are kept in bf16, to fit memory_bytes={memory_bytes:,}."
                    )
                return dtype
        raise UserError(
            f"Gradient compression needs {needed:,} bytes of state, and memory_bytes allows "
            f"{memory_bytes:,}. Raise it, or use int8 with error_feedback=False, which keeps none."
        )

    def tensors(self) -> dict[str, Tensor]:
        """All state, as `<parameter>/<part>`."""
        return {
            f"{name}/{part}": tensor
            for holders in (self.inner, self.feedback)
            for name, codec in holders.items()
            for part, tensor in codec.state.items()
        }

    def describe(self) -> dict[str, Any]:
        return {
            name: {"shape": list(self.shapes[name]), "calls": self.inner[name].calls}
            | {"compressor": choice[0], "options": dict(choice[1])}
            for name, choice in self.choices.items()
        }

    def restore(
        self, described: Mapping[str, Any], tensors: Mapping[str, Tensor], dtype: torch.dtype | None
    ) -> None:
        for name, saved in described.items():
            self.assign(name, (saved["compressor"], saved["options"]), dtype)
            self.inner[name].calls = saved["calls"]
        for key, tensor in tensors.items():
            name, _, part = key.rpartition("/")
            (self.feedback if part == "residual" else self.inner)[name].state[part] = tensor.clone()
