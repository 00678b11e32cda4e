"""Hugging Face models of any task, their tokenizers and image processors."""

from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from pipeline.console import silenced
from pipeline.errors import UserError, gist
from pipeline.files import read_json
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.module import ModuleSource

_CLASSES = {
    "causal-lm": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}
_ENDINGS = {
    "ForSequenceClassification": "text-classification",
    "ForImageClassification": "image-classification",
    "ForConditionalGeneration": "seq2seq",
}


def declared_task(checkpoint: Checkpoint) -> str:
    """By the class that saved the model."""
    try:
        name = str(read_json(checkpoint.folder / "config.json")["architectures"][0])
    except (UserError, LookupError, TypeError):
        name = ""
    return next((task for end, task in _ENDINGS.items() if name.endswith(end)), "causal-lm")


def load_whole(checkpoint: Checkpoint, task: str) -> ModuleSource:
    if "quantization_config" in read_json(checkpoint.folder / "config.json"):
        raise UserError(f"{checkpoint.name} is already quantized. Start from the original model.")
    options = {"trust_remote_code": False, "use_safetensors": True, "output_loading_info": True}
    try:
        with silenced(), torch.random.fork_rng(devices=[]):
            loader = getattr(transformers, _CLASSES[task])
            model, report = loader.from_pretrained(checkpoint.folder, **options)
    except Exception as error:  # config validation raises types of its own
        raise UserError(
            f"transformers cannot build {checkpoint.name} for {task} without remote code "
            f"({gist(error)}). Check model.task, or use `pipeline.compress` in Python."
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"The weights of {checkpoint.name} lack {missing[0]}. Check model.task.")
    return ModuleSource(model, "classification" if "-class" in task else task, checkpoint)


def empty_model(config: Any, architecture: str | None, origin: object) -> Any:
    """A transformers model with its buffers and no weights. Only stock classes are built."""
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            if architecture is None:
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=torch.float32, trust_remote_code=False
                )
            else:
                model = getattr(transformers, architecture)._from_config(
                    config, dtype=torch.float32
                )
    except Exception as error:
        raise UserError(
            f"transformers cannot build the model in {origin} ({gist(error)}). Build it yourself, "
            "and pass it as `model=`."
        ) from None
    model.tie_weights()
    return model


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    remedy = "Save the model's tokenizer into its folder."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(
            f"Cannot load the tokenizer of {checkpoint.name} ({gist(error)}). {remedy}"
        ) from None
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # built from no files at all
        raise UserError(f"{checkpoint.name} has no tokenizer files. {remedy}")
    return tokenizer


def load_image_processor(checkpoint: Checkpoint) -> Any:
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(
            checkpoint.folder, backend="pil", trust_remote_code=False
        )
    except Exception as error:
        raise UserError(
            f"Cannot load the image processor of {checkpoint.name} ({gist(error)}). Save its "
            "preprocessor_config.json into its folder."
        ) from None
