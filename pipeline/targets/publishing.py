"""What a model's own files say of the machine that made them, which an export must not repeat."""

import re
from pathlib import Path
from typing import Any

from pipeline.support.console import log
from pipeline.support.files import read_json, write_json

# Anywhere in a text: /home/me/x, ~/x, ../x, C:\x, \\server\x or file://, but no web address.
_PATH = re.compile(r"(?<![\w:/.<])(/[^\s/]+/|~[/\\]|\.\.?[/\\]\w|[A-Za-z]:[/\\]|\\\\\w|file://)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/.+\.gguf)?)?")
_NAMES_A_PLACE = re.compile(r"_?name_or_path|.*(?<!name_or)_(path|file|dir|folder)")
# These hold the model's own text, in which "/person/artist" is a label and "/*" a token.
_MODEL_TEXT = re.compile(r"label|token(?!izer)|template|prompt|prefix|vocab_list|pattern")
_SENTENCEPIECE_FILES = ("tokenizer.model*", "*piece*.model")


def holds_path(text: str) -> bool:
    return bool(_PATH.search(text))


def is_hub_name(name: str) -> bool:
    """A relative path can look like one, so it must not exist here."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def public_name(model: str) -> str:
    """The hub's name for the model, or else that of its own folder or file."""
    return model if is_hub_name(model) else Path(model).resolve().name


def public_settings(settings: Any) -> Any:
    """A config without the entries, at any depth, that name a place on disk."""
    if isinstance(settings, list):
        return list(map(public_settings, settings))
    if not isinstance(settings, dict):
        return settings
    public = {}
    for key, value in settings.items():
        texts = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]
        if any(texts) and _NAMES_A_PLACE.fullmatch(key):
            continue
        if _MODEL_TEXT.search(key):
            public[key] = value
        elif not any(map(holds_path, (key, *texts))):
            public[key] = public_settings(value)
    return public


def remove_local_names(folder: Path) -> None:
    """From the configs and tokenizers that were copied into an export. Clean files stay as is."""
    changed = [path for path in sorted(folder.rglob("*config*.json")) if _clean_config(path)]
    tokenizers = {path for pattern in _SENTENCEPIECE_FILES for path in folder.glob(pattern)}
    changed += filter(_clean_sentencepiece, sorted(tokenizers))
    if changed:
        names = ", ".join(path.relative_to(folder).as_posix() for path in changed)
        log.info(f"quantize: local paths are left out of the export's {names}")


def _clean_config(path: Path) -> bool:
    settings = read_json(path)
    if changed := (public := public_settings(settings)) != settings:
        write_json(path, public)
    return changed


def _clean_sentencepiece(path: Path) -> bool:
    """Its trainer records the files that it read and wrote, and may keep sentences from them."""
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2  # which makes its classes as it is imported
    try:
        whole = messages.ModelProto.FromString(path.read_bytes())
    except Exception:  # protobuf's own type: tiktoken's files have the same name
        return False
    # The sentences are in self_test_data, which later releases keep as a field with no name.
    parts = {f.name: part for f, part in whole.ListFields() if f.name != "self_test_data"}
    model = messages.ModelProto(**parts)
    for field, _ in model.trainer_spec.ListFields():
        if field.name in ("input", "model_prefix", "seed_sentencepieces_file"):
            model.trainer_spec.ClearField(field.name)
    for spec in (model.normalizer_spec, model.denormalizer_spec):
        if spec.normalization_rule_tsv:
            spec.ClearField("normalization_rule_tsv")
    if changed := model.ByteSize() != whole.ByteSize():
        path.write_bytes(model.SerializeToString())
    return changed
