"""From a Hugging Face checkpoint to a Model. Only transformers' own classes are built."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn

from pipeline.models.checkpoint import Checkpoint
from pipeline.models.folders import ADAPTER_CONFIG
from pipeline.models.layers import Layer, find_layers
from pipeline.models.model import Model, state_of, with_tensors
from pipeline.models.sentence_files import read_sentences
from pipeline.models.sentences import Sentences, SentenceTokenizer
from pipeline.models.sources.lora import Adapter
from pipeline.models.sources.merge import Merge
from pipeline.models.sources.pickles import unpickled
from pipeline.models.sources.quantized import dequantized
from pipeline.models.tasks import CLASSIFIERS, Embedding, task_named, task_of
from pipeline.models.weights import ShardReader
from pipeline.support.console import megabytes
from pipeline.support.errors import UserError, gist
from pipeline.support.files import file_digest
from pipeline.support.notes import caveat


def open_checkpoint(
    checkpoint: Checkpoint, asked: str = "auto", sha256: Callable[[Path], str] = file_digest
) -> Model:
    """`asked` is a task's name, or one of `CLASSIFIERS`."""
    by_adapter = False
    if asked == "auto" and checkpoint.adapter:
        asked, by_adapter = Adapter(checkpoint.adapter).task, True
    sentences = _sentences(checkpoint, asked)
    asked = Embedding.name if sentences else asked
    checkpoint = _as_floats(checkpoint, asked)
    module = _skeleton(checkpoint, asked)
    if sentences:
        task = Embedding(sentences).for_model(module)
    else:
        task = task_of(module, "auto" if asked in CLASSIFIERS else asked)
    if task.embeds and not any("pooler." in key for key in checkpoint.tensors):
        module.pooler = None  # the bare encoder has a place for one, which no embedding uses
    shards = ShardReader(checkpoint, module)
    shards.untie_different_tables()
    state, keys = module.state_dict(keep_vars=True), dict[int, str]()
    for name in shards.empty:  # a tied tensor may be stored under any of its names
        keys.setdefault(id(state[name]), name)
    stored = {name: keys[id(t)] for name, t in state.items() if id(t) in keys}
    for name, tensor in state_of(module).items():
        if name not in stored and isinstance(tensor, nn.Parameter):
            raise UserError(
                f"The weights of {checkpoint.name} lack {name}, which {type(module).__name__} "
                "needs. Use a complete checkpoint, and leave model.task to `auto`."
            )
        if name in stored and (shape := shards.empty[stored[name]].shape) != tensor.shape:
            raise UserError(
                f"{name} has shape {tuple(shape)}, but config.json asks for "
                f"{tuple(tensor.shape)}. Use the config that belongs to these weights."
            )

    def read(name: str) -> Tensor:
        """A buffer that the checkpoint lacks keeps the value that its class gives it."""
        return shards.read(stored[name]) if name in stored else state[name]

    skeleton = with_tensors(module, {name: shards.empty[key] for name, key in stored.items()})
    layers = list(find_layers(skeleton))
    if task.continues_text:
        layers = [layer for layer in layers if not _holds_positions(layer)]
    model = Model(skeleton, layers, read, task, checkpoint, sha256)
    model.size_bytes, model.unloaded = checkpoint.size_bytes, shards.unused
    model.notes += checkpoint.notes
    if sentences:
        _follow(model, sentences)
    elif by_adapter and task.embeds:
        model.notes.append(
            caveat(
                "The adapter does not say how its tokens are pooled, so their mean is measured. "
                "For another way, set model.task=embedding-cls, -max or -lasttoken."
            )
        )
    for place in checkpoint.places:
        for config in sorted(place.glob(f"*/{ADAPTER_CONFIG}")):
            if config not in checkpoint.shards:
                subfolder = config.parent.name
                model.notes.append(
                    caveat(f"The adapter in the subfolder {subfolder} is not applied.")
                )
    return model


def _sentences(checkpoint: Checkpoint, asked: str) -> Sentences | None:
    """What the model's own files say, if it is opened for its embeddings."""
    if asked != "auto" and not task_named(asked).embeds:
        return None
    sentences = read_sentences(checkpoint)
    if sentences and asked not in ("auto", Embedding.name, Embedding(sentences).name):
        raise UserError(
            f"The files of {checkpoint.name} pool by {' and '.join(sentences.poolings)}, and an "
            "export keeps them. Leave model.task to `auto`."
        )
    return sentences


