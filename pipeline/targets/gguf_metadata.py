"""A GGUF's `general.*` keys: how the model is to be sampled, and where it comes from."""

import re
from pathlib import Path
from typing import Any

import gguf
import yaml

from pipeline.errors import parsing
from pipeline.files import read_json
from pipeline.models.checkpoint import Checkpoint

# llama.cpp's own order, except that temperature comes before the cuts, as in transformers.
_SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# The settings that a GGUF carries, and those that leave the choice of tokens alone.
_ACCOUNTED_FOR = re.compile(
    r"do_sample|temperature|top_k|top_p|min_p|repetition_penalty|(bos|eos|pad)_token_id|"
    r"max_length|max_new_tokens|transformers_version|_.*|.*cache.*|output_.*|return_.*"
)
# The value at which another setting does nothing, where that is not 0.
_NEUTRAL = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["typical_p", "length_penalty", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], None),
}
_PUBLIC = re.compile(r"https?://\S+|\w[\w.-]*(/\w[\w.-]*)?")  # an address or a hub name: no path


def read_metadata(
    checkpoint: Checkpoint, parameters: int, context: int
) -> tuple[gguf.Metadata, list[str]]:
    """The metadata, and notes on what it leaves out. An empty string in it is not written."""
    metadata = gguf.Metadata(name="", size_label=gguf.size_label(parameters, 0, 0, 0))
    notes = _read_card(metadata, checkpoint.folder)
    notes += _read_sampling(metadata, checkpoint.folder, context)
    name, renamed = re.subn(r"(?i)(phi)-?3", r"\1_3", Path(checkpoint.name).name)
    if renamed:
        metadata.name = name
        notes.append(f"The file names the model {name}, or llama.cpp would tokenize it as Phi-3.")
    return metadata, notes


def licence(folder: Path) -> dict[str, Any]:
    """As the front matter of the model's card gives it."""
    _read_card(metadata := gguf.Metadata(), folder)
    keys = ("license", "license_name", "license_link")
    return {key: value.split(",")[0] for key in keys if (value := getattr(metadata, key))}


def _read_card(metadata: gguf.Metadata, folder: Path) -> list[str]:
    try:
        card = gguf.Metadata.load_model_card(folder)
    except (yaml.YAMLError, ValueError, OSError, RecursionError):
        return ["README.md is not UTF-8 with valid YAML, so the file has no licence or base model."]
    metadata.license = ",".join(_strings(card.get("license")))
    metadata.license_name = ",".join(_strings(card.get("license_name")))
    metadata.license_link = ",".join(filter(_PUBLIC.fullmatch, _strings(card.get("license_link"))))
    if bases := list(filter(_PUBLIC.fullmatch, _strings(card.get("base_model")))):
        gguf.Metadata.apply_metadata_heuristic(metadata, {"base_model": bases})
    return []


def _strings(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str)]


def _read_sampling(metadata: gguf.Metadata, folder: Path, context: int) -> list[str]:
    path = folder / "generation_config.json"
    if not path.exists():
        return []
    with parsing(path, "Mend it or delete it."):
        settings = {key: value for key, value in read_json(path).items() if value is not None}
        if settings.get("do_sample"):
            settings = _TRANSFORMERS_DEFAULTS | settings
        elif "do_sample" in settings:
            settings["temperature"] = 0.0
        if "temperature" in settings:
            metadata.sampling_temp = float(settings["temperature"])
            metadata.sampling_sequence = _SAMPLERS
        if "top_k" in settings:
            metadata.sampling_top_k = min(int(settings["top_k"]), 2**31 - 1)
        if "top_p" in settings:
            metadata.sampling_top_p = float(settings["top_p"])
        if "min_p" in settings:
            metadata.sampling_min_p = float(settings["min_p"])
        if "repetition_penalty" in settings:
            metadata.sampling_penalty_repeat = float(settings["repetition_penalty"])
            metadata.sampling_penalty_last_n = context
    others = [key for key in settings if not _ACCOUNTED_FOR.fullmatch(key)]
    lost = [key for key in others if settings[key] != _NEUTRAL.get(key, 0)]
    return [f"GGUF has no place for {', '.join(lost)} of generation_config.json."] if lost else []
