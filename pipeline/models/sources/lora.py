"""A LoRA adapter as peft saves it: its options, and its tensors by the module that they change."""

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import Version
from torch import Tensor

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.folders import ADAPTER_CONFIG
from pipeline.models.sources.pickles import unpickled
from pipeline.support.errors import UserError
from pipeline.support.files import read_json

# For each of peft's task types, model.task. With `auto`, the class in config.json decides.
TASKS = {
    None: "auto",
    "CAUSAL_LM": "auto",
    "FEATURE_EXTRACTION": "embedding",
    "QUESTION_ANS": "auto",
    "SEQ_2_SEQ_LM": "seq2seq",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
}
# The other ways to start change the base by chance or by data, which the adapter does not record.
_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora", "olora", "pissa")
# These decide how one layer is merged, so peft is given them.
LAYER_OPTIONS = {
    "alpha_pattern", "init_lora_weights", "kasa_config", "lora_alpha", "lora_bias", "r",
    "rank_pattern", "use_bdlora", "use_dora", "use_rslora", "velora_config",
}  # fmt: skip
TARGET_OPTIONS = {"exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"}
_MODEL_OPTIONS = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "modules_to_save",
    "peft_type", "peft_version", "revision", "target_parameters", "task_type",
    "trainable_token_indices",
}  # fmt: skip
# These matter only in training, or say what the tensors and the base's modules show anyway.
_WITHOUT_EFFECT = {
    "astra_config", "bias", "corda_config", "eva_config", "fan_in_fan_out", "inference_mode",
    "loftq_config", "lora_dropout", "lora_ga_config", "megatron_core", "merge_weights",
    "monteclora_config", "qalora_group_size", "runtime_config",
}  # fmt: skip
OPTIONS = LAYER_OPTIONS | TARGET_OPTIONS | _MODEL_OPTIONS | _WITHOUT_EFFECT
TOKENS = "token_adapter.trainable_tokens_delta"


class Adapter:
    def __init__(self, files: Checkpoint) -> None:
        self.files = unpickled(files)
        self.options: dict[str, Any] = read_json(files.folder / ADAPTER_CONFIG)
        self._refuse_other_kinds()
        self.task = TASKS[self.options.get("task_type")]
        self.updates: dict[str, dict[str, str]] = {}  # a module's keys, as in "lora_A.weight"
        self.tokens: dict[str, str] = {}  # the key of each table's trained rows
        self.whole: dict[str, str] = {}  # the key of each tensor that is saved in full
        for key in self.files.tensors:
            path = key.removeprefix("base_model.model.")
            path = path.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
            if ".lora_monteclora_sampler." in path:  # noise, which only training adds
                continue
            if factor := re.fullmatch(r"(.+?)\.(lora_.+)", path):
                self.updates.setdefault(factor[1], {})[factor[2]] = key
            elif path.endswith(f".{TOKENS}"):
                self.tokens[path.removesuffix(f".{TOKENS}")] = key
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
        unknown = [key for key in options if options[key] and key not in OPTIONS]
        if options.get("init_lora_weights", True) not in _STARTS:
            unknown.append("init_lora_weights")
        if options.get("task_type") not in tuple(TASKS):
            unknown.append("task_type")
        if unknown:
            raise self.refusal(f"{unknown[0]}={options[unknown[0]]} is not supported")

    def tensor(self, key: str) -> Tensor:
        return self.files.load([key])[key]

    def shape(self, key: str) -> tuple[int, ...]:
        return self.files.tensors[key].shape

    @property
    def version(self) -> Version:
        """Of the peft that saved it. Releases before 0.18 do not record theirs."""
        return Version((self.options.get("peft_version") or "0.17").partition("@")[0])

    @property
    def ties_updates(self) -> bool:
        """Whether `ensure_weight_tying` gives a table and its head the same low-rank update."""
        scaled_apart = self.options.get("use_dora") or self.options.get("alpha_pattern")
        return self.version >= Version("0.19") and not scaled_apart

    def experts_inputs_first(self, is_transposed: bool) -> bool:
        """Whether peft took fused experts for [experts, in, out]. Its releases differ in that."""
        if self.version < Version("0.18.2.dev0"):
            return True
        if self.version == Version("0.19.0"):
            return not is_transposed
        if self.version >= Version("0.19.1"):
            return is_transposed
        raise self.refusal(f"peft {self.version} may have laid out its square experts either way")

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
