"""Plan: the scheme of every tensor of one model, for one target."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.support.errors import UserError
from pipeline.support.files import check_format, digest, read_json, save_state
from pipeline.targets.publishing import public_name
from pipeline.targets.serving import FLOAT_CACHE

FORMAT, VERSION = "bitbudget-plan", 2  # which added `cache`

Assignment = Mapping[str, Scheme]  # by tensor or layer name


def names(schemes: Assignment) -> dict[str, str]:
    return {name: scheme.name for name, scheme in schemes.items()}


def assignment_digest(schemes: Assignment) -> str:
    return digest(names(schemes))


@dataclass(frozen=True)
class Plan:
    model: str  # for people to read
    weights_id: str  # a digest of the model's weight files
    target: str
    layers: Assignment
    untouched: Assignment  # norms, biases and the like: the target decides their type
    cache: str = FLOAT_CACHE  # the type of the runtime's attention cache

    def to_json(self) -> dict[str, Any]:
        schemes = {"layers": names(self.layers), "untouched": names(self.untouched)}
        public = vars(self) | {"model": public_name(self.model)}  # plans go into exports
        if self.cache == FLOAT_CACHE:  # earlier releases can read such a plan
            del public["cache"]
            return {"format": FORMAT, "version": 1, **public, **schemes}
        return {"format": FORMAT, "version": VERSION, **public, **schemes}

    def save(self, path: str | Path) -> None:
        save_state(Path(path), self.to_json())

    @classmethod
    def load(cls, path: Path) -> "Plan":
        stored = read_json(path)
        check_format(stored, FORMAT, VERSION, path)
        try:
            layers, untouched = (
                {name: parse_scheme(scheme) for name, scheme in stored[part].items()}
                for part in ("layers", "untouched")
            )
            about = (stored["model"], stored["weights_id"], stored["target"])
            return cls(*about, layers, untouched, str(stored.get("cache", FLOAT_CACHE)))
        except (KeyError, AttributeError, TypeError):
            raise UserError(
                f"{path} is not a whole plan. It needs model, weights_id and target, and layers "
                "and untouched as maps from names to scheme names."
            ) from None
