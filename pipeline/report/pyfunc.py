"""An export as an MLflow model. MLflow loads it through this module, so nothing is pickled."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoTokenizer

from pipeline import __version__
from pipeline.data.prompts import asking
from pipeline.files import check_format, read_json, write_json
from pipeline.models.tasks import task_named, values_of
from pipeline.report.findings import Findings
from pipeline.runtime.loading import load
from pipeline.targets.onnx_file import GRAPH, OnnxSession

FORMAT, VERSION = "bitbudget-pyfunc", 1
_SETTINGS, _TOKENIZER = "bitbudget.json", "tokenizer"
_NEW_TOKENS = 128


def save(findings: Findings, path: Path) -> None:
    import mlflow.pyfunc
    from mlflow.models import infer_signature

    export, signature = findings.export, None
    if export.task.writes_text:
        signature = infer_signature(["A prompt"], ["An answer"], {"max_new_tokens": _NEW_TOKENS})
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        data = Path(scratch, "export")
        (data / _TOKENIZER).mkdir(parents=True)
        for source in (*export.files, *export.reports):
            copy = shutil.copytree if source.is_dir() else shutil.copyfile
            copy(source, data / source.name)
        export.checkpoint.copy_companions(data / _TOKENIZER)
        write_json(data / _TOKENIZER / "config.json", export.checkpoint.settings)
        write_json(data / "metrics.json", findings.metrics)
        settings = {"format": FORMAT, "version": VERSION, "task": export.task.name}
        write_json(data / _SETTINGS, settings | {"file": export.files[0].name})
        extra = "[onnx]" if findings.config["target"]["name"] == "onnx" else ""
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=__name__,
            data_path=str(data),
            signature=signature,
            pip_requirements=[f"bitbudget{extra}=={__version__}"],
            metadata={key: findings.metrics[key] for key in ("bytes", "bits", "kl")},
        )


class Served:
    """Takes texts, pairs of texts in two columns, or an array of pixel values."""

    def __init__(self, folder: Path) -> None:
        check_format(settings := read_json(folder / _SETTINGS), FORMAT, VERSION, folder / _SETTINGS)
        export, self._task = folder / settings["file"], task_named(settings["task"])
        self._model: Any = (
            OnnxSession(export / GRAPH) if (export / GRAPH).exists() else load(export)
        )
        self._folder = folder

    @torch.no_grad()
    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """A language model's answers, an embedding model's vectors, or any other's logits."""
        if isinstance(model_input, np.ndarray) and model_input.ndim == 4:
            return values_of(self._model(pixel_values=torch.tensor(model_input).float())).numpy()
        tokenizer = AutoTokenizer.from_pretrained(self._folder / _TOKENIZER)
        frame = pd.DataFrame([model_input] if isinstance(model_input, str) else model_input)
        columns = [frame[name].astype(str).tolist() for name in frame.columns[:2]]
        if self._task.writes_text:
            count = (params or {}).get("max_new_tokens", _NEW_TOKENS)
            return [self._answer(tokenizer, text, count) for text in columns[0]]
        inputs = dict(tokenizer(*columns, padding=True, truncation=True, return_tensors="pt"))
        values = values_of(self._model(**inputs))
        if self._task.embeds:
            values = self._task.select(values, inputs, None).values
        return values.numpy()

    def _answer(self, tokenizer: Any, text: str, count: int) -> str:
        ids = asking(tokenizer, text) if tokenizer.chat_template else tokenizer(text).input_ids
        written = self._model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
        start = len(ids) if self._task.continues_text else 0
        return tokenizer.decode(written[0, start:], skip_special_tokens=True)


def _load_pyfunc(data_path: str) -> Served:
    return Served(Path(data_path))
