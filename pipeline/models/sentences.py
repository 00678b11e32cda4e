"""How an encoder is used for sentence embeddings, as its sentence-transformers files say."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import UserError, parsing
from pipeline.files import read_json

MODULES = "modules.json"
POOLINGS = ("mean", "cls", "max", "lasttoken")
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Sentences:
    pooling: str = "mean"
    prompts: list[str] = field(default_factory=list)  # each is put before some texts
    notes: list[str] = field(default_factory=list)


def read_sentences(folder: Path) -> Sentences | None:
    """None for a model with no pooling module. Normalizing changes no cosine, so it is not read."""
    if not (folder / MODULES).is_file():
        return None
    with parsing(folder / MODULES, "Download the model again."):
        modules = {m["type"].rpartition(".")[2]: m["path"] for m in read_json(folder / MODULES)}
        if "Pooling" not in modules:
            return None
        settings = read_json(folder / modules["Pooling"] / "config.json")
        flagged = [mode for key, mode in _OLD_POOLING_KEYS.items() if settings.get(key)]
        chosen = settings.get("pooling_mode") or flagged or "mean"
        pooling = chosen if isinstance(chosen, str) else "+".join(chosen)
        general = folder / "config_sentence_transformers.json"
        prompts = (read_json(general).get("prompts") or {}) if general.exists() else {}
        prompts = list(dict.fromkeys(prompts.values()))
    pooling = pooling.removesuffix("_sqrt_len_tokens")  # the same direction
    if pooling not in POOLINGS:
        raise UserError(
            f"The model pools its tokens by {pooling}, and only {', '.join(POOLINGS)} are known. "
            "Set model.task=regression to keep each token's state instead."
        )
    notes = []
    if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
        notes.append(
            f"These modules are copied as they are, and the cosine is measured before them: "
            f"{', '.join(others)}."
        )
    if any(prompts) and not settings.get("include_prompt", True):
        notes.append("The model leaves a prompt's tokens out of its pooling, and we count them.")
    return Sentences(pooling, prompts, notes)
