"""An export as an MLflow model. MLflow loads it through this module, so nothing is pickled."""

import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from pipeline import __version__
from pipeline.data.prompts import asking
from pipeline.models.batches import values_of
from pipeline.models.checkpoint import Checkpoint, load_image_processor, load_tokenizer
from pipeline.models.sentence_files import read_sentences
from pipeline.models.sentences import PROMPT_LENGTH, Normalize, Sentences, SentenceTokenizer
from pipeline.models.tasks import Embedding, Task, task_named
from pipeline.report.findings import Findings
from pipeline.runtime.loading import load
from pipeline.support.errors import UserError
from pipeline.support.files import check_format, read_json, write_json
from pipeline.support.kinds import Pairs
from pipeline.targets.onnx.reader import OnnxSession, find_graph
from pipeline.targets.publishing import remove_local_names

FORMAT, VERSION = "bitbudget-pyfunc", 2
_SETTINGS, _TOKENIZER = "bitbudget.json", "tokenizer"
_NEW_TOKENS = 128
# MLflow drops the columns that a signature lacks, and only a named one may be left out. So a model
# that takes a text or a pair names its columns, also with the numbers that a plain list's get.
_TEXT_OR_PAIR = (0, 1, "text", "text_pair")


def save(findings: Findings, path: Path) -> None:
    import mlflow.pyfunc

    export = findings.export
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        data = Path(scratch, "export")
        (data / _TOKENIZER).mkdir(parents=True)
        for source in (*export.files, *export.reports):
            copy = shutil.copytree if source.is_dir() else shutil.copyfile
            copy(source, data / source.name)
        export.checkpoint.copy_companions(data / _TOKENIZER)
        write_json(data / _TOKENIZER / "config.json", export.checkpoint.settings)
        remove_local_names(data / _TOKENIZER)
        write_json(data / "metrics.json", findings.metrics)
        settings = {"format": FORMAT, "version": VERSION, "task": export.task.name}
        write_json(
            data / _SETTINGS,
            settings | {"file": export.files[0].name, "embeds": export.task.embeds},
        )
        extra = "[onnx]" if find_graph(export.files[0]) else ""
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=__name__,
            data_path=str(data),
            signature=_signature(export.task, data),
            pip_requirements=[f"bitbudget{extra}=={__version__}"],
            metadata={key: findings.metrics[key] for key in ("bytes", "bits", "kl")},
        )


def _signature(task: Task, folder: Path) -> Any:
    """An encoder is run on one example, for the shape of its result."""
    from mlflow.models import ModelSignature, infer_signature
    from mlflow.types import ColSpec, Schema, TensorSpec

    if task.writes_text:
        return infer_signature(["A prompt"], ["An answer"], {"max_new_tokens": _NEW_TOKENS})
    served = Served(folder)
    example: Any = [["A query", "A passage"]] if task.ranks else ["A text"]
    if task.data.is_images:
        processor = load_image_processor(served.companions)
        example = processor(Image.new("RGB", (224, 224)), return_tensors="pt").pixel_values.numpy()
        inputs = [TensorSpec(example.dtype, (-1, example.shape[1], -1, -1))]
    elif task.data.pairs is Pairs.OPTIONAL:
        inputs = [ColSpec("string", name, required=False) for name in _TEXT_OR_PAIR]
    else:
        inputs = [ColSpec("string")] * (2 if task.ranks else 1)
    result = served.predict(example)
    output = TensorSpec(result.dtype, (-1,) * (result.ndim - 1) + result.shape[-1:])
    signature = ModelSignature(Schema(inputs), Schema([output]))
    if isinstance(task, Embedding):
        params = {"prompt_name": task.sentences.default_prompt, "prompt": ""}
        signature.params = infer_signature(params=params).params
    return signature


class Served:
    """Takes texts, pairs of texts in two columns, or an array of pixel values."""

    def __init__(self, folder: Path) -> None:
        check_format(settings := read_json(folder / _SETTINGS), FORMAT, VERSION, folder / _SETTINGS)
        self.companions = Checkpoint("the logged model", folder / _TOKENIZER, None, (), {})
        self._task = _task(settings, self.companions)
        export = folder / settings["file"]
        self._model: Any = OnnxSession(graph) if (graph := find_graph(export)) else load(export)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self.companions)
        if not isinstance(self._task, Embedding):
            return tokenizer
        positions = self.companions.settings.get("max_position_embeddings")
        return SentenceTokenizer(tokenizer, self._task.sentences, positions)

    @torch.no_grad()
    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """A language model's answers, an embedding model's vectors, or any other's logits."""
        if isinstance(model_input, np.ndarray) and model_input.ndim == 4:
            return values_of(self._model(pixel_values=torch.tensor(model_input).float())).numpy()
        frame = pd.DataFrame([model_input] if isinstance(model_input, str) else model_input)
        columns = [frame[name].astype(str).tolist() for name in frame.columns[:2]]
        if not columns:
            raise UserError("Give a list of texts or of pairs, or the columns text and text_pair.")
        params = params or {}
        if self._task.writes_text:
            count = params.get("max_new_tokens", _NEW_TOKENS)
            return [self._answer(text, count) for text in columns[0]]
        if isinstance(self._task, Embedding):
            return self._embed(self._task.sentences, columns[0], params).numpy()
        inputs = self._tokenizer(*columns, padding=True, truncation=True, return_tensors="pt")
        return values_of(self._model(**inputs)).numpy()

    def _embed(
        self, sentences: Sentences, texts: list[str], params: dict[str, Any]
    ) -> torch.Tensor:
        prompts = {"": "", "query": "", "document": "", **sentences.prompts}
        if (name := params.get("prompt_name", sentences.default_prompt)) not in prompts:
            raise UserError(f"The model has no prompt {name!r}. Use one of {list(prompts)}.")
        batch = self._tokenizer.batch(texts, params.get("prompt") or prompts[name])
        inputs = {key: value for key, value in batch.items() if key != PROMPT_LENGTH}
        return sentences.embed(values_of(self._model(**inputs)), batch)

    def _answer(self, text: str, count: int) -> str:
        tokenizer = self._tokenizer
        ids = asking(tokenizer, text) if tokenizer.chat_template else tokenizer(text).input_ids
        written = self._model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
        start = len(ids) if self._task.continues_text else 0
        return tokenizer.decode(written[0, start:], skip_special_tokens=True)


def _task(settings: dict[str, Any], companions: Checkpoint) -> Task:
    if settings.get("embeds") and (sentences := read_sentences(companions)):
        return Embedding(sentences)
    task = task_named(settings["task"])
    if isinstance(task, Embedding) and settings["version"] == 1:
        # Users hold indexes of its vectors, which were pooled, normalized and nothing else.
        return Embedding(replace(task.sentences, modules=(Normalize(),)))
    return task


def _load_pyfunc(data_path: str) -> Served:
    return Served(Path(data_path))
