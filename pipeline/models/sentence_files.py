"""A model's sentence-transformers files. Whatever in them is not understood is refused."""

import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.sentences import POOLINGS, Dense, LayerNorm, Normalize, Sentences
from pipeline.models.sources.pickles import unpickled
from pipeline.support.errors import UserError, gist, parsing
from pipeline.support.files import read_json
from pipeline.support.tensorfiles import load_tensors

_MODULES = "modules.json"
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
# Older releases have a flag for each of POOLINGS, and join the vectors in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Settings that are understood only if they are empty, or have these values.
_PLAIN_ENCODER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **dict.fromkeys(("query_length", "document_length", "query_expansion", "processing_kwargs")),
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args")),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs")),
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def read_sentences(checkpoint: Checkpoint) -> Sentences | None:
    """None for a model that has no module besides its transformer.

    It reads a copy of the files that an export gets, so what is measured is also kept.
    """
    if not any(file.name == _MODULES for file in checkpoint.companions):
        return None
    with tempfile.TemporaryDirectory(prefix="bitbudget-") as folder:
        checkpoint.copy_companions(Path(folder))
        try:
            with parsing(Path(folder, _MODULES), "Download the model again."):
                return _Files(Path(folder)).sentences()
        except UserError as error:
            raise UserError(str(error).replace(folder, checkpoint.name)) from None


