"""A GGUF's `general.*` keys: how the model is to be sampled, and where it comes from."""

import json
import re
from pathlib import Path

import gguf

from pipeline.models.checkpoint import Checkpoint
from pipeline.support.errors import parsing
from pipeline.support.files import read_json
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import CONFIG_KEY, Records, record, strings_of
from pipeline.targets.lineage import Lineage, lineage_of
from pipeline.targets.publishing import holds_path, public_settings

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
_PHI_3 = re.compile(r"(?i)(phi)-?3")  # in a model's name, this changes how llama.cpp tokenizes
_KEYS = gguf.Keys.General
# The first two are written anew. The others name the data that was trained or calibrated on.
_NOT_COPIED = ("general.license", "general.base_model.", "general.dataset", "quantize.imatrix.")


def read_metadata(
    checkpoint: Checkpoint, parameters: int, context: int
) -> tuple[gguf.Metadata, list[Note]]:
    """The metadata, and notes on what it leaves out. An empty string in it is not written."""
    metadata = gguf.Metadata(name="", size_label=gguf.size_label(parameters, 0, 0, 0))
    notes = read_sampling(metadata, checkpoint.folder, context)
    name, renamed = _PHI_3.subn(r"\1_3", Path(checkpoint.name).name)
    if renamed:
        metadata.name = name
        notes.append(
            caveat(f"The file names the model {name}, or llama.cpp would tokenize it as Phi-3.")
        )
    return metadata, notes


def public_records(records: Records, checkpoint: Checkpoint, template: Lineage) -> Records:
    """With the true licence and base, and nothing of the machine or the data that made the model.

    What a `template` says counts where the model's own card is silent.
    """
    own = lineage_of(checkpoint)
    fallback = Lineage() if checkpoint.adapter else template  # which tells of the base alone
    bases = own.bases or fallback.bases
    public = {
        key: value
        for key, value in records.items()
        if not key.startswith(_NOT_COPIED) and not _names_a_path(key, value)
    }
    if not checkpoint.revision:  # the converter takes it from the folder above a local model's
        public.pop(_KEYS.ORGANIZATION, None)
    if stored := public.get(CONFIG_KEY):
        settings = public_settings(json.loads(stored[len(record("")) :]))
        public[CONFIG_KEY] = record(json.dumps(settings, separators=(",", ":")))
    for key, text in (own.licence or fallback.licence).items():
        public[f"general.{key.replace('_', '.')}"] = record(text)
    if bases:
        public[_KEYS.BASE_MODEL_COUNT] = record(len(bases))
    described = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), {"base_model": bases})
    for number, base in enumerate(described.base_models or []):
        public |= {f"general.base_model.{number}.{k}": record(text) for k, text in base.items()}
    return public


def with_name(records: Records, name: str) -> Records:
    """Without what the converter read from the old name, and with the same tokenizing."""
    old = "".join(strings_of(records.get(_KEYS.NAME, record(""))))
    if not _PHI_3.search(old):
        name = _PHI_3.sub(r"\1_3", name)
    elif not _PHI_3.search(name):
        name += " (Phi-3)"
    derived = (_KEYS.BASENAME, _KEYS.FINETUNE, _KEYS.VERSION)
    return {k: v for k, v in records.items() if k not in derived} | {_KEYS.NAME: record(name)}


def _names_a_path(key: str, value: bytes) -> bool:
    """A tokenizer's tokens and a classifier's labels may look like paths, and are none."""
    if key.startswith(("tokenizer.", "bitbudget.")) or key.endswith("_labels"):
        return False
    return any(map(holds_path, strings_of(value)))


def read_sampling(metadata: gguf.Metadata, folder: Path, context: int) -> list[Note]:
    """Set the source's sampling in `metadata`. Returns notes on what that cannot hold."""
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
    return (
        [caveat(f"GGUF has no place for {', '.join(lost)} of generation_config.json.")]
        if lost
        else []
    )
