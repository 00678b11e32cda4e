"""The command's configuration: a job's options, and where to run, keep and report it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from pipeline.engine import options
from pipeline.engine.options import Options, Stage
from pipeline.support.errors import UserError
from pipeline.support.settings import CONF, Section
from pipeline.support.sizes import parse_size

PATH_KEYS = (*options.PATH_KEYS, "output", "store")


class ClusterOptions(Section):
    address: str | None
    studies: Annotated[str, Field(pattern=r"^postgresql://([^:@/]+@)?[^@]+$")] | None


class TrackingOptions(Section):
    experiment: Annotated[str, Field(min_length=1)]
    log_model: bool = False
    register_as: Annotated[str, Field(pattern=r"^[^/:]*[^/:\s][^/:]*$")] | None = Field(
        None, alias="register"
    )


class Config(Options):
    cluster: ClusterOptions
    tracking: TrackingOptions
    output: str
    store: str
    store_limit: Annotated[NonNegativeInt, BeforeValidator(parse_size)] | None = None
    dry_run: bool
    stop_after: Stage
    repeat: str | None


def parse_config(raw: Mapping[str, Any], launch_folder: Path) -> Config:
    """Validate composed settings, and make their paths absolute from the launch folder."""
    config = Config.parse(raw).with_paths_from(launch_folder, PATH_KEYS)
    if not config.model.path and config.repeat is None:
        raise UserError(
            f"No model is given. Add +model=NAME, one of {', '.join(choices('model'))}, or "
            "model.path=NAME_OR_FOLDER."
        )
    if config.lists_sizes and (config.search.plan or config.stop_after != "evaluate"):
        raise UserError(
            f"A list in {config.listed_key} takes neither search.plan nor stop_after. "
            "Give one size."
        )
    return config


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))