@dataclass(frozen=True)
class _Files:
    folder: Path

    def sentences(self) -> Sentences | None:
        listed = read_json(self.folder / _MODULES)
        kinds = [self._kind(entry) for entry in listed]
        if kinds == ["Transformer"]:  # as a cross-encoder is saved
            return None
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_AFTER_POOLING):
            self._refuse(
                _MODULES,
                f"the modules {', '.join(kinds)}. Only a Transformer, then Pooling, then any of "
                f"{', '.join(_AFTER_POOLING)} are known",
            )
        paths = [Path(entry["path"]) for entry in listed]
        if paths[0] != Path() or not all(
            len(p.parts) == 1 and p.match("[1-9]_*") for p in paths[1:]
        ):
            raise UserError(
                f"{self.folder / _MODULES} has the paths {', '.join(map(str, paths))}. Load the "
                "model in sentence-transformers and save it again, which names them as usual."
            )
        width, poolings, pools_prompt = self._pooling(paths[1] / "config.json")
        with torch.random.fork_rng(devices=[]):
            modules = tuple(
                self._module(kind, path).eval().requires_grad_(False)
                for kind, path in zip(kinds[2:], paths[2:], strict=True)
                if kind != "Dropout"  # which acts only in training
            )
        settings = self._encoder() | self._general()
        sentences = Sentences(poolings, modules, pools_prompt=pools_prompt, **settings)
        sentences.embed(torch.ones(1, 1, width), {})  # each module must fit the one before it
        return sentences

    def _kind(self, entry: Mapping[str, Any]) -> str:
        """A class from elsewhere keeps its whole name, and so is not taken for the library's."""
        self._check(_MODULES, entry, ("idx", "name", "path", "type"), {"kwargs": None})
        is_stock = entry["type"].startswith("sentence_transformers.")
        return entry["type"].rpartition(".")[2] if is_stock else entry["type"]

    def _encoder(self) -> dict[str, Any]:
        names = sorted(file.name for file in self.folder.glob("sentence_*_config.json"))
        name = "sentence_bert_config.json"
        name = name if name in names or not names else names[0]  # as old releases named it
        known = ("max_seq_length", "do_lower_case", "unpad_inputs")
        settings = self._settings(name, known, _PLAIN_ENCODER)
        return {
            "max_tokens": self._count(name, settings, "max_seq_length"),
            "lower_case": bool(settings.get("do_lower_case")),
        }

    def _general(self) -> dict[str, Any]:
        name = "config_sentence_transformers.json"
        used = ("prompts", "default_prompt_name", "truncate_dim")
        idle = ("__version__", "requirements", "similarity_fn_name")  # they change no vector
        settings = self._settings(name, used + idle, {"model_type": "SentenceTransformer"})
        prompts = {key: text or "" for key, text in (settings.get("prompts") or {}).items()}
        default = settings.get("default_prompt_name") or ""
        if not all(isinstance(text, str) for text in prompts.values()):
            self._refuse(name, "a prompt that is no text")
        if default not in ("", "query", "document", *prompts):
            self._refuse(name, f"default_prompt_name={default!r}, and no such prompt")
        dimensions = self._count(name, settings, "truncate_dim")
        return {"prompts": prompts, "default_prompt": default, "dimensions": dimensions}

    def _pooling(self, name: Path) -> tuple[int, tuple[str, ...], bool]:
        """The width of a token's state, the poolings, and whether they count the prompt."""
        known = ("embedding_dimension", "word_embedding_dimension", "pooling_mode")
        self._require(name)
        settings = self._settings(name, (*known, "include_prompt", *_POOLING_FLAGS))
        flagged = [mode for key, mode in _POOLING_FLAGS.items() if settings.get(key)]
        chosen = settings.get("pooling_mode") or flagged or "mean"
        poolings = (chosen,) if isinstance(chosen, str) else tuple(chosen)
        if not set(poolings) <= set(POOLINGS):
            self._refuse(name, f"pooling_mode={chosen!r}. Only {', '.join(POOLINGS)} are known")
        width = settings.get("embedding_dimension") or settings["word_embedding_dimension"]
        return width, poolings, bool(settings.get("include_prompt", True))

    def _module(self, kind: str, path: Path) -> nn.Module:
        name = path / "config.json"
        if kind == "Normalize":
            self._settings(name, (), _ON_THE_VECTOR)
            return Normalize()
        self._require(name)
        if kind == "LayerNorm":
            module: nn.Module = LayerNorm(self._settings(name, ("dimension",))["dimension"])
        else:
            module = self._dense(name)
        try:
            module.load_state_dict(self._weights(path))
        except RuntimeError as error:
            cause = gist(ValueError(" ".join(str(error).split())))
            raise UserError(
                f"The weights in {self.folder / path} do not fit its config.json ({cause}). "
                "Download the model again."
            ) from None
        return module

    def _dense(self, name: Path) -> Dense:
        known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
        settings = self._settings(name, known, _ON_THE_VECTOR)
        function = settings.get("activation_function", "torch.nn.Tanh")
        package, _, kind = function.rpartition(".")
        is_activation = kind in (*nn.modules.activation.__all__, "Identity")
        if not (f"{package}.".startswith("torch.nn.") and is_activation):
            self._refuse(
                name, f"activation_function={function!r}. Only those of torch.nn are known"
            )
        sizes = settings["in_features"], settings["out_features"]
        bias, residual = settings.get("bias", True), settings.get("use_residual", False)
        return Dense(*sizes, bias, getattr(nn, kind)(), residual)

    def _weights(self, path: Path) -> dict[str, Tensor]:
        safe, pickled = path / "model.safetensors", self.folder / path / "pytorch_model.bin"
        if pickled.is_file() and not (self.folder / safe).is_file():
            stored = unpickled(Checkpoint(str(path), pickled.parent, None, (pickled,), {}))
            return stored.load(list(stored.tensors))
        return load_tensors(self._require(safe))

    def _require(self, name: Path) -> Path:
        if not (self.folder / name).is_file():
            raise UserError(
                f"{self.folder} lacks {name}, which its {_MODULES} needs. Download the model "
                "again, or load it in sentence-transformers and save it."
            )
        return self.folder / name

    def _settings(
        self, name: str | Path, known: Collection[str], only: Mapping[str, Any] = {}
    ) -> dict[str, Any]:
        """Empty if there is no such file."""
        settings = read_json(self.folder / name) if (self.folder / name).is_file() else {}
        self._check(name, settings, known, only)
        return settings

    def _check(
        self,
        name: str | Path,
        settings: Mapping[str, Any],
        known: Collection[str],
        only: Mapping[str, Any],
    ) -> None:
        for key, value in settings.items():
            if not (key in known or (key in only and (not value or value == only[key]))):
                self._refuse(name, f"{key}={str(value)[:200]}, which bitbudget cannot follow")

    def _count(self, name: str, settings: Mapping[str, Any], key: str) -> int | None:
        if (value := settings.get(key)) is not None and not (type(value) is int and value > 0):
            self._refuse(name, f"{key}={value!r}, which is no positive whole number")
        return value

    def _refuse(self, name: str | Path, problem: str) -> NoReturn:
        raise UserError(
            f"{self.folder / name} has {problem}. So the model's embeddings cannot be measured. "
            "Set model.task=regression to keep each token's state close instead."
        )