def _follow(model: Model, sentences: Sentences) -> None:
    """Have the data read as the model's users would give it."""
    positions = getattr(model.config, "max_position_embeddings", None)
    model.tokenizer = SentenceTokenizer(model.tokenizer, sentences, positions)
    model.prompts = list(dict.fromkeys(sentences.prompts.values()))
    if weighted := [module for module in sentences.modules if module.state_dict()]:
        size = sum(x.nbytes for module in weighted for x in module.state_dict().values())
        model.notes.append(
            caveat(
                f"The modules after the pooling ({', '.join(type(x).__name__ for x in weighted)}) "
                f"are measured and kept unquantized, in their own files. Their {megabytes(size)} "
                "in float32 are not counted in the size."
            )
        )


def _as_floats(checkpoint: Checkpoint, task: str) -> Checkpoint:
    """Whatever the source is, a checkpoint that lists and loads ordinary float tensors."""
    if checkpoint.gguf:  # only then, since it imports much of transformers' inner workings
        from pipeline.models.sources.float_gguf import GgufSource

        file = GgufSource(checkpoint)
        return file.as_floats(_skeleton(file.described, task))
    config = _config(checkpoint)
    checkpoint = dequantized(unpickled(checkpoint), config)
    if checkpoint.adapter:
        merge = Merge(checkpoint)
        return merge.as_floats(_skeleton(merge.described, task))
    return checkpoint


def _holds_positions(layer: Layer) -> bool:
    """The runtimes of language models want a table of positions in floating point."""
    return layer.lookup and bool(re.search(r"pos|wpe", layer.name.rpartition(".")[2]))


def _config(checkpoint: Checkpoint) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # config validation raises types of its own
        raise UserError(
            f"transformers cannot read the config of {checkpoint.name} without remote code "
            f"({gist(error)}). Mend it, or load the model yourself and call `pipeline.compress`."
        ) from None


def _skeleton(checkpoint: Checkpoint, task: str) -> Any:
    config = _config(checkpoint)
    for section in (config, config.get_text_config(decoder=True)):
        vars(section).pop("quantization_config", None)  # its weights are read as floats
    return empty_model(config, _class_name(config, task, checkpoint.name), checkpoint.name)


def _class_name(config: Any, task: str, origin: str) -> str:
    """The class that saved the model, unless the task asks for another."""
    kind, saved = type(config), str((config.architectures or [""])[0])
    auto_class = None if task == "auto" else CLASSIFIERS.get(task) or task_named(task).auto_class
    if auto_class is None:
        is_encoder = config.is_encoder_decoder or kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_decoder = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
        # A decoder that was saved without its head may still have one, tied to its embedding.
        if hasattr(transformers, saved) and not (is_decoder and saved.endswith("Model")):
            return saved
        return _class_name(config, "causal-lm", origin)
    classes = getattr(transformers, auto_class)
    if classes is transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in classes:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_decoder = config.is_encoder_decoder or saved.endswith("EncoderModel")
    if classes is transformers.MODEL_MAPPING and has_decoder:  # as T5, whose encoder alone embeds
        classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if kind not in classes:
        raise UserError(
            f"transformers has no {task} class for {origin}, a {config.model_type} model. Check "
            "model.task, and `architectures` in its config.json."
        )
    names = [c.__name__ for c in classes[kind]] if isinstance(classes[kind], tuple) else []
    return saved if saved in names else names[0] if names else classes[kind].__name__


def empty_model(config: Any, architecture: str | None, origin: object) -> Any:
    """A transformers model with its buffers and no weights. By default a causal language model."""
    try:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            kind = getattr(transformers, architecture or _class_name(config, "causal-lm", "it"))
            if kind.config_class is not type(config):  # the text half of a larger model
                config = config.get_text_config()
            model = kind._from_config(config, dtype=torch.float32)
    except Exception as error:
        raise UserError(
            f"transformers cannot build the model in {origin} ({gist(error)}). Build it yourself, "
            "and pass it to `pipeline.compress`, or to `pipeline.load` as `model=`."
        ) from None
    model.tie_weights()
    return model
