"""A base checkpoint with a LoRA adapter merged into each tensor as it is loaded.

The result computes what peft's model does with the adapter switched on.
"""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pipeline.errors import parsing
from pipeline.files import write_json
from pipeline.models.checkpoint import Checkpoint, load_tokenizer, temporary_folder
from pipeline.models.sources.computed import with_parameters
from pipeline.models.sources.lora import TASKS, Adapter, add_low_rank, add_to_experts
from pipeline.models.weights import ShardReader
from pipeline.tensorfiles import TYPES

Change = Callable[[Tensor], Tensor]
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


class Merge:
    """`described` has the config from which to build the module that `as_floats` needs."""

    def __init__(self, base: Checkpoint) -> None:
        assert base.adapter
        self._base, self._adapter = base, Adapter(base.adapter)
        self.task = TASKS.get(self._adapter.options.get("task_type") or "", "auto")
        has_config = (base.adapter.folder / "config.json").is_file()
        self._settings = (base.adapter if has_config else base).settings
        if trained_as := self._trained_class():
            self._settings["architectures"] = [trained_as]

        folder = temporary_folder(self)
        base.copy_companions(folder)
        for card in base.folder.glob("README.md"):  # which names the licence
            shutil.copyfile(card, folder / card.name)
        write_json(folder / "config.json", self._settings)
        self.described = replace(base, folder=folder)

        # What the adapter does, by the name of a parameter or the key of one stored expert.
        self._saved: dict[str, str] = {}  # the adapter's key for a tensor that replaces the base's
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._apart: set[str] = set()  # those changed in a way that a tied tensor does not share

    def _trained_class(self) -> str | None:
        """The class that peft recorded, if it has a head and fits the base or its text half."""
        recorded = self._adapter.options.get("auto_mapping")
        name = str(recorded.get("base_model_class")) if isinstance(recorded, dict) else ""
        if "For" not in name or not hasattr(transformers, name):
            return None
        sections = (self._settings, self._settings.get("text_config") or {})
        model_types = [section.get("model_type") for section in sections]
        return name if getattr(transformers, name).config_class.model_type in model_types else None

    def as_floats(self, module: Any) -> Checkpoint:
        self._module, self._shards = module, ShardReader(self._base, module)
        self._shards.untie_different_tables()
        self._state = module.state_dict(keep_vars=True)
        self._keys = {self._shards.renamed(key, self._state): key for key in self._base.tensors}
        decoder = module.get_decoder()
        self._decoder = next((name for name, m in module.named_modules() if m is decoder), "")
        self._tied = defaultdict(list)  # each tensor's names
        for name, tensor in self._state.items():
            self._tied[id(tensor)].append(name)

        with parsing(f"The adapter {self._base.name}", "Save it again with peft."):
            self._collect_saved()
            for path, keys in self._adapter.updates.items():
                self._collect_update(path, keys)
        self._untie()
        checkpoint = self._with_changes()
        self._write_config()
        return checkpoint

    def _find(self, path: str) -> str | None:
        """The module's name for what the adapter calls `path`, or the key of one stored expert."""
        # The second is for an adapter that was trained on the text half of a larger model.
        for candidate in (path, self._decoder + path.removeprefix(self._module.base_model_prefix)):
            name = self._shards.renamed(candidate, self._state)
            if name in self._state:
                return name
            if name in self._keys:
                return self._keys[name]
        return None

    def _name(self, path: str) -> str:
        if name := self._find(path):
            return name
        raise self._adapter.refusal(f"{type(self._module).__name__} has no place for {path}")

    def _names(self, name: str) -> list[str]:
        return self._tied[id(self._state[name])] if name in self._state else [name]

    def _base_name(self, name: str) -> str | None:
        """A tied tensor may be stored under any of its names."""
        return next((other for other in self._names(name) if other in self._shards.empty), None)

    def _empty(self, name: str) -> Tensor:
        """The merged tensor's shape, with the base's type if it has this tensor."""
        if name not in self._state:
            stored = self._base.tensors[name]
            shape, dtype = stored.shape, TYPES[stored.dtype]
        elif base_name := self._base_name(name):
            shape, dtype = self._shards.empty[base_name].shape, self._shards.empty[base_name].dtype
        elif name in self._saved:  # a new head
            dtype = TYPES[self._adapter.files.tensors[self._saved[name]].dtype]
        else:
            raise self._adapter.refusal(f"its base lacks {name}")
        if name in self._saved:
            shape = self._adapter.shape(self._saved[name])
        return torch.empty(shape, dtype=dtype, device="meta")

    def _collect_saved(self) -> None:
        """Biases, resized tables and `modules_to_save`."""
        copies = {}
        for path, key in self._adapter.whole.items():
            name = self._name(_WRAPPERS.sub("", path))
            if self._adapter.is_trained_copy(path):
                copies[name] = key
            else:
                self._saved |= dict.fromkeys(self._names(name), key)
        self._saved |= copies
        self._apart |= copies.keys()

    def _collect_update(self, path: str, keys: dict[str, str]) -> None:
        adapter, owner = self._adapter, _WRAPPERS.sub("", path)
        if keys.keys() == {"tokens"}:
            rows, key = torch.tensor(adapter.token_rows(owner)), keys["tokens"]
            for name in self._names(self._name(f"{owner}.weight")):
                self._changes[name].append(
                    lambda w: w.index_copy(0, rows, adapter.tensor(key).to(w))
                )
            return
        needed = {"A", "B", "magnitude"} if adapter.options.get("use_dora") else {"A", "B"}
        if keys.keys() - {"bias"} != needed:
            raise adapter.refusal(f"the tensors of {path} are not those that its config asks for")
        if parameters := self._targeted_parameters(owner):
            # peft wraps the module once for each parameter, the first one innermost.
            owner = target = f"{owner}.{parameters[-1 - path.count('.base_layer')]}"
        else:
            target = f"{owner}.weight"
        name, scale = self._name(target), adapter.scale(owner)
        self._changes[name].append(self._low_rank(name, keys, adapter.rank(owner), scale))
        self._apart.add(name)
        if "bias" in keys:
            self._changes[self._name(f"{owner}.bias")].append(
                lambda bias: (bias + scale * adapter.tensor(keys["bias"]).float()).to(bias)
            )

    def _targeted_parameters(self, owner: str) -> list[str]:
        """Those of this module that `target_parameters` names."""
        targets = tuple(f".{name}" for name in self._adapter.options.get("target_parameters") or ())
        paths = {f"{owner}.{target.rpartition('.')[2]}" for target in targets}
        names = {self._find(path) for path in paths if f".{path}".endswith(targets)}
        return [name.rpartition(".")[2] for name in self._state if name in names]

    def _low_rank(self, name: str, keys: dict[str, str], rank: int, scale: float) -> Change:
        adapter, shape = self._adapter, self._empty(name).shape
        holder = (
            self._module.get_submodule(name.rpartition(".")[0]) if name in self._state else None
        )
        a, b = adapter.shape(keys["A"]), adapter.shape(keys["B"])
        fused = len(shape) == 3 and len(a) == 2
        if fused:  # peft's releases differ in which side is the input, so the shapes decide
            square = shape[1] == shape[2]
            transposed = getattr(holder, "is_transposed", False) if square else b[0] == shape[2]
            rank, sides = rank * shape[0], (shape[1], shape[2])
        else:
            transposed = isinstance(holder, Conv1D | nn.Embedding)
            sides = (shape[0], math.prod(shape[1:]))
        outputs, inputs = sides[::-1] if transposed else sides
        if (a[0], math.prod(a[1:]), b[0], math.prod(b[1:])) != (rank, inputs, outputs, rank):
            raise adapter.refusal(
                f"its factors of shapes {b} and {a} do not make a rank-{rank} update of {name}, "
                f"which has shape {tuple(shape)}"
            )

        def change(weight: Tensor) -> Tensor:
            factors = {role: adapter.tensor(key) for role, key in keys.items()}
            weight = weight.mT if transposed else weight
            if fused:
                weight = add_to_experts(weight, factors["A"], factors["B"], scale)
            else:
                magnitude = factors.get("magnitude")
                weight = add_low_rank(weight, factors["A"], factors["B"], scale, magnitude)
            return weight.mT if transposed else weight

        return change

    def _untie(self) -> None:
        """A table that was trained apart from its twin stays apart, and each is stored."""
        self._untied: set[str] = set()
        if not self._adapter.options.get("ensure_weight_tying"):
            twins = (self._names(name) for name in self._apart)
            self._untied = {name for names in twins if len(names) > 1 for name in names}

    def _with_changes(self) -> Checkpoint:
        changed = dict.fromkeys([*self._saved, *self._changes, *sorted(self._untied)])
        experts = [key for key in changed if key not in self._state]

        def load(keys: Sequence[str]) -> dict[str, Tensor]:
            tensors = self._base.load(keys)
            for key in tensors.keys() & experts:
                tensors[key] = self._merged(key, tensors[key])
            return tensors

        checkpoint = replace(self.described, reader=load)
        shards = ShardReader(checkpoint, self._module)

        def read(name: str) -> Tensor:
            base_name = None if name in self._saved else self._base_name(name)
            return self._merged(name, shards.read(base_name) if base_name else None)

        groups, own_keys, replaced = {}, {}, set[str]()
        for name in (name for name in changed if name in self._state):
            replaced.update(shards.keys(name))
            if name not in self._untied and name != self._names(name)[0]:
                continue  # it stays tied
            names = shards.made_with(name) if shards.is_converted(name) else [name]
            groups[names[0]] = {other: self._empty(other) for other in names}
            if name in shards.empty and not shards.is_converted(name):
                own_keys[name] = shards.keys(name)[0]
        kept = {key: stored for key, stored in checkpoint.tensors.items() if key not in replaced}
        checkpoint = replace(checkpoint, tensors=kept)
        return with_parameters(checkpoint, self._module, groups.values(), read, own_keys)

    def _merged(self, name: str, tensor: Tensor | None) -> Tensor:
        if name in self._saved:
            tensor = self._adapter.tensor(self._saved[name]).to(self._empty(name).dtype)
        assert tensor is not None
        for change in self._changes.get(name, ()):
            tensor = change(tensor)
        return tensor.contiguous()

    def _write_config(self) -> None:
        """The adapter may bring a larger vocabulary, other labels or a head of its own."""
        settings, module = self._settings, self._module
        text = settings.get("text_config") or settings
        settings["architectures"] = [type(module).__name__]
        # T5 and its kin scale their logits by this key. Storing two values unties them anyway.
        if self._untied and not module.config.is_encoder_decoder:
            settings["tie_word_embeddings"] = text["tie_word_embeddings"] = False
        for name in self._resized():
            rows = len(self._empty(name))
            if len(self._state[name]) == getattr(module.config.get_text_config(), "vocab_size", 0):
                text["vocab_size"] = rows
                self._drop_outgrown_vocabulary()
            elif len(self._state[name]) == module.config.num_labels:
                settings["id2label"] = {str(label): f"LABEL_{label}" for label in range(rows)}
                settings.pop("label2id", None)
                settings.pop("num_labels", None)
        if self.task == "text-classification" and text.get("pad_token_id") is None:
            text["pad_token_id"] = load_tokenizer(self.described).pad_token_id
        write_json(self.described.folder / "config.json", settings)

    def _resized(self) -> Iterable[str]:
        saved = (name for name in self._saved if name in self._state)
        return [name for name in saved if self._empty(name).shape != self._state[name].shape]

    def _drop_outgrown_vocabulary(self) -> None:
        """Converters prefer the base's tokenizer.model, which lacks the adapter's new tokens."""
        own = self._adapter.files.folder
        if (own / "tokenizer.json").exists() and not (own / "tokenizer.model").exists():
            (self.described.folder / "tokenizer.model").unlink(missing_ok=True)
