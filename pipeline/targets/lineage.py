"""A model's licence and what it was made from, as its card and an adapter's card give them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import yaml

from pipeline.models.checkpoint import Checkpoint
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import Container
from pipeline.targets.publishing import holds_path, is_hub_name

_LICENCE_KEYS = ("license", "license_name", "license_link")
_HUB = "https://huggingface.co/"
_ADDRESS = re.compile(r"https?://[^\s@]+")  # with no user name or password


@dataclass(frozen=True)
class Lineage:
    licence: dict[str, str] = field(default_factory=dict)  # under a card's keys
    bases: list[str] = field(default_factory=list)  # names on the hub, or web addresses
    notes: list[Note] = field(default_factory=list)


def lineage_of(checkpoint: Checkpoint) -> Lineage:
    """An adapter's licence goes before its base's, and the base's own parent is not its base."""
    if checkpoint.gguf:
        return recorded_lineage(Container(checkpoint.gguf))
    base = _read_card(checkpoint.folder)
    if not checkpoint.adapter:
        return base
    own = _read_card(checkpoint.adapter.folder)
    beside = [name for name in own.bases if (checkpoint.adapter.folder / name).exists()]
    named = [checkpoint.base] if checkpoint.base else [b for b in own.bases if b not in beside]
    return replace(own if own.licence or own.notes else base, bases=named)


def tuned_name(checkpoint: Checkpoint) -> str | None:
    """For a trainer's `checkpoint-500`, whose own name tells nothing: one after its base."""
    if not re.fullmatch(r"checkpoint-\d+", Path(checkpoint.name).name):
        return None
    base = next(filter(is_hub_name, lineage_of(checkpoint).bases), None)
    return base and f"{base.rpartition('/')[2]}-finetuned"


def recorded_lineage(file: Container) -> Lineage:
    keys = gguf.Keys.General
    recorded = map(file.field, (keys.LICENSE, keys.LICENSE_NAME, keys.LICENSE_LINK))
    addresses = [
        file.field(keys.BASE_MODEL_REPO_URL.format(id=number))
        for number in range(file.field(keys.BASE_MODEL_COUNT) or 0)
    ]
    return _public(recorded, [address.removeprefix(_HUB) for address in _strings(addresses)])


def _read_card(folder: Path) -> Lineage:
    try:
        text = (folder / "README.md").read_text("utf-8-sig")
        front = re.match(r"\s*---[ \t]*\n(.*?)^---", text, re.DOTALL | re.MULTILINE)
        card = yaml.safe_load(front[1].replace("\t", "  ")) if front else None
    except FileNotFoundError:
        return Lineage()
    except (yaml.YAMLError, ValueError, OSError, RecursionError):
        return Lineage(
            notes=[caveat("README.md is not UTF-8 with valid YAML, so it gives no licence.")]
        )
    if not isinstance(card, dict):
        return Lineage()
    return _public(map(card.get, _LICENCE_KEYS), _strings(card.get("base_model")))


def _public(licence: Iterable[object], bases: list[str]) -> Lineage:
    texts = (",".join(x for x in _strings(value) if not holds_path(x)) for value in licence)
    return Lineage(
        {key: text for key, text in zip(_LICENCE_KEYS, texts, strict=True) if text},
        [name for name in bases if is_hub_name(name) or _ADDRESS.fullmatch(name)],
    )


def _strings(value: object) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str)]
