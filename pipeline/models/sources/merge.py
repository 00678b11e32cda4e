"""A base checkpoint with a LoRA adapter merged into each tensor as it is loaded.

The result computes what peft's model does with the adapter switched on.
"""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from pipeline.models.checkpoint import Checkpoint, load_tokenizer, temporary_folder
from pipeline.models.sources.computed import with_parameters
from pipeline.models.sources.lora import Adapter
from pipeline.models.sources.low_rank import FACTORS, Update, is_targeted
from pipeline.models.tasks import CLASSIFIERS
from pipeline.models.weights import ShardReader
from pipeline.support.errors import parsing
from pipeline.support.files import write_json
from pipeline.support.tensorfiles import TYPES

Change = Callable[[Tensor], Tensor]
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


class Merge:
    """`described` has the config from which to build the module that `as_floats` needs."""

    def __init__(self, base: Checkpoint) -> None:
        assert base.adapter
        self._base, self._adapter = base, Adapter(base.adapter)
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
        if self._adapter.options.get("task_type") == "QUESTION_ANS":
            return MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES.get(self._settings["model_type"])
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
            for path, key in self._adapter.tokens.items():
                self._collect_tokens(_WRAPPERS.sub("", path), key)
            for path, keys in self._adapter.updates.items():
                self._collect_update(path, keys)
        twins = (self._names(name) for name in self._apart)  # each of which is then stored
        self._untied = {name for names in twins if len(names) > 1 for name in names}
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
        if not self._adapter.options.get("ensure_weight_tying"):
            self._apart |= copies.keys()

    def _collect_tokens(self, path: str, key: str) -> None:
        adapter, rows = self._adapter, torch.tensor(self._adapter.token_rows(path))
        for name in self._names(self._name(f"{path}.weight")):
            self._changes[name].append(lambda w: w.index_copy(0, rows, adapter.tensor(key).to(w)))

    def _collect_update(self, path: str, keys: dict[str, str]) -> None:
        adapter, (layer, name) = self._adapter, self._target(path)
        owner = name.rpartition(".")[0]
        tied = adapter.options.get("ensure_weight_tying") and len(self._names(name)) > 1
        is_parameter = layer != _WRAPPERS.sub("", path)
        if not (is_parameter or tied or is_targeted(adapter, layer, owner)):
            raise adapter.refusal(f"it has tensors for {layer}, which its config does not target")
        module = self._module.get_submodule(owner) if name in self._state else None
        inputs_first = self._inputs_first(path, module)
        update = Update(adapter, layer, keys, None if is_parameter else module, inputs_first)
        scale = update.check(self._empty(name))
        self._changes[name].append(update)
        if not (tied and adapter.ties_updates):
            self._apart.add(name)
        if bias_key := keys.get("lora_B.bias"):
            self._changes[self._name(f"{layer}.bias")].append(
                lambda bias: (bias + scale * adapter.tensor(bias_key).float()).to(bias)
            )

    def _target(self, path: str) -> tuple[str, str]:
        """What peft calls the module or parameter at `path`, and our name for its weight."""
        owner = _WRAPPERS.sub("", path)
        if parameters := self._targeted_parameters(owner):
            # peft wraps the module once for each parameter, the first one innermost.
            parameter = f"{owner}.{parameters[-1 - path.count('.base_layer')]}"
            return parameter, self._name(parameter)
        return owner, self._name(f"{owner}.weight")

    def _targeted_parameters(self, owner: str) -> list[str]:
        """Those of this module that `target_parameters` names."""
        targets = tuple(f".{name}" for name in self._adapter.options.get("target_parameters") or ())
        paths = {f"{owner}.{target.rpartition('.')[2]}" for target in targets}
        names = {self._find(path) for path in paths if f".{path}".endswith(targets)}
        return [name.rpartition(".")[2] for name in self._state if name in names]

    def _inputs_first(self, path: str, module: Any) -> bool:
        """Whether the adapter takes the weight's matrices for [in, out]."""
        layer, name = self._target(path)
        owner = _WRAPPERS.sub("", path)
        if layer == owner:
            return isinstance(module, Conv1D)
        if self._empty(name).dim() != 3:
            return False
        # peft takes all of a module's fused experts alike, and any that are not square show how.
        for depth in range(len(self._targeted_parameters(owner))):
            sibling = owner + ".base_layer" * depth
            shape = self._empty(self._target(sibling)[1]).shape
            if len(shape) == 3 and shape[1] != shape[2]:
                b = self._adapter.updates[sibling][FACTORS[1]]
                return self._adapter.shape(b)[0] == shape[2]
        return self._adapter.experts_inputs_first(getattr(module, "is_transposed", False))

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
        if self._adapter.task in CLASSIFIERS and text.get("pad_token_id") is None:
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
