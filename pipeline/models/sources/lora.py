"""A LoRA adapter as peft saves it: its options, its tensors by role, and their arithmetic."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.folders import ADAPTER_CONFIG
from pipeline.models.sources.pickles import unpickled

TASKS = {"SEQ_CLS": "text-classification", "SEQ_2_SEQ_LM": "seq2seq"}
_TASK_TYPES = (None, "CAUSAL_LM", "FEATURE_EXTRACTION", *TASKS)
# The other ways to start change the base's weights too, which the adapter does not record.
_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_FOLLOWED = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "ensure_weight_tying",
    "init_lora_weights", "lora_alpha", "modules_to_save", "peft_type", "r", "rank_pattern",
    "revision", "target_parameters", "task_type", "trainable_token_indices", "use_dora",
    "use_rslora",
}  # fmt: skip
# These matter only in training, or say what the tensors and the base's modules show anyway.
_WITHOUT_EFFECT = {
    "astra_config", "bias", "corda_config", "eva_config", "exclude_modules", "fan_in_fan_out",
    "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_bias",
    "lora_dropout", "lora_ga_config", "megatron_core", "merge_weights", "peft_version",
    "qalora_group_size", "runtime_config", "target_modules",
}  # fmt: skip
_ROLES = {
    "lora_A.weight": "A",
    "lora_embedding_A": "A",
    "lora_B.weight": "B",
    "lora_embedding_B": "B",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
}


class Adapter:
    def __init__(self, files: Checkpoint) -> None:
        self.files = unpickled(files)
        self.options: dict[str, Any] = read_json(files.folder / ADAPTER_CONFIG)
        self._refuse_other_kinds()
        self.updates: dict[str, dict[str, str]] = {}  # a module's keys, by their roles
        self.whole: dict[str, str] = {}  # the key of each tensor that is saved in full
        for key in self.files.tensors:
            path = key.removeprefix("base_model.model.")
            if suffix := next((s for s in _ROLES if path.endswith(f".{s}")), None):
                self.updates.setdefault(path.removesuffix(f".{suffix}"), {})[_ROLES[suffix]] = key
            else:
                self.whole[path] = key
        if not self.files.tensors:
            raise UserError(f"The adapter {files.name} holds no tensors. Save it again.")

    def refusal(self, reason: str) -> UserError:
        return UserError(
            f"Cannot merge the adapter {self.files.name}: {reason}. Check its base and model.task, "
            "or merge it with peft's `merge_and_unload()` and save the result in a new folder."
        )

    def _refuse_other_kinds(self) -> None:
        options = self.options if isinstance(self.options, dict) else {}
        if options.get("peft_type") != "LORA":
            raise self.refusal(f"its peft_type is {options.get('peft_type')}, and not LORA")
        unknown = [
            key for key in options if options[key] and key not in _FOLLOWED | _WITHOUT_EFFECT
        ]
        if options.get("init_lora_weights", True) not in _STARTS:
            unknown.append("init_lora_weights")
        if options.get("task_type") not in _TASK_TYPES:
            unknown.append("task_type")
        if unknown:
            raise self.refusal(f"{unknown[0]}={options[unknown[0]]} is not supported")

    def tensor(self, key: str) -> Tensor:
        return self.files.load([key])[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return self.files.tensors[key].shape

    def rank(self, path: str) -> int:
        return self._option(path, "rank_pattern", "r")

    def scale(self, path: str) -> float:
        alpha, rank = self._option(path, "alpha_pattern", "lora_alpha"), self.rank(path)
        return alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)

    def _option(self, path: str, patterns: str, otherwise: str) -> Any:
        """The first pattern that matches the end of the module's path decides."""
        for pattern, value in (self.options.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return value
        return self.options.get(otherwise, 8)  # peft's default for both

    def token_rows(self, path: str) -> list[int]:
        rows = self.options["trainable_token_indices"]
        if isinstance(rows, Mapping):
            return {path.endswith(name): indices for name, indices in rows.items()}[True]
        return rows

    def is_trained_copy(self, path: str) -> bool:
        """Whether peft trained a copy of this tensor's module, which shares nothing."""
        names = [*(self.options.get("modules_to_save") or ()), "modules_to_save"]
        in_copy = any(f"{name}." in path for name in names)
        return in_copy and ".original_module." not in path


def add_low_rank(
    weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor | None = None
) -> Tensor:
    """`weight` [out, in, ...] + scale · b a, in float32 and rounded once.

    With DoRA (Liu et al., 2024) each row is then given the length in `magnitude`.
    """
    matrix = weight.flatten(1).to(torch.float32, copy=True)
    matrix += (b.flatten(1).float() @ a.flatten(1).float()).mul_(scale)
    if magnitude is not None:
        matrix *= magnitude.float().view(-1, 1) / matrix.norm(dim=1, keepdim=True)
    return matrix.to(weight.dtype).view(weight.shape)


def add_to_experts(weights: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`weights` is [experts, out, in], `a` [experts · rank, in] and `b` [out, rank · experts]."""
    merged, experts = torch.empty_like(weights), len(weights)
    a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts))
    for expert in range(experts):
        merged[expert] = add_low_rank(weights[expert], a[expert], b[..., expert], scale)
    return merged
